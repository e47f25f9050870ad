"""Time and extra memory from a file of a million prompts to the first round's token ids.

python benchmarks/million_prompts.py --format jsonl --max-prompt-tokens 256
"""

import argparse
import csv
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer

from lit_rlhf.data.prompts import PromptDataModule
from lit_rlhf.data.selection import PromptHistory, PromptSelector
from lit_rlhf.formats.sources import Source
from lit_rlhf.reading.columns import Columns
from lit_rlhf.reading.records import Records
from lit_rlhf.types import Episode, Sample, Score


def write_prompts(path: Path, data: str, count: int) -> None:
    """Real rows, repeated, and numbered so that no two prompts are the same."""
    source = Source(data, config=None if Path(data).exists() else "main")
    real = [row for _, row, _ in Records(source, "train", Columns())]
    rows = ({**real[n % len(real)], "question": f"{n}. {real[n % len(real)]['question']}"} for n in range(count))
    if path.suffix == ".parquet":
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, list(real[0]))
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":
            json.dump(list(rows), file, indent=1)
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def time_selection(data: PromptDataModule) -> None:
    """Time adaptive selection at its slowest: every prompt has a history, and fifteen in sixteen are skipped."""
    selector = PromptSelector(["reward"])
    history = selector.history.state_dict()
    history["tasks"] = [""]
    history["keys"] = torch.arange(data.num_prompts, dtype=torch.int32).view(torch.uint8)
    history["rows"] = torch.zeros(11 * data.num_prompts, dtype=torch.uint8)
    selector.history = PromptHistory.from_state_dict(history)
    for count in (16, 256):
        seconds = []
        for _ in range(9):
            started = time.perf_counter()
            prompts = selector.take(data, selector.cursor, count, seed=0, adaptive=True)
            drawn = time.perf_counter()
            groups = [
                [Sample(prompt=prompt, episode=Episode(ids=[0]), text="", score=Score(total=0.0))] * 8
                for prompt in prompts
            ]
            selector.estimate_uniform_rewards(groups)
            selector.record(groups, None, lambda score: False)
            seconds.append((drawn - started, time.perf_counter() - drawn))
        drawing, recording = (1000 * statistics.median(each) for each in zip(*seconds, strict=True))
        print(f"A round of {count}: {drawing:.1f} ms to draw and tokenise, {recording:.1f} ms to record")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k", help="GSM8K, as a path or a hub id")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--count", type=int, default=1_000_000)
    parser.add_argument("--format", choices=("jsonl", "json", "csv", "parquet"), default="jsonl")
    parser.add_argument("--max-prompt-tokens", type=int, help="drop longer prompts")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"prompts.{args.format}")
        # In another process, so that writing the file does not raise this one's peak memory.
        writer = multiprocessing.Process(target=write_prompts, args=(path, args.data, args.count))
        writer.start()
        writer.join()
        if writer.exitcode:
            sys.exit(writer.exitcode)
        before, start = peak_megabytes(), time.perf_counter()
        data = PromptDataModule(str(path), max_prompt_tokens=args.max_prompt_tokens, overlong="drop")
        data.open(tokenizer, room=1024)
        data.fingerprint()
        data.training_prompts(0, 256, seed=0)
        seconds, extra = time.perf_counter() - start, peak_megabytes() - before
        print(
            f"{args.format}, {path.stat().st_size / 1e6:.0f} MB: {data.num_prompts:,} prompts and "
            f"{args.count - data.num_prompts:,} dropped in {seconds:.1f} s, with {extra:.0f} MB of extra peak memory"
        )
        time_selection(data)


if __name__ == "__main__":
    main()

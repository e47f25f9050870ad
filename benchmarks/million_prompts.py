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
    history = PromptHistory(["reward"]).state_dict()
    history["keys"] = torch.arange(data.num_prompts).view(torch.uint8)
    rows = torch.zeros(data.num_prompts, 10, dtype=torch.uint8)  # A row of the history has ten bytes.
    rows[:, 0] = 0b1_0000000  # Its last seven groups had zero variance,
    history["rows"] = rows.flatten()
    history["lane_outcomes"] = [(0, 0b1_1)]  # and all those of the lane had some.
    for count in (16, 256):
        seconds = []
        for seed in range(9):
            selector = PromptSelector(["reward"])
            selector.history = PromptHistory.from_state_dict(history)
            data.training_prompts(0, 1, seed=seed)  # A pass is shuffled once, under either selection.
            started = time.perf_counter()
            selector.choose(data, count, seed=seed, adaptive=True)
            chosen = time.perf_counter()
            prompts = selector.take(data, 0, count, seed=seed, adaptive=True)
            tokenised = time.perf_counter()
            groups = [
                [Sample(prompt=prompt, episode=Episode(ids=[0]), text="", score=Score(total=0.0))] * 8
                for prompt in prompts
            ]
            skipped = selector.skipped_share(count)
            selector.estimate_uniform_rewards(groups)
            selector.record(groups, None, lambda score: False)
            seconds.append((chosen - started, tokenised - chosen, time.perf_counter() - tokenised))
        drawing, tokenising, recording = (1000 * statistics.median(each) for each in zip(*seconds, strict=True))
        print(
            f"A round of {count}, with {skipped:.0%} skipped: {drawing:.1f} ms to draw, "
            f"{tokenising:.1f} ms to read and tokenise, {recording:.1f} ms to record"
        )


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

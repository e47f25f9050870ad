"""What the round log costs, and how `lit-rlhf inspect` copes with a large one.

python -m benchmarks.round_log cost CONFIG [ROUNDS]    # the log's bytes per sampled token, and its share of the time
python -m benchmarks.round_log page [SAMPLES] [TOKENS]  # the page of a made-up run of that size
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from unittest.mock import patch

import numpy as np

from lit_rlhf.callbacks import RoundLog
from lit_rlhf.checkpoints.log_file import LogReader, LogWriter, RoundRecord
from lit_rlhf.cli import main
from lit_rlhf.rollout.round import Round
from lit_rlhf.types import Episode, Prompt, Sample, Score

GROUPS = 16
GROUP_SIZE = 8
SMALL_LOG = Path(__file__).parents[1] / "tests/history/format_1/run.rounds"  # The made-up run borrows its settings.


def cost(config: str, rounds: str = "12") -> None:
    """Train a config, and time the log's two hooks against the rounds from the second on."""
    seconds = []
    round_ends = []

    def timed(hook: Callable) -> Callable:
        @wraps(hook)
        def call(*arguments: object) -> None:
            started = time.perf_counter()
            hook(*arguments)
            if round_ends:
                seconds.append(time.perf_counter() - started)
            if hook.__name__ == "on_train_epoch_end":
                round_ends.append(time.perf_counter())

        return call

    hooks = {name: timed(getattr(RoundLog, name)) for name in ("add_round", "on_train_epoch_end")}
    with tempfile.TemporaryDirectory() as folder, patch.multiple(RoundLog, **hooks):
        options = {"default_root_dir": folder, "max_epochs": rounds, "callbacks": "[]", "limit_val_batches": "0"}
        options["enable_checkpointing"] = "false"
        main(["fit", "--config", config, *(f"--trainer.{name}={value}" for name, value in options.items())])
        (path,) = Path(folder).rglob("*.rounds")
        log = LogReader(path)
        groups = [group for number in log.first_steps for group in log.round(number).samples.round().sampled]
        tokens = sum(sample.trajectory.num_chosen for group in groups for sample in group)
        size = sum(file.stat().st_size for file in path.parent.rglob("*") if file.is_file())
    share = sum(seconds) / (round_ends[-1] - round_ends[0])
    print(
        f"{config}: {tokens / len(groups):.0f} sampled tokens per group, {size / tokens:.1f} bytes per sampled token, "
        f"{1000 * sum(seconds) / (len(round_ends) - 1):.1f} ms per round, {share:.2%} of the time"
    )


def made_up_round(random: np.random.Generator, words: list[str], tokens: int) -> Round:
    def draw(count: int) -> tuple[list[int], str]:
        ids = (random.zipf(1.2, count) % len(words)).tolist()
        return ids, " ".join(words[token] for token in ids)

    groups = []
    for _ in range(GROUPS):
        ids, text = draw(80)
        prompt = Prompt(ids=ids, text=text, content=text, columns={"ground_truth": "42"})
        groups.append([])
        for _ in range(GROUP_SIZE):
            ids, text = draw(tokens)
            episode = Episode(ids=ids, logprobs=(-random.exponential(size=tokens)).tolist())
            score = Score(total=random.random(), terms={"never_ties": 0.5})
            groups[-1].append(Sample(prompt=prompt, episode=episode, text=text, score=score))
    return Round(groups=groups, sampled=groups, version=0)


def page(samples: str = "1000000", tokens: str = "200") -> None:
    """Write a log with so many samples of so many tokens, and time the whole command that makes its page."""
    random = np.random.default_rng(0)
    words = ["".join(random.choice(list("etaoinshrdlu"), random.integers(1, 7))) for _ in range(50_000)]
    rounds = [made_up_round(random, words, int(tokens)) for _ in range(8)]
    fit = LogReader(SMALL_LOG).fit
    advantages = [[0.5]] * (GROUPS * GROUP_SIZE)
    record = RoundRecord(
        conditions=fit.conditions, rows=[("train.jsonl", "line", 1)] * GROUPS, solved=[], advantages=advantages
    )
    with tempfile.TemporaryDirectory() as folder:
        writer = LogWriter(Path(folder), fit, keeps_experts=False)
        count = -(-int(samples) // (GROUPS * GROUP_SIZE))
        started = time.perf_counter()
        for number in range(1, count + 1):
            writer.add_round(number, number - 1, rounds[number % len(rounds)], record)
            names = ("reward/mean", "reward/never_ties", "completion/length", "policy/entropy", "kl/reference")
            writer.add_metrics(number, number, {name: random.normal(1, 0.1) for name in names})
        all_tokens = count * GROUPS * GROUP_SIZE * int(tokens)
        microseconds = 1e6 * (time.perf_counter() - started) / all_tokens
        print(f"Log: {writer.path.stat().st_size / all_tokens:.1f} bytes and {microseconds:.2f} microseconds per token")

        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "lit_rlhf", "inspect", folder, "--output", "large.html"], check=True)
    print(f"Page: {Path('large.html').stat().st_size / 1e6:.1f} MB in {time.perf_counter() - started:.0f} s")


if __name__ == "__main__":
    {"cost": cost, "page": page}[sys.argv[1]](*sys.argv[2:])

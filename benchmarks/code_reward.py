"""How many of HumanEval's solutions and empty bodies CodeReward passes, and how fast it is on each number of cores.

python -m benchmarks.code_reward --humaneval HumanEval.jsonl
"""

import argparse
import os
import time
from pathlib import Path

from benchmarks.math_reward import read
from lit_rlhf.rewards import CodeReward


def humaneval_rows(path: Path | None) -> list[dict]:
    if path:
        return read(path)
    import datasets

    return list(datasets.load_dataset("openai/openai_humaneval", split="test"))


def use_cores(cores: list[int]) -> None:
    """Confine every thread, since a sandbox inherits the cores of the thread that starts it."""
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--humaneval", type=Path, help="the default is openai/openai_humaneval")
    rows = humaneval_rows(parser.parse_args().humaneval)
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    programs = {"solutions": columns["canonical_solution"], "empty bodies": ["    pass"] * len(rows)}
    cores = sorted(os.sched_getaffinity(0))
    for count in sorted({1, min(2, len(cores)), len(cores)}):
        use_cores(cores[:count])
        for name, completions in programs.items():
            start = time.perf_counter()
            scores = CodeReward()(completions=completions, **columns)
            rate = len(rows) / (time.perf_counter() - start)
            print(f"{count} core(s), {name}: {scores.count(1.0)} of {len(rows)} pass, {rate:.1f} a second", flush=True)


if __name__ == "__main__":
    main()

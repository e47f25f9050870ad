"""MathReward's agreement with published labels and its time per answer, beside plain math-verify.

python benchmarks/math_reward.py --gsm8k gsm8k_model_solutions.jsonl --math500 math500.jsonl
"""

import argparse
import json
import time
from collections.abc import Callable
from pathlib import Path

from lit_rlhf.rewards import MathReward

Case = tuple[str, str, bool]  # solution, ground truth, whether the solution is right


def read(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def gsm8k_cases(path: Path) -> list[Case]:
    return [
        (model["solution"], row["ground_truth"].rpartition("A:")[2].strip(), model["is_correct"])
        for row in read(path)
        for model in row.values()
        if isinstance(model, dict)
    ]


def math500_rows(path: Path | None) -> list[dict]:
    if path:
        return read(path)
    import datasets

    return list(datasets.load_dataset("HuggingFaceH4/MATH-500", split="test"))


def plain_math_verify(completions: list[str], ground_truth: list[str]) -> list[float]:
    from math_verify import parse, verify

    pairs = zip(completions, ground_truth, strict=True)
    return [float(verify(parse(f"${truth}$"), parse(text))) for text, truth in pairs]


def measure(name: str, reward: Callable, cases: list[Case]) -> None:
    solutions, truths, labels = map(list, zip(*cases, strict=True))
    reward(completions=[r"\boxed{\frac12}"], ground_truth=["0.5"])  # imports and starts the worker
    start = time.perf_counter()
    scores = reward(completions=solutions, ground_truth=truths)
    milliseconds = 1000 * (time.perf_counter() - start) / len(cases)
    agreed = sum(score == label for score, label in zip(scores, labels, strict=True))
    print(f"| {name} | {agreed} of {len(cases)} | {scores.count(None)} | {milliseconds:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, help="example_model_solutions.jsonl of openai/grade-school-math")
    parser.add_argument("--math500", type=Path, help="problem, solution, answer; the default is HuggingFaceH4/MATH-500")
    arguments = parser.parse_args()
    rows = math500_rows(arguments.math500)
    suites = {
        "GSM8K model solutions": gsm8k_cases(arguments.gsm8k) if arguments.gsm8k else [],
        "MATH-500, own answer": [(row["solution"], row["answer"], True) for row in rows],
        # A reference solution mostly spells its answer as the ground truth does, which needs no algebra. These do.
        "MATH-500, another's answer": [
            (row["solution"], other["answer"], row["answer"] == other["answer"])
            for row, other in zip(rows, rows[1:] + rows[:1], strict=True)
        ],
    }
    print("| Data, checker | Agrees | Timed out | ms per answer |\n|---|---|---|---|")
    # Ours goes first: its worker warms no cache of this process, whereas plain math-verify would warm the worker's.
    for checker, reward in (("MathReward", MathReward()), ("plain math-verify", plain_math_verify)):
        for name, cases in suites.items():
            if cases:
                measure(f"{name}, {checker}", reward, cases)


if __name__ == "__main__":
    main()

"""Runs one part of `gpu_check`, and holds the two parts that train nothing themselves."""

import importlib.metadata
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

from benchmarks import gpu_ranks, gpu_rounds, gpu_scenarios
from benchmarks.gpu_card import Card, Part, watch_fallbacks

_LIBRARIES = ("torch", "triton", "transformers", "lightning", "peft", "deepspeed")
_TEST_OUTCOME = re.compile(r"\b(PASSED|FAILED|ERROR|SKIPPED)\b")


def machine(part: Part) -> None:
    """Report the versions of the libraries, and the card's sizes and peak speeds."""
    versions = dict.fromkeys(_LIBRARIES)
    for name in versions:
        if importlib.util.find_spec(name):
            versions[name] = importlib.metadata.version(name)
    part.report(versions=versions, **vars(part.card), precision=part.card.precision)
    part.report(**gpu_rounds.peak_speeds(part.card))


def tests(part: Part) -> None:
    """Run the GPU tests, and report the counts after each one, because the time may run out."""
    command = [sys.executable, "-u", "-m", "pytest", "-m", "cuda", "-v", "-rs", "--tb=short", "-p", "no:cacheprovider"]
    workers = _test_workers(part.card)
    if workers > 1:
        command += ["-n", str(workers)]
    counts = dict.fromkeys(("passed", "skipped"), 0)
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="")
            outcome = _TEST_OUTCOME.search(line)
            if outcome is None or "%]" not in line:
                continue
            kind = outcome.group().lower()
            part.require(kind in counts, line.strip()[:300])
            if kind in counts:
                counts[kind] += 1
                part.report(**counts)
    part.require(process.returncode == 0, f"pytest exited with {process.returncode}.")
    part.require(counts["passed"] or not part.card.is_gpu, "No test ran.")


def _test_workers(card: Card) -> int:
    """Return how many processes run the tests. These are small and mostly wait for the host, so they share the GPU."""
    if not (card.is_gpu and importlib.util.find_spec("xdist")):
        return 1
    return min(8, int(card.host_bytes / 8e9), int(card.gpu_bytes / 5e9))


FUNCTIONS = {
    "machine": machine,
    "learning": gpu_scenarios.learning,
    "full_cache": gpu_scenarios.full_cache,
    "tools": gpu_scenarios.tools,
    "agent": gpu_scenarios.agent,
    "experts": gpu_scenarios.two_rounds,
    "long": gpu_scenarios.long,
    "images": gpu_scenarios.images,
    "fp16": gpu_scenarios.two_rounds,
    "reward_model": gpu_scenarios.reward_model,
    "strategies": gpu_ranks.strategies,
    "two_ranks": gpu_ranks.two_ranks,
    "zero": gpu_ranks.zero,
    "tests": tests,
    "round": gpu_rounds.timed_round,
    "updates": gpu_rounds.updates,
    "lora_round": gpu_rounds.timed_round,
}


def run_part(name: str, device: str, folder: Path, scratch: Path) -> None:
    part = Part(name, Card.of(device, scratch), folder, scratch)
    watch_fallbacks(part)
    FUNCTIONS[name](part)

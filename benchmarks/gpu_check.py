"""Tests a GPU and then measures it, with no download: python -m benchmarks.gpu_check --out FOLDER

The folder gets `report.json`, which is rewritten whenever a result comes in, `log.txt` and `profiles.txt`.
docs/gpu-check.md describes the parts and the report.
"""

import argparse
import contextlib
import faulthandler
import gc
import importlib
import json
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

# Each part has a weight, which decides its share of `--seconds`.
CORRECTNESS = {
    "machine": 1,
    "learning": 4,  # It is the first to build the Triton kernels.
    "full_cache": 4,
    "tools": 3,
    "agent": 3,
    "experts": 4,
    "long": 4,
    "images": 3,
    "fp16": 3,
    "reward_model": 3,
    "strategies": 3,
    "two_ranks": 2,
    "zero": 3,
    "tests": 10,
}
TIMINGS = {"round": 10, "updates": 14, "lora_round": 20}
PARTS = CORRECTNESS | TIMINGS
GROUPS = {"correctness": CORRECTNESS, "timings": TIMINGS}
RANKS = {"two_ranks": 2}
MAX_PART_SECONDS = 900
NO_GPU = "torch sees no GPU"
SHARES_PER_PART = 3  # Most parts end early, so one may overrun its share of the time. This only stops a hang.

# These are imported once, in a process from which every part is forked.
_PRELOADED = [
    "benchmarks.gpu_parts",
    "peft",
    "transformers.models.qwen2.modeling_qwen2",
    "transformers.models.qwen3.modeling_qwen3",
]


def process_context(device: str) -> Any:
    """Return how to start a part: by a fork, which saves the imports, unless a forked process cannot use the GPU."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # An import can then look for a GPU and not open it.
    context = multiprocessing.get_context("forkserver")
    preloaded = list(_PRELOADED)
    if device == "cpu":  # Saving a model imports DeepSpeed if it is installed, and that import would open a GPU.
        preloaded.append("deepspeed")
    context.set_forkserver_preload(preloaded)
    probe = context.Process(target=use_device, args=(device,), daemon=True)
    probe.start()
    probe.join(60)
    probe.kill()
    if probe.exitcode == 0:
        return context
    return multiprocessing.get_context("spawn")


def use_device(device: str) -> None:
    import torch

    try:
        torch.ones(1, device=device).item()
    except (AssertionError, RuntimeError):
        sys.exit(1)


def run_rank(name: str, device: str, folder: Path, scratch: Path, environment: dict[str, str]) -> None:
    """Run one rank of a part in this new process, with all its output in the log."""
    os.setsid()
    gc.freeze()  # Collections then skip the million objects that the imports have left.
    os.environ.update(environment)
    with (folder / "log.txt").open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
            stream.reconfigure(line_buffering=True)
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    try:
        importlib.import_module("benchmarks.gpu_parts").run_part(name, device, folder, scratch)
    except Exception as error:
        with (scratch / "results.jsonl").open("a") as results:
            results.write(json.dumps({"error": "".join(traceback.format_exception_only(error))[:2000]}) + "\n")
        raise


def rank_environments(ranks: int) -> list[dict[str, str]]:
    """Return the variables by which each rank finds the others."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    if ranks == 1:
        return [address]
    return [address | {"LOCAL_RANK": str(rank)} for rank in range(ranks)]


def supervise(name: str, report: dict, folder: Path, device: str, seconds: float, context: Any) -> None:
    """Run a part in processes of its own for at most `seconds`, and keep its entry in the report up to date."""
    entry: dict[str, Any] = {"status": "running"}
    report[name] = entry
    started = time.monotonic()
    with (folder / "log.txt").open("a") as log:
        print(f"\n===== {name}", file=log)
    processes = []
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:  # The part's models are written here.
        results = Path(scratch, "results.jsonl")
        results.touch()
        try:
            for environment in rank_environments(RANKS.get(name, 1)):
                process = context.Process(target=run_rank, args=(name, device, folder, Path(scratch), environment))
                process.start()
                processes.append(process)
            while entry["status"] == "running":
                time.sleep(0.1)
                exit_codes = [process.exitcode for process in processes]
                elapsed = time.monotonic() - started
                entry["seconds"] = round(elapsed)
                for line in results.read_text().split("\n")[:-1]:  # The last line may be incomplete.
                    entry |= json.loads(line)
                entry["status"] = status_of(entry, exit_codes, is_late=elapsed >= seconds)
                write(report, folder)
            if entry["status"] == "timed out":
                log_stacks(processes)
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # Its children would keep the GPU's memory too.
                process.kill()
                process.join()
            if entry["status"] == "running":
                entry["status"] = "interrupted"
                write(report, folder)


def log_stacks(processes: list[Any]) -> None:
    """Make each process that still runs write to the log where its threads are."""
    for process in processes:
        if process.is_alive():
            os.kill(process.pid, signal.SIGUSR1)
    time.sleep(0.2)


def status_of(entry: dict, exit_codes: list[int | None], *, is_late: bool) -> str:
    if any(exit_codes):
        return "failed"
    if None in exit_codes:
        return "timed out" if is_late else "running"
    if entry.get("failed"):
        return "failed"
    if entry.get("missing"):
        return "not run"
    return "passed"


def write(report: dict, folder: Path) -> None:
    """Replace the report in one step, so that it is never seen half written."""
    (folder / "report.tmp").write_text(json.dumps(report, indent=2))
    (folder / "report.tmp").replace(folder / "report.json")


def chosen_parts(names: list[str]) -> list[str]:
    """Return the parts that these names of parts and groups stand for, each once."""
    parts = []
    for name in names:
        parts += GROUPS.get(name, [name])
    return list(dict.fromkeys(parts))


def time_limit(remaining_parts: list[str], seconds_left: float) -> float:
    """Return how long the first of the remaining parts may take."""
    share = PARTS[remaining_parts[0]] / sum(PARTS[name] for name in remaining_parts)
    return min(seconds_left * min(1, SHARES_PER_PART * share), MAX_PART_SECONDS)


def summary(name: str, entry: dict) -> str:
    """Return a part's status, with a line for each reason why it did not pass and for each published figure."""
    lines = [f"{name:<13}{entry['status']} after {entry['seconds']} s"]
    details = [*entry.get("failed", ()), entry.get("error"), entry.get("missing"), *entry.get("comparisons", ())]
    if "skipped" in entry:
        details.append(f"{entry['passed']} tests passed, and {entry['skipped']} were skipped.")
    lines += [f"{'':<13}{detail.strip()[:300]}" for detail in details if detail]
    return "\n".join(lines)


def run_parts(report: dict, folder: Path, device: str, seconds: float) -> None:
    """Run the report's parts in turn, for as long as there is time and a GPU."""
    end = time.monotonic() + seconds
    context = process_context(device)
    names = list(report)
    for index, name in enumerate(names):
        seconds_left = end - time.monotonic()
        if seconds_left <= 0:
            print("The time is over. Raise --seconds, or run fewer parts.")
            return
        supervise(name, report, folder, device, time_limit(names[index:], seconds_left), context)
        print(summary(name, report[name]), flush=True)
        if NO_GPU in report[name].get("error", ""):
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder to write to")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs it at toy size")
    parser.add_argument("--parts", nargs="+", choices=[*GROUPS, *PARTS], default=list(GROUPS), help="what to run")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="a limit for all parts together")
    arguments = parser.parse_args()
    folder = arguments.out.resolve()
    if folder.is_file() or (folder / "report.json").exists():
        parser.error(f"{folder} is a file, or holds a report already. Name another folder.")
    if not arguments.seconds > 0:
        parser.error("--seconds must be above 0.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{folder} cannot be created: {error.strerror}.")
    for ending in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # transformers would download them.

    report = {name: {"status": "not run"} for name in chosen_parts(arguments.parts)}
    write(report, folder)
    try:
        run_parts(report, folder, arguments.device, arguments.seconds)
    finally:
        unfinished = [name for name, entry in report.items() if entry["status"] != "passed"]
        print(f"{len(report) - len(unfinished)} of {len(report)} parts passed. See {folder / 'report.json'}.")
        if unfinished:
            print(f"To repeat the others, name a new --out folder and add: --parts {' '.join(unfinished)}")
    sys.exit(bool(unfinished))


if __name__ == "__main__":
    main()

"""Tests and measures a GPU within ten minutes, with no download: python -m benchmarks.gpu_check --out FOLDER

The folder gets `report.json`, rewritten whenever a result comes in, `log.txt`, and a profile for each model.
"""

import argparse
import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path

# Each part runs in a process of its own. The numbers are shares of the time that is left when a part starts.
PARTS = {"machine": 1, "1.5B": 8, "tests": 8, "strategies": 4, "7B": 12}
SECONDS = 570
MIN_PART_SECONDS = 45  # A part's imports alone can take 30 seconds.


def run_part(name: str, folder: Path, device: str) -> None:
    """Run a part in this process, and append each result to the file that `supervise` reads."""
    parts = importlib.import_module("benchmarks.gpu_parts")
    with (folder / "results.jsonl").open("a", buffering=1) as file:
        try:
            for result in parts.results_of(name, folder, device):
                print(json.dumps(result), file=file)
        except Exception as error:
            print(json.dumps({"error": "".join(traceback.format_exception_only(error))[-2000:]}), file=file)
            raise


def supervise(name: str, report: dict, folder: Path, device: str, seconds: float) -> None:
    """Run a part in a process of its own for at most `seconds`, and keep its entry in the report up to date."""
    entry = {"status": "running"}
    report[name] = entry
    results = folder / "results.jsonl"
    started = time.monotonic()
    results.write_text("")
    command = [sys.executable, "-u", "-m", "benchmarks.gpu_check", f"--out={folder}", f"--device={device}"]
    with (folder / "log.txt").open("a", buffering=1) as log:
        print(f"\n===== {name}", file=log)
        process = subprocess.Popen([*command, f"--inside={name}"], stdout=log, stderr=log, start_new_session=True)
    try:
        while entry["status"] == "running":
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            exit_code = process.poll()
            entry["seconds"] = round(time.monotonic() - started)
            for line in results.read_text().split("\n")[:-1]:  # The last line may be incomplete.
                entry |= json.loads(line)
            entry["status"] = status_of(entry, exit_code, seconds)
            write(report, folder)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # Its children would keep the GPU's memory too.
        process.wait()
        results.unlink()
        if entry["status"] == "running":
            entry["status"] = "interrupted"
            write(report, folder)


def status_of(entry: dict, exit_code: int | None, seconds: float) -> str:
    if exit_code is None:
        return "timed out" if entry["seconds"] >= seconds else "running"
    if exit_code or entry.get("failed"):
        return "failed"
    return "passed"


def write(report: dict, folder: Path) -> None:
    """Replace the report in one step, so that it is never seen half written."""
    (folder / "report.tmp").write_text(json.dumps(report, indent=2))
    (folder / "report.tmp").replace(folder / "report.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder to write to")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs it at toy size")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all parts together")
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    folder = arguments.out.resolve()
    if arguments.inside:
        run_part(arguments.inside, folder, arguments.device)
        return
    if folder.is_file() or (folder / "report.json").exists():
        parser.error(f"{folder} is a file, or holds a report already. Name another folder.")
    if not arguments.seconds > 0:
        parser.error("--seconds must be above 0.")
    folder.mkdir(parents=True, exist_ok=True)
    for ending in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    report = {}
    end = time.monotonic() + arguments.seconds
    for index, name in enumerate(arguments.parts):
        share = PARTS[name] / sum(PARTS[later] for later in arguments.parts[index:])
        left = end - time.monotonic()
        supervise(name, report, folder, arguments.device, min(left, max(left * share, MIN_PART_SECONDS)))
        print(f"{name}: {json.dumps(report[name])}", flush=True)
    sys.exit(any(entry["status"] != "passed" for entry in report.values()))


if __name__ == "__main__":
    main()

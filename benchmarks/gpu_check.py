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

# Each runs in a process of its own. The numbers are shares of the time that is left when a part starts.
PARTS = {"machine": 1, "1.5B": 8, "tests": 8, "strategies": 4, "7B": 12}
SECONDS = 570


def run_part(name: str, folder: Path, device: str) -> None:
    """In the part's process: appends each result to the file that `supervise` follows."""
    parts = importlib.import_module("benchmarks.gpu_parts")
    with (folder / "results.jsonl").open("a", buffering=1) as file:
        try:
            for result in parts.results_of(name, folder, device):
                print(json.dumps(result), file=file)
        except Exception as error:
            print(json.dumps({"error": "".join(traceback.format_exception_only(error))[-2000:]}), file=file)
            raise


def supervise(name: str, report: dict, folder: Path, device: str, seconds: float) -> None:
    entry = report[name] = {"status": "running"}
    results, started = folder / "results.jsonl", time.monotonic()
    results.write_text("")
    command = [sys.executable, "-u", "-m", "benchmarks.gpu_check", f"--out={folder}", f"--device={device}"]
    with (folder / "log.txt").open("a", buffering=1) as log:
        print(f"\n===== {name}", file=log)
        process = subprocess.Popen([*command, f"--inside={name}"], stdout=log, stderr=log, start_new_session=True)
    try:
        while entry["status"] == "running":
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)
            code, entry["seconds"] = process.poll(), round(time.monotonic() - started)
            for line in results.read_text().split("\n")[:-1]:
                entry |= json.loads(line)
            if code is not None:
                entry["status"] = "failed" if code or entry.get("failed") else "passed"
            elif entry["seconds"] >= seconds:
                entry["status"] = "timed out"
            write(report, folder)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # with whatever it started, which would keep the GPU's memory
        process.wait()
        results.unlink()
        if entry["status"] == "running":
            entry["status"] = "interrupted"
            write(report, folder)


def write(report: dict, folder: Path) -> None:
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
        return run_part(arguments.inside, folder, arguments.device)
    if folder.is_file() or (folder / "report.json").exists():
        parser.error(f"{folder} is a file, or holds a report already. Name another folder.")
    if not arguments.seconds > 0:
        parser.error("--seconds must be above 0.")
    folder.mkdir(parents=True, exist_ok=True)
    for ending in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(ending, lambda number, frame: sys.exit(128 + number))
    report, end = {}, time.monotonic() + arguments.seconds
    for index, name in enumerate(arguments.parts):
        share = PARTS[name] / sum(PARTS[later] for later in arguments.parts[index:])
        left = end - time.monotonic()
        supervise(name, report, folder, arguments.device, min(left, max(left * share, 45)))  # imports alone can take 30
        print(f"{name}: {json.dumps(report[name])}", flush=True)
    sys.exit(any(entry["status"] != "passed" for entry in report.values()))


if __name__ == "__main__":
    main()

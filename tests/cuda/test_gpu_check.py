"""Runs the command that measures a GPU, at toy size on the CPU."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def check(folder, *options):
    """Run the command, and return its exit code and its report."""
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--out", folder, *options]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, timeout=590)
    return done.returncode, json.loads((folder / "report.json").read_text())


def test_every_part_passes_and_reports_its_figures(tmp_path):
    code, report = check(tmp_path, "--device", "cpu")
    assert code == 0, (report, (tmp_path / "log.txt").read_text()[-5000:])
    assert list(report) == ["machine", "1.5B", "tests", "strategies", "7B"]
    assert {"ddp", "fsdp2", "zero1", "zero2", "zero3"} <= report["strategies"].keys()
    assert "skipped" in report["tests"]["summary"]
    for entry in (report["1.5B"], report["7B"]):
        assert entry["completions"] < entry["tokens"] < entry["completions"] * entry["longest"]
        assert 0 < entry["tokens_per_second"]["sample"] < entry["bandwidth_limit"]
        assert entry["generate_tokens_per_second"] and entry["peak_bytes"] and entry["paths"]["sampler"] == "fast"
        assert "aten::" in (tmp_path / entry["profile"]).read_text()


def test_it_goes_on_after_a_part_that_fails_or_runs_out_of_time(tmp_path):
    code, report = check(tmp_path, "--parts", "machine", "tests")
    assert code == 1 and [entry["status"] for entry in report.values()] == ["failed"] * 2
    assert "sees no GPU" in report["tests"]["error"]
    assert check(tmp_path, "--parts", "machine") == (2, report)  # A report is never replaced.
    code, report = check(tmp_path / "late", "--device", "cpu", "--parts", "7B", "1.5B", "--seconds", "1")
    assert code == 1 and [entry["status"] for entry in report.values()] == ["timed out"] * 2

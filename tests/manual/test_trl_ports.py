"""The ports that docs/from-trl.md lists do what TRL does."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_every_port_agrees_with_trl_and_the_page_lists_it():
    """It runs in a process of its own, because TRL patches transformers and sets environment variables."""
    command = [sys.executable, "-m", "benchmarks.trl_ports"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stdout + done.stderr[-5000:]
    agreeing = [line.split()[0] for line in done.stdout.splitlines() if " agrees " in line]
    page = (ROOT / "docs/from-trl.md").read_text("utf-8")
    assert len(agreeing) == 20
    assert [name for name in agreeing if f"`{name}`" not in page] == []

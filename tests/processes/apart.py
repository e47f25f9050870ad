"""Runs files of tests in a process of its own, for those that change torch or Triton for good."""

import os
import subprocess
import sys
from pathlib import Path


def pytest_apart(*paths, **environment):
    own = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *paths]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=own | environment, capture_output=True, text=True, timeout=550
    )
    assert done.returncode == 0 and "skipped" not in done.stdout.splitlines()[-1], (
        done.stdout[-9000:] + done.stderr[-999:]
    )

"""Runs the tests on the simulated GPU, which need a process of their own."""

from pathlib import Path

import pytest

from tests.processes.apart import pytest_apart


@pytest.mark.slow
def test_every_module_on_a_simulated_device():
    pytest.importorskip("triton")
    files = sorted((Path(__file__).parent / "simulated").glob("*cases.py"))
    pytest_apart(*files, TRITON_INTERPRET="1", USE_HUB_KERNELS="0")

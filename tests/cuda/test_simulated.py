"""Runs the tests on the simulated GPU, which need a process of their own."""

import pytest

from tests.processes.apart import pytest_apart


@pytest.mark.slow
def test_every_module_on_a_simulated_device():
    pytest.importorskip("triton")
    pytest_apart("tests/cuda/simulated/cases.py", TRITON_INTERPRET="1", USE_HUB_KERNELS="0")

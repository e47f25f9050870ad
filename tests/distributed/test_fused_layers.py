"""Runs the tests of fused layers on several ranks, which need Triton's interpreter and so a process of their own."""

import pytest

from tests.processes.apart import pytest_apart


@pytest.mark.slow
def test_fused_layers_with_sharded_and_quantized_weights():
    pytest.importorskip("triton")
    pytest_apart("tests/distributed/fused_layers_cases.py", TRITON_INTERPRET="1")

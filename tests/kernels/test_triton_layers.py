"""Compiles the fused layers' kernels for real cards. tests/cuda/simulated/layers_cases.py checks their results."""

import pytest
import torch

from tests.kernels.test_triton import compiled, spilled_bytes  # noqa: F401


@pytest.mark.lengthy
@pytest.mark.parametrize(("architecture", "dtype"), [(90, torch.bfloat16), (75, torch.float16)])
def test_they_compile_with_wide_loads_and_no_spills(compiled, tmp_path, architecture, dtype):  # noqa: F811
    from lit_rlhf.kernels.triton_layers import Norm, add_adapters_, add_and_normalize, rotate, swiglu

    def zeros(*shape, dtype=dtype):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    stream = zeros(1, 3, 2560, dtype=torch.float32)
    angles = torch.zeros(1, 3, 128)
    outputs = [
        *add_and_normalize(stream, zeros(1, 3, 2560), Norm(zeros(2560, dtype=torch.float32), 1e-6), dtype),
        rotate(zeros(1, 3, 32, 128), angles, angles, Norm(zeros(128, dtype=torch.float32), 1e-6)),
        swiglu(zeros(1, 3, 9728), zeros(1, 3, 9728)),
    ]
    torch.autograd.backward(outputs, outputs)
    adapters = [(zeros(16, width), zeros(16, 2560), zeros(width, 16), 2.0) for width in (4096, 1024, 1024)]
    add_adapters_(zeros(16, 2560), adapters)

    assert len(compiled) == 7
    for kernel in compiled:
        assert "ld.global.v4" in kernel.asm["ptx"] or "cp.async" in kernel.asm["ptx"], kernel.name
        assert spilled_bytes(kernel, tmp_path) == 0, kernel.name
        assert kernel.metadata.shared <= 64 * 1024, kernel.name  # A T4 has this much.

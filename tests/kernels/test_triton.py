"""Tests the GPU kernels without a GPU: Triton's interpreter runs them, and its compiler builds them for an H100."""

import pytest
import torch

from lit_rlhf import Sampling
from lit_rlhf.kernels.ops import PageTable
from lit_rlhf.models.parts import LayerSettings
from tests.processes.apart import pytest_apart

triton = pytest.importorskip("triton")


@pytest.mark.slow
def test_in_the_interpreter():
    pytest_apart("tests/kernels/triton_cases.py", TRITON_INTERPRET="1")


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """Compile each launch for sm_90 instead of running it, with the types and constants that its caller gives."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    kernels = []

    def compile_only(function, *arguments, grid, warmup, num_warps=4, **constants):
        given = dict(zip(function.arg_names, arguments, strict=False)) | constants
        types = {}
        for parameter in function.params:
            if parameter.is_constexpr:
                types[parameter.name] = "constexpr"
            else:
                types[parameter.name] = parameter.annotation_type or mangle_type(given[parameter.name])
        pointers = [index for index, argument in enumerate(arguments) if torch.is_tensor(argument)]
        aligned = {(index,): [["tt.divisibility", 16]] for index in pointers}
        source = triton.compiler.ASTSource(function, types, constants, aligned)
        kernels.append(triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": num_warps}))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(JITFunction, "run", compile_only)
    return kernels


@pytest.mark.lengthy
@pytest.mark.parametrize(
    ("dtype", "width", "layer"),
    [
        (torch.bfloat16, 128, LayerSettings(0.1, None, None)),
        (torch.float32, 24, LayerSettings(0.1, 9, 5.0)),
        (torch.bfloat16, 256, LayerSettings(0.1, 9, None, chunked=True, sinks=torch.zeros(12))),
        (torch.bfloat16, 512, LayerSettings(0.1, None, None)),  # Gemma 4's global layers are this wide.
    ],
)
def test_attention_compiles_for_sm_90(compiled, dtype, width, layer):
    from lit_rlhf.kernels.triton_attention import attend

    new = tuple(torch.zeros(16, heads, 1, width, dtype=dtype) for heads in (12, 2, 2))
    table = PageTable(torch.zeros(5, 16, dtype=torch.long), torch.zeros(16, 80, dtype=torch.long), 16, 32)
    attend(new, list(torch.zeros(2, 2, 64, width, dtype=dtype)), table, layer)
    assert len(compiled) == 3 and all(kernel.asm["cubin"] for kernel in compiled)
    assert max(kernel.metadata.shared for kernel in compiled) < 99 * 1024  # A consumer GPU has this much.
    assert all(("mma" in kernel.asm["ptx"]) == (dtype == torch.bfloat16) for kernel in compiled[:2])


@pytest.mark.lengthy
def test_the_draw_compiles_for_sm_90(compiled):
    from lit_rlhf.kernels.triton_draw import draw

    for sampling in (Sampling(), Sampling(top_k=50, top_p=0.9)):
        draw(torch.zeros(2, 151936), torch.zeros(2), sampling)
    assert len(compiled) == 2 and all(kernel.asm["cubin"] for kernel in compiled)

"""Tests the GPU kernels without a GPU: Triton's interpreter runs them, and its compiler builds them for each card."""

import re
import subprocess

import pytest
import torch

from lit_rlhf import Sampling
from lit_rlhf.kernels.ops import PageTable
from lit_rlhf.models.parts import LayerSettings
from tests.processes.apart import pytest_apart

triton = pytest.importorskip("triton")


@pytest.mark.slow
def test_in_the_interpreter():
    pytest_apart("tests/kernels/triton_cases.py", "tests/kernels/head_cases.py", TRITON_INTERPRET="1")


@pytest.fixture
def architecture():
    return 90


@pytest.fixture
def compiled(monkeypatch, tmp_path, architecture):
    """Compile each launch for `architecture` instead of running it, with its own types and constants."""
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
        aligned = {}
        for index, (parameter, argument) in enumerate(zip(function.params, arguments, strict=False)):
            is_multiple = torch.is_tensor(argument) or (isinstance(argument, int) and argument % 16 == 0)
            if is_multiple and not parameter.do_not_specialize:
                aligned[index,] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(function, types, constants, aligned)
        target = GPUTarget("cuda", architecture, 32)
        kernels.append(triton.compile(source, target=target, options={"num_warps": num_warps}))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(JITFunction, "run", compile_only)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: divmod(architecture, 10))
    return kernels


def launch_attention(dtype, width, layer):
    from lit_rlhf.kernels.triton_attention import attend

    new = tuple(torch.zeros(16, heads, 1, width, dtype=dtype) for heads in (12, 2, 2))
    table = PageTable(torch.zeros(5, 16, dtype=torch.long), torch.zeros(16, 80, dtype=torch.long), 16, 32)
    attend(new, list(torch.zeros(2, 2, 64, width, dtype=dtype)), table, layer)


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
    launch_attention(dtype, width, layer)
    assert len(compiled) == 3 and all(kernel.asm["cubin"] for kernel in compiled)
    assert max(kernel.metadata.shared for kernel in compiled) < 99 * 1024  # A consumer GPU has this much.
    assert all(("mma" in kernel.asm["ptx"]) == (dtype == torch.bfloat16) for kernel in compiled[:2])


@pytest.mark.lengthy
def test_the_draw_compiles_for_sm_90(compiled):
    from lit_rlhf.kernels.triton_draw import draw

    for sampling in (Sampling(), Sampling(top_k=50, top_p=0.9)):
        draw(torch.zeros(2, 151936), torch.zeros(2), sampling)
    assert len(compiled) == 2 and all(kernel.asm["cubin"] for kernel in compiled)


def spilled_bytes(kernel, folder):
    """Return how much of a thread's state does not fit its registers."""
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "dtype", "soft_cap"),
    [
        (75, torch.float16, None),
        (80, torch.float32, None),
        (89, torch.bfloat16, 30.0),
        (90, torch.bfloat16, None),
        (120, torch.bfloat16, None),
    ],
)
def test_the_head_compiles_with_wide_loads_and_int64_offsets(compiled, tmp_path, dtype, soft_cap):
    from lit_rlhf.kernels.triton_head import Softmax, statistics, to_gradient_

    logits = torch.zeros(2, 151936, dtype=dtype)
    targets = torch.zeros(2, dtype=torch.long)
    softmax = Softmax(*torch.zeros(4, 2))
    statistics(logits, targets, (1.0, soft_cap, 0.7), softmax)
    to_gradient_(logits, 0, targets, (1.0, soft_cap, 0.7), softmax, *torch.zeros(2, 2))
    assert len(compiled) == 2
    for kernel in compiled:
        assert spilled_bytes(kernel, tmp_path) == 0
        assert "ld.global.v4" in kernel.asm["ptx"]
        assert re.search(r"tt.addptr %logits, \S+ : !tt.ptr<\w+>, i64", kernel.asm["ttir"])


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "dtype"), [(75, torch.float16), (89, torch.float32)])
def test_attention_without_tensor_cores_fits_the_registers_and_a_t4s_shared_memory(compiled, tmp_path, dtype):
    launch_attention(dtype, 128, LayerSettings(0.1, None, None))
    assert not any("mma" in kernel.asm["ptx"] for kernel in compiled)
    assert [spilled_bytes(kernel, tmp_path) for kernel in compiled] == [0, 0, 0]
    assert max(kernel.metadata.shared for kernel in compiled) < 64 * 1024

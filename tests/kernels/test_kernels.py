"""Compares each CPU kernel with torch in fp64, at each vector width, on sizes that fit no vector or block."""

import platform

import pytest
import torch
import torch.nn.functional as F

from lit_rlhf import Experience
from lit_rlhf.kernels import build, ops
from lit_rlhf.kernels.ops import GELU, RMSNorm
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.parts import LayerSettings
from tests.kernels.paged import assert_attends_like_sdpa

COMPILER_FLAGS = [pytest.param("", id="native")]
if platform.machine() == "x86_64":
    COMPILER_FLAGS.append(pytest.param("-mno-avx512f", id="up to AVX2", marks=pytest.mark.slow))
    COMPILER_FLAGS.append(pytest.param("-mno-avx", id="SSE", marks=pytest.mark.slow))


@pytest.fixture(scope="module", params=COMPILER_FLAGS)
def library(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CXX", f"g++ {request.param}")
        return build.library.__wrapped__()


@pytest.fixture(autouse=True)
def on_three_threads(kernels, library, monkeypatch):
    monkeypatch.setattr(build, "library", lambda: library)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.manual_seed(0)


def assert_close(actual, exact):
    for one, other in zip(actual, exact, strict=True):
        torch.testing.assert_close(one, other.float())


def with_gradients(function, tensors, dtype):
    """Return the function's output, followed by its gradient for each of the tensors."""
    inputs = [tensor.detach().to(dtype).requires_grad_() for tensor in tensors]
    output = function(*inputs)
    d_output = torch.arange(output.numel()).cos().view_as(output).to(dtype)
    return [output, *torch.autograd.grad(output, inputs, d_output)]


@pytest.mark.parametrize("rows", [1, 7, 16, 17, 45, 70])
def test_linear_is_exact_and_a_row_does_not_depend_on_the_others(rows):
    for inputs, outputs, bias in [(3, 8, None), (37, 53, torch.randn(53)), (128, 96, None)]:
        x = torch.randn(inputs, 1, rows).permute(2, 1, 0)
        weight = torch.randn(outputs, inputs) / 8
        actual = ops.linear(x, weight, bias)
        exact = F.linear(x.double(), weight.double())
        if bias is not None:
            exact += bias.double()
        assert_close([actual], [exact])
        assert torch.equal(actual[-1:], ops.linear(x[-1:], weight, bias))


@pytest.mark.parametrize("shape", [(1, 1), (16, 48), (37, 53)])
def test_transpose(shape):
    matrix = torch.randn(shape)
    assert torch.equal(ops.transpose(matrix), matrix.T) and torch.equal(ops.transpose(matrix.T), matrix)


def test_linear_refuses_what_it_would_misread():
    for inputs in (torch.zeros(2, 5), torch.zeros(2, 8).half()):
        with pytest.raises(ValueError, match="8 fp32 inputs"):
            ops.linear(inputs, torch.zeros(8, 8), None)


@pytest.mark.parametrize("shape", [(1, 5), (3, 2, 37), (700, 64)])
def test_rms_norm(shape):
    tensors = (torch.randn(shape) * 3, torch.randn(shape[-1]))
    actual = with_gradients(lambda x, w: RMSNorm.apply(x, w, 0.01), tensors, torch.float32)
    assert_close(actual, with_gradients(lambda x, w: F.rms_norm(x, w.shape, w, 0.01), tensors, torch.float64))


def test_gelu():
    inputs = [torch.cat([torch.linspace(-12, 12, 40001), torch.tensor([-1e4, -0.0, 1e4])]).view(4, -1).T]
    exact = with_gradients(lambda x: F.gelu(x, approximate="tanh").contiguous(), inputs, torch.float64)
    assert_close(with_gradients(GELU.apply, inputs, torch.float32), exact)


def packed_tokens(shapes):
    """Return the group, the member and the position of each token of a packed row. A prompt's member is -1."""
    tokens = []
    for group, (prompt, lengths) in enumerate(shapes):
        tokens += [(group, -1, position) for position in range(prompt)]
        for member, length in enumerate(lengths):
            tokens += [(group, member, position) for position in range(prompt, prompt + length - 1)]
    return tokens


def attention(query, key, value, visible, scale):
    """Attend with queries (heads, queries, D) over keys and values (key heads, keys, D)."""
    key, value = (x.repeat_interleave(len(query) // len(x), dim=0) for x in (key, value))
    scores = query @ key.mT * scale
    return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value


@pytest.mark.parametrize("window", [None, 1, 40, 150])
@pytest.mark.parametrize(("heads", "key_heads", "width"), [(3, 3, 8), (6, 2, 64), (5, 1, 42)])
def test_packed_attention_is_that_of_a_dense_mask(heads, key_heads, width, window):
    shapes = [(201, [70, 1, 2, 110]), (1, [4, 34]), (32, [1])]
    batch = Experience.from_ids([[0] * n for n, _ in shapes], [[[0] * n for n in group] for _, group in shapes])
    packing = Packing(batch, torch.device("cpu"))
    tokens = packed_tokens(shapes)
    group, member, position = torch.tensor(tokens).T
    behind = position[:, None] - position
    visible = (group[:, None] == group) & ((member[:, None] == member) | (member < 0))
    visible &= (behind >= 0) & (behind < (window or 999))
    tensors = [torch.randn(1, len(tokens), count, width).transpose(1, 2) for count in (heads, key_heads, key_heads)]
    layer = LayerSettings(width**-0.5, window, None)

    def dense(query, key, value):
        return attention(query[0], key[0], value[0], visible, layer.scale).transpose(0, 1)[None].contiguous()

    actual = with_gradients(lambda *x: packing.attend(*x, layer), tensors, torch.float32)
    assert "by_blocks" not in vars(packing)
    assert_close(actual, with_gradients(dense, tensors, torch.float64))
    again = with_gradients(lambda *x: packing.attend(*x, layer), tensors, torch.float32)
    assert all(map(torch.equal, actual, again))


@pytest.mark.parametrize(("window", "cap"), [(None, None), (20, None), (None, 1.5)])
@pytest.mark.parametrize(("heads", "key_heads", "width"), [(2, 2, 8), (9, 3, 64), (5, 1, 42)])
def test_one_new_token_attends_to_its_prompt_and_its_own_past(heads, key_heads, width, window, cap):
    assert_attends_like_sdpa(ops.attend, torch.float32, heads, key_heads, width, window, cap, tolerance=1e-5)


@pytest.mark.parametrize(("window", "chunked", "sinks"), [(None, False, True), (20, False, True), (24, True, False)])
def test_one_new_token_attends_with_sinks_and_within_its_chunk(window, chunked, sinks):
    options = {"tolerance": 1e-5, "chunked": chunked, "has_sinks": sinks}
    assert_attends_like_sdpa(ops.attend, torch.float32, 9, 3, 64, window, None, **options)


@pytest.mark.parametrize("size", [1, 31, 50257])
def test_softmax_statistics_and_their_gradient(size):
    logits = torch.randn(5, size) * torch.tensor([[0.1], [1], [4], [10], [50]]) - 100
    targets = torch.arange(5) % size
    exact = logits.double().requires_grad_()
    logprobs = exact.log_softmax(-1)
    expected = torch.stack([logprobs[range(5), targets], -(logprobs.exp() * logprobs).sum(-1)])
    actual = torch.empty(2, 5)
    d_outputs = torch.randn(2, 5)
    ops.statistics(logits, targets, *actual)
    ops.statistics_backward_(logits, targets, *d_outputs)
    assert_close([actual, logits], [expected, *torch.autograd.grad(expected, exact, d_outputs.double())])


def test_impossible_tokens_count_for_nothing_and_nan_is_not_hidden():
    logits = torch.tensor([[0.5, 0, 0.5], [0.5, torch.nan, 0.5], [0.5, torch.inf, 0]]).log()
    actual = torch.empty(2, 3)
    ops.statistics(logits, torch.zeros(3, dtype=torch.long), *actual)
    assert actual[:, 0].tolist() == pytest.approx([-0.693147, 0.693147]) and actual[:, 1:].isnan().all()
    tokens, logprobs = ops.draw(logits, torch.full((3,), 0.5), 1.0)
    assert tokens[0] == 2 and ((tokens >= 0) & (tokens < 3)).all() and logprobs[1:].isnan().all()
    with pytest.raises(IndexError, match="vocabulary of 3"):
        ops.statistics(logits, torch.tensor([0, 3, 0]), *actual)


def test_a_draw_lies_where_the_exact_cdf_puts_it():
    logits = torch.randn(5003) * 3
    uniforms = torch.cat([torch.rand(500), torch.tensor([0, 1 - 2**-24])])
    logits[:300] = logits[-300:] = logits[1000:2000] = -torch.inf
    tokens, logprobs = ops.draw(logits.expand(502, -1), uniforms, 1.25)
    exact = (logits.double() * 1.25).log_softmax(-1)
    above = exact.exp().cumsum(0)[tokens]
    assert ((above - exact[tokens].exp() - 1e-6 <= uniforms) & (uniforms <= above + 1e-6)).all()
    assert logprobs.isfinite().all()
    assert_close([logprobs], [exact[tokens]])

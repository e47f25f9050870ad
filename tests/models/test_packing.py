"""Attention over long runs of a packed row, which is computed in tiles."""

from unittest.mock import Mock

import pytest
import torch
from torch._subclasses import FakeTensorMode

from lit_rlhf import Experience
from lit_rlhf.models import packing as packing_module
from lit_rlhf.models.packing import Block, Packing
from lit_rlhf.models.parts import LayerSettings
from tests.memory.counting import TensorBytes

CPU = torch.device("cpu")

LAYERS = {
    "plain": LayerSettings(0.3, None, None),
    "window": LayerSettings(0.3, 6, None),
    "chunks": LayerSettings(0.3, 6, None, chunked=True),
    "soft cap": LayerSettings(0.3, None, 1.5),
    "sinks": LayerSettings(0.3, None, None, sinks=torch.linspace(-1, 2, 4)),
    "sinks and window": LayerSettings(0.3, 7, None, sinks=torch.linspace(-1, 2, 4)),
}


def plain_attention(query, key, value, layer, both_ways=()):
    """Attend with one query at a time. Tensors are (tokens, heads, D), and the queries belong to the last keys."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    prefix = len(key) - len(query)
    outputs = []
    for index, one in enumerate(query):
        position = prefix + index
        stop = max([position + 1] + [prefix + span.stop for span in both_ways if index in span])
        visible = list(range(stop))
        if layer.chunked:
            visible = [other for other in visible if other // layer.window >= position // layer.window]
        elif layer.window:
            visible = [other for other in visible if position - other < layer.window]
        scores = torch.einsum("hd,shd->hs", one, key[visible]) * layer.scale
        if layer.soft_cap:
            scores = (scores / layer.soft_cap).tanh() * layer.soft_cap
        if layer.sinks is not None:
            scores = torch.cat([scores, layer.sinks[:, None]], 1)
        outputs.append(torch.einsum("hs,shd->hd", scores.softmax(1)[:, : len(visible)], value[visible]))
    return torch.stack(outputs)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    ("prefix", "both_ways", "value_width"), [(0, (), 4), (9, (), 8), (3, (range(3, 11), range(15, 17)), 8)]
)
def test_tiles_give_the_values_and_gradients_of_plain_attention(monkeypatch, kind, prefix, both_ways, value_width):
    monkeypatch.setattr(packing_module, "_MAX_SCORES", 1)
    monkeypatch.setattr(packing_module, "_MIN_TILE_QUERIES", 5)
    tiles = Mock(side_effect=packing_module._attend_to_tile)
    monkeypatch.setattr(packing_module, "_attend_to_tile", tiles)
    torch.manual_seed(0)
    runs = 2
    length = 23
    shapes = [(length, 4, 8), (prefix + length, 2, 8), (prefix + length, 2, value_width)]
    inputs = [torch.randn(runs, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    leaves = list(inputs)
    layer = LAYERS[kind]
    if layer.sinks is not None:
        layer = layer._replace(sinks=layer.sinks.double().requires_grad_())
        leaves.append(layer.sinks)

    expected = torch.cat([plain_attention(*run, layer, both_ways) for run in zip(*inputs, strict=True)])
    actual = Block(runs, length, prefix).attend(*(x.flatten(0, 1) for x in inputs), layer, both_ways)
    assert tiles.call_count == (3 if both_ways else 5)
    with torch.no_grad():
        assert torch.equal(
            actual, Block(runs, length, prefix).attend(*(x.flatten(0, 1) for x in inputs), layer, both_ways)
        )
    d_output = torch.randn_like(expected)
    for found, wanted in zip(
        (actual, *torch.autograd.grad(actual, leaves, d_output)),
        (expected, *torch.autograd.grad(expected, leaves, d_output)),
        strict=True,
    ):
        torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5)  # A soft cap is computed in fp32.


LONG = 32_000
SMALL_PEAK = 8 * 4 * 2**24  # These are eight tiles in fp32. A number for each pair of tokens would take 61.


def long_inputs(layer, tokens, value_width=8):
    """Return a query, key and value with one head each, and the layer. Call it under `FakeTensorMode`."""
    if layer.sinks is not None:
        layer = layer._replace(sinks=torch.zeros(1))
    if layer.window:
        layer = layer._replace(window=4096)
    return *(torch.empty(1, 1, tokens, width, requires_grad=True) for width in (8, 8, value_width)), layer


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("kind", ["plain", "soft cap"])
def test_training_on_long_completions_keeps_no_mask_or_scores_for_backward(kind):
    packing = Packing(Experience.from_ids([[1] * 100], [[[2] * 2, [2] * LONG]]), CPU)
    with FakeTensorMode(allow_non_fake_inputs=True), TensorBytes() as memory:
        output = packing.attend(*long_inputs(LAYERS[kind], packing.ids.shape[1]))
        output.sum().backward()
    assert memory.peak < SMALL_PEAK

"""Attention in tiles, and replies through the variable-length kernel, on the simulated GPU."""

import copy

import pytest
import torch
from torch.nn.attention import varlen as torch_varlen

from lit_rlhf.models import packing, varlen
from tests.cuda.simulated import cuda
from tests.cuda.simulated.device import DEVICE, NAME
from tests.generation.common import REQUESTS, assert_same_episodes, make_engine, model_and_episodes, run_episodes
from tests.models.test_packing import LAYERS, plain_attention
from tests.models.test_varlen import stand_in

cuda.install()


@pytest.mark.parametrize("kind", ["chunks", "soft cap"])
def test_tiles_are_recomputed_under_autocast(monkeypatch, kind):
    monkeypatch.setattr(packing, "_MAX_SCORES", 1)
    monkeypatch.setattr(packing, "_MIN_TILE_QUERIES", 4)
    torch.manual_seed(0)
    on_host = [torch.randn(*shape, 8).half().float().requires_grad_() for shape in ((20, 4), (25, 2), (25, 2))]
    on_device = [tensor.detach().to(DEVICE, torch.float16).requires_grad_() for tensor in on_host]
    expected = plain_attention(*on_host, LAYERS[kind])
    with torch.autocast(NAME, torch.float16):
        actual = packing.Block(runs=1, length=20, prefix=5).attend(*on_device, LAYERS[kind])
    found = (actual, *torch.autograd.grad(actual.sum(), on_device))
    for one, other in zip(found, (expected, *torch.autograd.grad(expected.sum(), on_host)), strict=True):
        torch.testing.assert_close(one.cpu().float(), other, atol=0.01, rtol=0.01)


def test_replies_reach_the_variable_length_kernel_with_every_tensor_on_the_device(monkeypatch):
    def kernel(*arguments, **options):
        assert {value.device for value in arguments if torch.is_tensor(value)} == {DEVICE}
        on_host = [value.cpu() if torch.is_tensor(value) else value for value in arguments]
        return stand_in(*on_host, **options).to(DEVICE)

    model = model_and_episodes("mistral")[0]
    requests = REQUESTS[2:3]
    expected = run_episodes(make_engine(model), requests)
    assert any(episode.chosen for episode in expected)
    monkeypatch.setattr(torch_varlen, "varlen_attn", kernel)
    monkeypatch.setattr(varlen, "DTYPES", [torch.float32])
    monkeypatch.setattr(varlen, "VERIFIED_DEVICES", {DEVICE})
    monkeypatch.setattr(packing.Block, "attend", None)
    assert_same_episodes(run_episodes(make_engine(copy.deepcopy(model).to(DEVICE)), requests), expected)

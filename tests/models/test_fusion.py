"""Fused modules stand in for stock ones during a fast pass, and at no other time."""

import pytest
import torch

from lit_rlhf.models.attention import fast_view
from lit_rlhf.models.policy import Policy
from tests.algorithms.common import assert_same_tensors
from tests.models.common import awkward_batch, eager, gradients, row_by_row_logprobs, verified
from tests.tiny import make_model


@pytest.mark.parametrize(("family", "count"), [("gpt2", 2), ("llama", 5), ("qwen3", 9), ("gemma2", 0), ("gpt_neox", 0)])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_only_the_same_formula_is_fused_and_the_model_is_left_as_it_was(family, count, checkpointing):
    model = make_model(family)
    for name, parameter in model.named_parameters():
        if "norm" in name:  # a new norm's weights are all 1, which would hide one that is left out
            parameter.data += torch.arange(len(parameter)).sin() / 3
    stock = eager(model)
    policy = verified(Policy(model, gradient_checkpointing=checkpointing))
    assert policy.fast
    pairs = zip(model.modules(), fast_view(model).modules(), strict=True)
    assert sum(type(module) is not type(fused) for module, fused in pairs) == count

    batch = awkward_batch()
    actual = policy(batch).logprobs
    expected = row_by_row_logprobs(stock, batch)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)
    assert_same_tensors(gradients(actual.sum(), model), gradients(expected.sum(), stock))
    assert not any("forward" in vars(module) for module in model.modules())
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))


def test_a_users_own_forward_and_hooks_still_run():
    policy = verified(Policy(make_model()))
    layer = policy.model.model.layers[0]
    calls = []

    def users_forward(hidden):
        calls.append("forward")
        return hidden

    layer.input_layernorm.forward = users_forward
    layer.post_attention_layernorm.register_forward_hook(lambda *_: calls.append("hook"))
    policy(awkward_batch())
    assert calls == ["forward", "hook"]
    assert layer.input_layernorm.forward is users_forward

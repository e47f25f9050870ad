"""Fused modules stand in for stock ones during a fast pass, and at no other time."""

import pytest
import torch

from lit_rlhf.models.attention import fast_view
from lit_rlhf.models.policy import Policy
from tests.algorithms.common import assert_same_tensors
from tests.models.common import awkward_batch, eager, gradients, proven, row_by_row
from tests.tiny import make_model


@pytest.mark.parametrize(("family", "count"), [("gpt2", 2), ("llama", 5), ("qwen3", 9), ("gemma2", 0), ("gpt_neox", 0)])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_only_the_same_formula_is_fused_and_the_model_is_left_as_it_was(family, count, checkpointing):
    model, batch = make_model(family), awkward_batch()
    for name, parameter in model.named_parameters():
        if "norm" in name:  # a new one is all 1, which would hide it
            parameter.data += torch.arange(len(parameter)).sin() / 3
    stock, policy = eager(model), proven(Policy(model, gradient_checkpointing=checkpointing))
    pairs = zip(model.modules(), fast_view(model).modules(), strict=True)
    assert policy.fast and sum(type(module) is not type(fused) for module, fused in pairs) == count
    found, expected = policy(batch).logprobs, row_by_row(stock, batch).log_softmax(-1)[range(len(batch.ids)), batch.ids]
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-5)
    assert_same_tensors(gradients(found.sum(), model), gradients(expected.sum(), stock))
    assert not any("forward" in vars(module) for module in model.modules())
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))


def test_a_users_own_forward_and_hooks_still_run():
    policy, seen = proven(Policy(make_model())), []
    layer = policy.model.model.layers[0]
    own = layer.input_layernorm.forward = lambda hidden: seen.append("forward") or hidden
    layer.post_attention_layernorm.register_forward_hook(lambda *_: seen.append("hook"))
    policy(awkward_batch())
    assert seen == ["forward", "hook"] and layer.input_layernorm.forward is own

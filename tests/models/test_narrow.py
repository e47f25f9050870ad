"""Frozen weights in 16 bits change nothing but memory."""

import pytest
import torch

from lit_rlhf import LoRA
from tests.runs import fit, make_module, sgd


@pytest.mark.parametrize("lora", [None, LoRA(r=2)], ids=["reference", "base"])
def test_the_run_is_that_of_fp32_frozen_weights(base, lora):
    narrow, wide = (
        make_module(policy=base, lora=lora, optimizer=sgd, model_kwargs=given) for given in ({}, {"dtype": "float32"})
    )
    runs = [fit(module, max_epochs=2, precision="bf16-mixed") for module in (narrow, wide)]
    frozen = [(module.policy if lora else module.reference).model for module in (narrow, wide)]
    assert [model.model.layers[0].mlp.up_proj.weight.dtype for model in frozen] == [torch.bfloat16, torch.float32]
    assert narrow.sampler.loop is None and runs[0].metrics[0]["kl/reference"] == runs[1].metrics[0]["kl/reference"]
    torch.testing.assert_close(runs[0].gradients, runs[1].gradients, rtol=0, atol=0)
    found, expected = (model(torch.tensor([[3, 4, 5]])).logits for model in frozen)  # a user's call, outside autocast
    torch.testing.assert_close(found, expected, rtol=0, atol=0.01)


def test_a_base_that_the_user_passed_in_is_left_as_it_is():
    fit(module := make_module(lora=LoRA(r=2)), precision="bf16-mixed")
    assert {parameter.dtype for parameter in module.parameters()} == {torch.float32}

"""Frozen weights in 16 bits change nothing but memory."""

import pytest
import torch

from lit_rlhf import LoRA
from tests.runs import fit, make_module, sgd


def frozen_model(module):
    """Return the model that holds the frozen weights: the base under LoRA, and otherwise the reference."""
    if module.networks.lora:
        return module.policy.model
    return module.reference.model


@pytest.mark.parametrize("lora", [None, LoRA(r=2)], ids=["reference", "base"])
def test_the_run_is_that_of_fp32_frozen_weights(base, lora):
    in_16_bits = make_module(policy=base, lora=lora, optimizer=sgd, model_kwargs={})
    in_fp32 = make_module(policy=base, lora=lora, optimizer=sgd, model_kwargs={"dtype": "float32"})
    run = fit(in_16_bits, max_epochs=2, precision="bf16-mixed")
    fp32_run = fit(in_fp32, max_epochs=2, precision="bf16-mixed")
    assert frozen_model(in_16_bits).model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    assert frozen_model(in_fp32).model.layers[0].mlp.up_proj.weight.dtype == torch.float32
    assert in_16_bits.sampler.loop is None
    assert run.metrics[0]["kl/reference"] == fp32_run.metrics[0]["kl/reference"]
    torch.testing.assert_close(run.gradients, fp32_run.gradients, rtol=0, atol=0)

    ids = torch.tensor([[3, 4, 5]])  # a user may call the model outside autocast
    actual = frozen_model(in_16_bits)(ids).logits
    torch.testing.assert_close(actual, frozen_model(in_fp32)(ids).logits, rtol=0, atol=0.01)


def test_a_base_that_the_user_passed_in_is_left_as_it_is():
    module = make_module(lora=LoRA(r=2))
    fit(module, precision="bf16-mixed")
    assert {parameter.dtype for parameter in module.parameters()} == {torch.float32}

"""The switches on peft's layers."""

import peft
import torch
from torch import nn

from lit_rlhf._patches.peft import adapter_switches, is_adapter_layer, making_fp32_adapters


def test_the_switches_do_what_pefts_own_do_but_leave_requires_grad():
    config = peft.LoraConfig(r=2, target_modules=["0"], modules_to_save=["1"])
    model = peft.get_peft_model(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), config)
    inputs = torch.ones(3)
    model.add_adapter("other", config)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    with model.disable_adapter():
        bare = model(inputs)
    model.set_adapter("other")
    other = model(inputs)
    model.set_adapter("default")
    default = model(inputs)
    trains = [parameter.requires_grad for parameter in model.parameters()]
    assert len({tuple(output.tolist()) for output in (bare, other, default)}) == 3

    layers = list(filter(is_adapter_layer, model.modules()))
    assert layers == list(model.get_base_model())
    for name, enabled, expected in [("default", False, bare), ("other", True, other), ("default", True, default)]:
        for layer in layers:
            vars(layer).update(adapter_switches(name, enabled=enabled))
        assert torch.equal(model(inputs), expected)
        assert [parameter.requires_grad for parameter in model.parameters()] == trains


def test_an_adapter_on_a_16_bit_base_is_rounded_unless_we_prevent_it():
    def adapter_dtypes():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).bfloat16()
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["0"], target_parameters=["1.weight"]), model)
        return [weight.dtype for name, weight in model.named_parameters() if "lora_" in name]

    with making_fp32_adapters():
        assert adapter_dtypes() == [torch.float32] * 4
    assert adapter_dtypes() == [torch.bfloat16] * 4

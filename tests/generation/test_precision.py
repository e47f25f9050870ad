"""Sampling in 16 bits stays as close to the learner as its rounding allows, and is verified in 16 bits."""

import lightning as L
import pytest
import torch

from lit_rlhf import LoRA, Sampling
from lit_rlhf.distributed.strategy import replicate
from lit_rlhf.generation.builtin import _rounded_without_bias, for_decoding
from lit_rlhf.generation.fallback import LOOPS
from lit_rlhf.generation.layouts import Decode
from lit_rlhf.models import lora
from lit_rlhf.models.layers import cast_frozen_to_16_bits
from lit_rlhf.models.packing import Packing
from tests.generation.common import (
    assert_same_episodes,
    sample,
    with_large_scores,
)
from tests.runs import fit, make_module
from tests.tiny import make_model


def test_large_attention_scores_leave_the_sampler_close_to_the_learner():
    module = make_module(policy=with_large_scores(), sampling=Sampling(max_new_tokens=24))
    gap = fit(module, precision="bf16-mixed").metrics[0]["policy/sampler_gap"]
    assert module.sampler.loop is None and gap < 0.03


def test_large_attention_scores_leave_a_merged_adapter_close_to_the_learner():
    class Trained(L.Callback):
        def on_train_epoch_end(self, trainer, module):
            for name, parameter in module.named_parameters():
                if "lora_B" in name:
                    parameter.data.copy_(torch.arange(parameter.numel()).sin().view_as(parameter) / 50)

    module = make_module(policy=with_large_scores(), sampling=Sampling(max_new_tokens=24), lora=LoRA(r=2))
    metrics = fit(module, max_epochs=2, callbacks=[Trained()], precision="bf16-mixed").metrics[1]
    assert module.sampler.loop is None and metrics["kl/reference"] > 1e-4 and metrics["policy/sampler_gap"] < 0.03


def test_the_start_up_check_refuses_decode_attention_that_rounds_its_scores(monkeypatch, caplog):
    exact = Decode._group_matmul

    def rounding(self, rows, shared):
        return exact(self, rows, shared).to(self._cache.layers[0][0].dtype).to(rows.dtype)

    monkeypatch.setattr(Decode, "_group_matmul", rounding)
    module = make_module()  # This model's own scores are too small to show the error.
    fit(module, precision="bf16-mixed")
    assert module.policy.fast and module.sampler.loop is not None
    assert "in mixed precision, its decode attention is off" in caplog.text


def test_the_start_up_check_refuses_a_packed_pass_that_is_only_wrong_in_16_bits(monkeypatch):
    attend = Packing.attend

    def wrong_in_16_bits(self, query, *arguments):
        output = attend(self, query, *arguments)
        if query.itemsize == 2:
            return -output
        return output

    monkeypatch.setattr(Packing, "attend", wrong_in_16_bits)
    modules = [make_module(), make_module()]
    fit(modules[0])
    fit(modules[1], precision="bf16-mixed")
    assert [module.policy.fast for module in modules] == [True, False]


@pytest.mark.parametrize("adapter", [lora.TRAINED, None])
@pytest.mark.parametrize("family", ["gpt2", "qwen2"])
def test_an_adapter_is_merged_for_decoding_and_the_base_stays_as_it_is(family, adapter):
    model = make_model(family, vocab_size=16).eval()
    calls = []
    lora.add_adapter(model, LoRA(r=2))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.copy_(torch.arange(parameter.numel()).sin().view_as(parameter) / 50)
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    with torch.no_grad():
        view = lora.with_adapter(model, adapter)
        expected = sample(view, LOOPS[-1])
        for name, layer in model.named_modules():
            if "lora_" in name:
                layer.register_forward_hook(lambda *_: calls.append(1))
        assert_same_episodes(sample(for_decoding(view)), expected)
    assert not calls
    torch.testing.assert_close(dict(model.named_parameters()), before, rtol=0, atol=0)


def test_a_model_that_was_gathered_in_16_bits_is_merged_in_them():
    model = make_model(vocab_size=16).eval()
    lora.add_adapter(model, LoRA(r=2))
    cast_frozen_to_16_bits(model, torch.bfloat16)
    merged = for_decoding(replicate(model, dtype=torch.bfloat16))
    assert {parameter.dtype for parameter in merged.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_update_too_small_for_16_bits_survives_the_merge_on_average(dtype):
    weight = (0.02 + torch.rand(500, 400, generator=torch.Generator().manual_seed(0)) / 100).to(dtype)
    weight[::2] *= -1
    update = 0.002 * torch.finfo(dtype).eps
    assert torch.equal((weight.float() + update).to(dtype), weight)
    assert torch.equal(_rounded_without_bias(weight.float(), dtype), weight)
    kept = _rounded_without_bias(weight.float() + update, dtype).float() - weight
    assert [float(kept[sign::2].mean()) for sign in (0, 1)] == pytest.approx([update] * 2, rel=0.1)

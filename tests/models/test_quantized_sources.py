"""Models that come quantised. The FP8 and MXFP4 repositories are stand-ins that are built from the formats."""

import json
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file

from lit_rlhf import LoRA, UsageError
from lit_rlhf.checkpoints.export import export_checkpoint
from tests.checkpoints.common import logits
from tests.families import load_as_named, save_family
from tests.models.common import row_by_row_logprobs
from tests.processes.jobs import SaveEachStep
from tests.runs import fit, make_module
from tests.tiny import LETTERS, make_tokenizer, save_model

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def declare(folder, weights, **quantization):
    """Write these weights into a model's folder, and declare their quantisation in its config."""
    config = json.loads(Path(folder, "config.json").read_text())
    Path(folder, "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    save_file(weights, Path(folder, "model.safetensors"), metadata={"format": "pt"})


def fp8_source(folder):
    """Save a model in FP8, and return the values that its quantised weights stand for."""
    save_model(folder, "qwen3", tokenizer=make_tokenizer(LETTERS))
    weights = load_file(folder / "model.safetensors")
    values = {}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scales = 2 ** torch.randint(-9, -6, [size // 16 for size in weights[name].shape]).float()
        scale_of_each_value = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        weights[name] = (weights[name] / scale_of_each_value).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = scales
        values[name] = weights[name].float() * scale_of_each_value
    declare(folder, weights, quant_method="fp8", activation_scheme="dynamic", weight_block_size=[16, 16])
    return values


def mxfp4_source(folder):
    """Save a model in MXFP4, and return the values that its quantised weights stand for."""
    save_family(folder, "gpt_oss", hidden_size=32, intermediate_size=64)
    weights = load_file(folder / "model.safetensors")
    values = {}
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-6, -4, (experts, outputs, inputs // 32))
        weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        weights[f"{name}_scales"] = (exponents + 127).byte()
        values[name] = (FP4[codes] * 2.0 ** exponents[..., None]).flatten(2).mT
    declare(folder, weights, quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"])
    return values


@pytest.mark.parametrize("lora", [None, LoRA(r=2)], ids=["full", "lora"])
@pytest.mark.parametrize("source", [fp8_source, mxfp4_source])
def test_it_trains_from_the_values_that_it_stands_for_and_exports_as_floats(source, lora, tmp_path):
    torch.manual_seed(0)
    values = source(tmp_path / "base")
    module = make_module(policy=str(tmp_path / "base"), lora=lora)
    module.configure_model()
    loaded = {name.replace(".base_layer", ""): p for name, p in module.policy.model.named_parameters()}
    torch.testing.assert_close({name: loaded[name].detach() for name in values}, values, rtol=0, atol=0)
    metrics = fit(module, callbacks=[SaveEachStep(tmp_path)]).metrics[0]
    assert module.policy.fast
    assert metrics["kl/reference"] == pytest.approx(0, abs=1e-5)
    module.export(tmp_path / "export")
    export_checkpoint(str(tmp_path / "end-1.ckpt"), str(tmp_path / "command"))
    for folder in (tmp_path / "export", tmp_path / "command"):
        assert "quantization_config" not in (folder / "config.json").read_text()
        torch.testing.assert_close(logits(load_as_named(folder)), logits(module.policy.model))


@pytest.mark.lengthy
def test_a_bitsandbytes_source_stays_as_it_is_under_an_adapter(tmp_path):
    floats = save_model(tmp_path / "floats", tokenizer=make_tokenizer(LETTERS), hidden_size=64, intermediate_size=64)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, device_map="cpu")
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = tmp_path / "base"
    load(floats, quantization_config=four_bits).save_pretrained(base)
    module = make_module(policy=str(base), tokenizer=floats, lora=LoRA(r=2))
    batch = fit(module, callbacks=[SaveEachStep(tmp_path)]).rounds[0]
    expected = row_by_row_logprobs(load(base).train(), batch)
    for actual in (batch.reference_logprobs, batch.sampler_logprobs):
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    resumed = make_module(policy=str(base), tokenizer=floats, lora=LoRA(r=2))
    assert len(fit(resumed, ckpt_path=tmp_path / "end-1.ckpt", max_epochs=2).rounds) == 1
    with pytest.raises(UsageError, match="export with `adapter`"):
        module.export(tmp_path / "merged")
    export_checkpoint(str(tmp_path / "end-1.ckpt"), str(tmp_path / "adapter"), adapter=True)
    loaded = PeftModel.from_pretrained(load(base), tmp_path / "adapter").train()
    torch.testing.assert_close(loaded(batch.ids[None]).logits, module.policy.model(batch.ids[None]).logits)


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "never-heard-of"])
def test_other_methods_are_refused_with_the_reason(method, tmp_path):
    save_model(tmp_path, tokenizer=make_tokenizer(LETTERS))
    declare(tmp_path, load_file(tmp_path / "model.safetensors"), quant_method=method, bits=4)
    with pytest.raises(UsageError, match=f"`policy`.* is quantised with {method}.*Start from"):
        fit(make_module(policy=str(tmp_path)))

"""Stand-ins for FP8 and MXFP4 repositories, written by hand from the formats."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from lit_rlhf import LoRA, UsageError
from tests.checkpoints.common import logits
from tests.families import load_as_named, save_family
from tests.runs import fit, make_module
from tests.tiny import LETTERS, make_tokenizer, save_model

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def declare(folder, weights, **quantization):
    config = json.loads(Path(folder, "config.json").read_text())
    Path(folder, "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    save_file(weights, Path(folder, "model.safetensors"), metadata={"format": "pt"})


def fp8_source(folder):
    save_model(folder, "qwen3", tokenizer=make_tokenizer(LETTERS))
    weights, meant = load_file(folder / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith("proj.weight")]:
        scales = 2 ** torch.randint(-9, -6, [size // 16 for size in weights[name].shape]).float()
        spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
        weights[name], weights[f"{name}_scale_inv"] = (weights[name] / spread).to(torch.float8_e4m3fn), scales
        meant[name] = weights[name].float() * spread
    declare(folder, weights, quant_method="fp8", activation_scheme="dynamic", weight_block_size=[16, 16])
    return meant


def mxfp4_source(folder):
    save_family(folder, "gpt_oss", hidden_size=32, intermediate_size=64)
    weights, meant = load_file(folder / "model.safetensors"), {}
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes, exponents = (
            torch.randint(16, (experts, outputs, inputs // 32, 32)),
            torch.randint(-6, -4, (experts, outputs, inputs // 32)),
        )
        weights[f"{name}_blocks"] = (codes[..., ::2] + 16 * codes[..., 1::2]).byte()
        weights[f"{name}_scales"] = (exponents + 127).byte()
        meant[name] = (FP4[codes] * 2.0 ** exponents[..., None]).flatten(2).mT
    declare(folder, weights, quant_method="mxfp4", modules_to_not_convert=["model.layers.*.self_attn", "lm_head"])
    return meant


@pytest.mark.parametrize("lora", [None, LoRA(r=2)], ids=["whole", "lora"])
@pytest.mark.parametrize("source", [fp8_source, mxfp4_source])
def test_it_trains_from_the_values_that_it_stands_for_and_exports_as_floats(source, lora, tmp_path):
    torch.manual_seed(0)
    meant = source(tmp_path / "base")
    module = make_module(policy=str(tmp_path / "base"), lora=lora)
    module.configure_model()
    loaded = {name.replace(".base_layer", ""): p for name, p in module.policy.model.named_parameters()}
    torch.testing.assert_close({name: loaded[name].detach() for name in meant}, meant, rtol=0, atol=0)
    metrics = fit(module).metrics[0]
    assert module.policy.fast and metrics["kl/reference"] == pytest.approx(0, abs=1e-5)
    module.export(tmp_path / "export")
    assert "quantization_config" not in (tmp_path / "export" / "config.json").read_text()
    torch.testing.assert_close(logits(load_as_named(tmp_path / "export")), logits(module.policy.model))


@pytest.mark.parametrize("method", ["gptq", "awq", "bitsandbytes", "never-heard-of"])
def test_other_methods_are_refused_with_the_reason(method, tmp_path):
    save_model(tmp_path, tokenizer=make_tokenizer(LETTERS))
    declare(tmp_path, load_file(tmp_path / "model.safetensors"), quant_method=method, bits=4)
    with pytest.raises(UsageError, match=f"`policy`.* is quantised with {method}.*Start from"):
        fit(make_module(policy=str(tmp_path)))

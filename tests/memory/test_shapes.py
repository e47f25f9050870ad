"""Compares the estimate of a model's activations with what autograd really keeps."""

import pytest
import torch

from lit_rlhf import Experience, LoRA
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.memory.shapes import ModelShape
from lit_rlhf.models.networks import Networks
from tests.families import FAMILIES, make_family, save_family
from tests.tiny import make_model, make_tokenizer, save_model

WIDE = {"hidden_size": 128, "num_attention_heads": 4, "vocab_size": 16}
GATED = WIDE | {"intermediate_size": 384, "num_key_value_heads": 2, "head_dim": 32}
MODELS = {
    "llama": lambda: make_model("llama", **GATED),
    "qwen3": lambda: make_model("qwen3", **GATED, use_sliding_window=False),
    "gpt2": lambda: make_model("gpt2", **WIDE),
    "qwen3_moe": lambda: make_family("qwen3_moe", **GATED, moe_intermediate_size=64, num_experts_per_tok=4),
    "qwen3_next": lambda: make_family(
        "qwen3_next",
        **GATED,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
    ),
}


def saved_bytes(policy, tokens):
    """Return the size of the storages that a pass through the trunk keeps for backward, without the weights."""
    weights = {weight.untyped_storage().data_ptr() for weight in policy.parameters()}
    saved = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        policy.hidden(Experience.from_ids([[3]], [[[index % 16 for index in range(tokens)]]]))
    return sum(storage.nbytes() for storage in saved.values())


@pytest.mark.parametrize("half_precision", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("lora", [None, LoRA(r=4)], ids=["full", "lora"])
@pytest.mark.parametrize("name", MODELS)
def test_the_bytes_per_token_are_close_to_what_backward_keeps(name, lora, half_precision):
    networks = Networks(MODELS[name](), make_tokenizer(), lora=lora)
    networks.load_policy()
    networks.verify_fast_paths(Ranks())
    with torch.autocast("cpu", enabled=half_precision):
        measured = (saved_bytes(networks.policy, 256) - saved_bytes(networks.policy, 128)) / 128
    estimate = ModelShape.of(networks.policy.model).activation_bytes(half_precision=half_precision, context=256)
    assert 0.85 < estimate / measured < 1.35


@pytest.mark.parametrize("options", [{}, {"lora": LoRA()}, {"lora": LoRA(), "quantization": "nf4"}], ids=str)
def test_a_model_without_weights_has_the_shape_of_the_loaded_one(tmp_path, options):
    networks = Networks(save_model(tmp_path), **options)
    networks.frozen_dtype = torch.bfloat16
    outline = networks.policy_outline(torch.bfloat16).policy.model
    networks.load_policy()
    assert all(parameter.is_meta for parameter in outline.parameters())
    assert ModelShape.of(outline, quantized="quantization" in options) == ModelShape.of(networks.policy.model)


def test_the_shape_with_lora_is_that_of_the_model_with_the_default_adapter(tmp_path):
    full, adapted = (
        Networks(save_model(tmp_path), lora=lora).policy_outline(torch.bfloat16) for lora in (None, LoRA())
    )
    assert ModelShape.of(full.policy.model).with_lora(mixed_precision=True) == ModelShape.of(adapted.policy.model)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_is_measured_without_its_weights(tmp_path, name):
    outline = Networks(save_family(tmp_path, name)).policy_outline(None)
    shape = ModelShape.of(outline.policy.model)
    assert shape.parameters == sum(parameter.numel() for parameter in make_family(name).parameters())
    assert shape.linear_features > 0 and (shape.cached_features > 0 or "recurrent" in FAMILIES[name].kinds)

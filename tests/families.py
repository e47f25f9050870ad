"""Tiny models of current families. Windows, chunks and Mamba's blocks are shorter than the tests' sequences."""

import json
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file

from tests.tiny import BOS, EOS, LETTERS, make_tokenizer


class Family(NamedTuple):
    title: str  # in docs/models.md
    kinds: str
    text: dict
    multimodal_config: dict | None = None  # The settings beside `text_config`, if the model is multimodal.


def _rope(**more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, **more}}


_TEXT = {
    **{"vocab_size": 16, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None, "initializer_range": 0.1},
    **{"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "max_position_embeddings": 256},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 12},
}
_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA = _LINEAR | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
_DELTA |= {"linear_key_head_dim": 12, "linear_value_head_dim": 4}
_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 12, "mamba_d_state": 4, "mamba_chunk_size": 4}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_SHARED = {**_EXPERTS, "shared_expert_intermediate_size": 8}
_LOCAL = {"num_local_experts": 5, "num_experts_per_tok": 2}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_MROPE = _rope(partial_rotary_factor=1.0, mrope_section=[2, 2, 2], mrope_interleaved=True)
_LLAMA4 = _LOCAL | {"intermediate_size_mlp": 8, "attention_chunk_size": 5, "no_rope_layers": [1, 0], "floor_scale": 4}
_PER_LAYER = {"vocab_size_per_layer_input": 16, "hidden_size_per_layer_input": 4, "final_logit_softcapping": 2.0}
_PER_LAYER |= _SLIDING | {"layer_types": 2 * _SLIDING["layer_types"], "num_hidden_layers": 4, "num_kv_shared_layers": 2}
_VIT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_SEES = {"vision_config": _VIT | {"image_size": 8}}
_QWEN_VIT = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "patch_size": 4}
_QWEN_VIT |= {"out_hidden_size": 24, "num_position_embeddings": 4}
_QWEN_SEES = {"vision_config": _QWEN_VIT}
_LLAMA4_VIT = {"image_size": 8, "vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}

FAMILIES = {
    "gemma3": Family("Gemma 3", "multimodal", _SLIDING, _SEES | {"mm_tokens_per_image": 1}),
    "gemma3n_text": Family("Gemma 3n, text", "dense", _PER_LAYER | {"laurel_rank": 2}),
    "gemma4": Family(
        "Gemma 4",
        "multimodal, experts",
        _PER_LAYER
        | _EXPERTS
        | {"pad_token_id": 2, "global_head_dim": 16, "enable_moe_block": True, "top_k_experts": 2},
        {"vision_config": _VIT | {"num_key_value_heads": 2, "head_dim": 4, "position_embedding_size": 4}},
    ),
    "mistral3": Family(
        "Mistral 3",
        "multimodal",
        {"model_type": "mistral", "sliding_window": None},
        {"vision_config": _SEES["vision_config"] | {"model_type": "pixtral", "head_dim": 4}},
    ),
    "qwen3_vl": Family(
        "Qwen3-VL", "multimodal", _MROPE, {"vision_config": _QWEN_VIT | {"deepstack_visual_indexes": [0]}}
    ),
    "qwen3_5": Family("Qwen3.5", "multimodal, hybrid", _DELTA | _MROPE, _QWEN_SEES),
    "qwen3_5_moe": Family("Qwen3.5 MoE", "multimodal, hybrid, experts", _DELTA | _MROPE | _SHARED, _QWEN_SEES),
    "qwen3_next": Family("Qwen3-Next", "hybrid, experts", _DELTA | _SHARED | {"head_dim": 16}),
    "lfm2": Family("LFM2", "hybrid", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 4}),
    "nemotron_h": Family(
        "Nemotron-H",
        "hybrid, experts",
        _ROUTED
        | {"layers_block_type": ["mamba", "attention", "moe", "mlp"], "num_hidden_layers": 4, "n_groups": 2}
        | {"mamba_num_heads": 4, "mamba_head_dim": 12, "ssm_state_size": 4, "chunk_size": 4}
        | {"moe_shared_expert_intermediate_size": 8},
    ),
    "falcon_h1": Family("Falcon-H1", "hybrid", _MAMBA | {"mamba_d_ssm": 48, "lm_head_multiplier": 0.7}),
    "granitemoehybrid": Family(
        "Granite 4", "hybrid, experts", _MAMBA | _LINEAR | _LOCAL | {"shared_intermediate_size": 8, "logits_scaling": 2}
    ),
    "mamba": Family("Mamba", "recurrent", {"state_size": 4}),
    "mamba2": Family("Mamba 2", "recurrent", {"num_heads": 4, "state_size": 4, "n_groups": 2, "chunk_size": 4}),
    # From its seventh layer on, RWKV would rescale its weights in place.
    "rwkv": Family("RWKV", "recurrent", {"num_hidden_layers": 8, "hidden_size": 8, "attention_hidden_size": 8}),
    "qwen3_moe": Family("Qwen3-MoE", "experts", _EXPERTS),
    "gpt_oss": Family("gpt-oss", "experts", _SLIDING | _LOCAL | _rope()),
    "glm4_moe": Family("GLM-4.5", "experts", _ROUTED | {"first_k_dense_replace": 1}),
    "olmoe": Family("OLMoE", "experts", _EXPERTS),
    "llama4_text": Family("Llama 4, text", "experts", _LLAMA4),
    "llama4": Family("Llama 4", "multimodal, experts", _LLAMA4, {"vision_config": _VIT | _LLAMA4_VIT}),
}
PROCESSOR = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 8, "width": 8}}


def of_kind(*kinds):
    return [name for name, family in FAMILIES.items() if any(kind in family.kinds for kind in kinds)]


def make_family(name, *, seed=0, multimodal_config=None, multimodal_type=None, **overrides):
    """Sinks, biases and routers start as zeros or ones in some families, which would hide one that is left out."""
    family = FAMILIES[name]
    text = _TEXT | family.text | overrides
    if "mamba" in name:
        text = {key: value for key, value in text.items() if key != "intermediate_size"}
    if family.multimodal_config:
        settings = (multimodal_config or family.multimodal_config) | {"text_config": text}
        kind = transformers.AutoModelForImageTextToText
    else:
        settings = text
        kind = transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.for_model(multimodal_type or name, **settings)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model = kind.from_config(config)
        for key, parameter in model.named_parameters():
            if "sinks" in key or (parameter == parameter.flatten()[0]).all():
                parameter.add_(torch.randn_like(parameter) * (1 if "sinks" in key else 0.1))
            if name.startswith("gemma4") and "q_norm" in key:  # its scores are not scaled, and fp32 would show it
                parameter.mul_(0.3)
    return model


def save_family(folder, name, **overrides):
    make_family(name, **overrides).save_pretrained(folder)
    make_tokenizer(LETTERS).save_pretrained(folder)
    if FAMILIES[name].multimodal_config:
        Path(folder, "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return str(folder)


def tensor_names(folder):
    """As a server that maps them itself finds them."""
    return set(load_file(Path(folder, "model.safetensors")))


def load_as_named(folder):
    """As a server does."""
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model

"""Models whose structure differs from that of the listed families."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from lit_rlhf import PPO, Experience, LoRA, RewardModeling, Sampling, UsageError
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.policy import Policy
from tests.families import save_family
from tests.runs import fit, loaded_module, make_module
from tests.tiny import make_config, make_model

_SPARSE = {"index_topk": 4, "index_n_heads": 2, "index_head_dim": 16, "q_lora_rank": 8, "qk_rope_head_dim": 8}
_SPARSE |= {"n_routed_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8}
_LATENT = {"kv_lora_rank": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_key_value_heads": 4, "intermediate_size": 8}


def llava_next():
    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.LlavaNextConfig(text_config=make_config(), vision_config=vision | {"intermediate_size": 8})
    return transformers.LlavaNextForConditionalGeneration(config)


MODELS = {
    "a bare parameter for images": llava_next,
    "an indexer": lambda: make_model("deepseek_v32", **_SPARSE, **_LATENT),
    "a block-diagonal layer": lambda: make_model("deepseek_v4", **_SPARSE, head_dim=16, o_groups=2, o_lora_rank=4),
    "a layer that peft refuses": lambda: make_model("falcon_mamba", state_size=4),
}


@pytest.mark.lengthy
@pytest.mark.parametrize("lora", [None, LoRA()], ids=["full", "lora"])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_all_that_trains_gets_a_gradient(make, lora):
    networks = Networks(make(), lora=lora)
    networks.load_policy()
    networks.policy(Experience.from_ids([[5] * 130], [[[6, 7]]])).logprobs.sum().backward()
    trained = {name: weight for name, weight in networks.policy.named_parameters() if weight.requires_grad}
    assert len(trained) >= 4
    assert [name for name, weight in trained.items() if weight.grad is None] == []
    assert all(torch.isfinite(weight.grad).all() for weight in trained.values())


@pytest.mark.lengthy
@pytest.mark.parametrize("family", ["llama4", "qwen3_5"])
def test_a_multimodal_model_is_a_critic_without_its_head_and_towers(family, tmp_path):
    base = save_family(tmp_path, family)
    module = make_module(PPO, base, critic=base, lora=LoRA())
    fit(module)
    trained = [name for name, weight in module.critic.trunk.named_parameters() if weight.requires_grad]
    assert module.critic.trunk.fast
    assert trained
    assert all(".layers." in name and "lora_" in name for name in trained)


def test_a_family_without_a_classifier_is_refused_as_a_reward_model(tmp_path):
    with pytest.raises(UsageError, match="no sequence classifier for lfm2 models"):
        RewardModeling(save_family(tmp_path, "lfm2")).build()


def test_a_multimodal_model_whose_config_names_no_class_loads(tmp_path):
    config = Path(save_family(tmp_path, "mistral3"), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"architectures": None}))
    assert type(loaded_module(str(tmp_path)).policy.model) is transformers.Mistral3ForConditionalGeneration


def test_mamba_stays_in_the_engine_with_16_bit_weights(tmp_path):
    module = make_module(policy=save_family(tmp_path, "mamba2"), lora=LoRA(), model_kwargs={"dtype": "bfloat16"})
    assert fit(module).metrics[0]["policy/sampler_gap"] < 0.02
    assert module.sampler.loop is None


def test_a_sequence_that_would_switch_longrope_is_refused():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 8}
    policy = Policy(make_model(rope_parameters=rope | {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}))
    assert policy.context_length == 8
    policy(Experience.from_ids([[5] * 6], [[[6, 7]]]))
    with pytest.raises(UsageError, match="has 9 tokens. A model with LongRoPE can train on 8"):
        policy(Experience.from_ids([[5] * 7], [[[6, 7]]]))


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("moshi", {"ffn_dim": 64, "num_key_value_heads": 4, "head_dim": 8}), ("llama", {})],
    ids=["moshi", "llama"],
)
def test_a_window_that_only_the_cache_would_apply_does_not_reach_the_samples(family, sizes):
    model = make_model(family, vocab_size=16, sliding_window=12, eos_token_id=None, initializer_range=0.3, **sizes)
    module = make_module(policy=model, sampling=Sampling(max_new_tokens=24))
    run = fit(module)
    assert run.metrics[0]["completion/length"] > 8
    assert run.metrics[0]["policy/sampler_gap"] < 1e-5

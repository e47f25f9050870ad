"""Whole runs on each kind of model."""

import copy

import pytest
import torch
import transformers

from lit_rlhf import GRPO, PPO, UsageError
from tests.algorithms.common import OwnModel, OwnTokenizer, check_against_plain
from tests.models.common import eager
from tests.runs import fit, make_data, make_module
from tests.tiny import FAST_FAMILIES, make_model

OTHER_FAMILIES = {
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "bloom": {},
    "mamba": {"state_size": 4},
    "rwkv": {"num_hidden_layers": 8, "hidden_size": 8, "intermediate_size": 8, "attention_hidden_size": 8},
}
RECURRENT = ("mamba", "rwkv")  # they would take the fast path


@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_fast_families_take_the_fast_path_and_train_correctly(family):
    policy = make_model(family, vocab_size=16)
    module, run, _ = check_against_plain(PPO, policy, stock=eager(policy), lr=0.02, entropy_coef=0.1)
    assert module.policy.fast and module.reference.fast and module.sampler.loop is None
    assert run.metrics[0]["policy/sampler_gap"] < 1e-5


@pytest.mark.parametrize("family", FAST_FAMILIES)
def test_fast_families_take_the_fast_path_in_bf16_mixed(family):
    module = make_module(PPO, make_model(family, vocab_size=16), lr=0.0)
    run = fit(module, make_data(epochs_per_round=2), precision="bf16-mixed")
    assert module.policy.fast and module.reference.fast and module.sampler.loop is None
    metrics = run.metrics[0]
    experience = run.rounds[0]
    assert 0 < (experience.sampler_logprobs - experience.old_logprobs).abs().mean() < 0.02
    assert metrics["policy/ratio"] == pytest.approx(1, abs=1e-6)  # the old log-probs are the learner's own
    assert metrics["kl/reference"] == pytest.approx(0, abs=1e-6)
    assert metrics["optimizer/skipped"] == 0 and metrics["optimizer/grad_norm"] > 0
    assert {experience.old_logprobs.dtype, experience.old_values.dtype, experience.advantages.dtype} == {torch.float32}


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_causal_models_train_correctly_by_the_standard_forward_pass(family):
    policy = make_model(family, vocab_size=16, **OTHER_FAMILIES[family])
    stock = copy.deepcopy(policy)
    extra = {"fast_path": family not in RECURRENT}
    if family == "rwkv":
        stock.config.rescale_every = 0
    module, run, _ = check_against_plain(PPO, policy, stock=stock, lr=0.002, entropy_coef=0.1, extra=extra)
    assert not module.policy.fast
    assert module.sampler.loop.cached
    assert run.metrics[0]["policy/sampler_gap"] < 1e-5


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_other_causal_models_start_at_their_reference_in_bf16_mixed(family):
    module = make_module(policy=make_model(family, vocab_size=16, **OTHER_FAMILIES[family]), lr=0.0)
    metrics = fit(module, precision="bf16-mixed").metrics[0]
    assert metrics["kl/reference"] == pytest.approx(0, abs=1e-6) and metrics["optimizer/grad_norm"] > 0


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_a_module_and_a_tokenizer_of_the_users_own_train_correctly(algorithm):
    policy = OwnModel(shows_hidden=algorithm is PPO)
    extra = {"tokenizer": OwnTokenizer()}
    module, run, _ = check_against_plain(algorithm, policy, rounds=2, entropy_coef=0.1, extra=extra)
    assert run.metrics[1]["policy/sampler_gap"] < 1e-5
    assert set(module.generate(["abc"])[0]) <= set("".join(OwnTokenizer.pieces))


def test_a_value_head_needs_hidden_states_from_the_users_module():
    with pytest.raises(UsageError, match="last_hidden_state.*`critic`"):
        fit(make_module(PPO, OwnModel(), tokenizer=OwnTokenizer()))


def test_a_model_that_sees_later_tokens_is_refused():
    encoder = make_model("bert", vocab_size=16, intermediate_size=32, kind=transformers.AutoModelForMaskedLM)
    with pytest.raises(UsageError, match="`policy` must be a causal model"):
        fit(make_module(GRPO, encoder))

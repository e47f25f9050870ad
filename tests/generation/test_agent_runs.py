"""Whole runs of an agent with parallel calls, on the backends for which their timing could matter."""

import pytest
import torch

from lit_rlhf import GRPO
from lit_rlhf.generation import backends
from tests.agents.episodes import RESEARCH, letters
from tests.environments.common import chatml_tokenizer, save_caller
from tests.families import make_family
from tests.processes.jobs import largest_difference, train
from tests.processes.launch import launch_shared
from tests.runs import fit, make_data, sgd


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("policy"))


def assert_two_runs_are_equal_to_the_bit(make_policy, **options):
    """The second run has a short cache, so it also evicts and preempts."""
    runs = []
    for cache_tokens in (None, 700):
        module = GRPO(make_policy(), letters, **RESEARCH, optimizer=sgd, cache_tokens=cache_tokens, **options)
        runs.append(fit(module, make_data(["ab", "cd", "e"], prompts_per_round=2, rounds_ahead=1), max_epochs=2))
    for one, other in zip(*(run.rounds for run in runs), strict=True):
        assert torch.equal(one.ids, other.ids)
        assert torch.equal(one.sampler_logprobs, other.sampler_logprobs)
    assert runs[0].rounds[1].is_stale
    for one, other in zip(*(run.gradients for run in runs), strict=True):
        assert any(gradient.any() for gradient in one.values())
        assert all(torch.equal(one[name], other[name]) for name in one)
    return runs[0]


@pytest.mark.lengthy
def test_asynchronous_rounds_give_the_same_gradients_to_the_bit(policy):
    run = assert_two_runs_are_equal_to_the_bit(lambda: policy)
    assert run.metrics[0]["policy/sampler_gap"] < 1e-5


@pytest.mark.lengthy
def test_so_do_replayed_experts():
    tokenizer = chatml_tokenizer()
    run = assert_two_runs_are_equal_to_the_bit(
        lambda: make_family("qwen3_moe", vocab_size=len(tokenizer), max_position_embeddings=1024),
        tokenizer=tokenizer,
        routing_replay=True,
    )
    assert (run.rounds[0].experts >= 0).any()


def test_in_16_bits_the_loss_keeps_the_samplers_own_logprobs(policy, monkeypatch):
    rescored = []
    monkeypatch.setattr(backends, "rescore", lambda *given: rescored.append(given))
    module = GRPO(policy, letters, **RESEARCH, importance_cap=2.0)
    run = fit(module, make_data(["ab"], prompts_per_round=1), precision="bf16-mixed")
    assert not rescored
    assert run.metrics[0]["importance/spread"] > 0


@pytest.mark.slow
def test_sharded_ranks_in_lockstep_give_the_run_of_one(policy):
    module = RESEARCH | {"reward": letters, "optimizer": sgd}
    data = {"prompts": ["ab", "cd", "e"], "prompts_per_round": 3}
    found = launch_shared(train, policy, "zero3", module=module | {"lockstep": True}, data=data, max_epochs=1)
    expected = train(policy, module=module, data=data, max_epochs=1)
    assert found["rounds"] == expected["rounds"]
    assert largest_difference(found, expected) < 1e-5

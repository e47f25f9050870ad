"""Whole runs of an agent with parallel calls, on the backends for which their timing could matter."""

import threading

import pytest
import torch

from lit_rlhf import GRPO
from lit_rlhf.generation import backends
from lit_rlhf.generation.agent_backends import EngineCalls, SamplerCalls
from tests.agents.episodes import RESEARCH, letters, with_client
from tests.environments.common import chatml_tokenizer, make_agent, roll_out, save_caller, says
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


@pytest.fixture
def undo_deterministic(monkeypatch):
    """Lightning changes these settings for the whole process."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", "")
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.lengthy
@pytest.mark.parametrize("fast_path", [True, False])
def test_deterministic_runs_in_16_bits_have_the_same_batches_and_gradients(
    policy, fast_path, undo_deterministic, monkeypatch
):
    batches = []
    step = {True: EngineCalls, False: SamplerCalls}[fast_path]._step

    def noting_replies(backend):
        replies = step(backend)
        batches[-1].append([call.request.seed for call, _ in replies])
        return replies

    monkeypatch.setattr({True: EngineCalls, False: SamplerCalls}[fast_path], "_step", noting_replies)
    runs = []
    for _ in range(2):
        batches.append([])
        module = GRPO(policy, letters, **RESEARCH, optimizer=sgd, importance_cap=2.0, fast_path=fast_path)
        runs.append(
            fit(module, make_data(["ab", "cd"], prompts_per_round=2), precision="bf16-mixed", deterministic=True)
        )
    assert batches[0] == batches[1] != []
    assert torch.equal(runs[0].rounds[0].sampler_logprobs, runs[1].rounds[0].sampler_logprobs)
    one, other = (run.gradients[0] for run in runs)
    assert any(gradient.any() for gradient in one.values())
    assert all(torch.equal(one[name], other[name]) for name in one)


def test_deterministic_agents_that_wait_for_each_other_still_finish(undo_deterministic, monkeypatch, caplog):
    monkeypatch.setattr("lit_rlhf.generation.agent_backends._MOST_SECONDS_FOR_AN_AGENT", 0.3)
    browser = threading.Lock()

    def one_at_a_time(client):
        with browser:
            return client.ask("Go.")

    torch.use_deterministic_algorithms(True)
    (group,) = roll_out(make_agent(says("Yes."), letters, agent=with_client(one_at_a_time)), group_size=3)
    assert [sample.text for sample in group] == ["Yes."] * 3
    assert caplog.text.count("the others go on without it") == 1

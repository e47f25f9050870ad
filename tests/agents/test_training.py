"""Training with an agent: the same run whatever the timing, the ranks and the resumes."""

import asyncio
import threading
import time

import pytest
import torch

from lit_rlhf import GRPO, PPO, Distillation, OnlineDPO
from tests.agents.episodes import RESEARCH, Client, letters
from tests.processes.jobs import SaveEachStep, largest_difference, train
from tests.processes.launch import launch_shared
from tests.rollout.common import Served, assert_goes_on_as
from tests.rollout.test_stops import stop, terminate
from tests.runs import fit, make_data, sgd


def make_module(caller, algorithm=GRPO, **options):
    teacher = [caller] if algorithm is Distillation else []
    return algorithm(caller, *teacher, letters, **RESEARCH | {"optimizer": sgd} | options)


def data(**options):
    return make_data(["ab", "cd", "e"], **{"prompts_per_round": 2} | options)


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.policy.parameters()])


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_the_order_in_which_parallel_calls_arrive_changes_no_sample_and_no_weight(caller, algorithm):
    modules = [make_module(caller, algorithm) for _ in range(2)]
    first, second = (fit(module, data(), max_epochs=2) for module in modules)
    for one, other in zip(first.rounds, second.rounds, strict=True):
        assert torch.equal(one.ids, other.ids)
    assert torch.equal(*map(weights, modules))
    assert any(gradient.any() for gradient in first.gradients[0].values())
    assert first.metrics[0]["episode/turns"] == 10
    assert first.metrics[0]["episode/branches"] >= 6
    assert first.metrics[0]["policy/sampler_gap"] < 1e-5


@pytest.mark.parametrize("algorithm", [OnlineDPO, Distillation])
def test_the_other_on_policy_algorithms_train_an_agent(caller, algorithm):
    recorder = fit(make_module(caller, algorithm), data())
    assert any(gradient.any() for gradient in recorder.gradients[0].values())
    assert recorder.metrics[0]["policy/sampler_gap"] < 1e-5


def settings(rounds_ahead=0, **module):
    data = {"prompts": ["ab", "cd", "e"], "prompts_per_round": 2, "rounds_ahead": rounds_ahead}
    return {"module": RESEARCH | {"reward": letters, "optimizer": sgd} | module, "data": data}


@pytest.mark.slow
def test_two_ranks_give_the_run_of_one(caller):
    found = launch_shared(train, caller, "ddp", **settings())
    expected = train(caller, **settings())
    assert found["rounds"] == expected["rounds"]
    assert largest_difference(found, expected) < 1e-5


@pytest.mark.lengthy
@pytest.mark.parametrize("module", [{}, {"sampler": Served()}], ids=["engine", "server"])
def test_a_resume_with_a_round_in_the_queue_is_exact(caller, tmp_path, module):
    whole = train(caller, callbacks=[SaveEachStep(tmp_path)], **settings(1, **module))
    resumed = train(caller, ckpt_path=tmp_path / "step-1.ckpt", weights_only=True, **settings(1, **module))
    assert whole["versions"] == [0, 0]
    assert_goes_on_as(resumed, whole)


class SignalsOnce:
    """A reward during whose second call a signal arrives, so that a queued round is saved without its scores."""

    def __init__(self, is_armed):
        self.is_armed = is_armed

    def __call__(self, completions, trainer_state):
        if self.is_armed and trainer_state.global_step == 2:
            self.is_armed = False
            terminate()
            time.sleep(0.5)
        return letters(completions)


@pytest.mark.lengthy
def test_a_round_that_was_saved_unscored_is_played_again_from_its_recording(caller, tmp_path):
    last = stop(caller, tmp_path, **settings(1, reward=SignalsOnce(True)), max_epochs=3)
    assert torch.load(last)["ExperienceDataModule"]["unscored"]
    resumed = train(caller, ckpt_path=last, **settings(1, reward=SignalsOnce(False)), max_epochs=3)
    assert resumed["rounds"]
    assert_goes_on_as(resumed, train(caller, **settings(1, reward=SignalsOnce(False)), max_epochs=3))


@pytest.mark.parametrize("is_async", [False, True])
def test_a_signal_saves_the_run_without_waiting_for_the_agent(caller, tmp_path, is_async):
    released = threading.Event()
    first = threading.Lock()
    has_returned = []

    def agent(base_url, api_key, prompt):
        reply = Client(base_url, api_key).ask(prompt, max_tokens=3)
        if prompt == "e":
            if first.acquire(blocking=False):
                terminate()
            has_returned.append(released.wait(60))
        return reply

    async def async_agent(base_url, api_key, prompt):
        return await asyncio.to_thread(agent, base_url, api_key, prompt)

    options = settings(agent=async_agent if is_async else agent)
    options["data"]["shuffle"] = False
    try:
        last = stop(caller, tmp_path, **options)
        assert has_returned == []
    finally:
        released.set()
    assert torch.load(last)["global_step"] == 2

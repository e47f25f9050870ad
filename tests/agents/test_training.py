"""Training with an agent: the same run whatever the timing, the ranks and the resumes."""

import asyncio
import threading

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from lit_rlhf import GRPO, PPO, Distillation, OnlineDPO
from lit_rlhf.core.images import LazyImage
from tests.agents.episodes import RESEARCH, Client, letters, user
from tests.images.common import load_processor, load_stock, picture, question, save_vlm, stock_inputs, stock_logprobs
from tests.processes.jobs import SaveEachStep, largest_difference, train
from tests.processes.launch import launch_shared
from tests.rollout.common import Served, assert_goes_on_as
from tests.rollout.test_stops import stop, terminate
from tests.runs import fit, make_data, never_ties, sgd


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


@pytest.mark.lengthy
def test_a_round_that_was_saved_unscored_is_played_again_from_its_recording(caller, tmp_path):
    signal_in_round = LambdaCallback(on_train_batch_end=lambda trainer, *_: trainer.global_step == 3 and terminate())
    last = stop(caller, tmp_path, signal_in_round, **settings(1), max_epochs=3)
    assert torch.load(last)["ExperienceDataModule"]["unscored"]
    resumed = train(caller, ckpt_path=last, **settings(1), max_epochs=3)
    assert resumed["versions"][-1] == 2
    assert_goes_on_as(resumed, train(caller, **settings(1), max_epochs=3))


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


def test_images_of_a_row_and_of_later_messages_are_read_as_the_stock_model_reads_them(tmp_path):
    folder = save_vlm(tmp_path, "qwen2_5_vl")
    later = {"type": "image_url", "image_url": {"url": LazyImage.of(picture(1, (16, 32))).data_url()}}
    seen = []

    def look(base_url, api_key, prompt):
        client = Client(base_url, api_key)
        history = [*prompt, client.chat(prompt, max_tokens=3)]
        client.chat([*history, user([later, {"type": "text", "text": "and"}])], max_tokens=3)
        client.chat([*history, user("why")], max_tokens=3)
        return client.ask("no image", max_tokens=3)

    def reward(completion_ids, images):
        seen.extend([image.size for image in each] for each in images)
        return never_ties(completion_ids)

    module = GRPO(folder, reward, agent=look, group_size=2, seed=0, optimizer=sgd)
    row = {"prompt": [question(picture(0), "what")]}
    recorder = fit(module, make_data([row], prompts_per_round=1))
    assert seen == [[(24, 16), (16, 32)]] * 2
    assert recorder.metrics[0]["policy/sampler_gap"] < 1e-5

    fresh = GRPO(folder, reward, agent=look, group_size=2, seed=0)
    fresh.build()
    prompts = make_data().render(
        [row], fresh.tokenizer, room=None, tasks=fresh.tasks, processor=fresh.networks.processor
    )
    sample = fresh.roll_out(prompts, key=("test",)).groups[0][0]
    first = next(each for each in sample.trajectory.sequences if each.prompt_images)
    inputs = stock_inputs(load_processor(folder), row["prompt"])
    assert first.prompt_ids == inputs["input_ids"][0].tolist()
    expected = stock_logprobs(load_stock(folder), inputs, first.episode.ids[:1])
    assert first.episode.logprobs[:1] == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_the_episodes_of_a_group_need_not_start_alike_or_call_at_all(caller, algorithm):
    starts = iter([[5, 6], [7], None])

    def by_ids(base_url, api_key):
        ids = next(starts)
        if ids is None:
            raise ConnectionError("The sandbox did not start.")
        Client(base_url, api_key).post("/inference/v1/generate", token_ids=ids, sampling_params={"max_tokens": 2})
        return float(len(ids))

    recorder = fit(algorithm(caller, agent=by_ids, group_size=3, seed=0), data(prompts_per_round=1))
    assert 2 <= recorder.rounds[0].mask.sum() <= 4
    assert all(gradient.isfinite().all() for gradient in recorder.gradients[0].values())
    assert recorder.metrics[0]["policy/sampler_gap"] < 1e-5

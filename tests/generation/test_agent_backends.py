"""Every kind of backend answers an agent's calls, whenever they arrive."""

import asyncio
import random
import weakref
from dataclasses import replace

import pytest
import torch

from lit_rlhf import GRPO, Episode, ExperienceDataModule, Sampling, UsageError
from lit_rlhf.core.concurrency import CallingThread, run_together
from lit_rlhf.core.images import moved
from lit_rlhf.generation.backends import SamplingJob
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.generation.checks import forward_logprobs
from lit_rlhf.models.networks import Networks
from lit_rlhf.types import Prompt, Request
from tests.generation.common import STOPS, TEMPERATURE, TOKENIZER
from tests.generation.test_prefixes import assert_the_stock_model_agrees, busy_agent, call, llama, text
from tests.images.common import picture, question, save_vlm
from tests.runs import make_module

SAMPLING = Sampling(max_new_tokens=12, temperature=TEMPERATURE)


def module_of(policy=None, **options):
    if policy is None:
        policy = llama()
        options["tokenizer"] = TOKENIZER
    module = make_module(GRPO, policy, **{"sampling": SAMPLING, "kl_coef": 0} | options)
    module.build()
    return module


def play(module, agents, *, stop_ids=STOPS, **job):
    """Run each agent, an async function of the backend and its episode's number. Return what they return."""
    thread = CallingThread()
    job = SamplingJob(
        prompts=[Prompt(ids=[3], text="", content="")],
        sampling=module.sampling,
        has_turns=True,
        has_agents=True,
        end_of_turn=frozenset(stop_ids),
        trainer_thread=thread,
        **job,
    )

    async def run_episode(episode, agent):
        try:
            async with asyncio.timeout(60):
                return await agent(backend, episode)
        finally:
            backend.end_episode(episode)

    with module.collector.backends.open(job) as backend:
        episodes = [run_episode(*numbered) for numbered in enumerate(agents)]
        return thread.result_of(run_together([backend.serve_agents(range(len(agents))), *episodes]))[1:]


def with_delays(seed):
    """Return `busy_agent` as one whose calls each arrive after a random delay. It returns them with their replies."""
    chance = random.Random(seed)

    async def agent(backend, episode):
        async def ask(request):
            await asyncio.sleep(chance.random() / 100)
            return await backend.complete(request)

        script = busy_agent(episode)
        answered = []
        replies = None
        while requests := _next_calls(script, replies):
            replies = await run_together(map(ask, requests))
            answered += zip(requests, replies, strict=True)
        return answered

    return agent


def _next_calls(script, replies):
    try:
        return script.send(replies)
    except StopIteration:
        return []


class Blocking:
    """A user's sampler, which gives no log-probs."""

    def sample(self, policy, requests, sampling):
        return [replace(each, logprobs=None) for each in LocalSampler(None).sample(policy, requests, sampling)]


@pytest.mark.parametrize("kind", ["engine", "fallback", "a user's, with rounds ahead"])
def test_parallel_calls_get_the_stock_models_replies(kind):
    module = module_of(fast_path=kind == "engine", sampler=Blocking() if "user" in kind else None)
    module.verify_fast_paths()
    job = {"background_thread": CallingThread()} if "user" in kind else {}
    for answered in play(module, [with_delays(0)] * 2, **job):
        assert len(answered) == 9
        with torch.no_grad():
            assert_the_stock_model_agrees(llama(), answered)


@pytest.mark.parametrize("fast_path", [True, False], ids=["engine", "fallback"])
def test_logprobs_that_reach_the_loss_are_the_same_to_the_bit_however_the_calls_arrive(fast_path):
    runs = []
    for seed, cache_tokens in enumerate([None, 64]):
        module = module_of(fast_path=fast_path, cache_tokens=cache_tokens)
        module.verify_fast_paths()
        runs.append(play(module, [with_delays(seed)] * 3, logprobs_reach_the_loss=True))
    assert runs[0] == runs[1]
    with torch.no_grad():
        assert_the_stock_model_agrees(llama(), runs[0][0])


@pytest.mark.parametrize("fast_path", [True, False], ids=["engine", "fallback"])
def test_no_call_waits_for_an_idle_episode_or_for_one_that_has_not_begun(fast_path):
    module = module_of(fast_path=fast_path, cache_tokens=32)
    module.verify_fast_paths()
    has_answer = [asyncio.Event() for _ in range(3)]

    async def agent(backend, episode):
        if episode:
            await has_answer[episode - 1].wait()
        reply = await backend.complete(call(text(20, episode), episode=episode, group=episode))
        has_answer[episode].set()
        await has_answer[-1].wait()  # It keeps its part of the cache, which has room for one episode.
        return reply

    assert all(reply.ids for reply in play(module, [agent] * 3))


def test_a_cancelled_call_is_not_sampled_to_its_end_and_the_cache_does_not_outlive_the_rollout(monkeypatch):
    module = module_of(sampling=Sampling(max_new_tokens=5000))
    module.verify_fast_paths()
    monkeypatch.setattr(Networks, "stop_ids", frozenset())
    passes = []
    module.sampler.on_forward = lambda *_: passes.append(None)

    async def agent(backend, episode):
        endless = asyncio.ensure_future(backend.complete(call(text(9), max_tokens=5000)))
        await backend.complete(call(text(9), 1))
        endless.cancel()
        await backend.complete(call(text(9), 2))
        scheduler = backend._scheduler
        return len(scheduler._running), weakref.ref(scheduler.cache), backend

    ((running, cache, _),) = play(module, [agent], stop_ids=())
    assert running == 0
    assert len(passes) < 1000
    assert cache() is None


def test_a_recording_answers_the_same_calls_and_notices_any_other():
    module = module_of()
    request = call(text(9), 1, stop=("a",))
    reply = Episode(ids=[4, 5], logprobs=[-1.0, -2.0])
    changes = [{"seed": 2}, {"max_tokens": 3}, {"stop": ()}, {"stop_ids": (4,)}, {"prompt_ids": text(8)}]
    for change in [{"episode": 5}, *changes]:

        async def agent(backend, episode, change=change):
            return await backend.complete(replace(request, **change)), backend.has_diverged

        ((replayed, has_diverged),) = play(module, [agent], recording={request.digest: reply})
        assert has_diverged == (replayed != reply) == (change in changes)


def test_a_sampler_that_returns_too_few_replies_stops_the_rollout():
    class Forgetful:
        def sample(self, policy, requests, sampling):
            return []

    with pytest.raises(UsageError, match="returned 0 episodes for 1 seeds"):
        play(module_of(sampler=Forgetful()), [with_delays(0)])


@pytest.mark.lengthy
@pytest.mark.parametrize("is_rescored", [False, True], ids=["", "rescored"])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_equal_tokens_with_another_image_share_no_cache(family, is_rescored, tmp_path):
    module = module_of(save_vlm(tmp_path, family), sampling=Sampling(max_new_tokens=3))
    rows = [{"prompt": [question("look here ", picture(seed), " now")]} for seed in range(2)]
    one, other = ExperienceDataModule().render(rows, module.tokenizer, room=None, processor=module.networks.processor)
    module.verify_fast_paths()
    assert one.ids == other.ids
    assert module.sampler.loop is None

    async def agent(backend, episode):
        answered = []

        async def ask(ids, images):
            request = call(ids, len(answered), images=images, max_tokens=3)
            answered.append((request, await backend.complete(request)))
            return ids + answered[-1][1].ids

        history = await ask(one.ids, one.images)
        await ask(one.ids, one.images)
        await ask(other.ids, other.images)
        for second in (one, other, other):
            await ask(history + second.ids, one.images + moved(second.images, len(history)))
        await ask(one.ids[: one.images[0].stop], one.images)
        return answered

    (answered,) = play(module, [agent], logprobs_reach_the_loss=is_rescored)
    for request, reply in answered:
        whole = Request(prompt_ids=request.prompt_ids, seeds=[0], images=request.images)
        with torch.no_grad():
            expected, _ = forward_logprobs(module.policy.model, [whole], [reply], encode=module.policy.encoder)
        assert reply.logprobs == pytest.approx(expected.tolist(), abs=2e-5)

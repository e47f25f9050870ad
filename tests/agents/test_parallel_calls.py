"""Which of an episode's parallel calls are answered, when they use up a limit."""

import asyncio
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from lit_rlhf import Episode, Sampling
from lit_rlhf.agents.calls import Call, Refusal
from lit_rlhf.agents.episode import AgentEpisode
from lit_rlhf.agents.limits import Limits
from lit_rlhf.core.concurrency import run_together, wait_for
from lit_rlhf.generation.backends import Backend
from tests.agents.episodes import Client, Refused, play_agent, zero
from tests.environments.common import Player, make_agent, roll_out, says
from tests.runs import make_data


@pytest.fixture(scope="module")
def turn_format():
    module = make_agent(says("Yes."), None, agent=lambda base_url, api_key: 0)
    return make_data().render(["a"], module.tokenizer, room=None, tasks=module.tasks)[0].turn_format


class Delayed(Backend):
    """Its reply follows from the call's seed, and takes as long as is set for the context's first token."""

    seconds = {}

    async def complete(self, request):
        await asyncio.sleep(self.seconds.get(request.prompt_ids[0], 0))
        ids = [40 + request.seed % 20] * (1 + request.seed % 5)
        return Episode(ids=ids, logprobs=[-1.0] * len(ids))


def episode_with(turn_format, seconds, **limits):
    backend = Delayed(frozenset())
    backend.seconds = seconds
    limits = Limits(**{"calls": None, "tokens": 999, "free_tokens": 99, "context_length": None} | limits)
    return AgentEpisode(backend, turn_format, limits, seed=0, group=0)


@pytest.mark.parametrize(
    ("limits", "ending"), [({"calls": 7}, "max_turns"), ({"calls": 2}, "max_turns"), ({"tokens": 30}, "max_tokens")]
)
def test_a_limit_refuses_the_same_calls_whichever_branch_is_quicker(turn_format, limits, ending):
    async def run(delays):
        seconds = dict(zip([30, 31, 32], delays, strict=True))
        episode = episode_with(turn_format, seconds, **limits)

        async def sub_agent(first):
            ids = [first]
            with suppress(Refusal):
                while True:
                    await asyncio.sleep(seconds[first])
                    reply = await episode.answer(Call(model="", prompt_ids=ids))
                    ids = [*ids, *reply.ids, 33]
            return ids

        seen = await run_together(map(sub_agent, seconds))
        return seen, episode.tree.sequences(), len(episode.tree.nodes), episode.limit

    first, *others = wait_for(run_together(map(run, itertools.permutations([0, 0.005, 0.03]))))
    assert all(other == first for other in others)
    assert first[2:] == (limits.get("calls", first[2]), ending)
    assert sum(len(ids) > 1 for ids in first[0]) == min(3, first[2])


@pytest.mark.parametrize(("orders_parallel_calls", "expected"), [(True, 2), (False, 1)])
def test_a_short_reply_waits_for_a_long_one_only_where_runs_can_be_repeated(
    turn_format, orders_parallel_calls, expected
):
    async def run():
        episode = episode_with(turn_format, {31: 0.3}, orders_parallel_calls=orders_parallel_calls)
        slow = asyncio.create_task(episode.answer(Call(model="", prompt_ids=[31])))
        await episode.answer(Call(model="", prompt_ids=[30]))
        answered = len(episode.tree.nodes)
        await slow
        return answered

    assert wait_for(run()) == expected


def test_a_call_that_the_agent_gives_up_is_not_trained_and_holds_up_no_other(turn_format):
    async def run():
        episode = episode_with(turn_format, {31: 60, 32: 0.1})
        sampled, endless, kept = (
            asyncio.create_task(episode.answer(Call(model="", prompt_ids=[first]))) for first in (30, 31, 32)
        )
        await asyncio.sleep(0.03)
        sampled.cancel()
        endless.cancel()
        await asyncio.wait_for(kept, 10)
        return [node.context.ids for node in episode.tree.nodes]

    assert wait_for(run()) == [[32]]


@pytest.mark.parametrize(("orders_parallel_calls", "most_sampled"), [(False, 4), (True, 20)])
def test_a_flood_of_parallel_calls_is_not_sampled_to_its_end(monkeypatch, orders_parallel_calls, most_sampled):
    """In the order of content, a call is sampled only if it precedes all that were sampled before it."""
    monkeypatch.setattr("lit_rlhf.agents.episode.MOST_PARALLEL_CALLS", 4)
    order = {"orders_parallel_calls": orders_parallel_calls}
    monkeypatch.setattr("lit_rlhf.rollout.agent.Limits", lambda **limits: Limits(**limits | order))
    all_have_connected = threading.Barrier(30)

    def flood(client):
        def ask(number):
            all_have_connected.wait(5)
            client.post("/inference/v1/generate", token_ids=[5 + number], sampling_params={})

        with ThreadPoolExecutor(30) as pool:
            list(pool.map(ask, range(30)))

    def slow_and_endless(_):
        time.sleep(0.05)
        return "x" * 999

    sampler = Player(slow_and_endless)
    sample = play_agent(flood, sampler, sampling=Sampling(max_new_tokens=100))
    assert (sample.turns.ended, sample.turns.model_calls) == ("max_tokens", 1)
    assert len(sampler.asked) <= most_sampled


def test_a_sub_agent_that_other_episodes_hold_up_still_counts_as_parallel():
    async def fan_out(base_url, api_key):
        async def sub_agent(text, seconds):
            await asyncio.sleep(seconds)
            end = time.thread_time() + 4 * seconds  # It stands for the work of other episodes on the same loop.
            while time.thread_time() < end:
                pass
            with suppress(Refused):
                return await Client(base_url, api_key).ask_async(text)

        return repr(await asyncio.gather(sub_agent("A longer task.", 0), sub_agent("Short.", 0.05)))

    ((sample,),) = roll_out(make_agent(says("Yes."), zero, agent=fan_out, max_turns=1))
    assert sample.text == "[None, 'Yes.']"

"""How an agent's episode ends: at a limit, where it is scored, or by a crash or a hang, where it is not."""

import asyncio
import logging
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from lit_rlhf import Sampling, UsageError
from lit_rlhf.core.defaults import largest_episode
from lit_rlhf.environments import AgentCommand
from tests.agents.episodes import Client, Refused, play_agent, user, with_client, zero
from tests.environments.common import Player, make_agent, roll_out, says
from tests.runs import fit, make_data


def chat_on(client):
    messages = []
    while True:
        messages.append(user("More."))
        messages.append(client.chat(messages))


def catch_and_return(client):
    with suppress(Refused):
        chat_on(client)


def retry_for_ever(client):
    while True:
        with suppress(Exception):
            chat_on(client)


def retry_slowly(client):
    with suppress(Refused):
        chat_on(client)
    while True:
        time.sleep(0.02)
        with suppress(Refused):
            client.ask("Again.")


LIMITS = {
    "calls": ({"max_turns": 3}, "max_turns"),
    "tokens": ({"sampling": Sampling(max_new_tokens=80)}, "max_tokens"),
    "context": ({"context": 100}, "max_tokens"),
}


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("play", [chat_on, catch_and_return])
def test_an_episode_that_runs_into_a_limit_is_scored_and_trained(limit, play):
    options, ending = LIMITS[limit]
    sample = play_agent(play, says("Yes."), None, **options)
    assert (sample.turns.ended, sample.score.total, sample.turns.model_calls) == (ending, 0.0, 3)
    assert sample.trajectory.num_chosen == 15
    assert sample.episode.truncated == (ending == "max_tokens")


@pytest.mark.parametrize(("play", "timeout"), [(retry_for_ever, 60), (retry_slowly, 0.3)])
def test_an_agent_that_loops_on_the_refusal_is_scored_and_its_thread_is_ended(play, timeout):
    has_ended = threading.Event()

    def noting_its_end(client):
        try:
            play(client)
        finally:
            has_ended.set()

    sample = play_agent(noting_its_end, says("Yes."), None, max_turns=2, tool_timeout=timeout)
    assert (sample.turns.ended, sample.score.total, sample.turns.model_calls) == ("max_turns", 0.0, 2)
    assert has_ended.wait(10)


def test_an_agent_that_cannot_parse_a_runaway_reply_is_scored_and_its_error_is_shown(caplog):
    def parse(client):
        return float(client.ask("Go."))

    sample = play_agent(parse, says("x" * 99), None, sampling=Sampling(max_new_tokens=20))
    assert (sample.turns.ended, sample.score.total, sample.trajectory.num_chosen) == ("max_tokens", 0.0, 20)
    assert "could not convert string to float" in caplog.text
    assert play_agent(parse, says("x" * 9), None, sampling=Sampling(max_new_tokens=20)).score.total is None


def test_a_frameworks_own_limit_on_turns_is_a_limit_too():
    class_of_sdk = type("MaxTurnsExceeded", (Exception,), {"__module__": "agents.exceptions"})

    def run_out(client):
        client.ask("Go.")
        raise class_of_sdk("Max turns (10) exceeded")

    sample = play_agent(run_out, says("Yes."), None)
    assert (sample.turns.ended, sample.score.total) == ("max_turns", 0.0)


def test_an_agent_summarises_on_the_context_error_and_fills_the_context_several_times():
    def summarise(client):
        for number in range(3):
            messages = [user(f"Part {number}.")]
            with pytest.raises(Refused) as refusal:
                while True:
                    messages += [client.chat(messages), user("More.")]
            assert refusal.value.code == "context_length_exceeded"
        return client.ask("Finish.")

    sample = play_agent(summarise, says("Yes."), context=100, sampling=None)
    assert (sample.turns.ended, sample.text, sample.turns.refusals, len(sample.branches)) == ("answer", "Yes.", 3, 4)
    lengths = [len(each.prompt_ids) + len(each.episode.ids) for each in sample.trajectory.sequences]
    assert max(lengths) <= 100 < sum(lengths) / 2


def test_a_replys_limit_is_the_least_of_the_requests_the_contexts_and_its_own_paths():
    def ask(client):
        first = client.chat([user("a")], max_tokens=7)
        client.ask("b")
        client.chat([user("a"), first, user("c")])
        client.ask("d" * 100, max_tokens=900)

    sampler = says("Yes.")
    play_agent(ask, sampler, context=200, sampling=Sampling(max_new_tokens=170))
    opening, _, extended, long = (len(ids) for ids, _ in sampler.asked)
    assert [limit for _, limit in sampler.asked] == [7, 170, 170 - (extended - opening), 200 - long]


def test_parallel_calls_cannot_take_an_episode_past_the_size_that_memory_is_planned_for():
    def fan_out(client):
        with ThreadPoolExecutor(12) as pool:
            list(pool.map(client.ask, "abcdefghijkl"))

    def slow_and_endless(_):
        time.sleep(0.01)
        return "x" * 999

    sample = play_agent(fan_out, Player(slow_and_endless), context=400, sampling=Sampling(max_new_tokens=300))
    tokens = sum(len(each.prompt_ids) + len(each.episode.ids) for each in sample.trajectory.sequences)
    assert sample.turns.ended == "max_tokens"
    assert 300 < tokens <= 20 + 300 + 300 <= largest_episode(300, 20, 400)


def test_a_first_request_that_is_too_long_is_not_the_policys_doing():
    sample = play_agent(lambda client: client.ask("x" * 500), says("Yes."), context=100)
    assert sample.score.total is None
    assert "first call was refused. This model's maximum context length is 100" in sample.fault


def crash(client):
    client.ask("Go.")
    raise KeyError("no such page")


def hang(client):
    client.ask("Go.")
    for _ in range(200):
        time.sleep(0.05)


def leave(client):
    sys.exit(3)


def as_async(play):
    async def agent(base_url, api_key, prompt):
        client = Client(base_url, api_key)
        if prompt == "fine":
            return await client.ask_async("Go.")
        if play is hang:
            await asyncio.sleep(30)
        return play(client)

    return agent


def as_sync(play):
    def agent(base_url, api_key, prompt):
        client = Client(base_url, api_key)
        return client.ask("Go.") if prompt == "fine" else play(client)

    return agent


@pytest.mark.parametrize("wrap", [as_sync, as_async])
@pytest.mark.parametrize(
    ("play", "cause", "shown"),
    [(crash, "KeyError: 'no such page'", "in crash"), (hang, "0.5 s (`tool_timeout`)", "in agent"), (leave, "3", "")],
)
def test_a_crash_or_a_hang_is_unscored_counted_and_shown_once(wrap, play, cause, shown, caplog):
    module = make_agent(says("Yes."), zero, agent=wrap(play), tool_timeout=0.5)
    with caplog.at_level(logging.WARNING):
        recorder = fit(module, make_data(["fine", "broken"], prompts_per_round=2, shuffle=False))
    assert recorder.metrics[0]["ended/fault"] == recorder.metrics[0]["reward/unscored"] == 0.5
    assert recorder.rounds[0].mask.sum() == 2 * 5
    (report,) = [record.getMessage() for record in caplog.records if "The agent failed" in record.getMessage()]
    assert cause in report
    assert shown in report
    assert play is not crash or "program.py" not in report


def slowly(text):
    time.sleep(0.25)
    return "Yes."


def test_waiting_for_the_model_or_for_a_thread_does_not_count(monkeypatch):
    monkeypatch.setattr("lit_rlhf.agents.program.MOST_AGENT_THREADS", 2)
    running = set()
    most_at_once = []

    def ask(client):
        running.add(client)
        most_at_once.append(len(running))
        client.ask("Go.")
        running.remove(client)

    (group,) = roll_out(make_agent(Player(slowly), zero, agent=with_client(ask), tool_timeout=0.2), group_size=4)
    assert [sample.turns.ended for sample in group] == ["answer"] * 4
    assert max(most_at_once) == 2


def test_an_async_agent_may_make_a_blocking_call():
    async def blocking(base_url, api_key):
        await asyncio.sleep(0)
        reply = Client(base_url, api_key).ask("Go.")
        await asyncio.sleep(0)
        return reply

    (group,) = roll_out(make_agent(Player(slowly), zero, agent=blocking, tool_timeout=0.3), group_size=4)
    assert [(sample.text, sample.fault) for sample in group] == [("Yes.", "")] * 4


def test_an_async_agent_that_blocks_for_good_stops_the_run_and_not_the_next_one(caplog):
    released = threading.Event()

    async def stuck(base_url, api_key):
        released.wait(30)

    async def sound(base_url, api_key):
        return await Client(base_url, api_key).ask_async("Go.")

    try:
        with pytest.raises(UsageError, match="The agent failed in all 6 episodes.*tool_timeout"):
            fit(make_agent(says("Yes."), zero, agent=stuck, tool_timeout=0.2))
        assert "in stuck" in caplog.text
        assert "Make the agent a sync function" in caplog.text
        assert roll_out(make_agent(says("Yes."), zero, agent=sound, tool_timeout=5))[0][0].text == "Yes."
    finally:
        released.set()


def test_512_async_episodes_run_at_once_on_a_few_threads():
    import aiohttp

    started = []
    all_have_started = asyncio.Event()
    threads = []

    async def ask(base_url, api_key, model):
        started.append(api_key)
        if len(started) == 512:
            all_have_started.set()
        await all_have_started.wait()
        body = {"model": model, "messages": [user("Go.")]}
        async with aiohttp.ClientSession(headers={"authorization": f"Bearer {api_key}"}) as session:
            response = await (await session.post(f"{base_url}/chat/completions", json=body)).json()
        threads.append(threading.active_count())
        return response["choices"][0]["message"]["content"]

    before = threading.active_count()
    (group,) = roll_out(make_agent(says("Yes."), zero, agent=ask), group_size=512)
    assert {sample.text for sample in group} == {"Yes."}
    assert len(set(started)) == 512
    assert max(threads) <= before + 6


def test_an_episode_without_a_call_stops_a_new_run_and_later_gets_no_score():
    def lazy(base_url, api_key, prompt):
        if prompt == "call":
            Client(base_url, api_key).ask("Go.")
        return 1.0

    with pytest.raises(UsageError, match="In 2 of 4 episodes, the agent returned without calling the policy"):
        fit(make_agent(says("Yes."), None, agent=lazy), make_data(["call", "skip"], prompts_per_round=2))
    data = make_data(["call", "call", "call", "skip"], prompts_per_round=2, shuffle=False)
    recorder = fit(make_agent(says("Yes."), None, agent=lazy), data, max_epochs=2)
    assert recorder.metrics[1]["ended/fault"] == recorder.metrics[1]["reward/unscored"] == 0.5
    assert recorder.rounds[1].mask.sum() == 2 * 5


@pytest.mark.parametrize(("calls", "message"), [(1, "without calling the policy"), (2, "a key that is not its own")])
def test_a_client_that_episodes_share_stops_the_run(calls, message):
    clients = []
    both_have_started = threading.Barrier(2)
    both_have_asked = threading.Barrier(2)

    def with_global_client(base_url, api_key):
        clients.append(Client(base_url, api_key))
        both_have_started.wait(5)
        clients[0].ask("Go.")
        both_have_asked.wait(5)
        if calls == 2 and api_key != clients[0].api_key:
            time.sleep(0.3)  # The client's own episode ends meanwhile.
            clients[0].ask("More.")
        return 1.0

    with pytest.raises(UsageError, match=f"{message}. Make the client inside the agent"):
        roll_out(make_agent(says("Yes."), None, agent=with_global_client), group_size=2)


def test_a_refusal_that_the_agent_catches_is_shown(caplog):
    def wants_two(client):
        with suppress(Refused):
            client.ask("Go.", n=2)

    sample = play_agent(wants_two, says("Yes."))
    assert sample.score.total is None and "All its calls were refused" in sample.fault
    sample = play_agent(lambda client: wants_two(client) or client.ask("Go."), says("Yes."))
    assert sample.score.total == 0 and "A call was refused, and the agent went on" in caplog.text


def test_a_reply_that_the_agents_framework_cannot_use_is_scored():
    class_of_sdk = type("ModelBehaviorError", (Exception,), {"__module__": "agents.exceptions"})

    def give_up(client):
        client.ask("Go.")
        raise class_of_sdk("Tool search not found in agent Maths")

    sample = play_agent(give_up, says("Yes."), None)
    assert (sample.turns.ended, sample.score.total, sample.trajectory.num_chosen) == ("done", 0.0, 5)


def test_a_stopped_episode_is_scored_by_what_earlier_rounds_reported_also_after_a_resume(tmp_path):
    def dialogue(base_url, api_key, model, prompt):
        Client(base_url, api_key, f"{model}:user").ask("Ask.")
        for _ in range(int(prompt)):
            Client(base_url, api_key, f"{model}:helper").ask("Answer.")
        return {"user": None, "helper": -5.0}

    def run(**options):
        module = make_agent(says("Yes."), None, agent=dialogue, max_turns=2)
        return module, fit(module, make_data(["1", "9"], prompts_per_round=1, shuffle=False), **options)

    module, _ = run(max_epochs=1)
    module.trainer.save_checkpoint(tmp_path / "first.ckpt")
    for _, recorder in (run(max_epochs=2), run(max_epochs=2, ckpt_path=tmp_path / "first.ckpt")):
        assert (recorder.metrics[-1]["ended/max_turns"], recorder.metrics[-1]["reward/mean"]) == (1.0, -5.0)
        assert recorder.rounds[-1].scores.tolist() == [-5.0, -5.0]  # The user's role has no row.
        assert recorder.rounds[-1].mask.sum() == 2 * 5


def test_a_samplers_error_stops_the_run_even_if_the_agent_catches_it():
    with pytest.raises(UsageError, match="returned 4 tokens more than were asked for"):
        play_agent(lambda client: catch_and_return(client), IgnoresTheLimit(), sampling=Sampling(max_new_tokens=1))


class IgnoresTheLimit:
    def sample(self, policy, requests, sampling):
        return says("Yes.").sample(policy, requests, Sampling())


@pytest.mark.slow
def test_a_command_waits_for_its_turn_without_a_deadline_and_prints_its_score():
    script = (
        "import json, os, urllib.request as r\n"
        "body = json.dumps({'model': 'policy', 'messages': [{'role': 'user', 'content': 'Go.'}]}).encode()\n"
        "headers = {'x-api-key': os.environ['OPENAI_API_KEY']}\n"
        "r.urlopen(r.Request(os.environ['OPENAI_BASE_URL'] + '/chat/completions', body, headers))\n"
        "print('Done.'); print(0.5)"
    )
    command = AgentCommand([sys.executable, "-S", "-c", script], max_processes=1)

    def very_slowly(text):
        time.sleep(0.8)
        return "Yes."

    (group,) = roll_out(make_agent(Player(very_slowly), None, agent=command, tool_timeout=1.5), group_size=3)
    assert [sample.score.total for sample in group] == [0.5] * 3


def test_the_blocking_calls_of_async_agents_run_at_once_on_threads_that_do_not_hold_up_the_exit():
    all_are_running = threading.Barrier(40)  # asyncio's own pool has at most 32 threads.

    def ask(client):
        all_are_running.wait(5)
        client.ask("Go.")
        return float(threading.current_thread().daemon)

    async def agent(base_url, api_key):
        return await asyncio.to_thread(ask, Client(base_url, api_key))

    (group,) = roll_out(make_agent(says("Yes."), None, agent=agent), group_size=40)
    assert [sample.score.total for sample in group] == [1.0] * 40


def test_an_async_agents_wait_for_a_thread_does_not_count_either(monkeypatch):
    monkeypatch.setattr("lit_rlhf.agents.program.MOST_AGENT_THREADS", 1)
    monkeypatch.setattr("lit_rlhf.agents.program._AgentLoop._by_process", {})
    askers = set()
    most_at_once = []

    def ask(client):
        askers.add(client)
        most_at_once.append(len(askers))
        client.ask("Go.")
        askers.remove(client)

    async def agent(base_url, api_key):
        await asyncio.to_thread(ask, Client(base_url, api_key))

    (group,) = roll_out(make_agent(Player(slowly), zero, agent=agent, tool_timeout=0.4), group_size=4)
    assert [sample.turns.ended for sample in group] == ["answer"] * 4
    assert max(most_at_once) == 1


def test_the_user_hears_once_that_requests_have_used_up_the_tokens(caplog):
    def resend(client):
        for step in range(9):
            client.ask(f"{'Instructions. ' * 5} Step {step}.")

    module = make_agent(says("Yes."), None, agent=with_client(resend), sampling=Sampling(max_new_tokens=200))
    (group,) = roll_out(module, group_size=2)
    assert [sample.turns.ended for sample in group] == ["max_tokens"] * 2
    assert caplog.text.count("raise `sampling.max_new_tokens`") == 1


@pytest.mark.parametrize("leak", ["return text", "return object", "raise"])
def test_an_episodes_key_reaches_no_sample_and_no_log(leak, caplog):
    keys = []

    def agent(base_url, api_key):
        keys.append(api_key)
        Client(base_url, api_key).ask(f"My key is {api_key}.")
        if leak == "raise":
            raise ValueError(f"No luck with {api_key}.")
        return f"I used {api_key}." if leak == "return text" else {"client": [api_key]}

    ((sample,),) = roll_out(make_agent(says("Yes."), zero, agent=agent))
    assert keys[0] not in repr(sample) + caplog.text


def test_an_agent_that_dies_of_the_contexts_error_is_scored_whatever_its_other_calls_did_since():
    def three_sub_agents(client):
        errors = []
        for text in ("x" * 150, "x" * 160, "Go."):
            try:
                client.ask(text)
            except Refused as error:
                errors.append(error)
        raise errors[0]

    sample = play_agent(three_sub_agents, says("Yes."), None, context=160)
    assert (sample.turns.ended, sample.score.total, sample.turns.refusals) == ("max_tokens", 0.0, 2)


PROFILED_AFTER_AGENTS = """
import cProfile, threading, time
from lit_rlhf.agents.program import _Interruptible

_Interruptible(lambda: None)()
cProfile.Profile().runcall(lambda: None)

stuck = _Interruptible(lambda: time.sleep(99))
threading.Thread(target=stuck, daemon=True).start()
time.sleep(0.2)
stuck.interrupt()
cProfile.Profile().runcall(lambda: None)
"""


@pytest.mark.slow
def test_a_profiler_still_works_after_a_sync_agent_has_returned_or_has_been_ended():
    assert subprocess.run([sys.executable, "-c", PROFILED_AFTER_AGENTS], timeout=60).returncode == 0

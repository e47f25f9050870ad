"""Threads, processes, environments and checkpoints stay bounded, whatever users' code does."""

import asyncio
import logging
import os
import random
import threading
import time

import lightning as L
import psutil
import pytest
import torch

from lit_rlhf import Environment, Sampling, Step, UsageError
from lit_rlhf.core import concurrency
from lit_rlhf.environments import TextArena, session
from lit_rlhf.rewards import Reward
from lit_rlhf.rollout import dispatch
from tests.environments.common import Dice, add, call, make_agent, play, replies, roll_out, says
from tests.rollout.common import Plain, Remote
from tests.runs import fit, make_data, make_module, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:An episode gets no score")


def power(exponent: int) -> int:
    """Holds the GIL for as long as it takes."""
    return 9**9**exponent % 1000


def test_a_tool_that_holds_the_gil_is_killed_in_its_worker_and_the_next_call_works():
    before = set(psutil.Process().children())
    player = says(call("power", exponent=9), call("power", exponent=1), "Done.")
    module = make_agent(player, tools=[power], tool_workers=2, tool_timeout=0.5)
    (transcript,) = module.generate(["Go."], transcripts=True)
    answers = [message["content"] for message in transcript if message["role"] == "tool"]
    assert answers == ["Error: power: no answer within 0.5 s.", "489"]
    assert set(psutil.Process().children()) <= before


def test_a_tool_gives_the_same_replies_in_a_worker():
    class Unpicklable:
        lock = None

        def __init__(self):
            self.lock = threading.Lock()

        def __str__(self):
            return "an object"

    async def anything(kind: str) -> object:
        """Returns or raises."""
        return {"list": [1, "a"], "object": Unpicklable(), "none": None}[kind]

    calls = [call("anything", kind=kind) for kind in ("list", "object", "none", "other")] + [call("add", a="x")]

    def played(workers):
        module = make_agent(says("".join(calls), "Done."), tools=[anything, add], tool_workers=workers)
        ((sample,),) = roll_out(module)
        module.collector.close()
        return replies(sample), sample.turns.errors, sample.turns.exceptions

    assert played(2) == played(0)
    assert played(0)[0][:4] == ["[1, 'a']", "an object", "None", "Error: anything: KeyError: 'other'"]


def test_a_worker_that_dies_costs_one_call():
    def crash() -> None:
        """Ends its process."""
        os._exit(3)

    module = make_agent(says(call("crash"), call("add", a=1), "Done."), tools=[crash, add], tool_workers=1)
    ((sample,),) = roll_out(module)
    module.collector.close()
    assert replies(sample) == ["Error: crash: its worker process died with exit code 3.", "2"]


def test_a_stuck_thread_is_reported_with_its_stack(over, caplog):
    def spins_in_here() -> None:
        """Never returns."""
        over.wait()

    with caplog.at_level(logging.WARNING):
        play(says(call("spins_in_here"), "Done."), tools=[spins_in_here], tool_timeout=0.1)
    assert "is still running at" in caplog.text and "in spins_in_here" in caplog.text and "over.wait()" in caplog.text


@pytest.mark.parametrize("where", ["tool", "step"])
def test_when_every_call_hangs_the_threads_are_bounded_and_the_run_says_why_it_stops(monkeypatch, over, where):
    hanging = []

    def hang() -> None:
        """Never returns."""
        hanging.append(threading.get_ident())
        over.wait()

    class Hangs(Environment):
        def step(self, message):
            hang()

    already_stuck = len(concurrency._this_process().stuck_calls)
    monkeypatch.setattr(concurrency, "MOST_STUCK_THREADS", already_stuck + 8)
    monkeypatch.setattr(session, "_MOST_TOOL_THREADS", 8)
    monkeypatch.setattr(dispatch, "MOST_OPEN_ENVIRONMENTS", 8)
    options = {"tools": [hang]} if where == "tool" else {"environment_factory": Hangs}
    module = make_agent(says(call("hang") if where == "tool" else "a", "Done."), tool_timeout=0.1, **options)
    with pytest.raises(UsageError, match=r"(?s)still running.*`tool_workers`.*in hang"):
        roll_out(module, ["Go."] * 50, group_size=4)
    assert 8 <= len(hanging) <= 16


def test_episodes_share_a_few_threads():
    threads = set()

    def note() -> None:
        """Notes its thread."""
        threads.add(threading.current_thread())
        time.sleep(0.01)

    roll_out(
        make_agent(says(call("note"), call("note"), call("note"), "Done."), tools=[note]), ["Go."] * 4, group_size=8
    )
    assert len(threads) <= 40  # There are 96 calls, of which 32 run at once.


@pytest.mark.parametrize("rounds_ahead", [0, 1])
def test_a_large_round_opens_its_environments_in_waves_and_is_the_same_round(caller, monkeypatch, rounds_ahead):
    def run(most_open):
        open_now, counts = set(), []

        class Counted(Dice):
            def reset(self, seed):
                open_now.add(self)
                counts.append(len(open_now))
                return super().reset(seed)

            def close(self):
                open_now.remove(self)

        def reward(environments):
            assert open_now >= set(environments)
            return [environment.state % 5 for environment in environments]

        monkeypatch.setattr(dispatch, "MOST_OPEN_ENVIRONMENTS", most_open)
        options = {"environment_factory": Counted, "sampling": Sampling(max_new_tokens=99), "group_size": 2}
        data = make_data(prompts_per_round=5, rounds_ahead=rounds_ahead)
        last_round = fit(make_module(policy=caller, reward=reward, **options), data, max_epochs=2).rounds[-1]
        assert not open_now
        return max(counts), (last_round.ids.tolist(), last_round.scores.tolist())

    (most_in_waves, in_waves), (most_at_once, at_once) = run(4), run(256)
    assert (most_in_waves, most_at_once) == (4, 10) and in_waves == at_once


def test_a_checkpoint_holds_each_row_once(caller, tmp_path):
    def size(row_bytes):
        rows = [{"prompt": "Go.", "document": letter * row_bytes} for letter in "abcd"]
        options = {"tools": [add], "max_turns": 1, "group_size": 16, "sampling": Sampling(max_new_tokens=4)}
        module = make_module(policy=caller, reward=lambda document, completion_ids: map_ids(completion_ids), **options)
        trainer = make_trainer()
        trainer.fit(module, datamodule=make_data(rows, prompts_per_round=4, rounds_ahead=1))
        trainer.save_checkpoint(tmp_path / "end.ckpt")
        return (tmp_path / "end.ckpt").stat().st_size

    def map_ids(completion_ids):
        return [float(sum(ids)) for ids in completion_ids]

    assert 4 * 100_000 <= size(100_001) - size(1) + 1000 < 5 * 100_000


class DrawsInReset(Environment):
    def reset(self):
        time.sleep(0.01)
        return f"{random.random():.2f} {torch.rand(1).item():.2f}"

    def step(self, message):
        return Step(reward=len(message), done=True)


@pytest.mark.parametrize("factory", [DrawsInReset, lambda: TextArena("GuessTheNumber-v0")], ids=["reset", "step"])
def test_environments_that_seed_the_global_generators_leave_the_training_runs_draws_alone(caller, factory):
    drawn = []

    def draw(*_):
        for _ in range(100):
            drawn.append(random.random())
            time.sleep(0.001)

    seeds = L.pytorch.callbacks.LambdaCallback(on_train_start=lambda *_: random.seed(5), on_before_backward=draw)
    options = {"environment_factory": factory, "sampler": Remote(), "sampling": Sampling(max_new_tokens=200)}
    module = make_module(policy=caller, max_turns=2, group_size=2, **options)
    fit(module, make_data(rounds_ahead=1), callbacks=[seeds], max_epochs=2)
    generator = random.Random(5)
    assert drawn and drawn == [generator.random() for _ in drawn]


def test_the_environments_of_many_episodes_can_share_one_module_as_their_opponent():
    opponent = make_module()
    (expected,) = opponent.generate(["ab"])

    class Game(Environment):
        def reset(self):
            pass

        def step(self, message):
            return Step("", reward=float(opponent.generate(["ab"]) == [expected]), done=True)

    groups = roll_out(make_agent(says("hi"), reward=None, environment_factory=Game), ["Go."] * 2, group_size=4)
    assert [[sample.score.total for sample in group] for group in groups] == [[1.0] * 4] * 2


def test_async_code_is_told_how_to_wait_for_a_module_that_another_thread_is_using(over):
    is_sampling = threading.Event()

    class Waits(Plain):
        def sample(self, policy, requests, sampling):
            is_sampling.set()
            over.wait(20)
            return super().sample(policy, requests, sampling)

    opponent = make_module(sampler=Waits())

    async def asks_the_opponent(completions):
        with pytest.raises(UsageError, match=r"await asyncio\.to_thread"):
            opponent.generate(["ab"])
        over.set()
        return [len(await asyncio.to_thread(opponent.generate, ["ab"]))]

    other_caller = threading.Thread(target=opponent.generate, args=(["ab"],))
    other_caller.start()
    is_sampling.wait(20)
    assert Reward(asks_the_opponent)(completions=["a"]) == [1]
    other_caller.join()

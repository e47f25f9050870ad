"""Blocking rewards that are slow run side by side, unless they need the calling thread."""

import contextlib
import functools
import io
import random
import signal
import sqlite3
import sys
import threading
import time

import pytest

from lit_rlhf.rewards import Reward, VerlReward
from tests.rewards.samples import totals
from tests.runs import fit, make_data, make_module


def slow(completions):
    time.sleep(0.2)
    return [1.0] * len(completions)


# It stands for a library's function, whose use of an alarm cannot be seen in the reward's own code.
LIBRARY = {"set_alarm_handler": functools.partial(signal.signal, signal.SIGALRM)}


def limits_its_time_and_hides_errors(completions):
    try:
        previous = LIBRARY["set_alarm_handler"](signal.SIG_IGN)
        LIBRARY["set_alarm_handler"](previous)
        return [10.0] * len(completions)
    except Exception:
        return [0.0] * len(completions)


def test_two_blocking_rewards_wait_at_the_same_time():
    both_are_waiting = threading.Barrier(2, timeout=20)

    def first(completions):
        both_are_waiting.wait()
        return [1.0] * len(completions)

    def second(completions):
        both_are_waiting.wait()
        return [10.0] * len(completions)

    assert totals([first, second], ["a", "b"]) == [11.0, 11.0]


def test_rewards_that_only_write_to_the_same_log_still_overlap():
    both_are_waiting = threading.Barrier(2, timeout=20)
    calls = []
    ended_at = {}

    def waits(completions, name):
        calls.append(name)
        both_are_waiting.wait()
        ended_at[name] = time.monotonic()
        return [1.0] * len(completions)

    assert totals([functools.partial(waits, name="first"), functools.partial(waits, name="second")], ["a"]) == [2.0]


def test_a_reward_sees_the_file_that_the_slow_one_before_it_wrote(tmp_path):
    def writes(completions):
        time.sleep(0.2)
        (tmp_path / "verdict").touch()
        return [0.0]

    def reads(completions):
        return [float((tmp_path / "verdict").exists())]

    assert totals([writes, reads], ["a"]) == [1.0]


def test_a_reward_in_order_waits_though_its_code_shows_no_reason_to():
    has_answered = threading.Event()

    def asks(completions):
        time.sleep(0.2)
        has_answered.set()
        return [0.0]

    def reads(completions):
        return [float(has_answered.is_set())]

    assert totals([asks, Reward(reads, in_order=True)], ["a"]) == [1.0]


VERDICTS = {}


def ask_the_judge(completion):
    time.sleep(0.2)
    VERDICTS[completion] = 1.0
    return 1.0


def through_a_global_cache():
    VERDICTS.clear()
    return [lambda completions: [ask_the_judge(completions[0])], lambda completions: [VERDICTS.get(completions[0], 0)]]


def through_a_method_of_the_cache():
    first, _ = through_a_global_cache()
    look_up = VERDICTS.get
    return [first, lambda completions: [look_up(completions[0], 0)]]


def through_settings_that_hold_the_cache():
    first, _ = through_a_global_cache()
    settings = {"caches": [VERDICTS]}
    return [first, lambda completions: [settings["caches"][0].get(completions[0], 0)]]


def through_one_object():
    class Judge:
        verdict = 0.0

        def first(self, completions):
            time.sleep(0.2)
            self.verdict = 1.0
            return [1.0]

        def second(self, completions):
            return [self.verdict]

    judge = Judge()
    return [judge.first, judge.second]


def through_a_variable():
    verdict = 0.0

    def first(completions):
        nonlocal verdict
        time.sleep(0.2)
        verdict = 1.0
        return [1.0]

    return [first, lambda completions: [verdict]]


def through_standard_output():
    def prints(completions, text):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            time.sleep(0.2)
            print(text)
        return [float(output.getvalue().strip() == text)]

    return [functools.partial(prints, text="first"), functools.partial(prints, text="second")]


def through_the_global_generator():
    def draws(completions, seed):
        random.seed(seed)
        time.sleep(0.2)
        return [float(random.random() == random.Random(seed).random())]

    return [functools.partial(draws, seed=1), functools.partial(draws, seed=2)]


def through_a_connection_of_the_calling_thread():
    connection = sqlite3.connect(":memory:")
    return [slow, lambda completions: [connection.execute("select 1").fetchone()[0]]]


@pytest.mark.parametrize(
    "make_rewards",
    [
        through_a_global_cache,
        through_a_method_of_the_cache,
        through_settings_that_hold_the_cache,
        through_one_object,
        through_a_variable,
        through_standard_output,
        through_the_global_generator,
        through_a_connection_of_the_calling_thread,
    ],
)
def test_slow_rewards_that_share_state_score_as_they_would_in_a_loop(make_rewards):
    stdout = sys.stdout
    assert totals(make_rewards(), ["a"]) == [2.0]
    assert sys.stdout is stdout


def test_a_rewards_state_is_read_on_the_thread_that_calls_it():
    class Novelty:
        def __init__(self):
            self.seen = sqlite3.connect(":memory:")
            self.seen.execute("create table seen(text)")

        def __call__(self, completions):
            self.seen.executemany("insert into seen values (?)", [(text,) for text in completions])
            return [1.0] * len(completions)

        def state_dict(self):
            return {"rows": self.seen.execute("select count(*) from seen").fetchone()[0]}

        def load_state_dict(self, state):
            pass

    reward = Novelty()
    fit(make_module(reward=reward))
    assert reward.state_dict() == {"rows": 12}


def test_an_async_reward_may_call_a_blocking_one_that_awaits_in_its_turn():
    async def score(data_source, solution_str, ground_truth, extra_info=None):
        return 1.0

    inner = Reward(VerlReward(score), max_concurrency=2)

    async def outer(completions):
        return inner(completions=completions, ground_truth=["1"], data_source=["x"])

    assert totals(outer, ["a"]) == [1.0]


def test_a_reward_that_sets_an_alarm_gets_the_main_thread_after_a_slow_one():
    assert totals([slow, limits_its_time_and_hides_errors], ["a"]) == [11.0]


def test_with_rounds_ahead_a_reward_that_sets_an_alarm_is_refused_and_does_not_score_0():
    module = make_module(reward=limits_its_time_and_hides_errors)
    with pytest.raises(Exception, match="workers=1"):
        fit(module, make_data(rounds_ahead=1))

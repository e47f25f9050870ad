"""Blocking rewards that are slow run side by side, unless they need the calling thread."""

import signal
import threading
import time

import pytest

from lit_rlhf.rewards import Reward
from tests.rewards.samples import totals
from tests.runs import fit, make_data, make_module


def slow(completions):
    time.sleep(0.2)
    return [1.0] * len(completions)


def limits_its_time_and_hides_errors(completions):
    try:
        previous = signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.signal(signal.SIGALRM, previous)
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


def test_a_reward_in_order_sees_what_the_slow_one_before_it_left_behind():
    left_behind = []

    def leaves(completions):
        time.sleep(0.2)
        left_behind.append(threading.current_thread())
        return [0.0] * len(completions)

    def reads(completions):
        return [float(left_behind == [threading.current_thread()])] * len(completions)

    assert totals([leaves, Reward(reads, in_order=True)], ["a"]) == [1.0]


def test_a_reward_that_sets_an_alarm_gets_the_main_thread_after_a_slow_one():
    assert totals([slow, limits_its_time_and_hides_errors], ["a"]) == [11.0]


def test_with_rounds_ahead_a_reward_that_sets_an_alarm_is_refused_and_does_not_score_0():
    module = make_module(reward=limits_its_time_and_hides_errors)
    with pytest.raises(Exception, match="workers=1"):
        fit(module, make_data(rounds_ahead=1))

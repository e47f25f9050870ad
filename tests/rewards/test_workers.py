import copy
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from lit_rlhf.rewards import Reward
from lit_rlhf.rewards.reward import RewardError
from lit_rlhf.rewards.scorer import Scorer
from tests.rewards.samples import sample, score, score_with, totals

pytestmark = pytest.mark.timeout(60)


def spins_on_x(completions):
    return [9**9**9**9 if text == "x" else len(text) for text in completions]  # in C, where no signal handler runs


def process_id(completions):
    return [os.getpid()] * len(completions)


def is_running(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def soon(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def test_a_spinning_sample_is_stopped_counted_and_leaves_the_others_scored():
    before, start = set(psutil.Process().children()), time.monotonic()
    scores, metrics = score(Reward(spins_on_x, timeout=0.7), ["a", "x", "abc"])
    assert time.monotonic() - start < 4
    assert [each.total for each in scores] == [1, None, 3]
    assert metrics["reward/spins_on_x/timed_out"] == [0, 1, 0]
    assert set(psutil.Process().children()) <= before


def test_a_timeout_gets_the_score_that_the_user_set():
    assert totals(Reward(spins_on_x, weight=2, timeout=0.2, on_timeout=-1), ["x"]) == [-2]


def test_the_limit_is_for_each_completion_and_not_for_the_call():
    assert totals(Reward(lambda completions: [time.sleep(0.2) or 1], timeout=0.9), ["a"] * 5) == [1] * 5


def test_a_timeout_kills_children_in_other_sessions_and_orphans_too(tmp_path):
    def leaves_children(completions):
        apart = subprocess.Popen(["sleep", "30"], start_new_session=True)
        orphan = subprocess.check_output("sleep 30 >/dev/null & echo $!", shell=True, text=True)
        (tmp_path / "pids").write_text(f"{os.getpid()} {apart.pid} {orphan}")
        time.sleep(30)

    assert totals(Reward(leaves_children, timeout=1), ["a"]) == [None]
    assert soon(lambda: not any(map(is_running, (tmp_path / "pids").read_text().split())))


@pytest.mark.skipif(sys.platform != "linux", reason="relies on F_SETSIG")
def test_a_spinning_worker_dies_with_a_trainer_that_was_killed():
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    reward = Reward(lambda completions: sender.send(os.getpid()) or spins_on_x(completions), timeout=30)
    trainer = context.Process(target=totals, args=(reward, ["x"]))
    trainer.start()
    try:
        assert receiver.poll(20)
        worker = psutil.Process(receiver.recv())
    finally:
        trainer.kill()
        trainer.join()
    died = soon(lambda: not is_running(worker.pid))
    if not died:
        worker.kill()
    assert died


def test_workers_run_in_parallel_and_keep_the_order():
    barrier = multiprocessing.get_context("fork").Barrier(3)

    def together(completions):
        barrier.wait(timeout=20)
        return [float(completions[0])]

    assert totals(Reward(together, workers=3), list("012345")) == [0, 1, 2, 3, 4, 5]


def test_a_worker_that_dies_is_an_error_and_never_a_zero():
    def crashes(completions):
        return [os.kill(os.getpid(), signal.SIGKILL) if completions == ["x"] else 1]

    with pytest.raises(RewardError, match="'x'.*died with exit code -9"):
        totals(Reward(crashes, workers=1), ["a", "x"])
    assert totals(Reward(crashes, workers=1, on_error="skip"), ["a", "x", "b"]) == [1, None, 1]


def test_each_of_many_crashes_among_quick_calls_costs_only_its_own_completion():
    def crashes(completions):
        return [os._exit(0) if completions == ["x"] else 1]

    texts = ["x" if index % 128 == 5 else "a" for index in range(512)]
    reward = Reward(crashes, workers=4, on_error="skip")
    assert reward(completions=texts) == [None if text == "x" else 1 for text in texts]
    reward.close()


def test_a_worker_that_was_killed_between_calls_is_replaced():
    reward = Reward(process_id, workers=1)
    (first,) = reward(completions=["a"])
    os.kill(int(first), signal.SIGKILL)
    assert soon(lambda: not is_running(first))
    assert reward(completions=["a"]) not in ([first], [None])
    reward.close()


def test_an_error_ends_the_calls_that_are_still_running():
    reward = Reward(lambda completions: [1 / 0] if completions == ["a"] else spins_on_x(completions), workers=2)
    before = set(psutil.Process().children())
    with pytest.raises(RewardError, match="(?s)sample 1.*ZeroDivisionError"):
        totals(reward, ["x", "a"])
    assert set(psutil.Process().children()) <= before


def test_what_a_worker_prints_is_not_lost(tmp_path, monkeypatch):
    with open(tmp_path / "log", "w") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        totals(Reward(lambda completions: [print("seen") or 1], workers=1), ["a"])
    assert (tmp_path / "log").read_text() == "seen\n"


def test_workers_last_between_calls_end_on_close_and_start_again():
    scorer = Scorer(Reward(process_id, workers=1))

    def worker():
        return score_with(scorer, [sample()])[0][0].total

    first = worker()
    assert worker() == first != os.getpid()
    scorer.close()
    assert not is_running(first)
    assert is_running(worker())
    scorer.close()


def test_columns_that_cannot_be_pickled_reach_workers():
    reward = Reward(lambda check, lock: [check[0]()], workers=2)
    for offset in (0, 10):
        checks = [lambda value=offset + index: value for index in range(3)]
        assert reward(check=checks, lock=[threading.Lock()] * 3) == [offset, offset + 1, offset + 2]
    reward.close()


def test_a_reward_in_a_worker_may_start_processes():
    def forks(completions):
        child = multiprocessing.get_context("fork").Process(target=os._exit, args=(3,))
        child.start()
        child.join()
        return [child.exitcode]

    assert totals(Reward(forks, timeout=20), ["a"]) == [3]


def test_threads_that_share_a_reward_each_get_their_own_scores():
    reward = Reward(spins_on_x, timeout=20)
    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda size: reward(completions=["a" * size] * 5), range(8)))
    reward.close()
    assert found == [[size] * 5 for size in range(8)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda reward: pickle.loads(pickle.dumps(reward))])
def test_a_copy_of_a_running_reward_has_its_own_worker(duplicate):
    reward = Reward(process_id, timeout=20)
    (worker,) = reward(completions=["a"])
    assert totals(duplicate(reward), ["a"]) != [worker]
    assert reward(completions=["a"]) == [worker]
    reward.close()

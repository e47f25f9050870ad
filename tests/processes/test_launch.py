"""The launcher itself: how ranks end, and what one run may leave for the next."""

import os
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

from tests.processes.launch import Job, World, launch

pytestmark = pytest.mark.slow


def rank_one_leaves_early(how):
    """Rank 0 comes late to the last collective, which rank 1 does not wait for or never reaches."""
    dist.init_process_group("gloo")
    dist.barrier()
    total = torch.ones(1)
    if dist.get_rank() == 0:
        time.sleep(0.3)
        dist.all_reduce(total)
        return float(total)
    if how == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if how == "raise":
        raise KeyError("no such answer")
    dist.all_reduce(total, async_op=True)


def test_a_rank_that_has_returned_still_serves_its_peers_last_collective():
    assert launch(rank_one_leaves_early, 2, "return") == 2


@pytest.mark.parametrize(("how", "cause"), [("crash", "rank 1: died, exit code -9"), ("raise", "rank 1: KeyError")])
def test_a_broken_connection_is_reported_with_what_ended_the_other_rank(how, cause):
    with pytest.raises(AssertionError, match=f"(?s)rank 0: .* by peer.*{cause}"):
        launch(rank_one_leaves_early, 2, how)


def test_ranks_that_hang_are_ended_at_the_deadline():
    job = Job(time.sleep, 2, 60)
    processes = job.processes
    with pytest.raises(AssertionError, match=r"ranks \[0, 1\] were still running"):
        job.outcomes(deadline=0.1)
    assert not any(process.is_alive() for process in processes)


def take_world_size():
    return os.getpid(), os.environ.pop("WORLD_SIZE")


def test_shared_ranks_get_their_environment_back_and_are_replaced_after_a_failure():
    world = World(2)
    first = world.run(take_world_size)
    assert world.run(take_world_size) == first
    with pytest.raises(AssertionError, match="ValueError"):
        world.run(int, "no number")
    assert not set(world.run(take_world_size)) & set(first)
    world.close()


def preloaded():
    return "tests.processes.preload" in sys.modules


def test_ranks_are_forked_with_the_libraries_loaded():
    """The fork server ignores an ImportError, after which every rank would take ten seconds longer."""
    assert launch(preloaded, 1)

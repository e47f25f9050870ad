"""How ranks learn that one of them has left. `test_two_hosts.py` has the cases that need a network between them."""

import os
import signal
import socket
import sys
import time
from unittest.mock import patch

import pytest
import torch.distributed as dist

from lit_rlhf.cli.mistakes import explain
from lit_rlhf.distributed import failure, hosts
from lit_rlhf.distributed.failure import Role, after_failure
from lit_rlhf.distributed.hosts import HostWatch
from lit_rlhf.distributed.ranks import Ranks
from tests.processes.launch import Job, shared_ranks

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="only Linux watches other hosts")]
SECONDS_TO_STOP = 0.5


def world():
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    return Ranks(dist.get_rank(), dist.get_world_size())


def lose_the_last_rank(folder):
    """Rank 0 is saving alone, rank 1 is in a slow reward, and rank 2 is killed."""
    ranks = world()
    hosts._SECONDS_TO_STOP = SECONDS_TO_STOP
    failure.SECONDS_TO_MEET = 0
    sys.stderr = (folder / f"log-{ranks.rank}").open("w")
    HostWatch(ranks, "127.0.0.1")
    if ranks.rank == 0:
        with after_failure(ranks, "test", None) as role:
            assert role is Role.ALONE
            ranks.gather("saving")
            time.sleep(4 * SECONDS_TO_STOP)
            (folder / "saved").touch()
    else:
        ranks.gather("")
    if ranks.rank == 2:
        time.sleep(SECONDS_TO_STOP)
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(60)


def test_every_rank_names_the_one_that_was_killed_and_a_save_is_finished_first(tmp_path):
    outcomes = Job(lose_the_last_rank, 3, tmp_path).outcomes(40)
    assert [text for _, text in outcomes] == ["exit code 1", "exit code 1", "exit code -9"]
    assert (tmp_path / "saved").exists()
    for rank in range(2):
        assert f"Rank 2 on {socket.gethostname()} has failed or was killed" in (tmp_path / f"log-{rank}").read_text()


def lose_the_rank_that_saves():
    ranks = world()
    failure.SECONDS_TO_MEET = 0
    failure._SECONDS_OF_SILENCE = 2 * SECONDS_TO_STOP
    failure._SECONDS_BETWEEN_REPORTS = 0.05
    if ranks.rank == 1:
        with after_failure(ranks, "test", "saves"):
            ranks.gather("saving")
            time.sleep(4 * SECONDS_TO_STOP)
            os.kill(os.getpid(), signal.SIGKILL)
    ranks.gather("")
    began = time.monotonic()
    with after_failure(ranks, "test", "waits") as role:
        return role, time.monotonic() - began


def test_a_rank_waits_for_a_long_save_only_while_the_rank_that_saves_is_alive():
    (_, (role, seconds)), (_, saver) = Job(lose_the_rank_that_saves, 2).outcomes(30)
    assert saver == "exit code -9"
    assert role is Role.WAIT
    assert seconds > 4 * SECONDS_TO_STOP


def leave_in_turn(first):
    ranks = world()
    with patch.object(hosts, "_SECONDS_TO_STOP", 0):
        watch = HostWatch(ranks, "127.0.0.1")
        if ranks.rank != first:
            time.sleep(SECONDS_TO_STOP)
        watch.stop()
    return "finished"


@pytest.mark.parametrize("first", [0, 1])
def test_a_rank_that_finishes_first_leaves_the_other_to_finish(first):
    assert shared_ranks("ddp").run(leave_in_turn, first) == ["finished"] * 2


def fail_after_the_other_rank(text):
    ranks = world()
    watch = HostWatch(ranks, "127.0.0.1")
    error = RuntimeError(text)
    if ranks.rank == 1:
        watch.stop(KeyError())
    ranks.gather("")
    if ranks.rank == 0:
        watch.stop(error)
    return explain(error)


def test_only_a_collectives_error_is_put_down_to_the_lost_rank():
    ranks = shared_ranks("ddp")
    assert ranks.run(fail_after_the_other_rank, "[gloo/tcp/pair.cc] Connection closed")[0].startswith("Rank 1 on ")
    assert ranks.run(fail_after_the_other_rank, "a bug in a reward")[0] is None


def watch_through_a_firewall():
    ranks = world()
    refusal = ConnectionRefusedError("refused")
    with patch("socket.create_connection", side_effect=refusal), patch.object(hosts, "rank_zero_warn") as warn:
        HostWatch(ranks, "127.0.0.1").stop()
    return [call.args[0] for call in warn.call_args_list]


def test_a_run_goes_on_with_a_warning_if_a_rank_cannot_connect():
    (warning,), _ = shared_ranks("ddp").run(watch_through_a_firewall)
    assert warning.startswith("Rank 1 cannot connect to port")

"""A rank that samples never waits for one that is slow to report."""

import signal
import time

import pytest
import torch.distributed as dist

from lit_rlhf.distributed import ranks
from lit_rlhf.distributed.ranks import Heartbeat, Ranks
from tests.processes.launch import Job


def steps_beside_a_silent_rank(folder, ending):
    dist.init_process_group("gloo")
    ranks._SECONDS_BETWEEN_SYNCS = 0
    beat = Heartbeat(Ranks(dist.get_rank(), 2))
    with beat.join():
        # If rank 0 waited for rank 1, it would never write this file.
        while dist.get_rank() == 1 and not (folder / "done").exists():
            time.sleep(0.01)
        for _ in range(50):
            beat.on_forward(0, 1)
        (folder / "done").touch()
        if ending == "failure" and dist.get_rank() == 0:
            raise ValueError("no more")
        if ending == "signal" and dist.get_rank() == 1:
            beat.signal = signal.SIGTERM.value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "expected"),
    [("none", ["returned"] * 2), ("failure", ["ValueError", "OtherRankFailed"]), ("signal", ["Interrupted"] * 2)],
)
def test_sampling_goes_on_and_all_ranks_still_end_together(tmp_path, ending, expected):
    assert [kind for kind, _ in Job(steps_beside_a_silent_rank, 2, tmp_path, ending).outcomes(30)] == expected

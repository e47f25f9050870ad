"""Prompts are dealt to the data-parallel group, which need not be the whole world."""

import pytest
import torch
import torch.distributed as dist

from lit_rlhf.distributed.ranks import Ranks
from tests.processes.launch import launch
from tests.runs import fit, make_data, make_module, never_ties


def with_each_rank_in_a_group_of_its_own(base):
    """Return the completions of a round, and how many of them this rank scored."""
    scored = []

    def reward(completion_ids):
        scored.extend(completion_ids)
        return never_ties(completion_ids)

    dist.init_process_group("gloo")
    own_group, _ = dist.new_subgroups(1)
    Ranks.of = classmethod(lambda cls, trainer: cls(dist.get_rank(), 2, data_parallel_group=own_group))
    run = fit(make_module(policy=base, reward=reward), make_data(), strategy="ddp", devices=2)
    return run.rounds[0].ids, len(scored), run.gradients


@pytest.mark.slow
def test_ranks_outside_each_others_group_each_run_the_whole_round(base):
    alone = fit(make_module(policy=base), make_data())
    ids, num_scored, gradients = launch(with_each_rank_in_a_group_of_its_own, 2, base)
    assert torch.equal(ids, alone.rounds[0].ids)
    assert num_scored == len(alone.rounds[0])
    torch.testing.assert_close(gradients, alone.gradients, rtol=1e-4, atol=1e-6)

import pytest
import torch
import torch.distributed as dist

from lit_rlhf.runtime.patches import failures
from tests.processes.launch import launch


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_update_is_counted_and_a_backward_pass_is_not(options):
    weight = torch.nn.Parameter(torch.ones(2))
    optimizer, counts = torch.optim.AdamW([weight], **options), []
    for _ in range(2):
        for phase in (weight.sum().backward, optimizer.step):
            counts.append(failures.count_of_writes([optimizer]))
            phase()
    counts.append(failures.count_of_writes([optimizer]))
    assert counts[0] == counts[1] < counts[2] == counts[3] < counts[4]


def counted():
    dist.init_process_group("gloo")
    (before,) = failures.collectives_begun()
    dist.all_reduce(torch.ones(1))
    failures.shared_store().set(f"rank {dist.get_rank()}", "here")
    return failures.collectives_begun()[0] - before, failures.shared_store().get("rank 1"), dist.barrier()


@pytest.mark.slow
def test_collectives_are_counted_and_the_store_is_shared():
    assert launch(counted, 2)[:2] == (1, b"here")

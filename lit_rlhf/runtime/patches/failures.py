"""The private parts of torch that show what state a failure has left behind."""

from collections.abc import Iterable

import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d
from torch.optim import Optimizer


def shared_store() -> dist.Store:
    """Return the ranks' key-value store, which works while a collective hangs."""
    return distributed_c10d._get_default_store()


def collectives_begun() -> list[int]:
    """Return how many collectives this rank has begun, in each process group that all ranks belong to."""
    groups = [group for group in distributed_c10d._world.pg_map if group.size() == dist.get_world_size()]
    return [group._get_sequence_number_for_group() for group in groups]  # type: ignore[attr-defined]


def count_of_writes(optimizers: Iterable[Optimizer]) -> int:
    """Return a number that grows whenever a weight or an optimizer's state is changed in place."""
    count = 0
    for optimizer in optimizers:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        states = [value for state in optimizer.state.values() for value in state.values()]
        count += sum(tensor._version for tensor in (*weights, *states) if isinstance(tensor, Tensor))
    return count

"""The ranks that split one micro-batch's tokens, and the differentiable collectives among them.

Every rank of such a group computes the same loss from the joined results. In backward, the group's gradients of a
rank's part are summed, so they are `size` times too large. The strategy averages over all ranks, which undoes that.
"""

import math
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from lit_rlhf.distributed.ranks import Ranks

# This rank's group of each size. torch keeps a group alive until the ranks leave, so later runs find it here.
_GROUPS: WeakValueDictionary[int, dist.ProcessGroup] = WeakValueDictionary()


def context_ranks(size: int, device: torch.device) -> Ranks:
    """Return this rank's group of `size` neighbouring ranks. The first call for a size is a collective of all ranks."""
    if size == dist.get_world_size():
        return Ranks(dist.get_rank(), size, device)
    group = _GROUPS.get(size)
    if group is None:
        group, _ = dist.new_subgroups(size)
        _GROUPS[size] = group
    return Ranks(dist.get_rank() % size, size, device, group=group)


def own_indices(length: int, ranks: Ranks) -> Tensor:
    """Return this rank's part of `range(length)`. All parts are equally long, so the last index may be repeated."""
    part_length = math.ceil(length / ranks.size)
    start = ranks.rank * part_length
    return torch.arange(start, start + part_length, device=ranks.device).clamp(max=length - 1)


def own_part(values: Tensor, ranks: Ranks) -> Tensor:
    """Return this rank's rows of a tensor that every rank holds."""
    return values.index_select(0, own_indices(len(values), ranks))


def join_parts(part: Tensor, length: int, ranks: Ranks) -> Tensor:
    """Return the whole tensor of `length` rows on every rank, from each rank's `own_part` of it."""
    copies = part.expand(ranks.size, *part.shape)
    return all_to_all(copies, ranks).flatten(0, 1)[:length]


def all_to_all(pieces: Tensor, ranks: Ranks) -> Tensor:
    """Send `pieces[r]` to rank r, and return the pieces that the ranks have sent here, in the same shape."""
    return _AllToAll.apply(pieces, ranks)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pieces: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        pieces = pieces.contiguous()
        received = torch.empty_like(pieces)
        dist.all_to_all_single(received, pieces, group=ranks.group)
        return received

    @staticmethod
    def backward(ctx: Any, d_received: Tensor) -> tuple[Tensor, None]:
        return all_to_all(d_received, ctx.ranks), None

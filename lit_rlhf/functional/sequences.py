"""Converts between values for each token, (T,), and values for each completion, (N,)."""

from typing import Literal

import torch
from torch import Tensor

Aggregation = Literal["token", "sequence", "constant"]


def owners(lengths: Tensor, total: int) -> Tensor:
    """Return the index of each token's completion, (T,). `total` is T, which spares the host a wait for the GPU."""
    return torch.repeat_interleave(lengths, output_size=total)


def sequence_sum(values: Tensor, lengths: Tensor) -> Tensor:
    """Sum the values of each completion's tokens, from (T, ...) to (N, ...)."""
    sums = values.new_zeros(len(lengths), *values.shape[1:])
    return sums.index_add(0, owners(lengths, len(values)), values)


def sequence_mean(values: Tensor, lengths: Tensor, mask: Tensor) -> Tensor:
    """Return each completion's mean over its tokens in `mask`, (N,). It is 0 for a completion that has none."""
    return sequence_sum(values.where(mask, 0), lengths) / sequence_sum(mask.long(), lengths).clamp(min=1)


def last_tokens(lengths: Tensor) -> Tensor:
    """Return the index of each completion's last token, (N,)."""
    return lengths.cumsum(0) - 1


def loss_weights(mask: Tensor, lengths: Tensor, aggregation: Aggregation = "token", max_length: int = 1) -> Tensor:
    """Return each token's weight in an optimizer step's loss. Completions with no token in `mask` do not count.

    "token" is the mean over tokens (DAPO, Yu et al. 2025), "sequence" the mean of each completion's mean (GRPO,
    Shao et al. 2024), and "constant" divides each completion's sum by `max_length` (Dr. GRPO, Liu et al. 2025).
    """
    counts = sequence_sum(mask.long(), lengths)  # (N,)
    completions = counts.count_nonzero()
    denominators = {
        "token": counts.sum(),
        "sequence": completions * counts[owners(lengths, len(mask))],
        "constant": completions * max_length,
    }
    return mask / denominators[aggregation].clamp(min=1)

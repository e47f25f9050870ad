"""Between tokens (T,) and the completions (N,) that they belong to."""

from typing import Literal

import torch
from torch import Tensor

Aggregation = Literal["token", "sequence", "constant"]


def owners(lengths: Tensor, total: int) -> Tensor:
    """The completion of each token. Knowing `total` spares a GPU the wait for the lengths' sum."""
    return torch.repeat_interleave(lengths, output_size=total)  # (T,)


def sequence_sum(values: Tensor, lengths: Tensor) -> Tensor:
    """(T, ...) to (N, ...)."""
    return values.new_zeros(len(lengths), *values.shape[1:]).index_add(0, owners(lengths, len(values)), values)


def sequence_mean(values: Tensor, lengths: Tensor, mask: Tensor) -> Tensor:
    """(T,) to (N,), over the tokens in `mask`; 0 for a completion that has none."""
    return sequence_sum(values.where(mask, 0), lengths) / sequence_sum(mask.long(), lengths).clamp(min=1)


def last_tokens(lengths: Tensor) -> Tensor:
    """Where each completion's last token stands."""
    return lengths.cumsum(0) - 1  # (N,)


def loss_weights(mask: Tensor, lengths: Tensor, aggregation: Aggregation = "token", max_length: int = 1) -> Tensor:
    """Each token's share of an optimizer step's loss. Completions with no token in `mask` count for nothing.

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

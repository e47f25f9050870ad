"""Where to cut a step's rows, so that micro-batches hold about as many tokens and repeat few prompts."""

import numpy as np
import torch
from torch import Tensor

from lit_rlhf.experience import Experience


def balance(step: Experience, rows: Tensor, slots: int, together: int = 1) -> Tensor:
    """The slot of each of `rows`, which keep their order. Each run of `together` rows stays in one."""
    if len(rows) <= slots * together:
        return torch.arange(len(rows)) // together
    groups, lengths = step.groups[rows].numpy(), step.lengths[rows].numpy()
    prompts = np.array([len(prompt) for prompt in step.prompts])[groups]
    shares = (lengths + prompts / np.bincount(groups)[groups]).reshape(-1, together).sum(1)
    cuts = together * np.searchsorted((shares.cumsum() - shares / 2) * slots / shares.sum(), np.arange(slots + 1))

    # So far a prompt counted once, but each slot that begins inside a group reads it again.
    begins_group = np.diff(groups, prepend=-1) != 0
    before = np.concatenate([[0], (lengths + prompts * begins_group).cumsum()])  # tokens, by row
    repeated = np.append(prompts * ~begins_group, 0)
    edges = np.append(begins_group.nonzero()[0], len(rows))
    for index in sorted(range(1, slots), key=lambda index: abs(edges - cuts[index]).min()):  # the nearest misses first
        start, stop = cuts[index - 1], cuts[index + 1]
        places = np.arange(start + together, stop, together)
        left, right = before[places] - before[start] + repeated[start], before[stop] - before[places] + repeated[places]
        if len(places):
            cuts[index] = places[(left**2 + right**2).argmin()]
    return torch.from_numpy(np.repeat(np.arange(slots), np.diff(cuts)))

"""The general decode loop. It batches only prompts of equal length, so that no model ever sees padding."""

from itertools import groupby
from typing import Any, NamedTuple

import torch

from lit_rlhf.generation.drafts import Draft, Drafts
from lit_rlhf.generation.engine import MAX_ROWS
from lit_rlhf.models.padded import main_output, run_model

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Loop(NamedTuple):
    cached: bool  # whether to use the model's own cache, or feed it the whole text at each step
    batched: bool


# From the fastest to the one that needs no proof. RWKV's cached step is only right for one row at a time.
LOOPS = (Loop(cached=True, batched=True), Loop(cached=True, batched=False), Loop(cached=False, batched=True))


def run_loop(model: Any, drafts: Drafts, loop: Loop, *, cache_tokens: int) -> None:
    rows = sorted((draft for group in drafts.groups for draft in group), key=lambda draft: len(draft.prompt))
    for length, members in groupby(rows, key=lambda draft: len(draft.prompt)):
        alike = list(members)
        # Stock forwards return logits for every position that they are fed, so a batch gets a share of the budget.
        size = min(
            max(1, cache_tokens // 8 // (length + drafts.sampling.max_new_tokens)), MAX_ROWS if loop.batched else 1
        )
        for start in range(0, len(alike), size):
            (_cached if loop.cached else _uncached)(model, drafts, alike[start : start + size])


def _uncached(model: Any, drafts: Drafts, batch: list[Draft]) -> None:
    device = next(model.parameters()).device
    while batch := [draft for draft in batch if draft.room]:
        drafts.before_forward()
        output = run_model(model, torch.tensor([draft.prompt + draft.ids for draft in batch], device=device))
        drafts.draw_next(batch, main_output(output, "logits")[:, -1].float())


def _cached(model: Any, drafts: Drafts, batch: list[Draft]) -> None:
    """Finished rows stay in the batch, because a stock cache has no common way to drop them."""
    device = next(model.parameters()).device
    ids = [draft.prompt for draft in batch]
    cache: dict[str, Any] = {}
    while live := [row for row, draft in enumerate(batch) if draft.room]:
        drafts.before_forward()
        inputs = torch.tensor(ids, device=device)
        output = model(input_ids=inputs, use_cache=True, **cache)
        name = next(name for name in _CACHE_NAMES if name in output.keys())  # noqa: SIM118  (`in` may see an alias)
        drafts.draw_next([batch[row] for row in live], output.logits[live, -1].float())
        ids, cache = [draft.ids[-1:] for draft in batch], {name: output[name]}

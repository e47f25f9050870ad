"""The general decode loop. It batches only prompts of equal length, so that no model ever sees padding."""

import math
import sys
from itertools import groupby
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from lit_rlhf.generation.scheduler import MAX_ROWS
from lit_rlhf.generation.sequence import Sequence, Sequences
from lit_rlhf.models.padded import main_output, run_model, splice_rows
from lit_rlhf.models.splicing import Splice

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Loop(NamedTuple):
    cached: bool  # whether to use the model's own cache, or feed it the whole text at each step
    batched: bool


# From the fastest to the one that needs no proof. RWKV's cached step is only right for one row at a time.
LOOPS = (Loop(cached=True, batched=True), Loop(cached=True, batched=False), Loop(cached=False, batched=True))


def run_loop(model: nn.Module, sequences: Sequences, queued: list[Sequence], loop: Loop, *, cache_tokens: int) -> None:
    for length, members in groupby(sorted(queued, key=lambda s: len(s.prompt)), key=lambda s: len(s.prompt)):
        alike = list(members)
        # Stock forwards return logits for every position that they are fed, so a batch gets a share of the budget.
        size = min(
            max(1, cache_tokens // 8 // (length + sequences.sampling.token_limit)), MAX_ROWS if loop.batched else 1
        )
        is_cache_exact = length + sequences.sampling.token_limit <= _window_of_cache_alone(model)
        for start in range(0, len(alike), size):
            (_cached if loop.cached and is_cache_exact else _uncached)(model, sequences, alike[start : start + size])


def _window_of_cache_alone(model: nn.Module) -> float:
    """Return the sliding window that a stock cache would apply though the model's own mask has none, as in Moshi."""
    if not isinstance(model, PreTrainedModel):
        return math.inf
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    sources = {sys.modules[type(part).__module__] for part in model.modules()}
    if "sliding_attention" not in kinds or any(hasattr(each, "create_sliding_window_causal_mask") for each in sources):
        return math.inf
    return getattr(config, "sliding_window", None) or math.inf


def _uncached(model: nn.Module, sequences: Sequences, batch: list[Sequence]) -> None:
    device = next(model.parameters()).device
    while batch := [sequence for sequence in batch if sequence.status != "paused"]:
        sequences.before_forward()
        ids = torch.tensor([sequence.prompt + sequence.ids for sequence in batch], device=device)
        output = run_model(model, ids, splice=_splice(sequences, batch, device))
        sequences.draw_next(batch, main_output(output, "logits")[:, -1].float())


def _cached(model: nn.Module, sequences: Sequences, batch: list[Sequence]) -> None:
    """Finished rows stay in the batch, because a stock cache has no common way to drop them."""
    device = next(model.parameters()).device
    ids = [sequence.prompt for sequence in batch]
    cache: dict[str, object] = {}
    splice = _splice(sequences, batch, device)
    positions = torch.tensor(
        [[len(s.prompt) + (splice.shift(s.images) if splice else 0)] for s in batch], device=device
    )
    while live := [row for row, sequence in enumerate(batch) if sequence.status != "paused"]:
        sequences.before_forward()
        inputs = torch.tensor(ids, device=device)
        if not splice:
            output = model(input_ids=inputs, use_cache=True, **cache)
        elif cache:
            output, positions = model(input_ids=inputs, position_ids=positions, use_cache=True, **cache), positions + 1
        else:
            output = splice.into(model)(input_ids=inputs, use_cache=True, **splice.keywords())
        name = next(name for name in _CACHE_NAMES if name in output.keys())  # noqa: SIM118  (`in` may see an alias)
        sequences.draw_next([batch[row] for row in live], output.logits[live, -1].float())
        ids, cache = [sequence.ids[-1:] for sequence in batch], {name: output[name]}


def _splice(sequences: Sequences, batch: list[Sequence], device: torch.device) -> Splice | None:
    encode, lengths = sequences.encoder_of(batch), [len(s.prompt) + len(s.ids) for s in batch]
    return None if encode is None else splice_rows([s.images for s in batch], lengths, encode, device)

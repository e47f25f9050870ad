"""The fallback: a plain decode loop. It batches only prompts of equal length, so that no model ever sees padding."""

import math
import sys
from itertools import groupby
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from lit_rlhf.generation.scheduler import MAX_ROWS
from lit_rlhf.generation.sequence import Sequence, Sequences, recording_experts
from lit_rlhf.models.padded import main_output, run_model, splice_rows
from lit_rlhf.models.routing import RoutedModel
from lit_rlhf.models.splicing import Splice

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Loop(NamedTuple):
    """One variant of the fallback.

    Attributes:
        cached: Whether to use the model's own cache. If not, the model is fed the whole text at each step.
        batched: Whether several sequences run at once. RWKV's cached step is only correct for one row at a time.
    """

    cached: bool
    batched: bool


# The fastest comes first. The last is the standard forward pass itself, so it needs no start-up check.
LOOPS = (Loop(cached=True, batched=True), Loop(cached=True, batched=False), Loop(cached=False, batched=True))


def run_loop(model: nn.Module, sequences: Sequences, queued: list[Sequence], loop: Loop, *, cache_tokens: int) -> None:
    """Sample each of the queued sequences to the end of its turn."""
    max_rows = MAX_ROWS if loop.batched else 1
    routed = None
    if sequences.routers:
        routed = RoutedModel(model, sequences.routers)
        model = routed.model
    for prompt_length, members in groupby(sorted(queued, key=_prompt_length), key=_prompt_length):
        same_length = list(members)
        max_length = prompt_length + sequences.sampling.token_limit
        # A stock forward pass returns logits for every position, so a batch gets only an eighth of the budget.
        batch_size = min(max(1, cache_tokens // 8 // max_length), max_rows)
        is_cache_exact = max_length <= _window_of_cache_alone(model)
        for start in range(0, len(same_length), batch_size):
            batch = same_length[start : start + batch_size]
            if loop.cached and is_cache_exact:
                _sample_with_cache(model, routed, sequences, batch)
            else:
                _sample_without_cache(model, routed, sequences, batch)


def _prompt_length(sequence: Sequence) -> int:
    return len(sequence.prompt)


def _window_of_cache_alone(model: nn.Module) -> float:
    """Return the sliding window that a stock cache would apply though the model's own mask has none, as in Moshi."""
    if not isinstance(model, PreTrainedModel):
        return math.inf
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    sources = {sys.modules[type(layer).__module__] for layer in model.modules()}
    mask_has_window = any(hasattr(source, "create_sliding_window_causal_mask") for source in sources)
    if "sliding_attention" not in layer_types or mask_has_window:
        return math.inf
    return getattr(config, "sliding_window", None) or math.inf


def _sample_without_cache(
    model: nn.Module, routed: RoutedModel | None, sequences: Sequences, batch: list[Sequence]
) -> None:
    device = next(model.parameters()).device
    while batch := [sequence for sequence in batch if sequence.status != "paused"]:
        sequences.before_forward()
        ids = torch.tensor([sequence.prompt + sequence.ids for sequence in batch], device=device)
        with recording_experts(routed, batch, [ids.shape[1]] * len(batch), device):
            output = run_model(model, ids, splice=_splice(sequences, batch, device))
        sequences.draw_next(batch, main_output(output, "logits")[:, -1].float())


def _sample_with_cache(
    model: nn.Module, routed: RoutedModel | None, sequences: Sequences, batch: list[Sequence]
) -> None:
    """Sample with the model's own cache. Finished rows stay in the batch, as caches have no common way to drop them."""
    device = next(model.parameters()).device
    ids = [sequence.prompt for sequence in batch]
    cache: dict[str, object] = {}
    splice = _splice(sequences, batch, device)
    positions = torch.tensor([[len(sequence.prompt)] for sequence in batch], device=device)
    if splice:
        positions += torch.tensor([[splice.shift(sequence.images)] for sequence in batch], device=device)

    while live_rows := [row for row, sequence in enumerate(batch) if sequence.status != "paused"]:
        sequences.before_forward()
        inputs = torch.tensor(ids, device=device)
        with recording_experts(routed, batch, [inputs.shape[1]] * len(batch), device):
            if not splice:
                output = model(input_ids=inputs, use_cache=True, **cache)
            elif not cache:  # The first pass reads the prompts with their images.
                output = splice.into(model)(input_ids=inputs, use_cache=True, **splice.keywords())
            else:
                output = model(input_ids=inputs, position_ids=positions, use_cache=True, **cache)
                positions = positions + 1
        name = next(name for name in _CACHE_NAMES if name in output.keys())  # noqa: SIM118  (`in` may see an alias)
        sequences.draw_next([batch[row] for row in live_rows], output.logits[live_rows, -1].float())
        ids = [sequence.ids[-1:] for sequence in batch]
        cache = {name: output[name]}


def _splice(sequences: Sequences, batch: list[Sequence], device: torch.device) -> Splice | None:
    """Return the batch's encoded images with their places in its rows, or None if it has no image."""
    encode = sequences.encoder_of(batch)
    if encode is None:
        return None
    lengths = [len(sequence.prompt) + len(sequence.ids) for sequence in batch]
    return splice_rows([sequence.images for sequence in batch], lengths, encode, device)

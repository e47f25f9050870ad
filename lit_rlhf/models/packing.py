"""Packs a batch into one row without padding, in which a group's prompt appears once for all its completions.

The row is made of runs. A run is a range of consecutive tokens that attend causally to each other, and to a prefix that
lies elsewhere in the row. A prompt and its first completion form one run without a prefix. Each further completion is a
run whose prefix is the prompt.

The token sequences of agents' episodes form a prefix tree. Each branch adds a run of the tokens that the row lacks, and
its prefix may lie in several earlier runs.

Attention over the runs is computed in one of three ways: by our CPU kernel, by FlashAttention's variable-length kernel
(`varlen.py`), or on any device by a few padded calls (`_BlockAttention`).
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, chain, groupby, pairwise
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lit_rlhf.core.images import Placed
from lit_rlhf.core.prefix_tree import Branch, PrefixTree, longest_first
from lit_rlhf.experience import Experience, joined_ranges
from lit_rlhf.kernels import ops
from lit_rlhf.kernels.ops import PackedAttention
from lit_rlhf.models import varlen
from lit_rlhf.models.branches import InParts, last_places, parts_of, recomputed
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.padded_runs import PaddedIndices, RecurrentBatches
from lit_rlhf.models.parts import LayerSettings, RecurrentForward
from lit_rlhf.models.splicing import Splice, Stretch
from lit_rlhf.models.varlen import Run

# Sequences share a padded call if they have at least this fraction of its length. A lower value wastes work on padding,
# and a higher one makes many small calls.
_MIN_ATTENTION_FILL = 0.7

_MAX_KEY_COPIES = 2  # the keys that attention gathers from a prefix tree at one time, as a multiple of the row's

_SINK_FEATURES = 8  # one more feature would do, but a GPU's kernels take multiples of 8

# A longer block is computed in tiles of queries, so that its memory does not grow with the square of its length.
_MAX_SCORES = 2**24  # the most entries in one call's mask, or in its scores if no fused kernel computes them
_MIN_TILE_QUERIES = 64
_UNCUT_TILES_IN_TRAINING = 4  # backward computes each tile again, which a block of up to this many tiles is spared


class Packing:
    """The row `prompt, completion, completion, ..., prompt, ...`, and the `Layout` of a pass over it.

    The last token of each completion is left out, because it predicts nothing.

    Attributes:
        ids: (1, S) the model's input.
        positions: (1, S) the position of each token in its own sequence.
        predictors: (T,) for each completion token, the index in the row whose output predicts it.
        runs: The runs, which cover the row in order.
        windows: The sliding window of each layer that has attended so far, for the start-up check.
        splice: The row's images, once `encode_images` has encoded them.
        tree_experts: (S, layers, k) the experts to replay, if the row is a prefix tree and the batch has any.
    """

    splice: Splice | None = None
    tree_experts: Tensor | None = None

    def __init__(self, batch: Experience, device: torch.device) -> None:
        self._lay_out(batch, device)

    @torch.compiler.disable  # this is the host's work, with other sizes for every row
    def _lay_out(self, batch: Experience, device: torch.device) -> None:
        self._is_tree = bool(batch.contexts)
        row = _RowBuilder()
        if self._is_tree:
            row.add_trees(batch)
        else:
            row.add_groups(batch)
        if row.experts:
            self.tree_experts = torch.as_tensor(np.concatenate(row.experts), device=device)
        self.ids = torch.as_tensor(np.concatenate(row.ids)[None], device=device)
        self.positions = torch.as_tensor(joined_ranges(row.positions)[None], device=device)
        self.predictors = torch.as_tensor(joined_ranges(row.predictors), device=device)
        self.windows: list[int | None] = []
        self.runs = row.runs
        self._stretches = row.stretches
        self._longest_sequence = max(positions.stop for positions in row.positions)

    def encode_images(self, encode: Encode | None) -> Self:
        """Set `splice`, and return this packing. `encode` is None for a pass without images."""
        self.splice = None
        if encode is not None:
            self.splice = Splice(self._stretches, self.ids.shape, encode, self.ids.device)
        return self

    @torch.compiler.disable  # the runs differ from row to row
    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        """Return the attention output (1, S, heads, D) for inputs of shape (1, heads, S, D)."""
        self.windows.append(layer.window)
        output = self._attend_causally(query, key, value, layer)
        if self.splice is None:
            return output
        spans = self.splice.blocks(layer)
        if not spans:
            return output
        # In this layer an image's tokens all see each other, so their outputs are computed again.
        image_tokens: list[int] = []
        for span in spans:
            image_tokens.extend(span)
        # Each image copies all the keys before it, so backward makes those copies again instead of keeping them.
        inputs = (query, key, value, layer)
        image_outputs = torch.cat([recomputed(self._attend_within_image, span, *inputs) for span in spans])
        return output.index_copy(1, torch.tensor(image_tokens, device=output.device), image_outputs[None])

    def run_recurrent(self, recurrent_layer: RecurrentForward, hidden: Tensor) -> Tensor:
        """Run the row's hidden states (1, S, H) through a recurrent layer, with a separate state for each sequence."""
        return self._recurrent_batches.run(recurrent_layer, hidden)

    def _attend_causally(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        """Compute attention in the fastest way that supports these inputs."""
        if layer.chunked:
            layer = _without_unused_window(layer, self._longest_sequence)
        if ops.available(query) and not (layer.soft_cap or layer.chunked) and self._fits_cpu_kernel(query, key, value):
            query = query.squeeze(0).transpose(0, 1).contiguous()
            key = key.squeeze(0).contiguous()
            value = value.squeeze(0).contiguous()
            output = PackedAttention.apply(query, key, value, self._bounds, layer.window or 0, layer.scale, layer.sinks)
            return output.unsqueeze(0)
        if varlen.applies(query, value, layer):
            return self.by_varlen.attend(query, key, value, layer)
        return self.by_blocks.attend(query, key, value, layer)

    def _fits_cpu_kernel(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        """Return whether the inputs have the shapes that the kernel assumes, such as equally wide keys and values."""
        length = self.ids.shape[1]
        key_heads = key.shape[1]
        _, query_heads, query_length, width = query.shape
        expected_shape = (1, key_heads, length, width)
        return key.shape == value.shape == expected_shape and query_length == length and query_heads % key_heads == 0

    def _attend_within_image(
        self, span: range, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings
    ) -> Tensor:
        """Return the output (span, heads, D) for an image's tokens, which see each other and all before them."""
        run = next(run for run in self.runs if span.start in run.tokens)
        visible = torch.tensor(
            [*chain.from_iterable(run.prefix), *range(run.tokens.start, span.stop)], device=query.device
        )
        keys = key[0].transpose(0, 1).index_select(0, visible)
        values = value[0].transpose(0, 1).index_select(0, visible)
        queries = query[0, :, span.start : span.stop].transpose(0, 1)
        block = Block(runs=1, length=len(span), prefix=len(visible) - len(span))
        return block.attend(queries, keys, values, layer, both_ways=(range(len(span)),))

    @cached_property
    def by_blocks(self) -> "_BlockAttention | InParts":
        parts = self._parts(_MAX_KEY_COPIES)
        if len(parts) == 1:
            return _BlockAttention(self.runs, self.ids.device)
        return InParts(parts, lambda runs: _BlockAttention(runs, self.ids.device, keeps_masks=False).attend)

    @cached_property
    def by_varlen(self) -> varlen.VarlenAttention | InParts:
        parts = self._parts(_MAX_KEY_COPIES)
        if len(parts) == 1:
            return varlen.VarlenAttention.over_runs(self.runs, self.ids.device)
        return InParts(parts, lambda runs: varlen.VarlenAttention.over_runs(runs, self.ids.device).attend)

    @cached_property
    def _recurrent_batches(self) -> "RecurrentBatches | InParts":
        parts = self._parts(copies=1)
        if len(parts) == 1:
            return RecurrentBatches(self.runs, self.ids.device)
        return InParts(parts, lambda runs: RecurrentBatches(runs, self.ids.device).run)

    def _parts(self, copies: int) -> list[list[Run]]:
        """Cut a tree's runs into parts that, with a prefix for each run, hold at most so many times the row."""
        if not self._is_tree:
            return [self.runs]
        return parts_of(self.runs, limit=copies * self.ids.shape[1])

    @cached_property
    def _bounds(self) -> Tensor:
        """The runs as the CPU kernel takes them."""
        numbers = {run.tokens.start: number for number, run in enumerate(self.runs)}
        bounds = []
        for tokens, prefix, _ in self.runs:
            if prefix:
                bounds.append([tokens.start, tokens.stop, numbers[prefix[-1].start], prefix[-1].stop])
            else:
                bounds.append([tokens.start, tokens.stop, -1, 0])
        return torch.tensor(bounds)


@dataclass
class _RowBuilder:
    """The pieces of a packed row, which grows by one group or one tree at a time."""

    length: int = 0
    ids: list[np.ndarray] = field(default_factory=list)
    positions: list[range] = field(default_factory=list)
    predictors: list[range] = field(default_factory=list)
    runs: list[Run] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)
    experts: list[np.ndarray] = field(default_factory=list)

    def add_groups(self, batch: Experience) -> None:
        ids = batch.ids.cpu().numpy()
        completions = [ids[start:stop] for start, stop in pairwise([0, *accumulate(batch.lengths.tolist())])]
        groups = batch.groups.tolist()
        for group, members in groupby(range(len(batch)), key=lambda index: groups[index]):
            self._add_group(batch.prompts[group], [(completions[index], batch.images_of(index)) for index in members])

    def add_trees(self, batch: Experience) -> None:
        """Append one prefix tree for the episodes of each prompt."""
        assert batch.origins is not None
        origins = batch.origins.tolist()
        branches = batch.branches()
        for _, members in groupby(range(len(batch)), key=lambda index: origins[index]):
            rows = list(members)
            lengths = [context.length for row in rows for context in batch.contexts[row]]
            self._add_tree([branch for row in rows for branch in branches[row]], lengths)

    def _add_tree(self, branches: list[Branch], lengths: list[int]) -> None:
        """Append the tokens in which these branches differ. Each predicts as many tokens as `lengths` says."""
        tree = PrefixTree(start=self.length)
        paths = {}
        for index in longest_first(branches):
            ids, images, experts = branches[index]
            paths[index] = tree.add(branches[index])
            if tree.stop == self.length:  # the row holds all of this branch already
                continue
            *prefix, tokens = paths[index]
            position = len(ids) - len(tokens)
            self._append(ids[position:], position)
            self.runs.append(Run(tokens, tuple(prefix), position))
            self.stretches.append(Stretch(tokens, position, images))
            if experts is not None:
                self.experts.append(experts[position:])
        for index, length in enumerate(lengths):
            self.predictors += last_places(paths[index], length)

    def _add_group(self, prompt_ids: Sequence[int], completions: list[tuple[np.ndarray, Placed]]) -> None:
        """Append a prompt and its completions. Each completion comes with the images of its whole sequence."""
        prompt = self._append(np.array(prompt_ids, np.int64), first_position=0)
        last_of_prompt = range(prompt[-1], prompt.stop)
        for index, (completion_ids, images) in enumerate(completions):
            completion = self._append(completion_ids[:-1], first_position=len(prompt))
            self.predictors += [last_of_prompt, completion]
            if index == 0:  # it follows the prompt directly, so the two are one run
                self.runs.append(Run(range(prompt.start, completion.stop)))
                self.stretches.append(Stretch(prompt, 0, images))
            elif completion:
                self.runs.append(Run(completion, (prompt,), len(prompt)))
            self.stretches.append(Stretch(completion, len(prompt), images))

    def _append(self, ids: np.ndarray, first_position: int) -> range:
        """Append tokens, and return their indices in the row."""
        start = self.length
        self.length += len(ids)
        self.ids.append(ids)
        self.positions.append(range(first_position, first_position + len(ids)))
        return range(start, self.length)


class _BlockAttention:
    """Computes the attention of consecutive runs on any device and in any dtype, with one padded call per `Block`."""

    def __init__(self, runs: list[Run], device: torch.device, *, keeps_masks: bool = True) -> None:
        self._keeps_masks = keeps_masks
        self._blocks: list[Block] = []
        queries = PaddedIndices()
        keys = PaddedIndices()
        for similar_runs in _group_similar_runs(runs):
            longest = similar_runs[0]
            block = Block(runs=len(similar_runs), length=len(longest.tokens), prefix=longest.position)
            self._blocks.append(block)
            for run in similar_runs:
                queries.add(Run(run.tokens), block.length)
                keys.add(run, block.prefix + block.length)
        self._query_indices = queries.from_row(device, first=runs[0].tokens.start)
        self._key_indices = keys.from_row(device)
        self._output_indices = queries.to_row(device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        """Return the output (1, Q, heads, D) for the runs' queries (1, heads, Q, D) and the whole row's keys."""
        # All blocks share one gather and one split, so that backward does not build a row-sized gradient for each.
        query_sizes = [block.runs * block.length for block in self._blocks]
        key_sizes = [block.runs * (block.prefix + block.length) for block in self._blocks]
        queries = query.squeeze(0).transpose(0, 1).index_select(0, self._query_indices).split(query_sizes)
        keys = key.squeeze(0).transpose(0, 1).index_select(0, self._key_indices).split(key_sizes)
        values = value.squeeze(0).transpose(0, 1).index_select(0, self._key_indices).split(key_sizes)
        calls = zip(self._blocks, queries, keys, values, strict=True)
        outputs = torch.cat([block.attend(q, k, v, layer) for block, q, k, v in calls])
        if not self._keeps_masks:
            self._blocks = [replace(block, masks={}) for block in self._blocks]
        return outputs.index_select(0, self._output_indices).unsqueeze(0)


def _group_similar_runs(runs: list[Run]) -> Iterator[list[Run]]:
    """Yield groups of runs with similar lengths and equally long prefixes. Each group starts with its longest run."""
    by_prefix_length: dict[int, list[list[Run]]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: -len(run.tokens)):
        groups = by_prefix_length[run.position]
        if not groups or len(run.tokens) < _MIN_ATTENTION_FILL * len(groups[-1][0].tokens):
            groups.append([])
        groups[-1].append(run)
    for groups in by_prefix_length.values():
        yield from groups


@dataclass
class Block:
    """Runs that share one attention call and one mask, or one of each for every tile of queries if they are long.

    Attributes:
        runs: The number of runs.
        length: The number of tokens to which each run is padded.
        prefix: The length of each run's prefix.
        masks: The masks that have been built, for later layers with the same settings.
    """

    runs: int
    length: int
    prefix: int
    masks: dict[tuple, Tensor] = field(default_factory=dict)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings, both_ways: tuple[range, ...] = ()
    ) -> Tensor:
        """Return the attention output. All tensors have the shape (tokens, heads, D), with one run after another.

        Each run's keys and values begin with those of its prefix. Within each range of `both_ways`, a query also sees
        the later keys.
        """
        query, key, value = (rearrange(x, "(n s) h d -> n h s d", n=self.runs) for x in (query, key, value))
        layer = _without_unused_window(layer, self.prefix + self.length)
        # Only the CPU's fused kernel takes grouped heads together with a mask.
        if query.shape[1] != key.shape[1] and (layer.soft_cap or not query.is_cpu):
            repeats = query.shape[1] // key.shape[1]
            key = key.repeat_interleave(repeats, dim=1)
            value = value.repeat_interleave(repeats, dim=1)
        tile_queries = self._queries_per_call(query, key, value, layer, both_ways)
        uncut_tiles = _UNCUT_TILES_IN_TRAINING if torch.is_grad_enabled() else 1
        if self.length <= uncut_tiles * tile_queries:
            output = self._attend_at_once(query, key, value, layer, both_ways)
        else:
            output = self._attend_in_tiles(query, key, value, layer, both_ways, tile_queries)
        return rearrange(output, "n h s d -> (n s) h d")

    def _needs_mask(self, layer: LayerSettings, both_ways: tuple[range, ...]) -> bool:
        return bool(self.prefix or layer.window or both_ways) or layer.sinks is not None

    def _queries_per_call(
        self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings, both_ways: tuple[range, ...]
    ) -> int:
        """Return how many queries of each run one call can take within `_MAX_SCORES`."""
        keys = self.prefix + self.length
        scores_per_query = self.runs * query.shape[1] * keys
        if self.length * scores_per_query <= _MAX_SCORES:
            return self.length
        if layer.soft_cap or not _has_fused_kernel(query, key, value):
            fitting = _MAX_SCORES // scores_per_query
        elif self._needs_mask(layer, both_ways):
            fitting = _MAX_SCORES // keys
        else:
            return self.length
        return max(fitting, _MIN_TILE_QUERIES)

    def _attend_in_tiles(
        self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings, both_ways: tuple[range, ...], size: int
    ) -> Tensor:
        """Attend with `size` queries at a time. Each tile is a block whose prefix is the earlier keys that it sees."""
        starts = [start for start in range(0, self.length, size) if not any(start in span[1:] for span in both_ways)]
        outputs = []
        # The last tile has the most keys. When it goes first, the allocator can reuse its memory for the others.
        for start, stop in reversed(list(pairwise([*starts, self.length]))):
            keys = slice(_first_visible_key(layer, self.prefix + start), self.prefix + stop)
            spans = tuple(range(span.start - start, span.stop - start) for span in both_ways if start <= span[0] < stop)
            inputs = (query[:, :, start:stop], key[:, :, keys], value[:, :, keys], layer, spans)
            if torch.is_grad_enabled():  # Otherwise the masks and scores of all tiles would be kept for backward.
                outputs.append(checkpoint(_attend_to_tile, *inputs, use_reentrant=False, preserve_rng_state=False))
            else:
                outputs.append(_attend_to_tile(*inputs))
        return torch.cat(outputs[::-1], dim=2)

    def _attend_at_once(
        self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings, both_ways: tuple[range, ...]
    ) -> Tensor:
        """Return the attention output. All tensors have the shape (runs, heads, tokens, D)."""
        width = value.shape[-1]
        if layer.sinks is not None:
            query, key, value = _with_sink(query, key, value, layer.sinks / layer.scale)
        if layer.soft_cap:
            with torch.autocast(query.device.type, enabled=False):  # the scores are fp32, as in decoding
                scores = torch.tanh(query.float() @ key.float().mT * (layer.scale / layer.soft_cap)) * layer.soft_cap
            output = (scores + self._mask(layer, scores, both_ways)).softmax(-1).to(value.dtype) @ value
        else:
            needs_mask = self._needs_mask(layer, both_ways)
            mask = self._mask(layer, query, both_ways) if needs_mask else None
            has_grouped_heads = query.shape[1] != key.shape[1]
            with WITHOUT_CUDNN:
                output = F.scaled_dot_product_attention(
                    query, key, value, mask, is_causal=not needs_mask, scale=layer.scale, enable_gqa=has_grouped_heads
                )
        return output[..., :width]

    def _mask(self, layer: LayerSettings, like: Tensor, both_ways: tuple[range, ...]) -> Tensor:
        """Return the additive mask (length, prefix + length). A sink adds a first column that every query sees."""
        settings = (layer.window, layer.chunked, layer.sinks is None, like.dtype, both_ways)
        if settings in self.masks:
            return self.masks[settings]
        key_positions = torch.arange(self.prefix + self.length, dtype=torch.int32, device=like.device)
        query_positions = key_positions[self.prefix :, None]
        behind = query_positions - key_positions
        for span in both_ways:
            behind[span.start : span.stop, : self.prefix + span.stop].clamp_(min=0)
        is_hidden = layer.hides(behind, query_positions)
        mask = like.new_zeros(is_hidden.shape).masked_fill_(is_hidden, -torch.inf)
        if layer.sinks is not None:
            mask = F.pad(mask, (1, 0))
        self.masks[settings] = mask
        return mask


def _attend_to_tile(
    query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings, both_ways: tuple[range, ...]
) -> Tensor:
    """Attend with queries that belong to the last keys. The tile's mask is freed when this returns."""
    runs, _, length, _ = query.shape
    tile = Block(runs, length, prefix=key.shape[2] - length)
    return tile._attend_at_once(query, key, value, layer, both_ways)  # noqa: SLF001


def _first_visible_key(layer: LayerSettings, position: int) -> int:
    """Return the position of the first key that a query sees. Counted from there, chunks begin where they did."""
    if not layer.window:
        return 0
    if layer.chunked:
        return position - position % layer.window
    return max(0, position - layer.window + 1)


def _has_fused_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Return whether torch can attend to these inputs under a mask without holding all their scores."""
    if query.is_cpu:
        return query.shape[-1] == value.shape[-1] and torch.backends.cuda.flash_sdp_enabled()
    inputs = torch.backends.cuda.SDPAParams(query, key, value, None, 0.0, False, False)
    return torch.backends.cuda.can_use_efficient_attention(inputs)


def _without_unused_window(layer: LayerSettings, longest_sequence: int) -> LayerSettings:
    """Drop a window that is too long to hide anything, so that a faster call can be used."""
    if layer.window and layer.window < longest_sequence:
        return layer
    return layer._replace(window=None, chunked=False)


def _with_sink(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Express attention sinks as one more key, so that fused attention needs no change.

    Each query gets one more feature, which holds its head's sink. Only the new key, which comes first, reads that
    feature, and its value is 0.
    """
    sink_features = F.pad(sinks[:, None, None], (0, _SINK_FEATURES - 1)).to(query.dtype).expand(*query.shape[:3], -1)
    key = F.pad(key, (0, _SINK_FEATURES, 1, 0))
    value = F.pad(value, (0, _SINK_FEATURES, 1, 0))
    key[:, :, 0, -_SINK_FEATURES].fill_(1)
    return torch.cat([query, sink_features], -1), key, value


class _WithoutCudnn:
    """A context in which torch's attention does not choose cuDNN, which would build a plan for each new shape.

    torch's switches hold for the whole process. `sdpa_kernel` sets and restores all of them, so two threads that
    overlap in it leave them wrong. This changes one switch, from the first entry of any thread to the last exit.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._has_switched = False

    def __enter__(self) -> None:
        switches = torch.backends.cuda
        with self._lock:
            self._users += 1
            # If the user has disabled the memory-efficient kernel, cuDNN is the only fused one that takes a mask.
            if self._users == 1 and switches.cudnn_sdp_enabled() and switches.mem_efficient_sdp_enabled():
                switches.enable_cudnn_sdp(False)
                self._has_switched = True

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._has_switched:
                torch.backends.cuda.enable_cudnn_sdp(True)
                self._has_switched = False


WITHOUT_CUDNN = _WithoutCudnn()

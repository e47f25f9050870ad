"""One row without padding, in which a group's prompt appears once and each of its completions attends to it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from lit_rlhf.experience import Experience
from lit_rlhf.kernels import ops
from lit_rlhf.kernels.ops import PackedAttention
from lit_rlhf.models import varlen
from lit_rlhf.models.attention import LayerSettings
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.parts import Mixer
from lit_rlhf.models.splicing import Splice, Stretch

_MIN_FILL = 0.8  # of the longest sequence in a call


class WholeSequences:
    """Sequences of similar length share a call. They are padded on the right, where no state can reach a token."""

    def __init__(self, runs: Sequence[tuple[range, range]], device: torch.device) -> None:
        inputs: list[int] = []
        outputs = np.empty(runs[-1][0].stop, dtype=np.int64)
        self._calls: list[list[int]] = []  # the rows of each, and their length
        for tokens, prefix in sorted(runs, key=lambda run: -len(run[0]) - len(run[1])):
            length = len(prefix) + len(tokens)
            if not self._calls or length < _MIN_FILL * self._calls[-1][1]:
                self._calls.append([0, length])
            self._calls[-1][0] += 1
            outputs[tokens.start : tokens.stop] = len(inputs) + len(prefix) + np.arange(len(tokens))
            inputs += [*prefix, *tokens, *[tokens[-1]] * (self._calls[-1][1] - length)]
        self._inputs, self._outputs = (torch.as_tensor(x, device=device) for x in (inputs, outputs))

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        parts = hidden.squeeze(0).index_select(0, self._inputs).split([rows * length for rows, length in self._calls])
        mixed = [mixer(part.unflatten(0, shape), None) for part, shape in zip(parts, self._calls, strict=True)]
        return torch.cat([each.flatten(0, 1) for each in mixed]).index_select(0, self._outputs).unsqueeze(0)


_MIN_BLOCK_FILL = 0.7  # of a block's length; less wastes work on padding; more makes many small attention calls
_SINK_FEATURES = 8  # one would do, but a GPU's kernels take multiples of 8


class _Run(NamedTuple):
    """Consecutive tokens of the row, which also see a `prefix` that lies elsewhere in it."""

    tokens: range
    prefix: range


@dataclass
class Block:
    """Runs of similar length with equally long prefixes: they share one attention call, and one mask."""

    runs: int
    length: int
    prefix: int
    masks: dict[tuple, Tensor] = field(default_factory=dict)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings, both_ways: tuple[range, ...] = ()
    ) -> Tensor:
        """The queries within each range of `both_ways` also see the later ones."""
        query, key, value = (rearrange(x, "(n s) h d -> n h s d", n=self.runs) for x in (query, key, value))
        layer, width = _without_idle_window(layer, self.prefix + self.length), value.shape[-1]
        if layer.sinks is not None:
            query, key, value = _with_sink(query, key, value, layer.sinks / layer.scale)
        # Only the CPU's fused kernel takes grouped heads together with a mask.
        if query.shape[1] != key.shape[1] and (layer.soft_cap or not query.is_cpu):
            key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for x in (key, value))
        if layer.soft_cap:
            with torch.autocast(query.device.type, enabled=False):  # fp32 scores, as in decoding
                scores = torch.tanh(query.float() @ key.float().mT * (layer.scale / layer.soft_cap)) * layer.soft_cap
            output = (scores + self._mask(layer, scores, both_ways)).softmax(-1).to(value.dtype) @ value
        else:
            is_causal = not (self.prefix or layer.window or both_ways) and layer.sinks is None
            mask = None if is_causal else self._mask(layer, query, both_ways)
            grouped = query.shape[1] != key.shape[1]
            output = F.scaled_dot_product_attention(
                query, key, value, mask, is_causal=is_causal, scale=layer.scale, enable_gqa=grouped
            )
        return rearrange(output[..., :width], "n h s d -> (n s) h d")

    def _mask(self, layer: LayerSettings, like: Tensor, both_ways: tuple[range, ...]) -> Tensor:
        kind = (layer.window, layer.chunked, layer.sinks is None, like.dtype, both_ways)
        if kind not in self.masks:
            keys = torch.arange(self.prefix + self.length, device=like.device)
            positions = keys[self.prefix :, None]
            behind = positions - keys  # (length, prefix + length)
            for span in both_ways:
                behind[span.start : span.stop, : self.prefix + span.stop].clamp_(min=0)
            hidden = layer.hides(behind, positions)
            mask = like.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
            self.masks[kind] = mask if layer.sinks is None else F.pad(mask, (1, 0))
        return self.masks[kind]


def _without_idle_window(layer: LayerSettings, longest: int) -> LayerSettings:
    return layer if layer.window and layer.window < longest else layer._replace(window=None, chunked=False)


def _with_sink(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One more key, first, which alone reads a further feature of the queries. So fused attention needs no change."""
    extra = F.pad(sinks[:, None, None], (0, _SINK_FEATURES - 1)).to(query.dtype).expand(*query.shape[:3], -1)
    key, value = (F.pad(x, (0, _SINK_FEATURES, 1, 0)) for x in (key, value))
    key[:, :, 0, -_SINK_FEATURES].fill_(1)
    return torch.cat([query, extra], -1), key, value


class Packing:
    """The row `prompt, completion, completion, ..., prompt, ...`, without the last tokens, which predict nothing.

    Attributes:
        ids, positions: (1, S) the model's input.
        predictors: (T,) for each completion token, the index in the row whose output predicts it.
        windows: The sliding window of each layer that has attended.
        splice: Its images, once it has been given them by `encode_images`.
    """

    splice: Splice | None = None

    def __init__(self, batch: Experience, device: torch.device) -> None:
        ids: list[int] = []
        positions: list[int] = []
        predictors: list[int] = []
        runs: list[_Run] = []
        completions = (part.tolist() for part in batch.ids.cpu().split(batch.lengths.tolist()))
        self._stretches: list[Stretch] = []
        rows = zip(batch.groups.tolist(), completions, map(batch.images_of, range(len(batch))), strict=True)
        for group, members in groupby(rows, key=lambda row: row[0]):
            prompt = range(len(ids), len(ids) + len(batch.prompts[group]))
            ids += batch.prompts[group]
            positions += range(len(prompt))
            for index, (_, completion, images) in enumerate(members):
                own = range(len(ids), len(ids) + len(completion) - 1)
                ids += completion[:-1]
                positions += range(len(prompt), len(prompt) + len(own))
                predictors += [prompt[-1], *own]
                self._stretches += [Stretch(prompt, 0, images)] * (index == 0) + [Stretch(own, len(prompt), images)]
                if index == 0:  # it follows the prompt directly, so the two are one causal run
                    runs.append(_Run(range(prompt.start, own.stop), prefix=range(0)))
                elif own:
                    runs.append(_Run(own, prefix=prompt))
        self.ids, self.positions = torch.tensor([ids], device=device), torch.tensor([positions], device=device)
        self.predictors = torch.tensor(predictors, device=device)
        self.windows: list[int | None] = []
        self._runs, self._longest = runs, max(positions) + 1

    def encode_images(self, encode: Encode | None) -> Self:
        self.splice = None if encode is None else Splice(self._stretches, self.ids.shape, encode, self.ids.device)
        return self

    @cached_property
    def by_blocks(self) -> "_Blocks":
        return _Blocks(self._runs, self.ids.device)

    @cached_property
    def by_varlen(self) -> varlen.Varlen:
        return varlen.Varlen(self._runs, self.ids.device)

    @cached_property
    def _whole_sequences(self) -> WholeSequences:
        return WholeSequences(self._runs, self.ids.device)

    @cached_property
    def _bounds(self) -> Tensor:
        return torch.tensor([[tokens.start, tokens.stop, prefix.start, prefix.stop] for tokens, prefix in self._runs])

    @torch.compiler.disable  # the runs differ from row to row
    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        self.windows.append(layer.window)
        output = self._causal(query, key, value, layer)
        spans = self.splice.blocks(layer) if self.splice else ()
        if not spans:
            return output
        tokens = torch.tensor([token for span in spans for token in span], device=output.device)
        again = torch.cat([self._both_ways(span, query, key, value, layer) for span in spans])
        return output.index_copy(1, tokens, again[None])

    def _both_ways(self, span: range, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        """(span, heads, D) for the tokens of an image that all see each other."""
        run = next(run for run in self._runs if span.start in run.tokens)
        seen = torch.tensor([*run.prefix, *range(run.tokens.start, span.stop)], device=query.device)
        keys, values = (x[0].transpose(0, 1).index_select(0, seen) for x in (key, value))
        queries = query[0, :, span.start : span.stop].transpose(0, 1)
        return Block(1, len(span), len(seen) - len(span)).attend(queries, keys, values, layer, (range(len(span)),))

    def _causal(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        layer = _without_idle_window(layer, self._longest) if layer.chunked else layer
        if ops.available(query) and not (layer.soft_cap or layer.chunked) and self._fits_kernel(query, key, value):
            tensors = (x.contiguous() for x in (query.squeeze(0).transpose(0, 1), key.squeeze(0), value.squeeze(0)))
            settings = (self._bounds, layer.window or 0, layer.scale, layer.sinks)
            return PackedAttention.apply(*tensors, *settings).unsqueeze(0)
        layout = self.by_varlen if varlen.applies(query, value, layer) else self.by_blocks
        return layout.attend(query, key, value, layer)

    def mix(self, mixer: Mixer, hidden: Tensor) -> Tensor:
        return self._whole_sequences.mix(mixer, hidden)

    def _fits_kernel(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        shape = (1, key.shape[1], self.ids.shape[1], query.shape[3])
        return key.shape == value.shape == shape and query.shape[2] == shape[2] and query.shape[1] % shape[1] == 0


class _Blocks:
    """The row's attention on any device and in any dtype, as a few padded calls."""

    def __init__(self, runs: list[_Run], device: torch.device) -> None:
        self._blocks: list[Block] = []
        queries: list[int] = []
        keys: list[int] = []
        outputs = np.empty(runs[-1].tokens.stop, dtype=np.int64)
        for similar in _similar_runs(runs):
            block = Block(len(similar), length=len(similar[0].tokens), prefix=len(similar[0].prefix))
            self._blocks.append(block)
            for run in similar:
                outputs[run.tokens.start : run.tokens.stop] = len(queries) + np.arange(len(run.tokens))
                padded = [*run.tokens, *[run.tokens[-1]] * (block.length - len(run.tokens))]  # causality hides these
                queries += padded
                keys += [*run.prefix, *padded]
        self._queries, self._keys, self._outputs = (torch.as_tensor(x, device=device) for x in (queries, keys, outputs))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        # One gather and one split for all blocks, so that backward does not build a row-sized gradient for each.
        query_sizes = [block.runs * block.length for block in self._blocks]
        key_sizes = [block.runs * (block.prefix + block.length) for block in self._blocks]
        queries = query.squeeze(0).transpose(0, 1).index_select(0, self._queries).split(query_sizes)
        keys, values = (x.squeeze(0).transpose(0, 1).index_select(0, self._keys).split(key_sizes) for x in (key, value))
        parts = zip(self._blocks, queries, keys, values, strict=True)
        outputs = torch.cat([block.attend(q, k, v, layer) for block, q, k, v in parts])
        return outputs.index_select(0, self._outputs).unsqueeze(0)


def _similar_runs(runs: list[_Run]) -> Iterator[list[_Run]]:
    """Groups of runs, the longest of each first."""
    by_prefix: dict[int, list[list[_Run]]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: -len(run.tokens)):
        blocks = by_prefix[len(run.prefix)]
        if not blocks or len(run.tokens) < _MIN_BLOCK_FILL * len(blocks[-1][0].tokens):
            blocks.append([])
        blocks[-1].append(run)
    for blocks in by_prefix.values():
        yield from blocks

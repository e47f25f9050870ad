"""Lays the runs of a packed row out as padded sequences, for the layers that need each sequence in a row of its own."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lit_rlhf.experience import joined_ranges
from lit_rlhf.models.parts import RecurrentForward
from lit_rlhf.models.varlen import Run

# Sequences share a call if they have at least this fraction of its length. A lower value wastes work on padding.
_MIN_RECURRENT_FILL = 0.8


class PaddedIndices:
    """Indices into a packed row that lay out sequences one after another, each padded with its last token."""

    def __init__(self) -> None:
        self._ranges: list[range] = []
        self._last_tokens: list[int] = []
        self._lengths: list[int] = []
        self._outputs: dict[int, range] = {}  # where each run's tokens have gone, by the run's start in the row
        self._length = 0

    def add(self, run: Run, length: int) -> None:
        """Append a run's prefix, its tokens, and padding up to `length`. Causality hides the padding."""
        tokens = run.tokens
        self._ranges += [*run.prefix, range(tokens.start, tokens.start + length - run.position)]
        self._last_tokens.append(tokens[-1])
        self._lengths.append(length)
        start = self._length + run.position
        self._outputs[tokens.start] = range(start, start + len(tokens))
        self._length += length

    def from_row(self, device: torch.device, first: int = 0) -> Tensor:
        """Return the indices that gather the padded sequences from the row, or from its part that begins at `first`."""
        last_tokens = np.repeat(self._last_tokens, self._lengths)
        return torch.as_tensor(np.minimum(joined_ranges(self._ranges), last_tokens) - first, device=device)

    def to_row(self, device: torch.device) -> Tensor:
        """Return the indices that gather the row from the padded sequences."""
        in_row_order = [self._outputs[start] for start in sorted(self._outputs)]
        return torch.as_tensor(joined_ranges(in_row_order), device=device)


@dataclass
class _BatchShape:
    """The size of one call to a recurrent layer."""

    sequences: int
    length: int


class RecurrentBatches:
    """Runs a packed row through a recurrent layer, as batches of whole sequences that each include their prompt.

    Sequences of similar length share a batch. They are padded on the right, so no padding reaches a token's state.
    """

    def __init__(self, runs: list[Run], device: torch.device) -> None:
        self._shapes: list[_BatchShape] = []
        inputs = PaddedIndices()
        for run in sorted(runs, key=lambda run: -len(run.tokens) - run.position):
            length = run.position + len(run.tokens)
            if not self._shapes or length < _MIN_RECURRENT_FILL * self._shapes[-1].length:
                self._shapes.append(_BatchShape(sequences=0, length=length))
            shape = self._shapes[-1]
            shape.sequences += 1
            inputs.add(run, shape.length)
        self._input_indices = inputs.from_row(device)
        self._output_indices = inputs.to_row(device)

    def run(self, recurrent_layer: RecurrentForward, hidden: Tensor) -> Tensor:
        sizes = [shape.sequences * shape.length for shape in self._shapes]
        batches = hidden.squeeze(0).index_select(0, self._input_indices).split(sizes)
        outputs = []
        for batch, shape in zip(batches, self._shapes, strict=True):
            output = recurrent_layer(batch.unflatten(0, (shape.sequences, shape.length)), None)
            outputs.append(output.flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._output_indices).unsqueeze(0)

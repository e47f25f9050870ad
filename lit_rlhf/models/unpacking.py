"""A packed row as a recurrent layer needs it: each completion behind its own copy of the prompt."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lit_rlhf.models.mixers import Mixer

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

"""Completions while they are being sampled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rlhf.generation.drawing import draw
from lit_rlhf.text import decode
from lit_rlhf.types import Episode, Request, Sampling


@dataclass(eq=False)
class Draft:
    prompt: list[int]
    uniforms: np.ndarray  # one a token, from this completion's own seed
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    stopped: bool = False

    @property
    def room(self) -> int:
        """How many more tokens it may take."""
        return 0 if self.stopped else len(self.uniforms) - len(self.ids)


class Drafts:
    """All the completions of one call to a sampler, by group."""

    def __init__(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        *,
        tokenizer: Any,
        stop_ids: frozenset[int],
        on_forward: Callable[[int, int], None] = lambda finished, total: None,
    ) -> None:
        self.sampling = sampling
        self.groups = [[self._start(request.prompt_ids, seed) for seed in request.seeds] for request in requests]
        self._tokenizer, self._stop_ids, self._on_forward = tokenizer, stop_ids, on_forward
        self._stop_tokens = max((len(text.encode()) + 2 for text in sampling.stop), default=0)  # a byte each, at worst
        self._finished, self._total = 0, sum(map(len, self.groups))

    def _start(self, prompt: list[int], seed: int) -> Draft:
        return Draft(prompt, np.random.default_rng(seed).random(self.sampling.max_new_tokens, dtype=np.float32))

    def before_forward(self) -> None:
        self._on_forward(self._finished, self._total)

    def next_uniforms(self, drafts: Sequence[Draft], steps: int, device: torch.device) -> Tensor:
        """(steps, R)."""
        return torch.from_numpy(np.stack([d.uniforms[len(d.ids) : len(d.ids) + steps] for d in drafts], 1)).to(device)

    def draw_next(self, drafts: Sequence[Draft], logits: Tensor) -> None:
        """One more token for each."""
        tokens, logprobs = draw(logits, self.next_uniforms(drafts, 1, logits.device)[0], self.sampling)
        self.extend(drafts, tokens[:, None], logprobs[:, None])

    def extend(self, drafts: Sequence[Draft], tokens: Tensor, logprobs: Tensor) -> None:
        """Takes (R, steps) of each, and drops what was drawn past a completion's end."""
        for draft, new_tokens, new_logprobs in zip(drafts, tokens.tolist(), logprobs.tolist(), strict=True):
            for token, logprob in zip(new_tokens, new_logprobs, strict=True):
                draft.ids.append(token)
                draft.logprobs.append(logprob)
                draft.stopped = token in self._stop_ids or self._ends_on_a_stop_string(draft.ids)
                if not draft.room:
                    self._finished += 1
                    break

    def _ends_on_a_stop_string(self, ids: list[int]) -> bool:
        if not self._stop_tokens:
            return False
        tail = decode(self._tokenizer, ids[-self._stop_tokens :], keep_special=True)
        return any(text in tail for text in self.sampling.stop)

    def episodes(self) -> list[Episode]:
        return [Episode(ids=d.ids, logprobs=d.logprobs, truncated=not d.stopped) for g in self.groups for d in g]

"""Completions while they are being sampled."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from lit_rlhf.errors import require
from lit_rlhf.generation.drawing import Draw, draw
from lit_rlhf.generation.stop_strings import stop_strings
from lit_rlhf.images import Placed, moved
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.mixers import State
from lit_rlhf.types import Episode, Request, Sampling, Tokenizer


@dataclass(frozen=True, kw_only=True)
class LaterTurn(Request):
    """Its seed is the turn's own. Our loops go on with the episode's instead, and so draw what the engine would."""

    first_seed: int
    position: int  # how many tokens of `prompt_ids` follow the episode's prompt


@dataclass(eq=False)
class Sequence:
    prompt: list[int]
    uniforms: np.ndarray  # one per position after the prompt, from this sequence's seed
    prompt_pages: list[int] = field(default_factory=list)  # of the KV cache; one list for the whole group
    pages: list[int] = field(default_factory=list)
    prompt_states: list[State] = field(default_factory=list)  # of each recurrent layer; one list for the whole group
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # 0 for a reply's tokens
    replies: list[range] = field(default_factory=list)  # the parts of `ids` that the policy did not choose
    images: Placed = ()  # of the prompt and the replies, counted from the prompt's start
    shift: int = 0  # what those that it has read add to a later token's position
    cached: int = 0  # how many of `ids` are in the KV cache: never the last one drawn
    stopped: bool = False  # the last turn ended on a stop token or string, and not at `max_new_tokens`
    status: Literal["waiting", "running", "paused", "extended", "released"] = "waiting"

    @property
    def room(self) -> int:
        """What is left of `max_new_tokens`."""
        return len(self.uniforms) - len(self.ids)

    def episode(self) -> Episode:
        replied = {position for reply in self.replies for position in reply}
        chosen = [position not in replied for position in range(len(self.ids))] if replied else None
        images = moved((each for each in self.images if each.start >= len(self.prompt)), -len(self.prompt))
        return Episode(
            ids=list(self.ids), logprobs=list(self.logprobs), chosen=chosen, truncated=not self.stopped, images=images
        )


@dataclass
class Sequences:
    """All the sequences of one call to a sampler: starts them, appends their tokens and sees where they stop."""

    sampling: Sampling
    tokenizer: Tokenizer | None = None  # for stop strings
    stop_ids: frozenset[int] = frozenset()
    on_forward: Callable[[int, int], None] = lambda finished, total: None
    encode: Encode | None = None

    def __post_init__(self) -> None:
        self._all: list[Sequence] = []
        self._finished = 0
        stop = self.sampling.stop
        self._stop_strings = stop_strings(self.tokenizer, stop) if stop and self.tokenizer is not None else None

    def start(self, request: Request) -> list[Sequence]:
        seeds, used = ([request.first_seed], request.position) if isinstance(request, LaterTurn) else (request.seeds, 0)
        count = used + self.sampling.token_limit
        uniforms = (np.random.default_rng(seed).random(count, np.float32)[used:] for seed in seeds)
        prompt_pages: list[int] = []
        states: list[State] = []
        group = [
            Sequence(request.prompt_ids, each, prompt_pages, prompt_states=states, images=request.images)
            for each in uniforms
        ]
        self._all += group
        return group

    def encoder_of(self, batch: list[Sequence]) -> Encode | None:
        """None if these have no image."""
        has_images = any(sequence.images for sequence in batch)
        require(self.encode or not has_images, "The model has not been proven on images: call `choose_paths` first.")
        return self.encode if has_images else None

    def before_forward(self) -> None:
        self.on_forward(self._finished, len(self._all))

    def next_uniforms(self, batch: list[Sequence], steps: int, device: torch.device) -> Tensor:
        """(steps, R)."""
        return torch.from_numpy(np.stack([s.uniforms[len(s.ids) : len(s.ids) + steps] for s in batch], 1)).to(device)

    def draw_next(self, batch: list[Sequence], logits: Tensor, draw: Draw = draw) -> None:
        """One more token for each."""
        tokens, logprobs = draw(logits, self.next_uniforms(batch, 1, logits.device)[0], self.sampling)
        self.append(batch, tokens[:, None], logprobs[:, None])

    def append(self, batch: list[Sequence], tokens: Tensor, logprobs: Tensor) -> None:
        """Takes (R, steps) of each, and drops what was drawn past a stop."""
        strings = self._stop_strings
        for sequence, new_tokens, new_logprobs in zip(batch, tokens.tolist(), logprobs.tolist(), strict=True):
            sequence.status, reached = "running", len(sequence.ids) + len(new_tokens)
            for token, logprob in zip(new_tokens, new_logprobs, strict=True):
                sequence.ids.append(token)
                sequence.logprobs.append(logprob)
                sequence.stopped = token in self.stop_ids or bool(
                    strings and strings.may_end[token] and self._is_ended(sequence)
                )
                if sequence.stopped or not sequence.room:
                    sequence.status = "paused"
                    self._finished += 1
                    break
            overshot = sequence.prompt_states and len(sequence.ids) < reached  # a recurrent state cannot be taken back
            sequence.cached = 0 if overshot else len(sequence.ids) - 1

    def append_reply(self, sequence: Sequence, ids: list[int], images: Placed = ()) -> None:
        sequence.images += moved(images, len(sequence.prompt) + len(sequence.ids))
        sequence.replies.append(range(len(sequence.ids), len(sequence.ids) + len(ids)))
        sequence.ids += ids
        sequence.logprobs += [0.0] * len(ids)
        sequence.stopped, sequence.status = False, "extended"
        self._finished -= 1

    def _is_ended(self, sequence: Sequence) -> bool:
        turn = sequence.replies[-1].stop if sequence.replies else 0  # a reply or an earlier turn stops nothing
        return self._stop_strings is not None and self._stop_strings.found_at_end(sequence.ids, turn)

    def episodes(self) -> list[Episode]:
        """In the order of the requests."""
        return [sequence.episode() for sequence in self._all]

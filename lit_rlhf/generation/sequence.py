"""Completions while they are being sampled: how each token is drawn, and where a turn stops."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lit_rlhf.core.errors import require
from lit_rlhf.core.images import Placed, moved
from lit_rlhf.core.text import character_start, decode, spelling
from lit_rlhf.kernels import ops
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.parts import State
from lit_rlhf.types import Episode, Request, Sampling, Tokenizer

Draw = Callable[[Tensor, Tensor, Sampling], tuple[Tensor, Tensor]]


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """(R, V) fp32 logits and (R,) uniforms, to tokens and their log-probs under the whole tempered softmax."""
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    logprobs = logits.log_softmax(-1)
    if sampling.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        probs = logprobs.exp()
        if sampling.narrows:
            probs = probs.masked_fill_(probs < _lowest_kept(probs, sampling), 0)
        # A CPU sums in order. A GPU's parallel sum in fp32 could step up at a token of probability 0.
        cdf = probs.cumsum(-1, dtype=torch.float64) if probs.is_cuda else probs.cumsum_(-1)
        total = cdf[:, -1:]
        target = torch.minimum(uniforms[:, None] * total, total.nextafter(torch.zeros_like(total)))
        tokens = torch.searchsorted(cdf, target, right=True).clamp_(max=cdf.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def draw_fused(logits: Tensor, uniforms: Tensor, sampling: Sampling, *, triton: bool = False) -> tuple[Tensor, Tensor]:
    """`draw`, in one call where a kernel can do it."""
    if sampling.temperature and triton:
        from lit_rlhf.kernels import triton_draw

        return triton_draw.draw(logits, uniforms, sampling)
    if sampling.temperature and not sampling.narrows and ops.available(logits):
        return ops.draw(logits, uniforms, 1 / sampling.temperature)
    return draw(logits, uniforms, sampling)


def _lowest_kept(probs: Tensor, sampling: Sampling) -> Tensor:
    """(R, 1). As in transformers, top-p counts within what top-k has left."""
    lowest = probs.amax(-1, keepdim=True) * sampling.min_p
    if not sampling.top_k and sampling.top_p == 1:
        return lowest
    vocabulary = probs.shape[1]
    if sampling.top_k:
        best = probs.topk(min(sampling.top_k, vocabulary)).values
        needed = sampling.top_p * best.sum(-1, keepdim=True)
    else:
        needed = probs.new_full((1, 1), sampling.top_p)
        # A few tokens nearly always hold the mass, and a CPU finds them far faster than it sorts.
        best = probs.topk(min(256, vocabulary) if probs.is_cpu else vocabulary).values
        while best.shape[1] < vocabulary and (best.cumsum(-1)[:, -1:] < needed).any():
            best = probs.topk(min(8 * best.shape[1], vocabulary)).values
    if sampling.top_p == 1:
        return torch.maximum(lowest, best[:, -1:])
    last = (best.cumsum(-1) < needed).sum(-1, keepdim=True).clamp(max=best.shape[1] - 1)
    return torch.maximum(lowest, best.gather(1, last))


class _MayEnd(dict[int, bool]):
    """Whether a stop string could end within a token, which is true of very few."""

    def __init__(self, tokenizer: Tokenizer, strings: Collection[str]) -> None:
        self._tokenizer, self._strings = tokenizer, strings
        self._endings = tuple(text[start:] for text in strings for start in range(len(text)))

    def __missing__(self, token: int) -> bool:
        if not isinstance(self._tokenizer, PreTrainedTokenizerBase):  # who knows what it writes between tokens
            return self.setdefault(token, True)
        alone = spelling(self._tokenizer, token)
        in_context = (alone, f" {alone}", alone.removeprefix("##"))  # after SentencePiece's or WordPiece's joining
        is_fragment = "\ufffd" in alone  # of a character
        found = any(text.startswith(self._endings) or any(map(text.__contains__, self._strings)) for text in in_context)
        return self.setdefault(token, is_fragment or found)


class StopStrings:
    def __init__(self, tokenizer: Tokenizer, strings: Collection[str]) -> None:
        self._tokenizer, self._strings = tokenizer, strings
        self._longest = max(len(text.encode()) + 2 for text in strings)  # in tokens, of one byte at worst
        self.may_end = _MayEnd(tokenizer, strings)

    def found_at_end(self, ids: list[int], start: int) -> bool:
        """Within `ids[start:]`."""
        start = max(start, character_start(self._tokenizer, ids, len(ids) - self._longest))
        tail = decode(self._tokenizer, ids[start:], keep_special=True)
        return any(text in tail for text in self._strings)


_kept = lru_cache(maxsize=2)(StopStrings)  # training's and validation's, so that later rounds know their tokens


def stop_strings(tokenizer: Tokenizer, strings: Collection[str]) -> StopStrings:
    return (_kept if isinstance(tokenizer, PreTrainedTokenizerBase) else StopStrings)(tokenizer, tuple(strings))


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
        require(
            self.encode or not has_images, "The model has not been proven on images: call `verify_fast_paths` first."
        )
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

"""Completions while they are being sampled: what each one holds, how its tokens are drawn, and where a turn stops.

An episode keeps a `LiveSequence`, whatever the sampler. The built-in sampler also keeps a `Sequence` for it.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from lit_rlhf.core.errors import require
from lit_rlhf.core.images import Placed, moved
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.core.text import character_start, decode, spelling
from lit_rlhf.distributed.ranks import send
from lit_rlhf.kernels import ops
from lit_rlhf.models.encoding import Encode
from lit_rlhf.models.parts import State
from lit_rlhf.models.routing import RoutedModel, Routers
from lit_rlhf.types import UNKNOWN_EXPERT, Episode, Prompt, Request, Sampling, Tokenizer, unknown_experts

Draw = Callable[[Tensor, Tensor, Sampling], tuple[Tensor, Tensor]]


class StopRule(NamedTuple):
    """The tokens and the strings that end a turn."""

    ids: frozenset[int]
    strings: "StopStrings | None"


@dataclass(eq=False)
class Sequence:
    """One completion while it is being sampled, with any replies between its turns.

    Attributes:
        prompt: The prompt's token ids.
        uniforms: One random number for each position after the prompt, from this sequence's seed.
        prompt_pages: The prompt's pages in the KV cache. The whole group shares one list.
        pages: The completion's pages in the KV cache.
        prompt_states: The state of each recurrent layer after the prompt. The whole group shares one list.
        ids: The tokens after the prompt.
        logprobs: The log-prob of each of `ids`. It is 0 for the tokens of a reply.
        replies: The ranges of `ids` that hold observation tokens, which the policy did not sample.
        images: The images of the prompt and of the replies. Their positions count from the prompt's start.
        shift: What the images that the model has read so far add to the position of a later token.
        unread: How many further tokens the device is drawing, which the host has not read yet. It is set to 0 when
            they are not wanted any more, as after a stop.
        cached: How many of `ids` and of the unread tokens are in the KV cache. The last one that was drawn never is.
        experts: With routing replay, room for the experts of every position, from the prompt's first on.
        routed: How many rows of `experts` have been recorded.
        stop_rule: Replaces the one that all sequences have, since each call of an agent may bring its own stops.
        stopped: Whether the last turn ended on a stop token or a stop string, and not at `max_new_tokens`.
        status: A sequence is "waiting" until its first token, and "running" until its turn ends. It is then "paused"
            until it is "extended" by a reply, after which it runs again, or "released" for good.
    """

    prompt: list[int]
    uniforms: np.ndarray
    prompt_pages: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    prompt_states: list[State] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    replies: list[range] = field(default_factory=list)
    images: Placed = ()
    shift: int = 0
    cached: int = 0
    unread: int = 0
    experts: np.ndarray | None = None
    routed: int = 0
    stop_rule: StopRule | None = None
    stopped: bool = False
    status: Literal["waiting", "running", "paused", "extended", "released"] = "waiting"

    @property
    def length(self) -> int:
        """The number of tokens after the prompt, with the unread ones."""
        return len(self.ids) + self.unread

    @property
    def room(self) -> int:
        """The number of tokens that are left of `max_new_tokens`."""
        return len(self.uniforms) - self.length

    def episode(self) -> Episode:
        """Return a copy of the sequence so far as an episode. It has an action mask only if a reply has tokens."""
        action_mask = None
        if any(len(reply) > 0 for reply in self.replies):
            action_mask = [True] * len(self.ids)
            for reply in self.replies:
                action_mask[reply.start : reply.stop] = [False] * len(reply)
        reply_images: Placed = ()
        if self.images:
            reply_images = moved([image for image in self.images if image.start >= len(self.prompt)], -len(self.prompt))
        return Episode(
            ids=list(self.ids),
            logprobs=list(self.logprobs),
            chosen=action_mask,
            truncated=not self.stopped,
            images=reply_images,
            experts=self.experts_from(0),
        )

    def experts_from(self, position: int) -> np.ndarray | None:
        """Return a copy of the recorded experts from this position on, or None if none are being recorded."""
        if self.experts is None:
            return None
        return self.experts[position : self.routed].copy()

    def record_experts(self, position: int, experts: np.ndarray) -> None:
        """Store the experts of consecutive positions, of which the first is `position`."""
        assert self.experts is not None
        self.routed = position + len(experts)
        self.experts[position : self.routed] = experts


@dataclass(frozen=True, kw_only=True)
class LaterTurn(Request):
    """A request for a later turn of an episode, whose `prompt_ids` include the earlier turns.

    `seeds` holds a seed for this turn alone, which other samplers use. The built-in sampler continues the episode's
    random numbers instead, so it draws the same tokens as an engine that had kept the sequence.

    Attributes:
        first_seed: The seed of the episode's first turn.
        position: How many tokens of `prompt_ids` follow the episode's prompt.
        already_read: How many of `prompt_ids` went through the model in earlier turns.
    """

    first_seed: int
    position: int
    already_read: int = 0


@dataclass(eq=False)
class LiveSequence:
    """A token sequence while it is being sampled: a prompt, then turns of the policy with observations between them.

    Attributes:
        group: It is equal for the sequences of one group.
        room: The tokens that are left of `max_new_tokens`.
        is_single_turn: Whether it is known to end with its first turn.
        episode: All its tokens after the prompt.
        turns: Each turn of the policy so far, as an `Episode` of its own, by the position at which it starts.
        already_read: How many of its tokens, from the prompt's first on, had gone through the model by the last turn.
    """

    prompt: Prompt
    seed: int
    group: int
    room: int
    is_single_turn: bool
    episode: Episode = field(default_factory=lambda: Episode(ids=[], logprobs=[]))
    turns: dict[int, Episode] = field(default_factory=dict)
    already_read: int = 0

    def add_turn(self, turn: Episode) -> None:
        read = len(self.prompt.ids) + len(self.episode.ids) + len(turn.ids) - 1
        if turn.experts is not None:  # An earlier token keeps the experts with which its own turn was sampled.
            turn = replace(turn, experts=turn.last_experts(read - self.already_read).copy())
        self.already_read = read
        self.turns[len(self.episode.ids)] = turn
        self._append(turn)

    def add_observation(self, ids: list[int], images: Placed) -> None:
        """Append tokens that the policy did not sample, such as a tool's reply."""
        self._append(Episode(ids=ids, logprobs=[0.0] * len(ids), chosen=[False] * len(ids), images=images))

    def _append(self, more: Episode) -> None:
        self.room -= len(more.ids)
        old = self.episode
        if not old.ids:
            self.episode = more
            return
        logprobs = None
        if old.logprobs is not None and more.logprobs is not None:
            logprobs = [*old.logprobs, *more.logprobs]
        images = old.images
        if more.images:
            images += moved(more.images, len(old.ids))
        self.episode = Episode(
            ids=[*old.ids, *more.ids],
            truncated=more.truncated,
            logprobs=logprobs,
            chosen=[*old.action_mask, *more.action_mask],
            images=images,
            experts=self._joined_experts(len(old.ids) + len(more.ids)),
        )

    def _joined_experts(self, length: int) -> np.ndarray | None:
        """Return the experts of all turns for an episode of this length, or None if no turn has any."""
        recorded = {start: turn for start, turn in self.turns.items() if turn.experts is not None}
        if not recorded:
            return None
        like = next(iter(recorded.values())).last_experts(0)
        joined = unknown_experts(len(self.prompt.ids) + length - 1, like=like)
        for start, turn in recorded.items():
            assert turn.experts is not None
            stop = len(self.prompt.ids) + start + len(turn.ids) - 1
            joined[stop - len(turn.experts) : stop] = turn.experts
        return joined

    def request(self) -> Request:
        """Return the request for the next turn, whose prompt is the whole sequence so far."""
        position = len(self.episode.ids)
        if not position:
            return Request(prompt_ids=self.prompt.ids, seeds=[self.seed], images=self.prompt.images, group=self.group)
        return LaterTurn(
            prompt_ids=[*self.prompt.ids, *self.episode.ids],
            seeds=[derive_seed(self.seed, position)],
            images=self.prompt.images + moved(self.episode.images, len(self.prompt.ids)),
            group=self.group,
            first_seed=self.seed,
            position=position,
            already_read=self.already_read,
        )

    def digest(self, position: int) -> int:
        """Return a number that stands for the seed, the token limit and all that was read before this position."""
        images = [*self.prompt.images, *(image for image in self.episode.images if image.start < position)]
        digests = [placed.image.digest for placed in images]
        token_limit = len(self.episode.ids) + self.room
        return derive_seed(self.seed, token_limit, str(self.prompt.ids), str(self.episode.ids[:position]), *digests)


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Draw one token for each row by inverse CDF, from fp32 logits (R, V) and uniform random numbers (R,).

    Return the tokens and their log-probs. The log-probs reflect the temperature, but not top-k, top-p or min-p.
    """
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    logprobs = logits.log_softmax(-1)
    if sampling.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        probs = logprobs.exp()
        if sampling.excludes_tokens:
            probs = probs.masked_fill_(probs < _lowest_kept(probs, sampling), 0)
        # A CPU sums in order. A GPU's parallel sum in fp32 could step up at a token of probability 0.
        cdf = probs.cumsum(-1, dtype=torch.float64) if probs.is_cuda else probs.cumsum_(-1)
        total = cdf[:, -1:]
        just_below_total = total.nextafter(torch.zeros_like(total))
        target = torch.minimum(uniforms[:, None] * total, just_below_total)
        tokens = torch.searchsorted(cdf, target, right=True).clamp_(max=cdf.shape[1] - 1)
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def draw_fused(logits: Tensor, uniforms: Tensor, sampling: Sampling, *, triton: bool = False) -> tuple[Tensor, Tensor]:
    """Do what `draw` does, in a single kernel if there is one for these settings."""
    if sampling.temperature and triton:
        from lit_rlhf.kernels import triton_draw

        return triton_draw.draw(logits, uniforms, sampling)
    if sampling.temperature and not sampling.excludes_tokens and ops.available(logits):
        return ops.draw(logits, uniforms, 1 / sampling.temperature)
    return draw(logits, uniforms, sampling)


def _lowest_kept(probs: Tensor, sampling: Sampling) -> Tensor:
    """Return the lowest probability that top-k, top-p and min-p keep in each row, (R, 1).

    As in transformers, top-p counts within what top-k has left.
    """
    lowest = probs.amax(-1, keepdim=True) * sampling.min_p
    if not sampling.top_k and sampling.top_p == 1:
        return lowest
    vocabulary = probs.shape[1]
    if sampling.top_k:
        highest = probs.topk(min(sampling.top_k, vocabulary)).values
        needed_mass = sampling.top_p * highest.sum(-1, keepdim=True)
    else:
        needed_mass = probs.new_full((1, 1), sampling.top_p)
        # A few tokens nearly always hold the mass, and a CPU finds them far faster than it sorts.
        candidates = min(256, vocabulary) if probs.is_cpu else vocabulary
        highest = probs.topk(candidates).values
        while candidates < vocabulary and (highest.cumsum(-1)[:, -1:] < needed_mass).any():
            candidates = min(8 * candidates, vocabulary)
            highest = probs.topk(candidates).values
    if sampling.top_p == 1:
        return torch.maximum(lowest, highest[:, -1:])
    last_kept = (highest.cumsum(-1) < needed_mass).sum(-1, keepdim=True).clamp(max=highest.shape[1] - 1)
    return torch.maximum(lowest, highest.gather(1, last_kept))


@dataclass
class Sequences:
    """All the sequences of one call to a sampler. It starts them, appends their tokens, and finds where they stop.

    Attributes:
        sampling: The sampling settings.
        tokenizer: Decodes the tokens to find stop strings.
        stop_ids: The tokens that end a turn.
        on_forward: Is called before each forward pass, with the numbers of finished and of all sequences.
        encode: The image encoder.
        routers: The layers whose choices of experts are recorded, for routing replay.
    """

    sampling: Sampling
    tokenizer: Tokenizer | None = None
    stop_ids: frozenset[int] = frozenset()
    on_forward: Callable[[int, int], None] = lambda finished, total: None
    encode: Encode | None = None
    routers: Routers | None = None

    def __post_init__(self) -> None:
        self._all: list[Sequence] = []
        self._finished = 0
        self._stop_rule = self.stop_rule()

    def stop_rule(self, further_ids: Collection[int] = (), further_strings: Collection[str] = ()) -> StopRule:
        """Return what ends a turn, with these further stops."""
        texts = [*self.sampling.stop, *further_strings]
        strings = None
        if texts and self.tokenizer is not None:
            strings = stop_strings(self.tokenizer, texts)
        return StopRule(self.stop_ids.union(further_ids), strings)

    def start(self, request: Request) -> list[Sequence]:
        """Return a new group of sequences, with one for each seed of the request."""
        seeds = request.seeds
        used = 0  # Earlier turns have used this many of the seed's random numbers.
        if isinstance(request, LaterTurn):
            seeds = [request.first_seed]
            used = request.position

        pages: list[int] = []
        states: list[State] = []
        group = []
        for seed in seeds:
            uniforms = np.random.default_rng(seed).random(used + self.sampling.token_limit, np.float32)[used:]
            group.append(
                Sequence(request.prompt_ids, uniforms, prompt_pages=pages, prompt_states=states, images=request.images)
            )
        if self.routers:
            for sequence in group:
                sequence.experts = self.routers.empty(len(sequence.prompt) + len(sequence.uniforms))
        self._all += group
        return group

    def encoder_of(self, batch: list[Sequence]) -> Encode | None:
        """Return the image encoder, or None if these sequences have no image."""
        if not any(sequence.images for sequence in batch):
            return None
        require(self.encode, "The model has not been verified on images: call `verify_fast_paths` first.")
        return self.encode

    def before_forward(self) -> None:
        """Report the progress to `on_forward`."""
        self.on_forward(self._finished, len(self._all))

    def next_uniforms(self, batch: list[Sequence], steps: int, device: torch.device) -> Tensor:
        """Return the random numbers for the next `steps` tokens of each sequence, (steps, R)."""
        columns = [sequence.uniforms[sequence.length : sequence.length + steps] for sequence in batch]
        return send(np.stack(columns, 1), device)

    def draw_next(self, batch: list[Sequence], logits: Tensor, draw: Draw = draw) -> None:
        """Draw one more token for each sequence, and append it."""
        tokens, logprobs = draw(logits, self.next_uniforms(batch, 1, logits.device)[0], self.sampling)
        self.append(batch, tokens[:, None], logprobs[:, None])

    def append(self, batch: list[Sequence], tokens: Tensor | np.ndarray, logprobs: Tensor | np.ndarray) -> None:
        """Append tokens and their log-probs, (R, steps) each. Pause each sequence that stops, and drop its surplus."""
        for sequence, new_tokens, new_logprobs in zip(batch, tokens.tolist(), logprobs.tolist(), strict=True):
            drawn_length = sequence.length + len(new_tokens)
            self._append_until_stop(sequence, new_tokens, new_logprobs)
            if sequence.stopped or len(sequence.ids) == len(sequence.uniforms):
                sequence.status = "paused"
                sequence.unread = 0
                self._finished += 1
            else:
                sequence.status = "running"
            if sequence.prompt_states and sequence.length < drawn_length:
                sequence.cached = 0  # The recurrent state has run past the stop and cannot go back, so it is redone.
            else:
                sequence.cached = sequence.length - 1
            sequence.routed = min(sequence.routed, len(sequence.prompt) + len(sequence.ids) - 1)

    def _append_until_stop(self, sequence: Sequence, tokens: list[int], logprobs: list[float]) -> None:
        stop_ids, strings = sequence.stop_rule or self._stop_rule
        for token, logprob in zip(tokens, logprobs, strict=True):
            sequence.ids.append(token)
            sequence.logprobs.append(logprob)
            sequence.stopped = token in stop_ids
            if strings is not None and not sequence.stopped and strings.may_end[token]:
                sequence.stopped = strings.found_at_end(sequence.ids, _turn_start(sequence))
            if sequence.stopped:
                return

    def append_reply(self, sequence: Sequence, ids: list[int], images: Placed = ()) -> None:
        """Append observation tokens to a paused sequence, which can then run again."""
        if images:
            sequence.images += moved(images, len(sequence.prompt) + len(sequence.ids))
        sequence.replies.append(range(len(sequence.ids), len(sequence.ids) + len(ids)))
        sequence.ids += ids
        sequence.logprobs += [0.0] * len(ids)
        sequence.stopped = False
        sequence.status = "extended"
        self._finished -= 1

    def episodes(self) -> list[Episode]:
        """Return the episode of every sequence, in the order of the requests."""
        return [sequence.episode() for sequence in self._all]


@contextmanager
def recording_experts(
    routed: RoutedModel | None, batch: list[Sequence], lengths: list[int], device: torch.device
) -> Iterator[None]:
    """Record the experts of the pass in this block, which reads the last `lengths` tokens of each sequence in turn.

    A token that is read again, as after a preemption, goes to the experts that it went to before.
    """
    if routed is None:
        yield
        return
    starts = [
        len(sequence.prompt) + len(sequence.ids) - length for sequence, length in zip(batch, lengths, strict=True)
    ]
    replayed = []
    for sequence, start, length in zip(batch, starts, lengths, strict=True):
        assert sequence.experts is not None
        sequence.experts[sequence.routed : start + length] = UNKNOWN_EXPERT
        replayed.append(sequence.experts[start : start + length])
    routed.replay(send(np.concatenate(replayed), device))
    try:
        yield
    finally:
        routed.replay(None)
    chosen = routed.take_chosen().cpu().split(lengths)
    for sequence, start, experts in zip(batch, starts, chosen, strict=True):
        if sequence.status != "paused":  # The fallback keeps finished rows in its batch.
            sequence.record_experts(start, experts.numpy())


def _turn_start(sequence: Sequence) -> int:
    """Return where the current turn starts in `ids`. A stop string in a reply or in an earlier turn stops nothing."""
    if not sequence.replies:
        return 0
    return sequence.replies[-1].stop


class StopStrings:
    """Finds stop strings at the end of a sequence.

    Attributes:
        may_end: For each token, whether a stop string could end in it. Only then is `found_at_end` worth its decoding.
    """

    def __init__(self, tokenizer: Tokenizer, strings: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._strings = strings
        self._max_tokens = max(len(text.encode()) + 2 for text in strings)  # At worst, each token is one byte.
        self.may_end = _MayEnd(tokenizer, strings)

    def found_at_end(self, ids: list[int], start: int) -> bool:
        """Return whether the last tokens of `ids[start:]` hold a stop string."""
        start = max(start, character_start(self._tokenizer, ids, len(ids) - self._max_tokens))
        tail = decode(self._tokenizer, ids[start:], keep_special=True)
        return any(text in tail for text in self._strings)


class _MayEnd(dict[int, bool]):
    """Maps a token to whether a stop string could end in it, which is true of very few. It fills itself on demand."""

    def __init__(self, tokenizer: Tokenizer, strings: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._strings = strings
        suffixes: list[str] = []
        for text in strings:
            suffixes += [text[start:] for start in range(len(text))]
        self._suffixes = tuple(suffixes)

    def __missing__(self, token: int) -> bool:
        self[token] = self._may_end(token)
        return self[token]

    def _may_end(self, token: int) -> bool:
        if not isinstance(self._tokenizer, PreTrainedTokenizerBase):
            return True  # An unknown tokenizer may write anything between tokens.
        alone = spelling(self._tokenizer, token)
        if "\ufffd" in alone:
            return True  # The token is a fragment of a character.
        # After another token, SentencePiece may add a space, and WordPiece drops its "##".
        for text in (alone, f" {alone}", alone.removeprefix("##")):
            if text.startswith(self._suffixes) or any(string in text for string in self._strings):
                return True
        return False


# Training, validation and each kind of an agent's calls keep theirs, so that later rounds reuse what `may_end` knows.
_cached_stop_strings = lru_cache(maxsize=8)(StopStrings)


def stop_strings(tokenizer: Tokenizer, strings: Collection[str]) -> StopStrings:
    """Return a finder for these stop strings. For a transformers tokenizer, a recent one is reused."""
    if isinstance(tokenizer, PreTrainedTokenizerBase):
        return _cached_stop_strings(tokenizer, tuple(strings))
    return StopStrings(tokenizer, tuple(strings))

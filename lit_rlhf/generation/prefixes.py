"""Schedules agents' calls in the engine, and finds for each one the longest prefix that the KV cache already holds.

A sequence stays in the cache, idle, after its call has been answered. A new call then starts in one of four ways:

- It continues an idle sequence of its episode, as the next turn of a conversation does.
- It shares the prompt of any sequence of its group, and copies whatever else they have in common, as a retry does.
- It copies the start of another prompt, as a sub-agent with the same instructions does.
- Its context becomes a new prompt, except for the last token. Every call with an equal context then shares that prompt,
  and gets its first logits from a decode step.

An agent may wait for anything, even for another episode. So no call waits for an idle sequence to be released.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lit_rlhf.core.images import Placed
from lit_rlhf.generation.adapters import AgentRequest
from lit_rlhf.generation.scheduler import PREFILL_TOKENS, Scheduler
from lit_rlhf.generation.sequence import Sequence, Sequences, StopRule
from lit_rlhf.models.parts import State
from lit_rlhf.types import Episode

_FIRST_CACHE_TOKENS = 16384
_GROWTH = 4  # Growing costs a copy and new CUDA graphs, so the cache reaches its budget in very few steps.
_GROWTH_PAST_BUDGET = 1.25
_HEADROOM_TOKENS = 256  # A call is admitted if it, and every running one, has room for this many further tokens.
_LEAST_COPIED_SHARE = 0.25  # If less of a context is cached, a prompt that others can share is worth more than a copy.


class Context(NamedTuple):
    """Tokens, with the images that they stand for."""

    tokens: np.ndarray
    images: Placed

    def common_length(self, other: "Context", limit: int) -> int:
        """Return how many tokens both begin with, up to `limit`. That prefix never ends inside an image."""
        length = min(limit, len(self.tokens), len(other.tokens))
        differences = np.flatnonzero(self.tokens[:length] != other.tokens[:length])
        if len(differences):
            length = int(differences[0])
        for placed in set(self.images) ^ set(other.images):
            length = min(length, placed.start)
        for placed in self.images:
            if placed.start < length < placed.stop:
                return placed.start
        return length


@dataclass(eq=False)
class EngineCall:
    """A call in the engine.

    Attributes:
        uniforms: One random number for each token that its reply may have.
        ids, logprobs: What it had drawn when it was last preempted.
        context: Its request's, followed by `ids`.
    """

    request: AgentRequest
    uniforms: np.ndarray
    stop_rule: StopRule
    context: Context
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


@dataclass(eq=False, kw_only=True)
class _Held(Sequence):
    """A sequence in the cache. One without an `episode_number` is only a prompt, which belongs to its whole group."""

    context: Context
    group: int
    episode_number: int | None = None


class _Match(NamedTuple):
    """The sequence from which a call takes its first `length` tokens. Without a `source`, it takes none."""

    length: int = 0
    continues: bool = False  # The call takes the source over.
    shares_prompt: bool = False
    source: _Held | None = None


class CallScheduler(Scheduler):
    """Admits calls in the order in which their episodes began, so that a short cache lets those episodes finish first.

    `submit` calls, and pass what the engine's `step` returns to `collect`.

    Args:
        is_recurrent: Whether the model has recurrent layers. Their states cannot be cut back to a prefix, and each
            takes one of `max_rows` slots.
    """

    fills_gradually = True

    def __init__(
        self, cache_tokens: int, max_new_tokens: int, max_rows: int, *, sequences: Sequences, is_recurrent: bool
    ) -> None:
        super().__init__(cache_tokens, max_new_tokens, max_rows)
        self._sequences = sequences
        self._is_recurrent = is_recurrent
        self._queue: list[EngineCall] = []
        self._running: dict[_Held, EngineCall] = {}
        self._idle: dict[_Held, None] = {}  # An ordered set, with the longest idle first.
        self._unread_prompts: list[_Held] = []
        self._by_group: dict[int, list[_Held]] = {}
        self._first_prompts: dict[int, _Held] = {}  # By group.
        self._prompt_users: Counter[int] = Counter()  # By a prompt's first page.
        self._priorities: dict[int, int] = {}  # By episode. A lower number goes first.
        self._ended: set[int] = set()
        self._known_experts: dict[int, list[tuple[Context, np.ndarray]]] = {}  # By episode. They outlast an eviction.

    def submit(self, request: AgentRequest) -> EngineCall:
        """Queue a call, and return the object by which `collect` and `cancel` know it."""
        max_tokens = min(request.max_tokens, self._max_new_tokens)
        uniforms = np.random.default_rng(request.seed).random(max_tokens, np.float32)
        stop_rule = self._sequences.stop_rule(request.stop_ids, request.stop)
        call = EngineCall(request, uniforms, stop_rule, Context(np.array(request.prompt_ids), request.images))
        self._priorities.setdefault(request.episode, len(self._priorities))
        self._queue.append(call)
        return call

    def cancel(self, call: EngineCall) -> None:
        """Forget a call that has not been answered, and free its pages."""
        if call in self._queue:
            self._queue.remove(call)
        for sequence in [sequence for sequence, running in self._running.items() if running is call]:
            self._free(sequence)

    def end_episode(self, episode: int) -> None:
        self._ended.add(episode)
        self._known_experts.pop(episode, None)
        for sequence in [sequence for sequence in self._idle if sequence.episode_number == episode]:
            self._free(sequence)

    def collect(self, paused: list[Sequence]) -> list[tuple[EngineCall, Episode]]:
        """Return the reply of each call that a step has finished. Its sequence becomes idle."""
        replies = []
        for sequence in paused:
            assert isinstance(sequence, _Held)
            if sequence not in self._running:
                self._finish_prompt(sequence)
                continue
            call = self._running.pop(sequence)
            self._note_progress(sequence, call)
            experts = sequence.experts_from(call.request.already_read)
            reply = Episode(ids=call.ids, logprobs=call.logprobs, truncated=not sequence.stopped, experts=experts)
            replies.append((call, reply))
            self._idle[sequence] = None
            if call.request.episode in self._ended:
                self._free(sequence)
        return replies

    # What the engine asks, before each step and in this order.

    @property
    def ready(self) -> bool:
        return bool(self._queue or self._running or self._unread_prompts)

    def uncached(self) -> list[Sequence]:
        self._start_queued_calls()
        if self._unread_prompts:
            return []
        batch: list[Sequence] = []
        tokens = 0
        for sequence in self._running:
            uncached_tokens = len(sequence.ids) - sequence.cached
            if uncached_tokens > 1 and tokens < PREFILL_TOKENS:
                batch.append(sequence)
                tokens += uncached_tokens
        return batch

    def admit(self) -> list[list[Sequence]]:
        groups: list[list[Sequence]] = []
        tokens = 0
        while self._unread_prompts and tokens < PREFILL_TOKENS:
            prompt = self._unread_prompts.pop(0)
            groups.append([prompt])
            tokens += len(prompt.prompt)
        return groups

    def decodable(self) -> list[Sequence]:
        batch: list[Sequence] = [sequence for sequence in self._running if sequence.room]
        return sorted(batch, key=lambda sequence: sequence.prompt_pages[0])

    def make_room(self, batch: list[Sequence], steps: int) -> list[Sequence]:
        """Give each sequence the pages to draw `steps` tokens. Return those that were not preempted to make room."""
        pages_for = self.cache.pages_for
        missing = {sequence: max(0, pages_for(sequence.length - 1 + steps) - len(sequence.pages)) for sequence in batch}
        while sum(missing.values()) > self._spare_pages():
            victim = next(self._evictable(), None)
            if victim is not None:
                self._free(victim)
            elif len(self._running) > 1:
                victim = max(self._running, key=lambda sequence: self._priority(self._running[sequence]))
                self._preempt(victim)
                missing.pop(victim, None)
            else:
                break
        for sequence, count in missing.items():
            if count:
                sequence.pages += self._take(count)
        return list(missing)

    # Starting a call.

    def _start_queued_calls(self) -> None:
        if not self._queue or len(self._running) >= self._max_rows:
            return
        # While the engine has other work, a call waits rather than evict an episode that began before its own.
        evicts_any = not self._running
        headroom = sum(self._headroom(sequence) for sequence in self._running)
        self._queue.sort(key=self._priority)
        for call in list(self._queue):
            match = self._match_with_room(call, headroom, evicts_any=evicts_any)
            if match is None:
                return
            if match.source and match.source.status == "waiting" and not match.shares_prompt:
                continue  # It can copy from that prompt once the next step has read it.
            self._queue.remove(call)
            headroom += self._headroom(self._start(call, match))

    def _match_with_room(self, call: EngineCall, headroom: int, *, evicts_any: bool) -> _Match | None:
        """Evict idle sequences until the call fits, and return its best match then. Return None if it must wait."""
        if len(self._running) >= self._max_rows:
            return None
        while True:
            match = self._best_match(call)
            states = len(self._running) + len(self._idle) + (not match.continues)
            has_a_slot = states <= self._max_rows or not self._is_recurrent
            if has_a_slot and headroom + self._pages_needed(call, match) <= self._spare_pages():
                return match
            victims = self._evictable(-1 if evicts_any else self._priority(call))
            victim = next((each for each in victims if not (match.continues and each is match.source)), None)
            if victim is None:
                return None if self._running else match
            self._free(victim)

    def _best_match(self, call: EngineCall) -> _Match:
        matches = [_Match()]
        for source in self._by_group.get(call.request.group, ()):
            if source.status != "waiting" or source not in self._running:  # A call has nothing before its prompt.
                matches.append(self._match(call, source))
        return max(matches, key=lambda match: (match.length, match.continues, match.shares_prompt))

    def _match(self, call: EngineCall, source: _Held) -> _Match:
        prompt_length = len(source.prompt)
        cached = prompt_length + source.cached - source.unread
        length = call.context.common_length(source.context, min(cached, len(call.context.tokens) - 1))
        request = call.request
        if prompt_length <= min(length, len(request.prompt_ids)):
            is_own = source in self._idle and source.episode_number == request.episode
            if self._is_recurrent and not (is_own and length == cached):
                return _Match(prompt_length, False, True, source)
            loses_little = cached - length < self.cache.page_tokens
            return _Match(length, is_own and loses_little, True, source)
        length = min(length, len(request.prompt_ids))
        if self._is_recurrent or length < max(self.cache.page_tokens, _LEAST_COPIED_SHARE * len(call.context.tokens)):
            return _Match()
        return _Match(length, False, False, source)

    def _pages_needed(self, call: EngineCall, match: _Match) -> int:
        tokens = len(call.context.tokens) + min(len(call.uniforms) - len(call.ids), _HEADROOM_TOKENS)
        if match.source is None or not match.shares_prompt:
            return self.cache.pages_for(tokens) + 1  # The prompt's last page is not filled up.
        pages = self.cache.pages_for(tokens - len(match.source.prompt))
        if match.continues:
            return pages - len(match.source.pages)
        return pages

    def _headroom(self, sequence: Sequence) -> int:
        tokens = sequence.length + min(sequence.room, _HEADROOM_TOKENS)
        return max(0, self.cache.pages_for(tokens) - len(sequence.pages))

    def _start(self, call: EngineCall, match: _Match) -> _Held:
        """Give the call a running sequence, whose cache holds what the match has."""
        experts = self._experts_for(call, match)
        if match.source is None:
            sequence = self._on_new_prompt(call, experts)
        elif match.continues:
            sequence = match.source
            sequence.cached = match.length - len(sequence.prompt)
            del self._idle[sequence]
        else:
            sequence = self._fork(call, match.source, match.length, shares_prompt=match.shares_prompt)

        request = call.request
        read = request.prompt_ids[len(sequence.prompt) :]
        sequence.ids = read + call.ids
        sequence.logprobs = [0.0] * len(read) + call.logprobs
        sequence.replies = [range(len(read))]
        sequence.uniforms = np.concatenate([np.zeros(len(read), np.float32), call.uniforms])
        sequence.stop_rule = call.stop_rule
        sequence.stopped = False
        sequence.context = call.context
        sequence.episode_number = request.episode
        sequence.images = request.images
        sequence.shift = self._shift_after(sequence)
        if sequence.status == "paused":
            sequence.status = "extended"
        self._set_experts(sequence, experts)
        sequence.pages += self._take(self.cache.pages_for(len(sequence.ids)) - len(sequence.pages))
        self._running[sequence] = call
        return sequence

    def _on_new_prompt(self, call: EngineCall, experts: np.ndarray | None) -> _Held:
        """Queue the call's context to be read as a prompt, and return a sequence that follows it."""
        request = call.request
        length = len(request.prompt_ids)
        last_is_text = all(placed.stop < length for placed in request.images)
        if not call.ids and length > 1 and last_is_text:
            length -= 1
        prompt = self._hold(call, request.prompt_ids[:length], self._take(self.cache.pages_for(length)), [])
        prompt.context = Context(call.context.tokens[:length], request.images)
        prompt.images = request.images
        self._set_experts(prompt, experts)
        self._unread_prompts.append(prompt)
        self._first_prompts.setdefault(request.group, prompt)
        if length == len(call.context.tokens):  # No token is left for a decode step, so the prefill draws the first.
            return prompt
        return self._hold(call, prompt.prompt, prompt.prompt_pages, prompt.prompt_states)

    def _fork(self, call: EngineCall, source: _Held, length: int, *, shares_prompt: bool) -> _Held:
        """Return a new sequence whose cache holds the first `length` tokens of the source."""
        cache = self.cache
        if shares_prompt:
            sequence = self._hold(call, source.prompt, source.prompt_pages, source.prompt_states)
            sequence.status = "waiting" if source.status == "waiting" else "extended"
            sequence.cached = length - len(source.prompt)
            sequence.pages = self._take(cache.pages_for(sequence.cached))
            cache.copy(cache.slots(source.pages, sequence.cached), cache.slots(sequence.pages, sequence.cached))
            return sequence
        sequence = self._hold(call, call.request.prompt_ids[:length], self._take(cache.pages_for(length)), [])
        sequence.status = "extended"
        cache.copy(cache.sequence_slots(source, source.cached)[:length], cache.slots(sequence.prompt_pages, length))
        return sequence

    def _hold(self, call: EngineCall, prompt: list[int], pages: list[int], states: list[State]) -> _Held:
        """Return a new sequence on this prompt. It is "waiting", which here means that its prompt is still unread."""
        group = call.request.group
        one_token = np.zeros(1, np.float32)  # A prefill draws a token for every prompt, even if nobody wants it.
        sequence = _Held(prompt, one_token, pages, prompt_states=states, context=call.context, group=group)
        self._by_group.setdefault(group, []).append(sequence)
        self._prompt_users[pages[0]] += 1
        return sequence

    def _finish_prompt(self, prompt: _Held) -> None:
        """Let the sequences on a prompt that has just been read go on. A group keeps its first, for late episodes."""
        experts = prompt.experts_from(0)
        for sequence in self._by_group[prompt.group]:
            if sequence.prompt_pages is prompt.prompt_pages and sequence.status == "waiting":
                sequence.status = "extended"
                if experts is not None:
                    assert sequence.experts is not None
                    sequence.experts[: len(experts)] = experts
                    sequence.routed = max(sequence.routed, len(experts))
        self._idle[prompt] = None
        if prompt is not self._first_prompts[prompt.group]:
            self._free(prompt)

    def _shift_after(self, sequence: Sequence) -> int:
        encode = self._sequences.encoder_of([sequence])
        if encode is None:
            return 0
        encoded = encode([placed.image for placed in sequence.images])
        return sum(encoded[placed.image].shift for placed in sequence.images)

    # Routing replay.

    def _experts_for(self, call: EngineCall, match: _Match) -> np.ndarray | None:
        """Return the experts of the context's first tokens: those that are cached, and those that the episode had."""
        routers = self._sequences.routers
        if routers is None:
            return None
        known = routers.empty(0)
        for context, experts in self._known_experts.get(call.request.episode, ()):
            length = call.context.common_length(context, min(len(experts), len(call.context.tokens) - 1))
            if length > len(known):
                known = experts[:length]
        if match.source is None or match.source.experts is None:
            return known
        cached = match.source.experts[: min(match.length, match.source.routed)]
        return np.concatenate([cached, known[len(cached) :]])

    def _set_experts(self, sequence: Sequence, experts: np.ndarray | None) -> None:
        routers = self._sequences.routers
        if routers is not None and experts is not None:
            sequence.experts = routers.empty(len(sequence.prompt) + len(sequence.uniforms))
            sequence.record_experts(0, experts[: len(sequence.experts)])

    def _note_progress(self, sequence: _Held, call: EngineCall) -> None:
        """Store in the call what its sequence has drawn, and keep the experts for the episode's later calls."""
        drawn_before = len(call.ids)
        start = sequence.replies[-1].stop
        call.ids = sequence.ids[start:]
        call.logprobs = sequence.logprobs[start:]
        tokens = np.concatenate([call.context.tokens, np.array(call.ids[drawn_before:], np.int64)])
        call.context = Context(tokens, call.context.images)
        sequence.context = call.context

        experts = sequence.experts_from(0)
        episode = call.request.episode
        if experts is not None and episode not in self._ended:
            earlier = self._known_experts.get(episode, [])
            others = [each for each in earlier if call.context.common_length(each[0], len(each[1])) < len(each[1])]
            self._known_experts[episode] = [*others, (call.context, experts)]

    # Pages.

    def _priority(self, call: EngineCall) -> int:
        return self._priorities[call.request.episode]

    def _evictable(self, from_priority: int = -1) -> Iterator[_Held]:
        """Yield idle sequences, the least useful first. An episode before `from_priority` keeps its latest one."""
        latest = {}
        for sequence in self._idle:
            if sequence.episode_number is not None:
                latest[self._priorities[sequence.episode_number]] = sequence
        kept = set(latest.values())
        yield from [sequence for sequence in self._idle if sequence not in kept]
        for priority in sorted(latest, reverse=True):
            if priority >= from_priority:
                yield latest[priority]

    def _preempt(self, sequence: _Held) -> None:
        call = self._running[sequence]
        self._note_progress(sequence, call)
        self._free(sequence)
        self._queue.append(call)

    def _free(self, sequence: _Held) -> None:
        self._running.pop(sequence, None)
        self._idle.pop(sequence, None)
        if sequence in self._unread_prompts:
            self._unread_prompts.remove(sequence)
        self._by_group[sequence.group].remove(sequence)
        self._deactivate(sequence)
        sequence.status = "released"
        first_page = sequence.prompt_pages[0]
        self._prompt_users[first_page] -= 1
        if not self._prompt_users[first_page]:
            self.cache.give_back(sequence.prompt_pages)
            sequence.prompt_states.clear()

    def _spare_pages(self) -> int:
        """Return how many pages are free, or can be added within the budget."""
        return self.cache.free_pages + max(0, self._max_pages - self.cache.pages)

    def _take(self, count: int) -> list[int]:
        """Return free pages. The cache grows past its budget only for a call that has it to itself."""
        cache = self.cache
        needed = cache.pages + count - cache.free_pages
        if needed > max(cache.pages, self._max_pages):
            cache.grow(max(needed, int(_GROWTH_PAST_BUDGET * cache.pages)))
        elif needed > cache.pages:
            wanted = max(needed, _GROWTH * cache.pages, cache.pages_for(_FIRST_CACHE_TOKENS))
            cache.grow(min(wanted, self._max_pages))
        return cache.take(count)

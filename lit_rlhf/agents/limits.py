"""Holds an agent's episode to its limits on calls and tokens, in an order that timing does not decide.

When parallel calls use up a limit, some are answered and the others are refused. So calls that are open at the same
time wait for each other's replies, and are then counted in the order of their content.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from lit_rlhf.agents.calls import Refusal
from lit_rlhf.agents.tree import Context, Node
from lit_rlhf.types import Ending

# Nobody knows which calls are still to come. Both waits overlap with sampling, and a plain conversation has neither.
_SECONDS_FOR_NEW_BRANCHES = 0.1  # If a call has started a conversation, as a sub-agent does.
_SECONDS_FOR_LATE_BRANCHES = 1.0  # From the latest replies, if fewer calls have come back than were answered.
_LONGEST_WAIT = 10.0


class Traffic:
    """Knows when a rollout's agents were last busy. Until they have calmed down, one's call may be stuck in a queue.

    Args:
        cpu_seconds: Returns how long the event loop that async agents share has computed so far.
    """

    def __init__(self, cpu_seconds: Callable[[], float] = lambda: 0.0) -> None:
        self._cpu_seconds = cpu_seconds
        self._busy_at = 0.0
        self._cpu_seconds_then = cpu_seconds()

    def note_activity(self) -> None:
        self._busy_at = asyncio.get_running_loop().time()
        self._cpu_seconds_then = self._cpu_seconds()

    def calm_at(self) -> float:
        """Return the time at which the agents will count as calm, unless they stir before."""
        if self._cpu_seconds() - self._cpu_seconds_then > _SECONDS_FOR_NEW_BRANCHES / 10:
            self.note_activity()
        return self._busy_at + _SECONDS_FOR_NEW_BRANCHES


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits of an episode.

    Attributes:
        calls: `max_turns`.
        tokens: `max_new_tokens`. The replies count, and the new tokens of each request but the longest opening one.
        free_tokens: An opening request counts too where it is longer than this, so that an episode's size is bounded.
        context_length: The model's, if it has one.
        vocabulary_size: The number of tokens that the model has, if that is known.
        orders_parallel_calls: Whether all parallel calls wait for each other. Otherwise only equal requests do.
    """

    calls: int | None
    tokens: int
    free_tokens: int
    context_length: int | None
    vocabulary_size: int | None = None
    orders_parallel_calls: bool = True

    def tokens_left_after(self, context: Context) -> int:
        """Return what the context's own path leaves of `max_new_tokens`.

        Other branches do not count here. If they did, a reply would depend on which parallel call had arrived first.
        """
        free_tokens = min(context.opening_tokens, self.free_tokens)
        return self.tokens + free_tokens - len(context.ids)

    def room_after(self, context: Context) -> int:
        """Return the longest reply that `max_new_tokens` and the model's context allow."""
        room = self.tokens_left_after(context)
        if self.context_length is None:
            return room
        return min(room, self.context_length - len(context.ids))


@dataclass(eq=False, kw_only=True)
class OpenCall:
    """A call that is being sampled, or that waits for the calls that are open beside it.

    Attributes:
        key: A number that equal requests share.
        place: Orders the calls by their content.
        node: The call with its reply, unless it was not sampled.
        is_dropped: Whether the agent has stopped waiting. It never gets the reply, so that is not trained.
        is_counted: It is set once the call is in the tree, or has been refused.
    """

    context: Context
    key: int
    place: tuple[int, ...]
    node: Node | None = None
    is_being_sampled: bool = True
    is_dropped: bool = False
    is_counted: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass
class _Usage:
    """What an episode has used of its limits, and which of them it has passed."""

    limits: Limits
    calls: int = 0
    tokens: int = 0
    free_tokens: int = 0
    limit: Ending | None = None

    def count(self, call: OpenCall) -> bool:
        """Add a call's request and any reply, and return whether the limits allow it."""
        if self.limit:
            return False
        context = call.context
        self.calls += 1
        self.tokens += len(context.added.ids)
        if context.parent is None:
            self.free_tokens = max(self.free_tokens, min(len(context.ids), self.limits.free_tokens))
        if self.limits.calls is not None and self.calls > self.limits.calls:
            self.limit = "max_turns"
        elif self.tokens - self.free_tokens >= self.limits.tokens:
            self.limit = "max_tokens"
        elif call.node is not None:
            self.tokens += len(call.node.turn.ids)
        return self.limit is None


class Admission:
    """Decides which calls of one episode are answered. `open` a call, sample it, `finish` it, and then `wait` for it.

    Args:
        on_answer: It gets each call that the limits allow, in the order in which they were counted.
    """

    def __init__(self, limits: Limits, traffic: Traffic, on_answer: Callable[[Node], None]) -> None:
        self._traffic = traffic
        self._limits = limits
        self._on_answer = on_answer
        self._usage = _Usage(limits)
        self._together: dict[int, list[OpenCall]] = {}  # Each list holds calls that wait for each other.
        self._timer: asyncio.TimerHandle | None = None
        self._latest_call_at = 0.0
        self._latest_replies_at = 0.0
        self._latest_replies = 0
        self._is_closed = False

    @property
    def limit(self) -> Ending | None:
        """The limit for which a call was refused. Every later call is refused too."""
        return self._usage.limit

    def require_within_limits(self) -> None:
        if self.limit == "max_turns":
            raise Refusal("episode_limit", f"The episode has made its {self._limits.calls} calls (`max_turns`).")
        if self.limit == "max_tokens":
            raise Refusal("episode_limit", f"The episode has used its {self._limits.tokens} tokens (`max_new_tokens`).")

    def open(self, call: OpenCall) -> None:
        self._together.setdefault(self._key_of(call), []).append(call)
        self._latest_call_at = asyncio.get_running_loop().time()
        self._traffic.note_activity()
        if self._timer is not None:
            self._timer.cancel()

    def may_fit(self, call: OpenCall, *, after_others: bool) -> bool:
        """Return whether a call is worth sampling. No call that is still to come can make room for one that is not.

        Args:
            after_others: Count the open calls that precede it too. The answer then depends on timing.
        """
        usage = replace(self._usage)
        if after_others:
            for other in _in_order(self._together[self._key_of(call)]):
                if other.place < call.place:
                    usage.count(other)
        return usage.count(call)

    def finish(self, call: OpenCall) -> None:
        """Note that a call is sampled no further. After the last one, count them all unless another call comes soon."""
        call.is_being_sampled = False
        key = self._key_of(call)
        calls = self._together[key]
        if self._is_closed or any(other.is_being_sampled for other in calls):
            return
        self._count_unless_more_may_come(key)

    async def wait(self, call: OpenCall) -> Node:
        """Return the call once it has been counted, or raise a `Refusal`."""
        try:
            await call.is_counted.wait()
        except asyncio.CancelledError:
            call.is_dropped = True
            raise
        if call.node is None:
            self.require_within_limits()
        assert call.node is not None
        return call.node

    def close(self) -> None:
        """Drop the calls that are still open."""
        self._is_closed = True
        if self._timer is not None:
            self._timer.cancel()

    def _key_of(self, call: OpenCall) -> int:
        # Equal requests always enter the tree in order, so that a later call finds the same ones in any run.
        if self._limits.orders_parallel_calls:
            return 0
        return call.key

    def _count_unless_more_may_come(self, key: int) -> None:
        loop = asyncio.get_running_loop()
        end = self._end_of_wait(self._together[key])
        if self._limits.orders_parallel_calls and end > loop.time():
            self._timer = loop.call_at(end, self._count_unless_more_may_come, key)
        else:
            self._count(key)

    def _end_of_wait(self, calls: list[OpenCall]) -> float:
        if len(calls) < self._latest_replies:
            end = max(self._traffic.calm_at(), self._latest_replies_at + _SECONDS_FOR_LATE_BRANCHES)
        elif any(call.context.parent is None for call in calls):
            end = self._traffic.calm_at()
        else:
            return 0.0
        return min(end, self._latest_call_at + _LONGEST_WAIT)

    def _count(self, key: int) -> None:
        calls = self._together.pop(key)
        for call in _in_order(calls):
            if not self._usage.count(call):
                call.node = None
            if call.node is not None and not call.is_dropped:
                self._on_answer(call.node)
            call.is_counted.set()
        self._latest_replies = sum(call.node is not None for call in calls)
        self._latest_replies_at = asyncio.get_running_loop().time()


def _in_order(calls: list[OpenCall]) -> list[OpenCall]:
    return sorted(calls, key=lambda call: call.place)

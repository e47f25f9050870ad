"""Answers the calls of one episode: each is attached to the message tree, held to the limits, and sampled."""

import asyncio
import re
import time
from array import array
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from hashlib import blake2b

from lit_rlhf.agents.calls import Call, Finish, Refusal, Reply
from lit_rlhf.agents.limits import Admission, Limits, OpenCall, Traffic
from lit_rlhf.agents.tree import Context, MessageTree, Node
from lit_rlhf.chat.responses import SampledTurn
from lit_rlhf.chat.turns import TurnFormat
from lit_rlhf.core.errors import require
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.core.text import encode
from lit_rlhf.generation.backends import AgentRequest, Backend, Recording
from lit_rlhf.types import Ending, Episode, Message

MODEL = "policy"  # An agent gets this as `model`. A call names a role as "policy:judge".
MOST_REFUSALS = 100  # An episode is ended when so many calls in a row have been refused.
MOST_PARALLEL_CALLS = 64  # An episode's further calls wait, so that little is sampled in vain when it passes a limit.

_ROLE_IN_MODEL = re.compile(rf"(?s)(?:^|[/:]){MODEL}:(.*)")  # LiteLLM and LangChain put a provider before the name.
_ROLE = re.compile(r"[\w.-]{1,64}")


class AgentEpisode:
    """The model's side of an agent's episode. The server calls `answer` and `note_refusal`, and `close` ends it.

    Attributes:
        recording: Every reply that was sampled, by the digest of its request.
        refusals: The messages of all refused calls.
        overflows: Those of the calls that were refused for the context's length.
        is_stuck_on_overflow: Whether no call has been taken since the latest of those.
        halted: It is done when the episode cannot go on: the agent loops on refusals, or the sampler has failed.
        idle_since: The time from which its deadline counts, unless it `is_waiting` for a reply.
        agent_seconds: The time until `idle_since` in which it did not wait for the model.
    """

    def __init__(
        self,
        backend: Backend,
        turn_format: TurnFormat,
        limits: Limits,
        *,
        seed: int,
        group: int,
        traffic: Traffic | None = None,
    ) -> None:
        self._backend = backend
        self._format = turn_format
        self._limits = limits
        self._seed = seed
        self._group = group
        self.tree = MessageTree(turn_format, limits.context_length)
        self._admission = Admission(limits, traffic or Traffic(), self.tree.add)
        self._equal_requests: Counter[int] = Counter()
        self._sampling_slots = asyncio.Semaphore(MOST_PARALLEL_CALLS)
        self._open_calls = 0
        self._refusals_in_a_row = 0

        self.recording: Recording = {}
        self.refusals: list[str] = []
        self.overflows: list[str] = []
        self.is_stuck_on_overflow = False
        self.halted: Future[None] = Future()
        self.idle_since = time.monotonic()
        self.last_reply_at = 0.0
        self.agent_seconds = 0.0
        backend.begin_episode(seed)

    @property
    def limit(self) -> Ending | None:
        """The limit for which a call was refused. Every later call is refused too."""
        return self._admission.limit

    @property
    def is_waiting(self) -> bool:
        return self._open_calls > 0

    async def answer(self, call: Call) -> Reply:
        """Return the policy's reply, or raise a `Refusal`."""
        try:
            return self._reply_of(await self._node_for(call))
        except Refusal as refusal:
            self.note_refusal(str(refusal))
            if refusal.cause == "context_length":
                self.overflows.append(str(refusal))
                self.is_stuck_on_overflow = True
            raise
        except Exception as error:  # The agent is not to blame, so this ends the rollout and not only the episode.
            if not self.halted.done():
                self.halted.set_exception(error)
            raise Refusal("episode_over", "The sampler has failed.") from error

    def note_refusal(self, message: str) -> None:
        self.refusals.append(message)
        self._refusals_in_a_row += 1
        if self._refusals_in_a_row >= MOST_REFUSALS and not self.halted.done():
            self.halted.set_result(None)

    def close(self) -> None:
        self._note_activity()
        self._admission.close()
        self._backend.end_episode(self._seed)

    async def _node_for(self, call: Call) -> Node:
        self._admission.require_within_limits()
        self._require_known_tokens(call)
        role = _role_of(call.model)
        settings = ascii((role, call.max_tokens, call.stop, call.stop_ids, call.may_call_tools, call.may_call_several))
        context = self.tree.attach(call, settings)

        key = derive_seed(self._seed, settings, _digest_of(context))
        repeat = self._equal_requests[key]
        self._equal_requests[key] += 1
        request = AgentRequest(
            prompt_ids=context.ids,
            images=context.images,
            seed=derive_seed(key, repeat),
            max_tokens=min(call.max_tokens or self._limits.tokens, self._limits.room_after(context)),
            stop=call.stop,
            stop_ids=call.stop_ids,
            episode=self._seed,
            group=self._group,
            already_read=max(0, len(context.ids) - len(context.added.ids) - 1),
        )
        open_call = OpenCall(context=context, key=key, place=(len(context.ids), repeat, request.seed))
        with self._waiting_for_the_model():
            self._admission.open(open_call)
            try:
                turn = await self._sample(request, open_call)
                if turn is not None:
                    sampled, message, stop_string = self._parse(turn, call, context, request.seed)
                    open_call.node = Node(
                        context=context,
                        seed=request.seed,
                        role=role,
                        settings=settings,
                        repeat=repeat,
                        turn=turn,
                        sampled=sampled,
                        message=message,
                        stop_string=stop_string,
                    )
            finally:
                self._admission.finish(open_call)
            return await self._admission.wait(open_call)

    async def _sample(self, request: AgentRequest, open_call: OpenCall) -> Episode | None:
        """Return the reply's tokens, or None if a limit is sure to refuse the call."""
        is_in_a_flood = self._sampling_slots.locked()
        async with self._sampling_slots:
            if not self._admission.may_fit(open_call, after_others=is_in_a_flood):
                return None
            turn = await self._backend.complete(request)
        surplus = len(turn.ids) - request.max_tokens
        require(surplus <= 0, f"`sampler` returned {surplus} tokens more than were asked for.")
        self.recording[request.digest] = turn
        return turn

    @contextmanager
    def _waiting_for_the_model(self) -> Iterator[None]:
        self._refusals_in_a_row = 0
        self.is_stuck_on_overflow = False
        self._note_activity()
        self._open_calls += 1
        try:
            yield
        finally:
            self._note_activity()
            self._open_calls -= 1
            self.last_reply_at = self.idle_since

    def _note_activity(self) -> None:
        now = time.monotonic()
        if not self.is_waiting:
            self.agent_seconds += now - self.idle_since
        self.idle_since = now

    def _require_known_tokens(self, call: Call) -> None:
        if call.prompt_ids is None:
            return
        if not call.prompt_ids:
            raise Refusal("invalid", "The request has no tokens.")
        size = self._limits.vocabulary_size or 2**31
        for token in (*call.prompt_ids, *call.stop_ids):
            if not 0 <= token < size:
                raise Refusal("invalid", f"The policy has no token with the id {token}.")
        processor = self._format.processor
        if processor is not None and processor.slot_id in call.prompt_ids:
            raise Refusal("invalid", "The request holds an image's token, and the token-level route takes no images.")

    # Replies

    def _parse(self, turn: Episode, call: Call, context: Context, seed: int) -> tuple[SampledTurn, Message, str]:
        """Return a reply as text and as a message, and the stop string before which that message ends."""
        stop_ids = self._backend.stop_ids.union(call.stop_ids)
        sampled = self._format.as_text(turn.ids, context.ids, stop_ids, context.added.text, context.prefill)
        message, stop_string = self._read(sampled, turn, call, context)
        for index, tool_call in enumerate(message.get("tool_calls", ())):
            tool_call["id"] = f"call_{seed:016x}{index}"
        return sampled, message, stop_string

    def _read(self, sampled: SampledTurn, turn: Episode, call: Call, context: Context) -> tuple[Message, str]:
        """Return a reply as a message, and the request's stop string before which its text ends, if there is one."""
        start = len(context.prefill)
        found = [(sampled.text.find(text, start), text) for text in call.stop if text in sampled.text[start:]]
        end, stop_string = min(found, default=(len(sampled.text), ""))
        if stop_string:
            sampled = SampledTurn(sampled.before, sampled.text[:end])
        if call.prompt_ids is not None:
            return {"role": "assistant", "content": sampled.text}, stop_string

        tools = context.tools
        if turn.truncated or not call.may_call_tools:  # Half a call must not run.
            tools = []
        message, _ = self._format.read(sampled, tools)  # A call that cannot be read stays in the text.
        if "tool_calls" in message and not call.may_call_several:
            message["tool_calls"] = message["tool_calls"][:1]
        return message, stop_string

    def _reply_of(self, node: Node) -> Reply:
        context = node.context
        message = node.message
        if context.prefill:  # The agent has that part already.
            known, _ = self._format.read(SampledTurn(node.sampled.before, context.prefill), ())
            message = message | {"content": message["content"].removeprefix(known["content"])}
        reasoning_tokens = 0
        if "reasoning_content" in message:
            reasoning_tokens = len(encode(self._format.tokenizer, message["reasoning_content"]))
        return Reply(
            id=f"{node.seed:016x}",
            message=message,
            finish=_finish_of(node),
            stop_string=node.stop_string or None,
            ids=node.turn.ids,
            logprobs=node.turn.logprobs,
            prompt_tokens=len(context.ids),
            cached_tokens=len(context.ids) - len(context.added.ids),
            reasoning_tokens=min(reasoning_tokens, len(node.turn.ids)),
        )


def _finish_of(node: Node) -> Finish:
    if "tool_calls" in node.message:
        return "tool_calls"
    if node.stop_string:
        return "stop_string"
    if node.turn.truncated:
        return "length"
    return "stop"


def _role_of(model: str) -> str:
    """Return the role that a request's `model` names. Any other name of a model is answered too, and names no role."""
    named = _ROLE_IN_MODEL.search(model)
    if named is None:
        return ""
    if not _ROLE.fullmatch(named[1]):
        raise Refusal("invalid", f"The role {named[1]!r:.80} must be 1 to 64 letters, digits, '_', '-' or '.'.")
    return named[1]


def _digest_of(context: Context) -> str:
    """Return a digest of a context's tokens, which cover both the request's parent and its own messages."""
    digest = blake2b(array("q", context.ids).tobytes(), digest_size=16)
    for placed in context.images:
        digest.update(placed.image.digest.encode())
    return digest.hexdigest()

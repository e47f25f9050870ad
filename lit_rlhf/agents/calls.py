"""A call of the model and its reply, as they are whichever API the agent speaks."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

from lit_rlhf.chat.conversation import Conversation, Images
from lit_rlhf.types import Message

Finish = Literal["stop", "stop_string", "tool_calls", "length"]
Cause = Literal["invalid", "context_length", "episode_limit", "episode_over"]


@dataclass(frozen=True, kw_only=True)
class Call:
    """One request of an agent. It has either a `conversation` or, on the token-level route, `prompt_ids`.

    Attributes:
        model: The model's name as the request gives it, which may name a role.
        conversation: The messages and the tools on offer. An image stands in a message's text as its mark.
        images: The image of each mark.
        continues: Whether the last message is the start of the reply, which the policy is to go on with.
        may_call_tools: It is false if the request shows the tools and forbids their use.
        may_call_several: Whether one reply may hold several tool calls.
        max_tokens: The request's own limit on the reply.
        stop: The request's own stop strings. The reply's text ends before the first of them.
        stop_ids: Its own stop tokens, on the token-level route.
    """

    model: str
    conversation: Conversation | None = None
    images: Images = field(default_factory=dict)
    prompt_ids: list[int] | None = None
    continues: bool = False
    may_call_tools: bool = True
    may_call_several: bool = True
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stop_ids: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Reply:
    """What the policy answered.

    Attributes:
        id: Letters and digits that follow from the call's seed. Every id in a response derives from it.
        message: The assistant's turn, as a `Conversation` holds it. Each of its tool calls has an `id`.
        stop_string: With a `finish` of "stop_string", the one that ended it.
        ids: The sampled tokens.
        logprobs: Their log-probs, or None if the sampler gives none.
        prompt_tokens: The length of the context.
        cached_tokens: How much of the context an earlier call of the episode had read or written.
        reasoning_tokens: How many of `ids` are reasoning.
    """

    id: str
    message: Message
    finish: Finish
    stop_string: str | None = None
    ids: list[int]
    logprobs: list[float] | None
    prompt_tokens: int
    cached_tokens: int = 0
    reasoning_tokens: int = 0


class Refusal(Exception):
    """A call that is not answered. The server sends it as the error that the agent's API has for this cause."""

    def __init__(self, cause: Cause, message: str) -> None:
        super().__init__(message)
        self.cause = cause


Answer = Callable[[Call], Awaitable[Reply]]  # It answers the calls of one episode, or raises a `Refusal`.

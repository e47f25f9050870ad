"""What a chat template puts between two of the policy's turns.

It is found by rendering the replies after a stand-in for the turn. The episode itself is never rendered, so its ids
stay as they were sampled, and a reply costs the same however long the episode is.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from lit_rlhf.chat import conversation as marks
from lit_rlhf.chat.conversation import Conversation
from lit_rlhf.chat.escaping import Escaper, encode_after, encode_escaped
from lit_rlhf.chat.responses import Response, ResponseReader, Sampled
from lit_rlhf.chat.template import ChatTemplate
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.images import Placed
from lit_rlhf.core.text import encode, is_special, is_tag, spelling
from lit_rlhf.types import Message, Tokenizer

_MARK = "QZXturnXZQ"
_ASKED: Message = {"role": "user", "content": "Go on."}


class Observation(NamedTuple):
    """From the end of a turn, through the replies, to the end of the generation prompt."""

    text: str
    ids: list[int]
    images: Placed = ()


class _Markup(NamedTuple):
    """What the policy writes around a turn's text, or around a call's last argument."""

    head: str
    tail: str
    stop: str  # at which sampling stops


class TurnFormat:
    """Reads the policy's turns, and writes the replies to them."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self.tokenizer, self._template = tokenizer, template
        self.processor = template.processor
        self.responses = ResponseReader(tokenizer, template)
        self.escape = Escaper(tokenizer, template.source, reserved=[_MARK]).text  # for what an environment wrote
        self._markups: dict[bool, _Markup] = {}

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        return self._template.stop_ids()

    def read(self, turn: Sampled, tools: Sequence[dict]) -> Response:
        """Without the markup that some templates put around a turn's text, and their response template may leave."""
        (message, mistake), (head, tail, _) = self.responses.read(turn, tools), self._markup(False)
        content = message["content"].removeprefix(head.strip()).removesuffix(tail.strip()).strip()
        return Response(message | {"content": content}, mistake)

    def bridge(
        self, history: Conversation, turn: Sampled, replies: Sequence[Message], images: marks.Images | None = None
    ) -> Observation:
        """`history` precedes the turn. `replies` are a user's turn, or a named tool's turn for each call."""
        called = replies[0]["role"] == "tool"
        replies = [{key: self.escape(text) for key, text in reply.items()} for reply in replies]
        try:
            rest = self._after_turn(history, replies)
        except UsageError:  # a template may refuse several calls in a turn, which the policy can still write
            rest = self._after_turn(history, [replies[0] | {"content": "\n".join(r["content"] for r in replies)}])
        _, tail, stop = self._markup(called)
        require(rest.startswith(tail), "The chat template ends a turn in another way once a reply follows it.")
        rest = rest[len(tail) :]
        if not rest.lstrip().startswith(stop):  # gpt-oss ends its last turn with another token than earlier ones
            stop = self._special(encode_escaped(self.tokenizer, rest.lstrip())[:1])
        gap, _, following = rest.partition(stop) if stop else ("", "", rest)
        # GLM's and Gemma's stop tokens open the reply, so no other can stand in for them.
        is_replaced = self._special(encode(self.tokenizer, stop)) and not (
            self._template.openers[called] or is_tag(stop)
        )
        if turn.stop_token and (turn.stop_token == stop or is_replaced):
            text = following
        else:
            missing = ("" if called or turn.stop_token else tail) + gap + stop
            text = _unwritten(turn.text + turn.stop_token, missing) + following
        ids = encode_after(self.tokenizer, marks.expanded(text, images or {}, self.processor), turn.stop_token or "\n")
        return Observation(marks.with_placeholders(text), ids, marks.placed(text, ids, images or {}, self.processor))

    def _after_turn(self, history: Conversation, replies: list[Message]) -> str:
        before = [*(turn for turn in history[:1] if turn["role"] in ("system", "developer")), _ASKED]
        if any(turn["role"] == "tool" for turn in history):  # DeepSeek's opens only the first result with a header
            before += [_stand_in(["f"]), {"role": "tool", "name": "f", "content": "Done."}]
        turn = _stand_in([reply["name"] for reply in replies if reply["role"] == "tool"])
        whole = self._template.render(history.with_turns([*before, turn, *replies]), to_continue=True)
        require(_MARK in whole, "The chat template leaves out the policy's earlier turns.")
        return whole.rpartition(_MARK)[2]

    def _markup(self, called: bool) -> _Markup:
        if called not in self._markups:
            history = Conversation([_ASKED])
            prompt = self._template.render(history, to_continue=True)
            head, _, text = self._template.reply(history, prompt, _stand_in(["f"] * called)).text.rpartition(_MARK)
            stop = self._special(encode(self.tokenizer, text)[-1:]) or self._template.closing[0].strip()
            self._markups[called] = _Markup(head, text.removesuffix(stop).rstrip(), stop)
        return self._markups[called]

    def _special(self, ids: list[int]) -> str:
        """The spelling of one special token, and nothing for any other ids."""
        return spelling(self.tokenizer, ids[0]) if len(ids) == 1 and is_special(self.tokenizer, ids[0]) else ""


def _stand_in(names: list[str]) -> Message:
    calls = [{"type": "function", "function": {"name": name, "arguments": {"x": _MARK}}} for name in names]
    return (
        {"role": "assistant", "content": "", "tool_calls": calls} if calls else {"role": "assistant", "content": _MARK}
    )


def _unwritten(written: str, ending: str) -> str:
    """What is missing of `ending`, after a turn that a stop string ended."""
    return next(ending[size:] for size in range(len(ending), -1, -1) if written.endswith(ending[:size]))

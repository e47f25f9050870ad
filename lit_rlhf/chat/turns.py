"""The turns of an episode: reading the policy's turn, and writing the observation tokens that follow it.

The observation tokens are all that the chat template puts between two of the policy's turns: the end of the first
turn, the replies of the tools or the environment, and the next generation prompt. They are found by rendering the
replies after a stand-in for the policy's turn. The episode itself is never rendered, so its ids stay as they were
sampled, and a reply costs the same however long the episode is.
"""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from lit_rlhf.chat.conversation import Conversation, Images, expanded, placed, with_placeholders
from lit_rlhf.chat.escaping import Escaper, encode_after, encode_escaped
from lit_rlhf.chat.responses import Response, ResponseReader, SampledTurn
from lit_rlhf.chat.template import PARALLEL_CALLS, WITH_TOOLS, ChatTemplate
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.images import Placed
from lit_rlhf.core.text import decode, encode, is_special, is_tag, last_ids, spelling
from lit_rlhf.types import Message, Tokenizer

_SENTINEL = "QZXturnXZQ"  # The stand-in turn says this, so that its end can be found in the rendered text.
_USER_TURN: Message = {"role": "user", "content": "Go on."}
_MAY_BE_LOST = ("name", "text beside calls", PARALLEL_CALLS)


class Observation(NamedTuple):
    """The observation tokens: from the end of the policy's turn, through the replies, to the next generation prompt.

    Attributes:
        text: Their text, with a placeholder for each image.
        ids: The token ids.
        images: The images among them, with positions counted from the first of these ids.
    """

    text: str
    ids: list[int]
    images: Placed = ()


class _Markup(NamedTuple):
    """What the policy itself writes around a turn's text, or around the last argument of a tool call."""

    head: str
    tail: str
    stop_token: str  # It follows the tail, and sampling stops at it.


class TurnFormat:
    """Reads the policy's turns, and writes the observation tokens that follow them.

    Attributes:
        escape: Escapes the special tokens in a text that a tool or an environment wrote.
    """

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self.tokenizer = tokenizer
        self.processor = template.processor
        self.responses = ResponseReader(tokenizer, template)
        self._escaper = Escaper(tokenizer, template.source, reserved=[_SENTINEL])
        self.escape = self._escaper.text
        self._template = template
        self._markups: dict[bool, _Markup] = {}

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a turn of the policy."""
        return self._template.stop_ids()

    def as_text(
        self, ids: list[int], context: list[int], stop_ids: Collection[int], before: str, prefill: str
    ) -> SampledTurn:
        """Return a turn's ids as text. `context` ends with the ids before them, and `before` with their text."""
        stop_token = ""
        if ids[-1] in stop_ids:
            stop_token = spelling(self.tokenizer, ids[-1])
            ids = ids[:-1]
        context = last_ids(self.tokenizer, context)
        context_text = decode(self.tokenizer, context, keep_special=True)
        text = decode(self.tokenizer, context + list(ids), keep_special=True)[len(context_text) :]
        return SampledTurn(before, prefill + text, stop_token)

    def read(self, turn: SampledTurn, tools: Sequence[dict]) -> Response:
        """Return a sampled turn as a message.

        Some chat templates put markup around a turn's text, which their response template may leave in. It is removed.
        """
        response = self.responses.read(turn, tools)
        markup = self._markup(is_call=False)
        content = response.message["content"].removeprefix(markup.head.strip()).removesuffix(markup.tail.strip())
        return Response(response.message | {"content": content.strip()}, response.mistake)

    def observation_after(
        self, history: Conversation, turn: SampledTurn, replies: Sequence[Message], images: Images | None = None
    ) -> Observation:
        """Return the observation tokens that follow a turn of the policy.

        Args:
            history: The conversation before the turn.
            turn: The turn as it was sampled.
            replies: Either one turn of the user, or for each tool call a tool's turn with the tool's `name`.
            images: The images whose marks the replies may hold.
        """
        rendered = self._render_replies(history, replies)
        text = self._without_sampled_ending(rendered, turn, is_call=replies[0]["role"] == "tool")
        return self.tokenise(text, images or {}, after=turn)

    def tokenise(self, text: str, images: Images, *, after: SampledTurn | None) -> Observation:
        """Return the tokens of a rendered text that follows a turn of the policy, or else opens a sequence."""
        with_images = expanded(text, images, self.processor)
        if after is None:
            ids = encode_escaped(self.tokenizer, with_images)
        else:
            ids = encode_after(self.tokenizer, with_images, context=after.stop_token or "\n")
        return Observation(with_placeholders(text), ids, placed(text, ids, images, self.processor))

    def opening_text(self, conversation: Conversation) -> str:
        """Return a whole conversation of an agent's with the generation prompt, unless the template loses a part."""
        if conversation.tools:
            self.responses.require_calls()
        self._require_nothing_lost(conversation)
        return self._template.render(conversation, to_continue=True)

    def _require_nothing_lost(self, conversation: Conversation) -> None:
        """Refuse what an agent has written and the template would leave out. The policy's own quirks do not count."""
        lost = [name for name in self._template.losses(conversation) if name not in _MAY_BE_LOST]
        require(
            not lost,
            f"the chat template has no place for its {', '.join(lost)}. Set the data module's `chat_template` to "
            f"{WITH_TOOLS}, or to another that has one.",
        )

    def text_after(self, history: Conversation, turn: SampledTurn, message: Message, added: Sequence[Message]) -> str:
        """Return the text between a turn of the policy and its next one, around any messages that an agent has added.

        `message` is the turn as it was read. Unlike replies, the added messages may be of any role.
        """
        called = [call["function"]["name"] for call in message.get("tool_calls", ())]
        if called and [(each["role"], each.get("name")) for each in added] == [("tool", name) for name in called]:
            rendered = self._render_replies(history, added)
        else:
            stand_in = _stand_in(self._escaper.values(called))
            self._require_nothing_lost(history.with_turns([_USER_TURN, stand_in, *added]))
            escaped = [self._escaper.message(each) for each in added]
            rendered = self._render_after_stand_in(history, escaped, self._escaper.values(called))
        return self._without_sampled_ending(rendered, turn, is_call=bool(called))

    def _render_replies(self, history: Conversation, replies: Sequence[Message]) -> str:
        """Return all that the template writes after the text of the policy's turn, with the replies escaped."""
        escaped = []
        for reply in replies:
            escaped.append({key: self.escape(text) for key, text in reply.items()})
        called = [reply["name"] for reply in escaped if reply["role"] == "tool"]
        try:
            return self._render_after_stand_in(history, escaped, called)
        except UsageError:  # A template may refuse several calls in one turn, but the policy can still write them.
            joined = escaped[0] | {"content": "\n".join(reply["content"] for reply in escaped)}
            return self._render_after_stand_in(history, [joined], called[:1])

    def _render_after_stand_in(self, history: Conversation, replies: list[Message], called: list[str]) -> str:
        turns = []
        if history and history[0]["role"] in ("system", "developer"):
            turns.append(history[0])
        turns.append(_USER_TURN)
        if any(turn["role"] == "tool" for turn in history):  # DeepSeek's template gives only the first result a header.
            turns.append(_stand_in(["f"]))
            turns.append({"role": "tool", "name": "f", "content": "Done."})
        turns.append(_stand_in(called))
        rendered = self._template.render(history.with_turns([*turns, *replies]), to_continue=True)
        require(_SENTINEL in rendered, "The chat template leaves out the policy's earlier turns.")
        return rendered.rpartition(_SENTINEL)[2]

    def _without_sampled_ending(self, rendered: str, turn: SampledTurn, *, is_call: bool) -> str:
        """Return the rendered text without that part of the turn's ending which the policy has already sampled."""
        markup = self._markup(is_call=is_call)
        require(
            rendered.startswith(markup.tail), "The chat template ends a turn in another way once a reply follows it."
        )
        rendered = rendered.removeprefix(markup.tail)
        stop_token = markup.stop_token
        if not rendered.lstrip().startswith(stop_token):  # gpt-oss ends earlier turns with another token than its last.
            stop_token = self._special_token(encode_escaped(self.tokenizer, rendered.lstrip())[:1])
        before_stop = ""
        after_stop = rendered
        if stop_token:
            before_stop, _, after_stop = rendered.partition(stop_token)

        if turn.stop_token and (turn.stop_token == stop_token or self._is_replaceable(stop_token, is_call=is_call)):
            return after_stop
        ending = before_stop + stop_token
        if not is_call and not turn.stop_token:
            ending = markup.tail + ending
        return _missing_part(ending, turn.text + turn.stop_token) + after_stop

    def _is_replaceable(self, stop_token: str, *, is_call: bool) -> bool:
        """Return whether another stop token, which the policy sampled, can stand in for the template's own.

        GLM's and Gemma's stop tokens also open the reply, so no other token can.
        """
        if not self._special_token(encode(self.tokenizer, stop_token)):
            return False
        return not self._template.next_turn_opener(after_call=is_call) and not is_tag(stop_token)

    def _markup(self, *, is_call: bool) -> _Markup:
        """Return the markup of a turn of text or, with `is_call`, of a turn that calls a tool."""
        if is_call not in self._markups:
            history = Conversation([_USER_TURN])
            prompt = self._template.render(history, to_continue=True)
            turn = _stand_in(["f"] if is_call else [])
            head, _, ending = self._template.reply(history, prompt, turn).text.rpartition(_SENTINEL)
            last_token = self._special_token(encode(self.tokenizer, ending)[-1:])
            stop_token = last_token or self._template.closing.end_of_turn.strip()
            self._markups[is_call] = _Markup(head, ending.removesuffix(stop_token).rstrip(), stop_token)
        return self._markups[is_call]

    def _special_token(self, ids: list[int]) -> str:
        """Return the spelling of the ids if they are exactly one special token, and otherwise an empty text."""
        if len(ids) == 1 and is_special(self.tokenizer, ids[0]):
            return spelling(self.tokenizer, ids[0])
        return ""


def _stand_in(tool_names: list[str]) -> Message:
    """Return an assistant's turn that ends in the sentinel: as the argument of a call to each tool, or else as text."""
    if not tool_names:
        return {"role": "assistant", "content": _SENTINEL}
    calls = [{"type": "function", "function": {"name": name, "arguments": {"x": _SENTINEL}}} for name in tool_names]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _missing_part(ending: str, sampled: str) -> str:
    """Return the part of `ending` that the sampled text lacks. A stop string can end a turn in the middle of it."""
    for length in range(len(ending), 0, -1):
        if sampled.endswith(ending[:length]):
            return ending[length:]
    return ending

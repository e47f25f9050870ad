"""Tokenises the replies of supervised data, each after its prompt, within the limit on their length."""

import re
from dataclasses import replace
from typing import NamedTuple

from lit_rlhf.chat.conversation import Conversation, as_text, transcript
from lit_rlhf.chat.escaping import as_written, encode_escaped
from lit_rlhf.chat.template import WITH_TOOLS
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.images import Placed
from lit_rlhf.core.text import encode_start, is_special, overflowing_start, spelling
from lit_rlhf.reading.formatting import Formatter, LengthLimit, describe_lost_parts, separator
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.records import Dropped, DroppedForLength
from lit_rlhf.types import Message, Prompt

_ONE_THINK_BLOCK = re.compile(r"\s*(<think>)?((?!</?think>).)*</think>((?!</?think>).)*", re.DOTALL)


class Continuation(NamedTuple):
    """The tokens that follow a prompt.

    Attributes:
        ids: The ids of the reply's turns, with those of any tool results between them.
        mask: The action mask, which is true for the tokens that are trained.
        images: The images in the prompt and in `ids`.
    """

    ids: list[int]
    mask: list[bool]
    images: Placed


class ReplyTokeniser:
    """Tokenises replies within a `LengthLimit`. For a longer example it cuts the prompt, or else raises.

    Attributes:
        remarks: Notes for the log on the current row. The caller clears them before each row.
    """

    def __init__(self, formatter: Formatter, limit: LengthLimit) -> None:
        self.tokenizer = formatter.tokenizer
        self.limit = limit
        self.remarks: dict[str, None] = {}
        self._formatter = formatter
        self._last_prompt: tuple[Record, Prompt] | None = None

    def prompt(self, record: Record) -> Prompt:
        """Return the record's prompt. The last one is cached: a row's replies share it, and it is most of the work."""
        if self._last_prompt is None or self._last_prompt[0] is not record:
            self._last_prompt = (record, self._formatter.marked_prompt(record))
        return self._last_prompt[1]

    def tokenise(self, record: Record, turn: Message) -> tuple[Prompt, list[int]]:
        """Return the record's prompt, and the ids of the assistant's turn that follows it."""
        prompt = self.prompt(record)
        text = self._reply_text(record, prompt, turn)
        # Tokenise the reply in context if that keeps the prompt's ids. SentencePiece opens a text alone with a space.
        joined = self._formatter.ids(record, prompt.text + text)
        if joined[: len(prompt.ids)] == prompt.ids:
            ids = joined[len(prompt.ids) :]
        else:
            ids = encode_escaped(self.tokenizer, text)
        if self._formatter.uses_chat(record) and ids and is_special(self.tokenizer, ids[-1], tags=False):
            return prompt, ids  # The chat template has ended the turn.
        return prompt, self._with_stop_token(ids)

    def continuation(self, record: Record, turns: list[Message]) -> Continuation:
        """Return the tokens of a reply that may have several turns."""
        ids: list[int] = []  # These include the prompt's, while `mask` starts after the prompt.
        mask: list[bool] = []
        images: Placed = ()
        for index, turn in enumerate(turns):
            if turn["role"] != "assistant":
                continue
            context = record
            if index:
                context = replace(record, prompt=[*Conversation.of(record.prompt), *turns[:index]])
            prompt, reply_ids = self.tokenise(context, turn)
            if prompt.ids[: len(ids)] != ids:
                raise Dropped(f"dropped because the template rewrites a reply's turns, as {WITH_TOOLS} does not")
            if index:
                mask += [False] * (len(prompt.ids) - len(ids))
            mask += [bool(turn.get("weight", 1))] * len(reply_ids)
            ids = prompt.ids + reply_ids
            images = prompt.images
        return Continuation(ids[len(ids) - len(mask) :], mask, images)

    def bare_text(self, text: str) -> list[int]:
        """Return the ids of a text that has no prompt. One that is too long loses its end."""
        max_tokens = self.limit.max_tokens
        start = None
        if max_tokens is not None:
            start = overflowing_start(self.tokenizer, text, max_tokens)
        ids = self._with_stop_token(encode_start(self.tokenizer, start or text))
        if start:
            self._note_overlong()
        elif not self.limit.allows(len(ids)):
            self._note_overlong(len(ids))
        return ids[:max_tokens]  # A text that is cut gets no stop token, because it does not end there.

    def truncated(self, record: Record, replies: list[list[Message]]) -> Record:
        """Return the record with a prompt that leaves room for the longest of these replies."""
        max_tokens = self.limit.max_tokens
        if max_tokens is None:
            return record
        if any(overflowing_start(self.tokenizer, transcript(reply), max_tokens) for reply in replies):
            self._note_overlong()
            return self._cut(record, 0)
        if self._formatter.overflows(record, max_tokens):
            self._note_overlong()
            record = self._cut(record, max_tokens)
        prompt_tokens = len(self.prompt(record).ids)
        reply_tokens = max(len(self.continuation(record, reply).ids) for reply in replies)
        if self.limit.allows(prompt_tokens + reply_tokens):
            return record
        self._note_overlong(prompt_tokens + reply_tokens)
        return self._cut(record, max_tokens - reply_tokens)

    def _note_overlong(self, tokens: int | None = None) -> None:
        """Note that the example will be cut, or raise if it is not to be. None stands for too many tokens to count."""
        size = "far more tokens" if tokens is None else f"{tokens:,} tokens"
        self.limit.raise_unless_cutting(size)
        self.remarks[self.limit.cut_remark] = None

    def _cut(self, record: Record, room: int) -> Record:
        try:
            return self._formatter.cut(record, room)
        except UsageError:
            cause = f"dropped because the reply leaves the prompt none of {self.limit.max_tokens:,} tokens"
            raise DroppedForLength(cause) from None

    def _reply_text(self, record: Record, prompt: Prompt, turn: Message) -> str:
        """Return the formatted text of the assistant's turn, as it follows the prompt's text."""
        formatter = self._formatter
        self.remarks |= dict.fromkeys(formatter.check_nothing_lost(record, turn))
        require(
            turn.get("weight", 1) in (0, 1),
            f"a turn has the weight {turn.get('weight')}, but a turn is either trained or not. Use 0 or 1, or add "
            "'weight' to `ignore` to train every reply.",
        )
        if formatter.uses_chat(record):
            return self._chat_reply_text(record, prompt, turn)
        if not isinstance(record.prompt, str):
            turn = formatter.escaper.message(turn)
        text = as_text(turn)
        if record.is_request and not record.prefill:
            return separator(prompt.text, text) + text
        return text

    def _chat_reply_text(self, record: Record, prompt: Prompt, turn: Message) -> str:
        """Render the turn together with its prefill, and return what follows the prefill."""
        formatter = self._formatter
        before_prefill = prompt.text.removesuffix(formatter.escaper.text(record.prefill, "assistant"))
        whole_turn = turn | {"content": record.prefill + turn["content"]}
        text, lost_reasoning = formatter.template.reply(formatter.conversation(record), before_prefill, whole_turn)
        if "reasoning" not in formatter.ignore:
            require(not lost_reasoning, describe_lost_parts(["reasoning"]))
            content = whole_turn["content"].strip()
            require(
                "think>" not in content or _ONE_THINK_BLOCK.fullmatch(content) or content in as_written(text),
                "the reply has <think> tags that are not one block at its start, and the chat template rearranges "
                "it. Put all the reasoning in one block, or add 'reasoning' to `ignore`.",
            )
        prefill = prompt.text[len(before_prefill) :]
        if not prefill:
            return text
        # The template may have trimmed the prefill, or put something before it.
        if prefill not in text:
            prefill = prefill.strip()
        return text.partition(prefill)[2] or text

    def _with_stop_token(self, ids: list[int]) -> list[int]:
        """Return the ids with one stop token at their end: their own, as in a templated text, or else an EOS."""
        eos = self.tokenizer.eos_token_id
        for end in range(len(ids), 0, -1):
            token = ids[end - 1]
            if token == eos or token in self._formatter.end_of_turn_ids:
                return ids[:end]  # White space after a stop token is never sampled.
            if spelling(self.tokenizer, token).strip():
                break
        if eos is None:
            return ids
        return [*ids, eos]

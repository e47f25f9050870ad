"""The ids of a written reply, after those of its prompt, within the limit on their length."""

import re
from dataclasses import replace

from lit_rlhf.chat.conversation import Conversation, as_text, transcript
from lit_rlhf.chat.escaping import as_written, encode_escaped
from lit_rlhf.chat.template import WITH_TOOLS
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.images import Placed
from lit_rlhf.core.text import is_special, overflowing_start, spelling
from lit_rlhf.reading.formatting import Formatter, describe_bookkeeping, describe_losses, separator
from lit_rlhf.reading.record import Record
from lit_rlhf.types import Message, Prompt

_ONE_BLOCK = re.compile(r"\s*(<think>)?((?!</?think>).)*</think>((?!</?think>).)*", re.DOTALL)


class Dropped(Exception):
    """A row that gives no example. Its message is the cause that it is counted under."""


class ReplyTokeniser:
    """Its options are `ExampleReader`'s.

    Attributes:
        remarks: On the row at hand.
    """

    def __init__(self, formatter: Formatter, max_tokens: int | None, overlong: str) -> None:
        self._formatter, self.tokenizer = formatter, formatter.tokenizer
        self.max_tokens, self.overlong = max_tokens, overlong
        self.remarks: dict[str, None] = {}
        self._last_prompt: tuple[Record, Prompt] | None = None

    def continuation(self, record: Record, turns: list[Message]) -> tuple[list[int], list[bool], Placed]:
        """The ids that follow the prompt, which of them the assistant wrote, and the images of both."""
        ids, mask = list[int](), list[bool]()
        images: Placed = ()
        for index, turn in enumerate(turns):
            if turn["role"] == "assistant":
                asked = replace(record, prompt=[*Conversation.of(record.prompt), *turns[:index]]) if index else record
                prompt, reply_ids = self.tokenise(asked, turn)
                prompt_ids, images = prompt.ids, prompt.images
                if prompt_ids[: len(ids)] != ids:
                    raise Dropped(f"dropped because the template rewrites a reply's turns, as {WITH_TOOLS} does not")
                mask += [False] * (len(prompt_ids) - len(ids) if index else 0)
                mask += [bool(turn.get("weight", 1))] * len(reply_ids)
                ids = prompt_ids + reply_ids
        return ids[len(ids) - len(mask) :], mask, images

    def exceeds(self, tokens: int | None) -> bool:
        """Whether an example has to be truncated. Raises if it is too long and `overlong` is not "cut".

        None stands for too many tokens to count.
        """
        if self.max_tokens is None or (tokens is not None and tokens <= self.max_tokens):
            return False
        if self.overlong == "drop":
            raise Dropped(f"dropped as over {self.max_tokens:,} tokens")
        require(
            self.overlong == "cut",
            f"the example has {f'{tokens:,}' if tokens else 'far more'} tokens, but `max_tokens` allows "
            f"{self.max_tokens:,}. Raise it, or set `overlong` to 'drop' or 'cut'.",
        )
        self.remarks[f"cut to {self.max_tokens:,} tokens"] = None
        return True

    def truncated(self, record: Record, replies: list[list[Message]]) -> Record:
        if self.max_tokens is None:
            return record
        if any(
            overflowing_start(self.tokenizer, transcript(reply), self.max_tokens) for reply in replies
        ) and self.exceeds(None):
            return self._cut(record, 0)
        if self._formatter.overflows(record, self.max_tokens) and self.exceeds(None):
            record = self._cut(record, self.max_tokens)
        prompt_ids = self.prompt(record).ids
        longest = max(len(self.continuation(record, reply)[0]) for reply in replies)
        return self._cut(record, self.max_tokens - longest) if self.exceeds(len(prompt_ids) + longest) else record

    def _cut(self, record: Record, room: int) -> Record:
        try:
            return self._formatter.cut(record, room)
        except UsageError:
            raise Dropped(f"dropped because the reply leaves the prompt none of {self.max_tokens:,} tokens") from None

    def prompt(self, record: Record) -> Prompt:
        """A row's replies share it, and it is most of the work."""
        if self._last_prompt is None or self._last_prompt[0] is not record:
            self._last_prompt = record, self._formatter.marked_prompt(record)
        return self._last_prompt[1]

    def tokenise(self, record: Record, turn: Message) -> tuple[Prompt, list[int]]:
        """The prompt, and the ids of the assistant's turn that follows it."""
        prompt = self.prompt(record)
        tail = self._reply_text(record, prompt, turn)
        # In context where the prompt's ids allow it: SentencePiece opens a text of its own with a space.
        joined = self._formatter.ids(record, prompt.text + tail)
        is_in_context = joined[: len(prompt.ids)] == prompt.ids
        ids = joined[len(prompt.ids) :] if is_in_context else encode_escaped(self.tokenizer, tail)
        if self._formatter.uses_chat(record) and ids and is_special(self.tokenizer, ids[-1], tags=False):
            return prompt, ids  # the chat template has ended the turn
        return prompt, self.with_stop_token(ids)

    def _reply_text(self, record: Record, prompt: Prompt, turn: Message) -> str:
        formatter = self._formatter
        self.remarks |= dict.fromkeys(map(describe_bookkeeping, formatter.losses(record, turn)))
        require(
            turn.get("weight", 1) in (0, 1),
            f"a turn has the weight {turn.get('weight')}, but a turn is either trained or not. Use 0 or 1, or add "
            "'weight' to `ignore` to train every reply.",
        )
        if formatter.uses_chat(record):
            return self._chat_reply_text(record, prompt, turn)
        text = as_text(turn if isinstance(record.prompt, str) else formatter.escaper.message(turn))
        return separator(prompt.text, text) + text if record.is_request and not record.prefill else text

    def _chat_reply_text(self, record: Record, prompt: Prompt, turn: Message) -> str:
        formatter = self._formatter
        start = prompt.text.removesuffix(formatter.escaper.text(record.prefill, "assistant"))
        whole_turn = turn | {"content": record.prefill + turn["content"]}
        text, lost_reasoning = formatter.template.reply(formatter.conversation(record), start, whole_turn)
        if "reasoning" not in formatter.ignore:
            require(not lost_reasoning, describe_losses(["reasoning"]))
            content = whole_turn["content"].strip()
            require(
                "think>" not in content or _ONE_BLOCK.fullmatch(content) or content in as_written(text),
                "the reply has <think> tags that are not one block at its start, and the chat template rearranges "
                "it. Put all the reasoning in one block, or add 'reasoning' to `ignore`.",
            )
        if prefill := prompt.text[len(start) :]:  # the template may have trimmed it, or put something before it
            text = text.partition(prefill if prefill in text else prefill.strip())[2] or text
        return text

    def with_stop_token(self, ids: list[int]) -> list[int]:
        """Return the ids with one stop token at their end: their own, as in a templated text, or else an EOS."""
        eos = self.tokenizer.eos_token_id
        for end in range(len(ids), 0, -1):
            if ids[end - 1] == eos or ids[end - 1] in self._formatter.end_of_turn_ids:
                return ids[:end]
            if spelling(self.tokenizer, ids[end - 1]).strip():  # white space after a stop token is never sampled
                break
        return ids if eos is None else [*ids, eos]

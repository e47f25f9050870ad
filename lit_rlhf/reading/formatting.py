"""From a record to the text and the ids that the policy reads."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, cast

from jinja2 import TemplateError

from lit_rlhf.errors import UsageError, require
from lit_rlhf.reading.schemas import Record
from lit_rlhf.reading.templates import fill
from lit_rlhf.text import LONG_TEXT, encode, encode_start, overflowing_start
from lit_rlhf.types import Message, Prompt, Tokenizer


class _ChatTokenizer(Protocol):
    def apply_chat_template(self, messages: list[Message], /, **options: object) -> str: ...


@dataclass(frozen=True)
class Formatter:
    tokenizer: Tokenizer
    system_prompt: str = ""
    prefill: str = ""
    chat: bool | None = None
    chat_template: str = ""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)

    def uses_chat(self, record: Record) -> bool:
        if self.chat is not None or self.chat_template:
            return self.chat is not False
        if record.template is None and isinstance(record.prompt, list):
            return True
        return bool(self.system_prompt or (record.is_request and record.template is None)) and self._can_chat()

    def _can_chat(self) -> bool:
        has_template = self.chat_template or getattr(self.tokenizer, "chat_template", True)
        return bool(has_template) and hasattr(self.tokenizer, "apply_chat_template")

    def messages(self, record: Record) -> list[Message]:
        """The prompt as turns, without its template. A system message of the row's own wins over `system_prompt`."""
        turns = [{"role": "user", "content": record.prompt}] if isinstance(record.prompt, str) else record.prompt
        if self.system_prompt and not (turns and turns[0]["role"] in ("system", "developer")):
            return [{"role": "system", "content": self.system_prompt}, *turns]
        return turns

    def content(self, record: Record) -> str | list[Message]:
        """What rewards get. Its type follows the data and not the tokenizer, so a change of model breaks no reward."""
        return record.prompt if isinstance(record.prompt, str) else self.messages(record)

    def text(self, record: Record) -> str:
        """The formatted prompt, without the prefill."""
        if self.uses_chat(record):
            return self.chat_text(record)
        pieces = []
        for turn in self.messages(record):
            if turn["role"] in ("system", "developer"):
                pieces.append(turn["content"] + "\n\n")
            elif turn["role"] == "assistant":
                pieces.append(separator(pieces[-1] if pieces else "", turn["content"]) + turn["content"] + "\n")
            else:
                pieces.append(_apply_template(record, turn["content"]))
        return "".join(pieces)

    def chat_text(self, record: Record, reply: str | None = None) -> str:
        """The chat template's text, which ends with the generation prompt or else with the whole of `reply`."""
        require(
            self._can_chat(),
            "the tokenizer has no chat template. Set `chat_template`, or a plain `template` such as "
            "'Human: {prompt}\\nAssistant:'.",
        )
        turns = list(self.messages(record))
        if record.template is not None and turns:
            turns[-1] = {**turns[-1], "content": _apply_template(record, turns[-1]["content"])}
        if reply is not None:
            turns.append({"role": "assistant", "content": reply})
        options = {**self.chat_template_kwargs, "tokenize": False, "add_generation_prompt": reply is None}
        if self.chat_template:
            options["chat_template"] = self.chat_template
        try:
            return str(cast(_ChatTokenizer, self.tokenizer).apply_chat_template(turns, **options))
        except TemplateError as error:
            raise UsageError(f"the chat template failed: {error}") from None

    def ids(self, record: Record, text: str) -> list[int]:
        # A chat template writes the special tokens that its model was trained with, and no others belong there.
        return (encode if self.uses_chat(record) else encode_start)(self.tokenizer, text)

    def prompt(self, record: Record) -> Prompt:
        text, prefill = self.text(record), record.prefill or self.prefill
        if prefill.strip() and self.uses_chat(record) and text.rstrip().endswith(prefill.strip()):
            prefill = text[text.rindex(prefill.strip()) :]  # reasoning models' templates open <think> themselves
        else:
            text += prefill
        columns = dict(record.columns)
        if record.ground_truth is not None:
            columns["ground_truth"] = record.ground_truth
        ids = self.ids(record, text)
        return Prompt(ids=ids, text=text, content=self.content(record), columns=columns, prefill=prefill)

    def overflows(self, record: Record, limit: int) -> bool:
        """A quick test for a prompt that is far over the limit. False does not mean that it fits."""
        return overflowing_start(self.tokenizer, self.text(record), limit) is not None

    def cut(self, record: Record, limit: int) -> Record:
        """The record truncated from the left, by turns and then by characters. Templates stay whole."""
        prompt = record.prompt
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        system = turns[:1] if len(turns) > 1 and turns[0]["role"] in ("system", "developer") else []
        starts = [index for index, turn in enumerate(turns) if turn["role"] == "user"] or [len(system)]

        def shortened(turn: int, character: int = 0) -> Record:
            first = {**turns[turn], "content": turns[turn]["content"][character:]}
            kept = first["content"] if isinstance(prompt, str) else [*system, first, *turns[turn + 1 :]]
            return replace(record, prompt=kept)

        def fits(candidate: Record) -> bool:
            return not self.overflows(candidate, limit) and len(self.prompt(candidate).ids) <= limit

        whole = bisect_left(starts, True, key=lambda turn: fits(shortened(turn)))
        if whole < len(starts):
            return shortened(starts[whole])
        size = len(turns[starts[-1]]["content"])
        tail = size if size < LONG_TEXT else 4 * limit + 1  # of a very long text, search the end alone
        while tail < size and fits(shortened(starts[-1], size - tail)):
            tail *= 2
        character = bisect_left(range(size), True, max(0, size - tail), key=lambda at: fits(shortened(starts[-1], at)))
        require(
            character < size,
            f"the prompt cannot be cut to {limit} tokens: its templates, system prompt and prefill fill them. Raise "
            "`max_prompt_tokens` or lower `max_new_tokens`.",
        )
        return shortened(starts[-1], character)


def separator(before: str, after: str) -> str:
    """The space between a plain-text prompt and its reply, unless either has one."""
    return " " if before[-1:].strip() and after[:1].strip() else ""


def _apply_template(record: Record, text: str) -> str:
    return text if record.template is None else fill(record.template, lambda _: text)

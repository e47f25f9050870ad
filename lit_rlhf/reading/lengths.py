"""Keeps prompts within their token limit, tokenising only those that could exceed it."""

from dataclasses import replace

from lit_rlhf.errors import UsageError, require
from lit_rlhf.reading.dialogues import text_of
from lit_rlhf.reading.escaping import encode_escaped
from lit_rlhf.reading.formatting import Formatter
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.task_prompt import TaskPrompt
from lit_rlhf.reading.templates import placeholders
from lit_rlhf.types import Prompt

_BOUNDARY_TOKENS = 4  # the most that tokenising across the boundary of a turn and its template adds


class _TokensPerWord(dict[str, int]):
    """The token count of each word. Tokenizers do not merge across spaces, so these add up to the tokens of a text."""

    def __init__(self, formatter: Formatter) -> None:
        self.formatter = formatter
        self.seen_once: set[str] = set()

    def __missing__(self, word: str) -> int:
        if word in self.seen_once and len(self) < 100_000:
            ids = encode_escaped(self.formatter.tokenizer, " " + self.formatter.escaper.text(word))
            return self.setdefault(word, max(1, len(ids)))
        if len(self.seen_once) > 200_000:
            self.seen_once.clear()
        if len(word) <= 24:
            self.seen_once.add(word)
        return len(word.encode()) + 1  # most numbers and names never come again, and are not worth tokenising


class LengthLimit:
    def __init__(self, formatter: Formatter, *, room: int | None, max_prompt_tokens: int | None, overlong: str) -> None:
        require(room is None or room > 0, "`max_new_tokens` leaves no room for a prompt in the model's context.")
        self.formatter, self.overlong, self.room = formatter, overlong, room
        self.max_tokens = min((bound for bound in (room, max_prompt_tokens) if bound is not None), default=None)
        self._tokens_per_word = _TokensPerWord(formatter)
        self._overheads: dict[tuple[object, ...], int] = {}

    def is_overlong(self, record: Record) -> bool:
        """Whether the prompt exceeds the limit. Raises if it does and `overlong` is "error"."""
        if record.images:
            return self._fitting(record) is None
        spare = (self.max_tokens or 0) - self._overhead(record)  # also tries the chat template on each kind of dialogue
        if self.max_tokens is None:
            return False
        is_text = isinstance(record.prompt, str) or all(len(turn) == 2 for turn in record.prompt)
        if is_text and not record.tools:
            copies = len(placeholders(record.template)) if record.template else 1
            text = text_of(record.prompt) * copies + record.prefill + record.system
            if len(text.encode()) <= spare:  # a token holds at least a byte
                return False
            if len(text) < 16 * spare and 1.1 * sum(map(self._tokens_per_word.__getitem__, text.split(" "))) <= spare:
                return False
        return self._fitting(record) is None

    def prompt(self, record: Record) -> Prompt | None:
        """The prompt, truncated if it has to be; None if it is to be dropped."""
        prompt = self._fitting(record)
        if prompt is None and self.overlong == "cut" and self.max_tokens is not None:
            prompt = self.formatter.prompt(self.formatter.cut(record, self.max_tokens))
        require(prompt is None or prompt.ids, "the prompt has no tokens.")
        if prompt is None or record.task is None:
            return prompt
        turns = self.formatter.turn_format
        if record.tools:
            turns.responses.require_calls()
        prompt = replace(prompt, source=record.task)
        return TaskPrompt(**vars(prompt), record=record, turn_format=turns, format=self.prompt)

    def _fitting(self, record: Record) -> Prompt | None:
        """The whole prompt, or None if it is too long. Raises if it is and `overlong` is "error"."""
        if self.max_tokens is None:
            return self.formatter.prompt(record)
        prompt = None if self.formatter.overflows(record, self.max_tokens) else self.formatter.prompt(record)
        if prompt and len(prompt.ids) <= self.max_tokens:
            return prompt
        if self.overlong == "error":
            cause = (
                "the model's context less `max_new_tokens`" if self.max_tokens == self.room else "`max_prompt_tokens`"
            )
            size = f"{len(prompt.ids):,} tokens" if prompt else f"{len(self.formatter.text(record)):,} characters"
            raise UsageError(
                f"the prompt has {size}, but {cause} allows {self.max_tokens:,}{'' if prompt else ' tokens'}. Set "
                "`overlong` to 'drop' or 'cut', or make room through `max_new_tokens` and `max_prompt_tokens`."
            )
        return None

    def _overhead(self, record: Record) -> int:
        """The tokens that templates add to a prompt with these turns."""
        prompt = record.prompt
        roles = None if isinstance(prompt, str) else tuple([turn["role"] for turn in prompt])
        key = (roles, record.template, record.is_request, bool(record.system))
        if key not in self._overheads:
            stub = "a" if isinstance(prompt, str) else [{**turn, "content": "a"} for turn in prompt]
            bare = replace(record, prompt=stub, prefill="", tools=(), system=record.system[:1], filled_template="")
            ids = self.formatter.prompt(bare).ids
            self._overheads[key] = len(ids) + _BOUNDARY_TOKENS * len(stub)
        return self._overheads[key]

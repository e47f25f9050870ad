"""Reads the rows that a `CodeReward` scores: it decides how their prompts are formatted, and checks their tests."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lit_rlhf.chat.escaping import encode_escaped
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.text import is_special
from lit_rlhf.formats.prompt_template import fill
from lit_rlhf.formats.rows import Location, error_at
from lit_rlhf.reading.formatting import Formatter
from lit_rlhf.reading.record import Record

# Preparing a million characters of tests takes seconds, so a large source is not checked whole when it is opened.
_CHARACTERS_CHECKED_AT_ONCE = 1_000_000
_LONGEST_TOKEN = 100  # Characters.


@dataclass(frozen=True, kw_only=True)
class CodeTasks:
    """What the run's code rewards say about its data.

    Attributes:
        has_tests: Returns whether a row has a column for tests.
        check_tests: Raises a `UsageError` if a row's tests would stop the run, and else returns their length.
        is_code: Returns whether a prompt is the start of a program.
    """

    has_tests: Callable[[Mapping[str, Any]], bool]
    check_tests: Callable[[Mapping[str, Any]], int]
    is_code: Callable[[str], bool]

    def needs_chat(self, formatter: Formatter, record: Record) -> bool:
        """Return whether a prompt that would be plain text must get the chat template, as a question does."""
        if formatter.chat is not None or formatter.uses_chat(record) or not formatter.can_chat():
            return False
        if not isinstance(record.prompt, str) or not self.has_tests(record.columns):
            return False
        text = fill(record.template or "{prompt}", lambda _: str(record.prompt))
        if _is_templated(formatter, text):
            return False
        # Some base models come with a chat template. Unlike most chat models, they end a text with another token.
        may_be_a_base_model = formatter.tokenizer.eos_token_id not in formatter.end_of_turn_ids
        if may_be_a_base_model:
            leaves_a_block_open = text.count("```") % 2 == 1
            require(
                not (leaves_a_block_open or self.is_code(text)),
                "the prompt is code to be continued, and the tokenizer does not show whether the policy is a chat "
                "model. Set `chat` to true for a chat model, or to false for a base model.",
            )
        return True


def _is_templated(formatter: Formatter, text: str) -> bool:
    """Return whether a text is in the model's format already. A task may also just mention a token such as `<s>`."""
    if not formatter.escaper.count(text):
        return False
    ids = encode_escaped(formatter.tokenizer, text.lstrip()[:_LONGEST_TOKEN])
    return is_special(formatter.tokenizer, ids[0])


class CodeTestsCheck:
    """Checks the tests of a source's first rows as they are read, and those of the others when they are drawn."""

    def __init__(self, code_tasks: CodeTasks) -> None:
        self._code_tasks = code_tasks
        self._checked_characters = 0
        self._unchecked: dict[int, Location] = {}

    def on_read(self, index: int, location: Location, record: Record) -> None:
        if not self._code_tasks.has_tests(record.columns):
            return
        if self._checked_characters < _CHARACTERS_CHECKED_AT_ONCE:
            self._checked_characters += self._code_tasks.check_tests(record.columns)
        else:
            self._unchecked[index] = location

    def on_draw(self, index: int, record: Record) -> None:
        if index not in self._unchecked:
            return
        try:
            self._code_tasks.check_tests(record.columns)
        except UsageError as error:
            raise error_at(self._unchecked[index], error) from None
        del self._unchecked[index]

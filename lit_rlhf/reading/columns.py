"""Infers from their names which columns hold the prompt, the answer and the replies."""

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.formats.prompt_template import CHOICES, placeholders
from lit_rlhf.formats.rows import listing, normalize_name
from lit_rlhf.models.processor import Processor
from lit_rlhf.reading.record import Record

# These are the column names that we recognise. Each tuple is in order of preference.
DIALOGUES = ("messages", "conversations", "conversation")
_REQUESTS = ("question", "problem", "instruction", "query")
_CHOSEN = ("chosen", "chosen_messages", "chosen_response", "response_chosen", "preferred_output")
_REJECTED = ("rejected", "rejected_messages", "rejected_response", "response_rejected", "non_preferred_output")
PROMPTS = ("prompt", *DIALOGUES, *_REQUESTS, "chosen", "chosen_messages", "text", "sentence", "input")
_ANSWERS = ("ground_truth", "final_answer", "answer", "solution", "target")
_REPLIES = ("completion", "response", "output")
_LABELS = ("label", "labels", "score", "kto_tag")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
_HISTORIES = ("history", "chat_history", "conversation_history")
_TOOLS = ("tools", "functions")
_IMAGES = {"image", "images"}  # Ignoring one of these ignores both.
_VERL_METADATA = ("data_source", "ability", "extra_info")
_OTHER_ANSWER = re.compile(r"(?:answers?|^gold|^gt|truth|expected_output)$")

NO_PROMPT = "without a prompt"  # This is the schema of rows in which no column holds a prompt.
_SCHEMA_NAMES = {
    "messages": "OpenAI messages",
    "conversations": "ShareGPT",
    "instruction": "Alpaca",
    "chosen": "hh-rlhf",
}

Purpose = Literal["prompts", "demonstrations", "pairs", "ratings", "labels"]


@dataclass(frozen=True)
class Columns:
    """The settings that say how to read the columns of a source.

    Attributes:
        prompt_column: The prompt's column, by name or position. By default it is recognised by its name.
        answer_column: The column of the answer, the reply or the label, likewise.
        template: Text around the prompt, which may name other columns.
        purpose: What the rows are read as.
        guard_answer: Whether to refuse a template that names the answer.
        ignore: The columns, fields of messages and types of parts that the model is not meant to see.
        assign_task: In a run with tools or environments, this gives a record its task. It also gets `label`.
        label: The source's label.
        processor: The image processor, if the policy is a multimodal model.
        is_chat_settled: Whether the settings decide for every row if the chat template applies.
        reward_columns: The columns that a reward names as its arguments.
        is_code_task: In a run with a code reward, this says whether a plain prompt is a task for a chat model.
    """

    prompt_column: int | str | None = None
    answer_column: int | str | None = None
    template: str | None = None
    purpose: Purpose = "prompts"
    guard_answer: bool = True
    ignore: frozenset[str] = frozenset()
    assign_task: Callable[[Record, str], Record] | None = None
    label: str = ""
    processor: Processor | None = None
    is_chat_settled: bool = False
    reward_columns: frozenset[str] = frozenset()
    is_code_task: Callable[[Record], bool] | None = None

    def __post_init__(self) -> None:
        require_placeholder(self.template)

    @property
    def wants_replies(self) -> bool:
        """Whether the rows are read as examples, and not as prompts to sample from."""
        return self.purpose != "prompts"

    @property
    def labelled(self) -> bool:
        """Whether `answer_column` holds a label, and so is no reply."""
        return self.purpose in ("ratings", "labels")

    @property
    def by_position(self) -> bool:
        """Whether the settings name columns by their position, as for a table without a header."""
        return isinstance(self.prompt_column, int) or "column_0" in placeholders(self.template)

    def header_names(self) -> set[str]:
        """Return the names that mark a row of a table as its header."""
        given = [normalize_name(name) for name in (self.prompt_column, self.answer_column) if isinstance(name, str)]
        return {*PROMPTS, *_ANSWERS, *_REPLIES, *_LABELS, *_CHOSEN, *_REJECTED, *given, *placeholders(self.template)}


class ColumnRoles:
    """Which of one set of columns has which role.

    An attribute whose name ends in `_column` is the key of the column with that role, or None if no column has it.

    Args:
        keys: The rows' columns.
        image_keys: The columns that hold images.
        settings: The user's settings.
    """

    def __init__(self, keys: tuple[Hashable, ...], image_keys: tuple[Hashable, ...], settings: Columns) -> None:
        self.keys = keys
        self.template = settings.template
        self.ignore = settings.ignore
        self.purpose = settings.purpose
        self.wants_replies = settings.wants_replies
        self.template_fields = placeholders(self.template)
        # A template that names other columns builds the prompt. One with only {prompt} wraps it.
        self.template_builds_prompt = not set(self.template_fields) <= {"prompt"}
        self.is_oasst = {"message_id", "messages", "ranked_replies"}.issubset(keys)
        self.keys_by_name: dict[str, list[Any]] = {}
        for key in keys:
            self.keys_by_name.setdefault(normalize_name(key), []).append(key)

        self.given_answer_column = self._given("answer_column", settings.answer_column)
        self.prompt_column = self._find_prompt_column(settings)
        self.prompt_kind = self._prompt_kind()
        self._find_answer_columns(settings)
        self._find_context_columns()
        self.name = self._name()
        self._check_template(settings.guard_answer)

        self.is_request = bool(image_keys) or not {self.prompt_kind, *self.template_fields}.isdisjoint(_REQUESTS)
        self.accounted_names = self._accounted_names(image_keys)
        self.unread = self._unread_columns(settings)
        self._require_no_other_answer(settings.reward_columns)

    def _find_prompt_column(self, settings: Columns) -> Any:
        if settings.prompt_column is not None:
            return self._given("prompt_column", settings.prompt_column)
        if self.template_builds_prompt and "prompt" not in self.template_fields:
            return None
        answer_name = normalize_name(self.given_answer_column)
        key = self._first(*(name for name in PROMPTS if name != answer_name))
        if key is None and settings.assign_task is None:  # With tasks, an environment may write the prompt.
            advice = "Set `prompt_column`, or a `template` that names columns in braces."
            if "path" in self.keys:  # In a config, a source with a mistyped setting is taken for a row.
                advice += " If this is meant as a `Source`, check its settings, and give every source a `path`."
            raise UsageError(f"no column of {listing(self.keys)} is known to hold prompts. {advice}")
        return key

    def _prompt_kind(self) -> str:
        """Return where the prompt comes from: its column's normalised name, "template", or `NO_PROMPT`."""
        if self.prompt_column is None:
            return "template" if self.template_builds_prompt else NO_PROMPT
        name = normalize_name(self.prompt_column)
        return "chosen" if name in _CHOSEN else name

    def _find_answer_columns(self, settings: Columns) -> None:
        """Find the columns of the ground truth, the reply, the label and the two sides of a pair."""
        given = self.given_answer_column
        self.answer_column = given
        if given is None:
            self.answer_column = self._other(*_ANSWERS, *_REPLIES)
        self.is_answer_final = normalize_name(self.answer_column) == "ground_truth"  # Nothing is extracted from it.

        self.reply_column = self._other(*_REPLIES, "solution", "answer")
        if given is not None and not settings.labelled:
            self.reply_column = given
        elif self.reply_column == given:
            self.reply_column = None

        self.label_column = given
        if given is None:
            self.label_column = self._other(*_LABELS)
        self.chosen_column = self._first(*_CHOSEN)
        self.rejected_column = self._first(*_REJECTED)
        self.reward_model_column = self._first("reward_model")

    def _find_context_columns(self) -> None:
        """Find the columns that add to the prompt: a system prompt, an input, earlier turns, choices and tools."""
        self.system_column = self._unless_placed(*_SYSTEMS)
        self.input_column = None
        if self.prompt_kind == "instruction":
            self.input_column = self._unless_placed("input", "context")
        self.history_column = self._unless_placed(*_HISTORIES)
        # Choices get their letters only if the template puts them in the prompt.
        self.choices_column = self._first(*(name for name in CHOICES if name in self.template_fields))
        self.tools_column = self._unless_placed(*_TOOLS)
        if self.wants_replies and self.tools_column is not None and self.reply_column is None:
            self.reply_column = self._other("answers")  # xLAM keeps its tool calls here.
        self.dialogue_column = None
        if self.wants_replies and self.prompt_kind not in DIALOGUES:
            self.dialogue_column = self._other(*DIALOGUES)

    def _first(self, *names: str) -> Any:
        """Return the key of the first of these columns that the rows have, or None."""
        for name in names:
            keys = self.keys_by_name.get(name, [])
            if len(keys) > 1:
                raise UsageError(f"the columns {listing(keys)} differ only in case or spacing. Rename one of them.")
            if keys:
                return keys[0]
        return None

    def _other(self, *names: str) -> Any:
        """Return the first of these columns that is not the prompt's."""
        prompt_name = normalize_name(self.prompt_column)
        return self._first(*(name for name in names if name != prompt_name))

    def _unless_placed(self, *names: str) -> Any:
        """Return the first of these columns that the user has neither put in the template nor ignored."""
        decided = {*self.template_fields, *map(normalize_name, self.ignore)}
        return self._other(*(name for name in names if name not in decided))

    def _given(self, setting: str, column: int | str | None) -> Any:
        """Return the key of the column that a setting gives by name or by position."""
        if column is None or column in self.keys:
            return column
        if isinstance(column, int) and 0 <= column < len(self.keys):
            return self.keys[column]
        if normalize_name(column) not in self.keys_by_name:
            raise UsageError(f"`{setting}` is {column!r}, but the columns are {listing(self.keys)}.")
        return self._first(normalize_name(column))

    def _name(self) -> str:
        """Return the schema's name for the log."""
        if self.is_oasst:
            return "OpenAssistant"
        if self.prompt_kind == "prompt" and self.reward_model_column is not None:
            return "verl"
        if self.prompt_kind in _SCHEMA_NAMES:
            return _SCHEMA_NAMES[self.prompt_kind]
        if self.answer_column is None or self.prompt_kind == NO_PROMPT:
            return self.prompt_kind
        return f"{self.prompt_kind}/{normalize_name(self.answer_column)}"

    def _check_template(self, guard_answer: bool) -> None:
        """Refuse settings that name a missing column, or that would show the answer to the model."""
        if self.prompt_column is not None and self.prompt_column == self.given_answer_column:
            raise UsageError(f"the column {self.prompt_column!r} cannot be both the prompt and the answer.")
        answer_names = {normalize_name(self.answer_column), "reward_model"}
        if self.given_answer_column is None:
            answer_names.update(_ANSWERS)
        answer_names.difference_update(map(normalize_name, self.ignore))
        for name in set(self.template_fields) - {"prompt"}:
            literal = f"For the text {{{name}}} itself, write {{{{{name}}}}}."
            if name not in self.keys_by_name:
                raise UsageError(f"`template` names {{{name}}}, but the columns are {listing(self.keys)}. {literal}")
            if guard_answer and name in answer_names:
                advice = f"If it is not the answer, add {name!r} to `ignore`, or name the answer in `answer_column`."
                raise UsageError(f"`template` would put the answer, {{{name}}}, in the prompt. {advice} {literal}")

    def _accounted_names(self, image_keys: tuple[Hashable, ...]) -> set[str]:
        """Return the names that never count as unread: those of the template, `ignore`, images and verl's metadata."""
        names = {*self.template_fields, *map(normalize_name, self.ignore)}
        if self.name == "verl":
            names.update(_VERL_METADATA)
        if not names.isdisjoint(_IMAGES):
            names.update(_IMAGES)
        names.update(map(normalize_name, image_keys))
        return names

    def _unread_columns(self, settings: Columns) -> tuple[Hashable, ...]:
        """Return the columns that have no role."""
        if self.is_oasst:
            return ()
        read = [
            self.prompt_column,
            self.answer_column,
            self.reply_column,
            self.chosen_column,
            self.rejected_column,
            self.system_column,
            self.input_column,
            self.history_column,
            self.reward_model_column,
            self.tools_column,
            self.dialogue_column,
        ]
        if settings.labelled or not self.wants_replies:
            read.append(self.label_column)
        return tuple(key for key in self.keys if key not in read and normalize_name(key) not in self.accounted_names)

    def _require_no_other_answer(self, reward_columns: frozenset[str]) -> None:
        """Refuse to take a logged reply as the ground truth while another column looks like the real answer."""
        is_guessed = self.given_answer_column is None and normalize_name(self.answer_column) in _REPLIES
        if self.wants_replies or not is_guessed:
            return
        for key in self.unread:
            if _OTHER_ANSWER.search(normalize_name(key)) and key not in reward_columns:
                raise UsageError(
                    f"both {self.answer_column!r} and {key!r} could be the answer. Name it in `answer_column`."
                )


def require_placeholder(template: str | None) -> None:
    """Refuse a template that names no column, because its text would replace every prompt."""
    require(not template or placeholders(template), "`template` must hold {prompt} or a column in braces.")

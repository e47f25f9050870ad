"""Infers from their names which columns hold the prompt, the answer and the replies, and reads rows into records."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal

from lit_rlhf.chat.conversation import Conversation, as_text, is_plain, reply_of, unquoted_messages
from lit_rlhf.chat.dialogues import (
    as_dialogue,
    is_an_episode,
    is_transcript,
    parse_history,
    parse_messages,
    parse_transcript,
    shared_start,
    split_reply,
    text_of,
    up_to_last_reply,
)
from lit_rlhf.chat.messages import as_calls, as_json, is_message, parse_tools, restore_integers
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.text import cell_text
from lit_rlhf.formats.prompt_template import CHOICES, choice_letter, column_text, fill, placeholders
from lit_rlhf.formats.rows import is_dialogue, listing, normalize_name
from lit_rlhf.models.processor import Processor
from lit_rlhf.reading.answers import answer_key, final_answer
from lit_rlhf.reading.record import Record
from lit_rlhf.types import Message

# These are the column names that we recognise. Each tuple is in order of preference.
_DIALOGUES = ("messages", "conversations", "conversation")
_REQUESTS = ("question", "problem", "instruction", "query")
_CHOSEN = ("chosen", "chosen_messages", "chosen_response", "response_chosen", "preferred_output")
_REJECTED = ("rejected", "rejected_messages", "rejected_response", "response_rejected", "non_preferred_output")
PROMPTS = ("prompt", *_DIALOGUES, *_REQUESTS, "chosen", "chosen_messages", "text", "sentence", "input")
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
_SCALARS = (str, int, float)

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


class Schema:
    """Reads the rows that have one set of columns.

    The constructor decides once which column has which role, and `read` applies that to each row. An attribute whose
    name ends in `_column` is the key of the column with that role, or None if no column has it.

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

    def read(self, row: Mapping[str, Any]) -> Record:
        """Return the record of a row that has this schema's columns."""
        record = Record(self.name, "", row, is_request=self.is_request, unread=self.unread)
        if self.reply_column is not None:
            reply = row[self.reply_column]
            if self.wants_replies or type(reply) is not str:  # A prompt needs a reply only if that holds a dialogue.
                record.reply = self._turns(reply, takes_objects=self.wants_replies)
        if self.prompt_kind == "chosen":
            self._read_dialogue_pair(row, record)
        else:
            self._read_prompt_and_replies(row, record)
        if self.tools_column is not None:
            self._read_tools(row[self.tools_column], record)
        if self.template is not None:
            self._apply_template(self.template, row, record)
        if self.system_column is not None:
            self._read_system(row[self.system_column], record)
        if record.tools and _lists_tools(record.prompt, record.tools):
            record.tools = ()
        if self.is_oasst:
            _read_ranking(row, record)
        self._read_answer(row, record)
        if self.choices_column is not None:
            self._letter_the_answer(row, record)
        if self.label_column is not None:
            record.label = row[self.label_column]
        return record

    # These methods decide which column has which role.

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
        if self.wants_replies and self.prompt_kind not in _DIALOGUES:
            self.dialogue_column = self._other(*_DIALOGUES)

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

    # These methods read one row into its record.

    def _read_prompt_and_replies(self, row: Mapping[str, Any], record: Record) -> None:
        if self.prompt_column is not None:
            self._read_prompt(row, record)
        if self.rejected_column is not None:
            self._read_pair(row, record)
        if self.dialogue_column is not None:
            self._read_dialogue_beside_prompt(row[self.dialogue_column], record)
        if record.reply:
            self._split_whole_dialogues(record)

    def _read_prompt(self, row: Mapping[str, Any], record: Record) -> None:
        cell = row[self.prompt_column]
        if cell is None or (isinstance(cell, str) and not cell):
            return
        cell = unquoted_messages(cell)
        if isinstance(cell, _SCALARS) and self.prompt_kind not in _DIALOGUES:
            record.prompt = cell_text(cell)
            if self.input_column is not None:
                extra_input = cell_text(row[self.input_column])
                if extra_input.strip():
                    record.prompt += "\n\n" + extra_input
        else:
            self._read_dialogue(parse_messages(cell, self.ignore), record)
        if self.history_column is not None:
            self._read_history(row[self.history_column], record)

    def _read_dialogue(self, turns: list[Message], record: Record) -> None:
        """Read the messages of the prompt's column. A last turn of the assistant is the reply, or a prefill."""
        holds_the_reply = self.wants_replies and not record.reply and self.chosen_column is None
        if holds_the_reply and self.purpose != "labels":  # A classifier's label is about the whole dialogue.
            turns = up_to_last_reply(turns)
        record.prompt, reply = split_reply(turns)
        record.is_request = True
        if reply is None:
            return
        is_only_reply = holds_the_reply and self.reply_column is None
        if self.prompt_kind == "prompt" and not is_only_reply:
            record.prefill = as_text(reply)  # As in TRL, the completion goes on from this text.
            return
        if self.wants_replies and record.reply and not _is_within(record.reply, [[reply]]):
            self._leave_unread(self.reply_column, record)
        record.reply = [reply]
        record.imitate_history = True

    def _read_dialogue_beside_prompt(self, cell: object, record: Record) -> None:
        """Take the reply from a column such as `messages`, or else check that the column only repeats the row."""
        dialogue = as_dialogue(cell)
        if not is_dialogue(dialogue):
            return
        turns = self._turns(dialogue)
        if record.reply is None:
            record.reply = turns
        elif turns is None or not _is_within(turns, [record.prompt, record.reply]):
            self._leave_unread(self.dialogue_column, record)

    def _read_history(self, cell: object, record: Record) -> None:
        """Put earlier turns before the prompt, unless it already holds them."""
        turns = parse_history(cell, self.ignore)
        if turns is None:
            self._leave_unread(self.history_column, record)
        elif turns and (self.prompt_kind == "instruction" or not _is_within(turns, [record.prompt])):
            record.prompt = [*turns, *Conversation.of(record.prompt)]
            record.is_request = True

    def _read_system(self, cell: object, record: Record) -> None:
        """Add the row's system prompt, unless the prompt already holds it."""
        if isinstance(cell, list | tuple | Mapping):
            cell = text_of(parse_messages([{"role": "system", "content": cell}], self.ignore))
        if not isinstance(cell, str) or not cell.strip():
            return
        if record.prompt and record.is_request:
            turns = Conversation.of(record.prompt)
            if turns[0]["role"] != "system":
                record.prompt = [{"role": "system", "content": cell}, *turns]
            elif cell.strip() not in turns[0]["content"]:
                self._leave_unread(self.system_column, record)
        elif cell.strip() not in text_of(record.prompt):
            record.system = cell

    def _read_pair(self, row: Mapping[str, Any], record: Record) -> None:
        """Read a preference pair. Without a `chosen` column, the row's own reply is the chosen one."""
        rejected = self._turns(as_dialogue(row[self.rejected_column]), takes_objects=True)
        if self.chosen_column is not None:
            chosen = self._turns(as_dialogue(row[self.chosen_column]), takes_objects=True)
            _set_pair(record, chosen, rejected)
        elif record.reply and rejected and self.wants_replies:
            chosen = list(record.reply)
            if rejected[0]["role"] != "assistant":  # The rejected side is a whole dialogue, so both must be.
                chosen = [*Conversation.of(record.prompt), *chosen]
            _set_pair(record, chosen, rejected)

    def _read_dialogue_pair(self, row: Mapping[str, Any], record: Record) -> None:
        """Read a row without a prompt column, whose `chosen` and `rejected` are whole dialogues, as in hh-rlhf."""
        cells = [row[key] for key in (self.chosen_column, self.rejected_column) if key is not None]
        if any(isinstance(cell, str) and not is_transcript(cell) and not cell.startswith("[") for cell in cells):
            raise UsageError(
                "without a `prompt` column, `chosen` and `rejected` must be whole dialogues. If another column holds "
                "the prompt, name it in `prompt_column`."
            )
        sides = [self._whole_dialogue(cell) for cell in cells]
        record.prompt, chosen = split_reply(sides[0])
        record.reply = [chosen] if chosen else None
        record.is_request = True
        record.imitate_history = True
        if len(sides) < 2:
            return
        history, rejected = split_reply(sides[1])
        start, rests = shared_start(sides)
        if history == record.prompt:
            if rejected:
                _set_pair(record, record.reply, [rejected])
        # Episodes with tools may diverge at an earlier call. Replies to different words of the user are no pair.
        elif self.wants_replies and start and all(map(is_an_episode, rests)):
            record.prompt = start
            _set_pair(record, *rests)

    def _whole_dialogue(self, cell: Any) -> list[Message]:
        if is_transcript(cell):
            return parse_transcript(cell)
        return parse_messages(cell, self.ignore)

    def _turns(self, cell: object, *, takes_objects: bool = False) -> list[Message] | None:
        """Return a column's reply, or its whole dialogue. With `takes_objects`, a JSON object is a reply too."""
        if self.tools_column is not None and self.wants_replies:
            calls = as_calls(cell)
            if calls:
                return [{"role": "assistant", "content": "", "tool_calls": calls}]
        cell = unquoted_messages(cell)
        if isinstance(cell, _SCALARS):
            return reply_of(cell_text(cell))
        messages = [cell] if isinstance(cell, Mapping) else cell
        if not (isinstance(messages, list | tuple) and messages and isinstance(messages[-1], Mapping)):
            return None
        if not is_message(messages[-1]):
            if takes_objects:
                return reply_of(as_json(cell))
            return None
        before, reply = split_reply(up_to_last_reply(parse_messages(messages, self.ignore)))
        if not reply:
            return None
        return [*before, reply]

    def _split_whole_dialogues(self, record: Record) -> None:
        """Split replies that are whole dialogues into the start that they share, which is the prompt, and the rest."""
        sides = [record.reply or []]
        if record.pairs:
            sides = list(record.pairs[0])
        if all(map(is_plain, sides)):
            return
        if any(side[0]["role"] == "assistant" for side in sides):
            # These are replies with several turns, calls or reasoning. Such a reply needs a prompt of messages.
            if self.wants_replies and isinstance(record.prompt, str) and record.prompt:
                record.prompt = [{"role": "user", "content": record.prompt}]
                record.is_request = True
            return
        start, rests = shared_start(sides)
        if not start or not all(rest and rest[0]["role"] == "assistant" for rest in rests):
            # The dialogues differ before the reply, so the prompt's column decides what the prompt is.
            start = []
            rests = [side[-1:] for side in sides]
            if self.wants_replies and not all(_is_within(side[:-1], [record.prompt]) for side in sides):
                # Each reply answers something that the prompt does not say.
                record.reply = None
                record.pairs = ()
                return
        self._use_start_as_prompt(start, record)
        record.reply = rests[0]
        if record.pairs:
            record.pairs = ((rests[0], rests[1]),)

    def _use_start_as_prompt(self, start: list[Message], record: Record) -> None:
        """Replace the prompt by the start that the replies' dialogues share, unless the prompt says more."""
        prompt = Conversation.of(record.prompt)
        start_holds_prompt = _is_within(prompt, [start])
        prompt_says_more = len(prompt) > len(start) or _is_within(start, [prompt])
        suits_the_replies = start and self.wants_replies and (start_holds_prompt or not prompt_says_more)
        if len(start) <= len(prompt) and not suits_the_replies:
            return
        is_one_plain_turn = len(start) == 1 and len(start[0]) == 2  # It has only a role and a content.
        if is_one_plain_turn and isinstance(record.prompt, str):
            record.prompt = start[0]["content"]
        else:
            record.prompt = start
        record.is_request = True
        record.imitate_history = True
        if not start_holds_prompt:
            self._leave_unread(self.prompt_column, record)

    def _read_tools(self, cell: object, record: Record) -> None:
        tools = parse_tools(cell)
        if tools is None:
            record.unread = (*record.unread, self.tools_column)
        if not tools:
            return
        record.tools = tools
        record.is_request = True
        restore_integers(all_turns(record), tools)
        if self.wants_replies and record.prompt:
            record.prompt = Conversation.of(record.prompt)

    def _apply_template(self, template: str, row: Mapping[str, Any], record: Record) -> None:
        """Fill a template that names columns. One that only wraps the prompt is left for the formatter."""
        if not self.template_builds_prompt:
            record.template = template
            return
        values = {}
        for name in self.template_fields:
            if name == "prompt":
                values[name] = _last_text(record.prompt)
            else:
                values[name] = column_text(name, row[self._first(name)])
        text = ""
        if any(value.strip() for value in values.values()):
            text = fill(template, values.__getitem__)
        if isinstance(record.prompt, list):
            record.prompt = [*record.prompt[:-1], {"role": "user", "content": text}]
        else:
            record.prompt = text
        record.template = "{prompt}"
        record.filled_template = template

    def _read_answer(self, row: Mapping[str, Any], record: Record) -> None:
        """Set the ground truth, and the value that stands for it in the digest of the prompts."""
        ground_truth = self._ground_truth(row)
        record.ground_truth = ground_truth
        record.answer_key = ground_truth
        if self.answer_column is None or type(ground_truth) is not str:
            return
        cell = row[self.answer_column]
        if type(cell) is not str:
            return
        is_as_written = self.is_answer_final and ground_truth is cell
        if is_as_written or (", " in ground_truth and final_answer(cell) == ground_truth):
            record.answer_key = answer_key(cell) or None

    def _ground_truth(self, row: Mapping[str, Any]) -> Any:
        if self.given_answer_column is None and self.reward_model_column is not None:
            nested = row[self.reward_model_column]
            if isinstance(nested, Mapping) and "ground_truth" in nested:
                return nested["ground_truth"]  # It is already in the form that its scorer expects.
        if self.answer_column is None:
            return None
        cell = row[self.answer_column]
        if isinstance(cell, str) and self.is_answer_final:
            return cell if cell.strip() else None
        if isinstance(cell, str):
            return final_answer(cell) or None
        if type(cell) in (int, float) and self.answer_column != "ground_truth":
            return cell_text(cell) or None  # A column that mixes numbers and text gives rewards one type.
        return cell

    def _letter_the_answer(self, row: Mapping[str, Any], record: Record) -> None:
        """Replace an answer that is the index of a choice by that choice's letter."""
        if self.answer_column is None or self.is_answer_final:
            return
        letter = choice_letter(row[self.answer_column], row[self.choices_column])
        if letter:
            record.ground_truth = letter
            if self.reply_column == self.answer_column:
                record.reply = reply_of(letter)

    def _leave_unread(self, key: Hashable, record: Record) -> None:
        """Note that a column which has a role was not used in this row."""
        if normalize_name(key) not in self.accounted_names:
            record.unread = (*record.unread, key)


def require_placeholder(template: str | None) -> None:
    """Refuse a template that names no column, because its text would replace every prompt."""
    require(not template or placeholders(template), "`template` must hold {prompt} or a column in braces.")


def all_replies(record: Record) -> list[list[Message]]:
    """Return the record's reply, which may be empty, and both sides of each of its pairs."""
    replies = [record.reply or []]
    for pair in record.pairs:
        replies += pair
    return replies


def all_turns(record: Record) -> list[Message]:
    """Return the messages of the record's prompt and of all its replies. A plain prompt has none."""
    turns: list[Message] = []
    for messages in [record.prompt, *all_replies(record)]:
        if isinstance(messages, list):
            turns += messages
    return turns


def _last_text(prompt: str | list[Message]) -> str:
    """Return a plain prompt, or the content of its last message."""
    if isinstance(prompt, str):
        return prompt
    if not prompt:
        return ""
    return prompt[-1]["content"]


def _is_within(turns: list[Message], others: list[str | list[Message]]) -> bool:
    """Return whether the text of every turn occurs in `others`."""
    text = "".join(map(text_of, others))
    return all(turn["content"].strip() in text for turn in turns)


def _lists_tools(prompt: str | list[Message], tools: Sequence[dict]) -> bool:
    """Return whether the system message already has the tools' schemas, as in Hermes's data."""
    system = ""
    if isinstance(prompt, list) and prompt and prompt[0]["role"] == "system":
        system = prompt[0]["content"]
    names = (re.escape(str(tool["function"]["name"])) for tool in tools)
    return all(re.search(rf"""["']name["']: *["']{name}["']""", system) for name in names)


def _set_pair(record: Record, chosen: list[Message] | None, rejected: list[Message] | None) -> None:
    """Give the record this pair, and the chosen side as its reply, if both sides exist."""
    if chosen is not None and rejected is not None:
        record.reply = chosen
        record.pairs = ((chosen, rejected),)


def _read_ranking(row: Mapping[str, Any], record: Record) -> None:
    """Read OpenAssistant's replies. The best is the reply to imitate, and every two of different rank are a pair."""
    replies = row["ranked_replies"]
    record.reply = None
    if replies:
        record.reply = reply_of(replies[0]["text"])
    ranked = [reply for reply in replies if reply["rank"] is not None]
    record.pairs = tuple(
        (reply_of(better["text"]), reply_of(worse["text"]))
        for better, worse in combinations(ranked, 2)
        if better["rank"] < worse["rank"]
    )
    record.split_key = row["messages"][0]["content"]

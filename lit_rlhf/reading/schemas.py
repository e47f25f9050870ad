"""Reads a row into its record, by the roles of its columns."""

import re
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations
from typing import Any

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
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.text import cell_text
from lit_rlhf.formats.prompt_template import choice_letter, column_text, fill
from lit_rlhf.formats.rows import is_dialogue, normalize_name
from lit_rlhf.reading.answers import answer_key, final_answer
from lit_rlhf.reading.columns import DIALOGUES, ColumnRoles
from lit_rlhf.reading.record import Record
from lit_rlhf.types import Message

_SCALARS = (str, int, float)


class Schema(ColumnRoles):
    """Reads the rows that have one set of columns. The roles are decided once, and `read` applies them to each row."""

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
        if isinstance(cell, _SCALARS) and self.prompt_kind not in DIALOGUES:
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

"""Which columns hold the prompt, the answer and the replies, inferred from their names."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, Literal

from lit_rlhf.chat.conversation import Conversation, as_text, is_plain, reply_of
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
    unquoted_messages,
    up_to_last_reply,
)
from lit_rlhf.chat.messages import as_calls, as_json, is_message, parse_tools, restore_integers
from lit_rlhf.core.errors import UsageError
from lit_rlhf.formats.rows import is_dialogue, listing, normalize_name
from lit_rlhf.formats.templates import CHOICES, cell_text, choice_letter, column_text, fill, placeholders
from lit_rlhf.models.processor import Processor
from lit_rlhf.reading.answers import answer_key, final_answer
from lit_rlhf.reading.record import Record
from lit_rlhf.types import Message

# Each in order of preference.
_DIALOGUES = ("messages", "conversations", "conversation")
_REQUESTS = ("question", "problem", "instruction", "query")
_CHOSEN = ("chosen", "chosen_messages", "chosen_response", "response_chosen", "preferred_output")
_REJECTED = ("rejected", "rejected_messages", "rejected_response", "response_rejected", "non_preferred_output")
PROMPTS = ("prompt", *_DIALOGUES, *_REQUESTS, *_CHOSEN[:2], "text", "sentence", "input")
_ANSWERS = ("ground_truth", "final_answer", "answer", "solution", "target")
_REPLIES = ("completion", "response", "output")
_OTHER_ANSWER = re.compile(r"(?:answers?|^gold|^gt|truth|expected_output)$")
_LABELS = ("label", "labels", "score", "kto_tag")
_SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction")
_TOOLS = ("tools", "functions")
_IMAGES = {"image", "images"}  # ignoring one ignores both
_OF_VERL = ("data_source", "ability", "extra_info")
_SCALARS = (str, int, float)
NO_PROMPT = "without a prompt"

Purpose = Literal["prompts", "demonstrations", "pairs", "ratings", "labels"]


@dataclass(frozen=True)
class Columns:
    """The user's settings, for data whose column names are not recognised."""

    prompt_column: int | str | None = None
    answer_column: int | str | None = None
    template: str | None = None
    purpose: Purpose = "prompts"
    guard_answer: bool = True  # refuse a template that names the answer
    ignore: frozenset[str] = frozenset()  # columns, fields of messages and types of parts
    assign_task: Callable[[Record, str], Record] | None = None  # in a run with turns. It also gets `label`
    label: str = ""  # of the source
    processor: Processor | None = None  # of a policy that can see
    is_chat_settled: bool = False  # whether the settings decide on the chat template for every row
    reward_columns: frozenset[str] = frozenset()  # those that a reward names

    @property
    def wants_replies(self) -> bool:
        return self.purpose != "prompts"

    @property
    def labelled(self) -> bool:
        """Whether `answer_column` holds a label, and so is no reply."""
        return self.purpose in ("ratings", "labels")

    def header_names(self) -> set[str]:
        """Names that mark a table's header."""
        given = [normalize_name(name) for name in (self.prompt_column, self.answer_column) if isinstance(name, str)]
        return {*PROMPTS, *_ANSWERS, *_REPLIES, *_LABELS, *_CHOSEN, *_REJECTED, *given, *placeholders(self.template)}

    @property
    def by_position(self) -> bool:
        return isinstance(self.prompt_column, int) or "column_0" in placeholders(self.template)


class Schema:
    """How to read the rows that have one set of columns, of which those `shown` hold images."""

    def __init__(self, keys: tuple[Hashable, ...], shown: tuple[Hashable, ...], settings: Columns) -> None:
        self.keys, self.template, self.ignore = keys, settings.template, settings.ignore
        self.wants_replies, self.purpose = settings.wants_replies, settings.purpose
        self.named: dict[str, list[Any]] = {}
        for key in keys:
            self.named.setdefault(normalize_name(key), []).append(key)
        self.given_answer = self._given("answer_column", settings.answer_column)
        self.prompt = self._given("prompt_column", settings.prompt_column)
        self.fields = placeholders(self.template)
        self.composed = not set(self.fields) <= {"prompt"}  # the template builds the prompt, rather than wrapping it
        if self.prompt is None and (not self.composed or "prompt" in self.fields):
            self.prompt = self._find_prompt(required=settings.assign_task is None)
        kind = normalize_name(self.prompt) if self.prompt is not None else "template" if self.composed else NO_PROMPT
        if kind in _CHOSEN:
            kind = "chosen"
        self.answer = self._other(*_ANSWERS, *_REPLIES) if self.given_answer is None else self.given_answer
        self.is_answer_final = normalize_name(self.answer) == "ground_truth"  # nothing is extracted from it
        self.reply = self._other(*_REPLIES, "solution", "answer")
        if self.given_answer is not None and not settings.labelled:
            self.reply = self.given_answer
        elif self.reply == self.given_answer:
            self.reply = None
        self.label = self._other(*_LABELS) if self.given_answer is None else self.given_answer
        self.chosen, self.rejected = self._first(*_CHOSEN), self._first(*_REJECTED)
        self.system, self.reward_model = self._unless_placed(*_SYSTEMS), self._first("reward_model")
        self.context = self._unless_placed("input", "context") if kind == "instruction" else None
        self.history = self._unless_placed("history", "chat_history", "conversation_history")
        self.choices = self._first(*(name for name in CHOICES if name in self.fields))  # the prompt letters them
        self.oasst = {"message_id", "messages", "ranked_replies"}.issubset(keys)
        self.tools = self._unless_placed(*_TOOLS)
        if self.reply is None and self.tools is not None and self.wants_replies:
            self.reply = self._other("answers")  # xLAM's calls
        self.dialogue = self._other(*_DIALOGUES) if self.wants_replies and kind not in _DIALOGUES else None
        self.kind, self.name = kind, self._name(kind)
        self._check_template(settings.guard_answer)
        is_for_replies = self.wants_replies and not settings.labelled
        read = [
            self.prompt,
            self.answer,
            self.reply,
            self.chosen,
            self.rejected,
            self.system,
            self.context,
            self.history,
        ]
        read += [self.reward_model, self.tools, self.dialogue, None if is_for_replies else self.label]
        known = {*self.fields, *map(normalize_name, self.ignore), *(_OF_VERL if self.name == "verl" else ())}
        if not known.isdisjoint(_IMAGES):
            known |= _IMAGES
        self.known = known = known | set(map(normalize_name, shown))
        self.is_request = not {kind, *self.fields}.isdisjoint(_REQUESTS) or bool(shown)
        self.unread = () if self.oasst else tuple(k for k in keys if k not in read and normalize_name(k) not in known)
        if self.purpose == "prompts" and self.given_answer is None and normalize_name(self.answer) in _REPLIES:
            self._require_no_other_answer(settings.reward_columns)

    def _require_no_other_answer(self, reward_columns: frozenset[str]) -> None:
        """A logged reply beside the real answer must not become the ground truth."""
        for key in self.unread:
            if _OTHER_ANSWER.search(normalize_name(key)) and key not in reward_columns:
                raise UsageError(f"both {self.answer!r} and {key!r} could be the answer. Name it in `answer_column`.")

    def _leave_unread(self, key: Hashable, record: Record) -> None:
        if normalize_name(key) not in self.known:
            record.unread = (*record.unread, key)

    def _first(self, *names: str) -> Any:
        keys = next((self.named[name] for name in names if name in self.named), [None])
        if len(keys) > 1:
            raise UsageError(f"the columns {listing(keys)} differ only in case or spacing. Rename one of them.")
        return keys[0]

    def _other(self, *names: str) -> Any:
        return self._first(*(name for name in names if name != normalize_name(self.prompt)))

    def _unless_placed(self, *names: str) -> Any:
        """Return the first of these columns that the user has neither put in the template nor ignored."""
        decided = {*self.fields, *map(normalize_name, self.ignore)}
        return self._other(*(name for name in names if name not in decided))

    def _given(self, setting: str, column: int | str | None) -> Any:
        if column is None or column in self.keys:
            return column
        if isinstance(column, int) and 0 <= column < len(self.keys):
            return self.keys[column]
        if normalize_name(column) not in self.named:
            raise UsageError(f"`{setting}` is {column!r}, but the columns are {listing(self.keys)}.")
        return self._first(normalize_name(column))

    def _find_prompt(self, *, required: bool) -> Any:
        key = self._first(*(name for name in PROMPTS if name != normalize_name(self.given_answer)))
        if key is None and required:
            way_out = "Set `prompt_column`, or a `template` that names columns in braces."
            if "path" in self.keys:  # in a config, a source with a mistyped setting is taken for a row
                way_out += " If this is meant as a `Source`, check its settings, and give every source a `path`."
            raise UsageError(f"no column of {listing(self.keys)} is known to hold prompts. {way_out}")
        return key

    def _name(self, kind: str) -> str:
        if self.oasst:
            return "OpenAssistant"
        if kind == "prompt" and self.reward_model is not None:
            return "verl"
        known = {"messages": "OpenAI messages", "conversations": "ShareGPT", "instruction": "Alpaca"}
        if kind in known or kind == "chosen":
            return known.get(kind, "hh-rlhf")
        return kind if self.answer is None or kind == NO_PROMPT else f"{kind}/{normalize_name(self.answer)}"

    def _check_template(self, guard_answer: bool) -> None:
        if self.prompt is not None and self.prompt == self.given_answer:
            raise UsageError(f"the column {self.prompt!r} cannot be both the prompt and the answer.")
        answers = {normalize_name(self.answer), "reward_model"} | (
            set(_ANSWERS) if self.given_answer is None else set()
        )
        for name in set(self.fields) - {"prompt"}:
            literal = f"For the text {{{name}}} itself, write {{{{{name}}}}}."
            if name not in self.named:
                raise UsageError(f"`template` names {{{name}}}, but the columns are {listing(self.keys)}. {literal}")
            if guard_answer and name in answers and name not in map(normalize_name, self.ignore):
                other = f"If it is not the answer, add {name!r} to `ignore`, or name the answer in `answer_column`."
                raise UsageError(f"`template` would put the answer, {{{name}}}, in the prompt. {other} {literal}")

    def read(self, row: Mapping[str, Any]) -> Record:
        record = Record(self.name, "", row, is_request=self.is_request, unread=self.unread)
        if self.reply is not None and (self.wants_replies or type(row[self.reply]) is not str):  # prompts need no text
            record.reply = self._turns(row[self.reply], takes_objects=self.wants_replies)
        if self.kind == "chosen":
            self._read_dialogue_pair(row, record)
        else:
            if self.prompt is not None:
                self._read_prompt(row, record)
            if self.rejected is not None:
                self._read_pair(row, record)
            if self.dialogue is not None and is_dialogue(whole := as_dialogue(row[self.dialogue])):
                if record.reply is None:
                    record.reply = self._turns(whole)
                elif (turns := self._turns(whole)) is None or not _is_within(turns, [record.prompt, record.reply]):
                    self._leave_unread(self.dialogue, record)
            if record.reply:
                self._find_the_prompts_end(record)
        if self.tools is not None:
            self._read_tools(row[self.tools], record)
        if self.template is not None:
            self._apply_template(self.template, row, record)
        if self.system is not None:
            self._read_system(row[self.system], record)
        if record.tools and _lists_tools(record.prompt, record.tools):
            record.tools = ()
        if self.oasst:
            _read_ranking(row, record)
        self._read_answer(row, record)
        if self.choices is not None and self.answer is not None and not self.is_answer_final:
            self._letter_the_answer(row, record)
        record.label = None if self.label is None else row[self.label]
        return record

    def _read_prompt(self, row: Mapping[str, Any], record: Record) -> None:
        value = row[self.prompt]
        if value is None or (isinstance(value, str) and not value):
            return
        value = unquoted_messages(value)
        if isinstance(value, _SCALARS) and self.kind not in _DIALOGUES:
            record.prompt = cell_text(value)
            if self.context is not None and (context := cell_text(row[self.context])).strip():
                record.prompt += "\n\n" + context
        else:
            self._read_dialogue(parse_messages(value, self.ignore), record)
        if self.history is not None:
            self._read_history(row[self.history], record)

    def _read_dialogue(self, turns: list[Message], record: Record) -> None:
        holds_the_reply = self.wants_replies and not record.reply and self.chosen is None
        if holds_the_reply and self.purpose != "labels":  # a classifier's label is about the whole dialogue
            turns = up_to_last_reply(turns)
        record.prompt, reply = split_reply(turns)
        record.is_request = True
        if self.kind == "prompt" and not (holds_the_reply and self.reply is None):
            record.prefill = as_text(reply) if reply else ""  # as in TRL, the reply goes on from there
        elif reply is not None:
            if self.wants_replies and record.reply and not _is_within(record.reply, [[reply]]):
                self._leave_unread(self.reply, record)
            record.reply, record.imitate_history = [reply], True

    def _read_history(self, value: object, record: Record) -> None:
        turns = parse_history(value, self.ignore)
        if turns is None:
            self._leave_unread(self.history, record)
        elif turns and (self.kind == "instruction" or not _is_within(turns, [record.prompt])):
            record.prompt, record.is_request = [*turns, *Conversation.of(record.prompt)], True

    def _read_system(self, value: object, record: Record) -> None:
        if isinstance(value, list | tuple | Mapping):
            value = text_of(parse_messages([{"role": "system", "content": value}], self.ignore))
        system = value if isinstance(value, str) else ""
        if not system.strip():
            return
        if record.prompt and record.is_request:
            turns = Conversation.of(record.prompt)
            if turns[0]["role"] != "system":
                record.prompt = [{"role": "system", "content": system}, *turns]
            elif system.strip() not in turns[0]["content"]:
                self._leave_unread(self.system, record)
        elif system.strip() not in text_of(record.prompt):
            record.system = system

    def _read_pair(self, row: Mapping[str, Any], record: Record) -> None:
        """Without a `chosen` column, the row's own reply is the chosen one."""
        rejected = self._turns(as_dialogue(row[self.rejected]), takes_objects=True)
        if self.chosen is not None:
            _set_pair(record, self._turns(as_dialogue(row[self.chosen]), takes_objects=True), rejected)
        elif record.reply and rejected and self.wants_replies:
            is_whole_dialogue = rejected[0]["role"] != "assistant"
            start = Conversation.of(record.prompt) if is_whole_dialogue else []
            _set_pair(record, [*start, *record.reply], rejected)

    def _read_dialogue_pair(self, row: Mapping[str, Any], record: Record) -> None:
        keys = [key for key in (self.chosen, self.rejected) if key is not None]
        if any(isinstance(row[key], str) and not is_transcript(row[key]) and row[key][:1] != "[" for key in keys):
            raise UsageError(
                "without a `prompt` column, `chosen` and `rejected` must be whole dialogues. If another column holds "
                "the prompt, name it in `prompt_column`."
            )
        sides = [
            parse_transcript(row[key]) if is_transcript(row[key]) else parse_messages(row[key], self.ignore)
            for key in keys
        ]
        record.prompt, reply = split_reply(sides[0])
        record.reply, record.is_request, record.imitate_history = [reply] if reply else None, True, True
        if len(sides) == 2:
            history, rejected = split_reply(sides[1])
            start, rests = shared_start(sides)
            if history == record.prompt:
                _set_pair(record, record.reply, [rejected] if rejected else None)
            # Episodes with tools part at a call. Replies to different words of the user are no pair.
            elif self.wants_replies and start and all(map(is_an_episode, rests)):
                record.prompt = start
                _set_pair(record, *rests)

    def _turns(self, value: object, *, takes_objects: bool = False) -> list[Message] | None:
        """Return a column's reply, or its whole dialogue. With `takes_objects`, a JSON object is a reply too."""
        if self.tools is not None and self.wants_replies and (calls := as_calls(value)):
            return [{"role": "assistant", "content": "", "tool_calls": calls}]
        value = unquoted_messages(value)
        if isinstance(value, _SCALARS):
            return reply_of(cell_text(value))
        given = [value] if isinstance(value, Mapping) else value
        if not (isinstance(given, list | tuple) and given and isinstance(given[-1], Mapping)):
            return None
        if not is_message(given[-1]):
            return reply_of(as_json(value)) if takes_objects else None
        before, reply = split_reply(up_to_last_reply(parse_messages(given, self.ignore)))
        return [*before, reply] if reply else None

    def _find_the_prompts_end(self, record: Record) -> None:
        """Replies that are whole dialogues bring their own prompt: the start that they share."""
        sides = list(record.pairs[0]) if record.pairs else [record.reply] if record.reply else []
        if not sides or all(map(is_plain, sides)):
            return
        if all(side[0]["role"] != "assistant" for side in sides):
            start, rests = shared_start(sides)
            if not start or not all(rest and rest[0]["role"] == "assistant" for rest in rests):
                start, rests = [], [side[-1:] for side in sides]  # they differ before the reply: the column decides
                if self.wants_replies and not all(_is_within(side[:-1], [record.prompt]) for side in sides):
                    record.reply, record.pairs = None, ()  # each reply answers something that the prompt does not say
                    return
            self._take_start(start, record)
            record.reply, record.pairs = rests[0], ((rests[0], rests[1]),) if record.pairs else ()
        elif self.wants_replies and isinstance(record.prompt, str) and record.prompt:
            record.prompt, record.is_request = [{"role": "user", "content": record.prompt}], True

    def _take_start(self, start: list[Message], record: Record) -> None:
        """In place of the prompt, unless that says more."""
        own = Conversation.of(record.prompt)
        is_within, says_more = _is_within(own, [start]), len(own) > len(start) or _is_within(start, [own])
        if len(start) > len(own) or (start and self.wants_replies and (is_within or not says_more)):
            is_text = len(start) == 1 and len(start[0]) == 2 and isinstance(record.prompt, str)
            record.prompt = start[0]["content"] if is_text else start
            record.is_request = record.imitate_history = True
            if not is_within:
                self._leave_unread(self.prompt, record)

    def _read_tools(self, value: object, record: Record) -> None:
        tools = parse_tools(value)
        if tools is None:
            record.unread = (*record.unread, self.tools)
        elif tools:
            record.tools, record.is_request = tools, True
            sides = [record.prompt, record.reply, *(side for pair in record.pairs for side in pair)]
            restore_integers([turn for side in sides if isinstance(side, list) for turn in side], tools)
            if self.wants_replies and record.prompt:
                record.prompt = Conversation.of(record.prompt)

    def _apply_template(self, template: str, row: Mapping[str, Any], record: Record) -> None:
        if not self.composed:
            record.template = template
            return
        prompt = record.prompt
        last = prompt if isinstance(prompt, str) else prompt[-1]["content"] if prompt else ""
        values = {name: last if name == "prompt" else column_text(name, row[self._first(name)]) for name in self.fields}
        text = fill(template, values.__getitem__) if any(map(str.strip, values.values())) else ""
        record.prompt = [*prompt[:-1], {"role": "user", "content": text}] if isinstance(prompt, list) else text
        record.template, record.filled_template = "{prompt}", template

    def _read_answer(self, row: Mapping[str, Any], record: Record) -> None:
        record.ground_truth = record.answer_key = self._ground_truth(row)
        if self.answer is None or type(record.ground_truth) is not str or type(cell := row[self.answer]) is not str:
            return
        is_as_written = self.is_answer_final and record.ground_truth is cell
        if is_as_written or (", " in record.ground_truth and final_answer(cell) == record.ground_truth):
            record.answer_key = answer_key(cell) or None

    def _letter_the_answer(self, row: Mapping[str, Any], record: Record) -> None:
        if letter := choice_letter(row[self.answer], row[self.choices]):
            record.ground_truth = letter
            if self.reply == self.answer:
                record.reply = reply_of(letter)

    def _ground_truth(self, row: Mapping[str, Any]) -> Any:
        if self.given_answer is None and self.reward_model is not None:
            nested = row[self.reward_model]
            if isinstance(nested, Mapping) and "ground_truth" in nested:
                return nested["ground_truth"]  # already in the form that its scorer expects
        value = None if self.answer is None else row[self.answer]
        if isinstance(value, str) and self.is_answer_final:
            return value if value.strip() else None
        if isinstance(value, str):
            return final_answer(value) or None
        if type(value) in (int, float) and self.answer != "ground_truth":
            return cell_text(value) or None  # one type for a column that mixes numbers and text
        return value


def _is_within(turns: list[Message], others: list[str | list[Message]]) -> bool:
    text = "".join(map(text_of, others))
    return all(turn["content"].strip() in text for turn in turns)


def _lists_tools(prompt: str | list[Message], tools: Sequence[dict]) -> bool:
    """Whether the system's turn has their schemas already, as in Hermes's data."""
    system = prompt[0]["content"] if prompt and isinstance(prompt, list) and prompt[0]["role"] == "system" else ""
    names = (re.escape(str(tool["function"]["name"])) for tool in tools)
    return all(re.search(rf"""["']name["']: *["']{name}["']""", system) for name in names)


def _set_pair(record: Record, chosen: list[Message] | None, rejected: list[Message] | None) -> None:
    if chosen is not None and rejected is not None:
        record.reply, record.pairs = chosen, ((chosen, rejected),)


def _read_ranking(row: Mapping[str, Any], record: Record) -> None:
    replies = row["ranked_replies"]
    ranked = [reply for reply in replies if reply["rank"] is not None]
    record.reply = reply_of(replies[0]["text"]) if replies else None
    record.pairs = tuple(
        (reply_of(a["text"]), reply_of(b["text"])) for a, b in combinations(ranked, 2) if a["rank"] < b["rank"]
    )
    record.split_key = row["messages"][0]["content"]

"""A conversation in a model's chat template.

Templates differ in what they take and in what they leave out, and declare neither. So each is asked, by rendering small
conversations whose texts are marks.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from importlib.resources import files
from itertools import chain, count, product, repeat, takewhile
from typing import Any, NamedTuple

from jinja2 import TemplateError

from lit_rlhf.chat import conversation as marks
from lit_rlhf.chat.conversation import Conversation
from lit_rlhf.chat.escaping import Escaper
from lit_rlhf.chat.messages import REASONING
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.text import encode, is_special, spelling
from lit_rlhf.models.processor import Processor
from lit_rlhf.types import Message, Tokenizer

WITH_TOOLS = "chatml_tools"  # the template that we ship
PARALLEL_CALLS = "parallel calls"
_MARK = "QZX{}XZQ"
_TEXT, _THOUGHT = _MARK.format("text"), _MARK.format("thought")
_ASKED: Message = {"role": "user", "content": _MARK.format("asked")}
_SAID: Message = {"role": "assistant", "content": _TEXT}
_RESULT: Message = {"role": "tool", "content": _MARK.format("result")}
_CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": _MARK.format("argument")}}}
_CALLED: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
# Data for templates that open the block lacks the first tag. A last one between spaces or quotes is only mentioned.
_INLINE = re.compile(r"""\s*(?:<think>|(?!.*[ `'"]</think>[ `'"]))(.*?)</think>\s*(.*)""", re.DOTALL)
_HEADER_CHARS = 16
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")  # transformers takes no function as a variable
_DATE = "_lit_rlhf_date"  # of a tokenizer
STRUCTURE = {"role", "content", "tool_calls", "tool_call_id", "reasoning_content", "weight"}


def template_text(setting: str) -> str:
    """The `chat_template` option, which is Jinja or the name of ours."""
    if setting == WITH_TOOLS:
        return files(__package__).joinpath(f"{WITH_TOOLS}.jinja").read_text("utf-8")
    is_jinja = not setting or "{{" in setting or "{%" in setting
    require(
        is_jinja,
        f"`chat_template` must be the text of a Jinja template, or {WITH_TOOLS}. For text around {{prompt}}, set "
        "`template`.",
    )
    return setting or ""


def fix_date(tokenizer: object, date: str | None) -> None:
    """Have the tokenizer's chat templates print this ISO date in place of today's, as Llama 3.2's and gpt-oss's do."""
    if date and hasattr(tokenizer, "apply_chat_template") and hasattr(tokenizer, "__dict__"):
        vars(tokenizer)[_DATE] = datetime.fromisoformat(date)


class _Dialect(NamedTuple):
    """How a template wants a tool call."""

    arguments_as_text: bool = False
    needs_ids: bool = False
    no_text_is_none: bool = False


class Reply(NamedTuple):
    text: str  # what the model writes after the prompt, up to and with the end of its turn
    lost_reasoning: bool = False


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str = "",
        variables: Mapping[str, Any] | None = None,
        processor: Processor | None = None,
    ) -> None:
        self._tokenizer: Any = tokenizer
        self.processor, self._takes_images = processor, dict[str, bool]()
        self._options = {**(variables or {}), **({"chat_template": template} if template else {})}
        self._losses: dict[tuple, list[str]] = {}

    @property
    def source(self) -> str:
        return str(self._options.get("chat_template") or getattr(self._tokenizer, "chat_template", ""))

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(self._tokenizer, self.source)

    def render(self, conversation: Conversation, *, to_continue: bool = False) -> str:
        """Return the text, with all that the messages say escaped. `to_continue` adds the generation prompt."""
        turns = self._with_known_roles([self.escaper.message(turn) for turn in conversation])
        if any(len(turn) > 2 or turn["role"] == "tool" or "</think>" in turn["content"] for turn in turns):
            uses_tools = any("tool_calls" in turn for turn in turns)
            turns = [self._with_reasoning_apart(turn) if self._has_place_for_reasoning else turn for turn in turns]
            turns = list(_in_dialect(turns, self._dialect if uses_tools else _Dialect()))
        return self._apply(turns, self.escaper.values(conversation.tools, "system"), to_continue, self._wants_parts)

    def _with_known_roles(self, turns: list[Message]) -> list[Message]:
        """A `developer` turn is the system turn of a template without that role, and joins any that is there."""
        if all(turn["role"] != "developer" for turn in turns):
            return turns
        opening = list(takewhile(lambda turn: turn["role"] in ("system", "developer"), turns))
        if len(opening) > 1:
            joined = {"role": "developer", "content": "\n\n".join(turn["content"] for turn in opening)}
            turns = [joined, *turns[len(opening) :]]
        if self._knows_developer:
            return turns
        return [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]

    @cached_property
    def _knows_developer(self) -> bool:
        with suppress(UsageError):
            text = self._apply([{"role": "developer", "content": _TEXT}, _ASKED], [], False, self._wants_parts)
            return "developer" in self.source and _TEXT in text
        return False

    def _apply(self, turns: Sequence[Message], tools: list[dict], to_continue: bool, as_parts: bool) -> str:
        shown = [mark for turn in turns for mark in marks.marks_in(turn["content"])] if self.processor else []
        if shown:
            turns = [self._with_images(turn) if marks.marks_in(turn["content"]) else turn for turn in turns]
        if as_parts:
            turns = [
                t if isinstance(t["content"], list) else t | {"content": [{"type": "text", "text": t["content"]}]}
                for t in turns
            ]
        text = self._rendered(turns, tools, to_continue)
        return marks.with_marks(text, shown, self.processor.placeholder) if shown and self.processor else text

    def _with_images(self, turn: Message) -> Message:
        """As parts, if the template takes those in such a turn. Otherwise the images are spelled in the text."""
        assert self.processor is not None
        if (role := turn["role"]) not in self._takes_images:
            tried = {"role": role, "content": [{"type": "image"}]}
            turns = {"user": [tried], "tool": [_ASKED, _CALLED, tried]}.get(role, [tried, _ASKED])
            self._takes_images[role] = False
            with suppress(UsageError):
                self._takes_images[role] = self.processor.placeholder in self._rendered(turns, [], False)
        if self._takes_images[role]:
            return turn | {"content": marks.as_parts(turn["content"])}
        return turn | {"content": marks.with_placeholders(turn["content"], self.processor.spelling)}

    def _rendered(self, turns: Sequence[Message], tools: list[dict], to_continue: bool) -> str:
        options = {**self._options, **({"tools": tools} if tools else {})}
        date = getattr(self._tokenizer, "__dict__", {}).get(_DATE)
        if date and "strftime_now" in self.source:
            source = self._tokenizer.get_chat_template(options.get("chat_template"), tools or None)
            options["chat_template"] = _TODAY.sub(lambda call: json.dumps(date.strftime(call[2])), source)
        try:
            options |= {"tokenize": False, "add_generation_prompt": to_continue}
            return str(self._tokenizer.apply_chat_template(list(turns), **options))
        except (TemplateError, TypeError) as error:
            advice = f" If it has no place for tools, set `chat_template` to {WITH_TOOLS}." if _has_tools(turns) else ""
            raise UsageError(f"the chat template failed: {error}{advice}") from None

    def _probe(self, *turns: Message, dialect: _Dialect | None = None, as_parts: bool | None = None) -> str:
        """Empty if the template refuses."""
        as_parts = self._wants_parts if as_parts is None else as_parts
        try:
            return self._apply(list(_in_dialect([_ASKED, *turns], dialect or _Dialect())), [], False, as_parts)
        except UsageError:
            return ""

    @cached_property
    def _wants_parts(self) -> bool:
        """As some vision models' templates do, which print nothing for plain text."""
        return _TEXT not in self._probe(_SAID, as_parts=False) and _TEXT in self._probe(_SAID, as_parts=True)

    @cached_property
    def _dialect(self) -> _Dialect:
        dialects = [_Dialect(text, ids, none) for none, text, ids in product((False, True), repeat=3)]
        argument = _MARK.format("argument")
        return next((each for each in dialects if argument in self._probe(_CALLED, _RESULT, dialect=each)), _Dialect())

    @cached_property
    def _has_place_for_reasoning(self) -> bool:
        thinking = {"reasoning_content": _THOUGHT}
        return _THOUGHT in self._probe(_SAID | thinking) + self._probe(_CALLED | thinking, dialect=self._dialect)

    @cached_property
    def _strips_reasoning(self) -> bool:
        rendered = self._probe(_SAID | {"content": f"<think>{_THOUGHT}</think>{_TEXT}"})
        return _TEXT in rendered and _THOUGHT not in rendered

    @staticmethod
    def _with_reasoning_apart(turn: Message) -> Message:
        inline = turn["role"] == "assistant" and "</think>" in turn["content"] and _INLINE.fullmatch(turn["content"])
        if not inline or "reasoning_content" in turn:
            return turn
        return turn | {"content": inline[2]} | ({"reasoning_content": inline[1].strip()} if inline[1].strip() else {})

    def reply(self, history: Conversation, prompt: str, turn: Message) -> Reply:
        """What follows `prompt`, the rendered `history`, when the model writes this turn."""
        opens, closes = (prompt.rstrip().endswith(tag) for tag in ("<think>", "</think>"))
        given = turn = self.escaper.message(turn)
        if opens or closes or self._has_place_for_reasoning or self._strips_reasoning:
            turn = self._with_reasoning_apart(turn)
        thought = turn.get("reasoning_content", "")

        def after_prompt(candidate: Message) -> str | None:
            whole = self.render(history.with_turns([*history, candidate]))
            if whole.startswith(prompt):
                return whole[len(prompt) :]
            # The turn may start as the prompt ends, and only the earlier ones be written in another way.
            header = self.render(history.with_turns([*history, _SAID])).partition(_TEXT)[0]
            end = header.rfind(prompt[-_HEADER_CHARS:], max(0, len(header) - 4 * _HEADER_CHARS)) + _HEADER_CHARS
            return whole[end:] if end >= _HEADER_CHARS and whole.startswith(header[:end]) else None

        marked = after_prompt(turn | {"reasoning_content": _THOUGHT}) if thought or opens else None
        has_place = marked is not None and _THOUGHT in marked
        text, lost = after_prompt(turn) if has_place or not thought else None, False
        if has_place and text is None:  # an empty block is written in another way than the prompt opens it
            text = str(marked).replace(_THOUGHT, thought)
        elif text is None or (opens and "</think>" not in text):
            bare = {key: value for key, value in turn.items() if key != "reasoning_content"}
            text = after_prompt(bare) or self._body(history, bare)
            if opens:
                text = (f"{thought.strip()}\n" if thought else "") + f"</think>\n\n{text}"
            elif thought and not closes and (self._strips_reasoning or "reasoning_content" not in given):
                text = f"<think>\n{thought.strip()}\n</think>\n\n{text}"
            else:
                lost = bool(thought)
        return Reply(self._ended(turn, text), lost)

    def _body(self, history: Conversation, turn: Message) -> str:
        """A finished turn without its header, where the generation prompt is not that header."""
        whole, marked = (self.render(history.with_turns([*history, each])) for each in (turn, _SAID))
        header = os.path.commonprefix([whole, marked.partition(_TEXT)[0]])  # noqa: RUF071 (these are no paths)
        return whole[len(re.sub(r"<[^<>\s]*$", "", header)) :]

    def _ended(self, turn: Message, text: str) -> str:
        """Up to the token at which sampling stops. The line break after it is never sampled."""
        text = text.rstrip().removesuffix(self.closing[1]).rstrip()
        return text + self.openers["tool_calls" in turn]

    @cached_property
    def openers(self) -> tuple[str, str]:
        """After text, and after a call. GLM has no end of turn: it stops at the token that opens the next one."""

        def opener(turn: Message, following: Message, dialect: _Dialect | None = None) -> str:
            ended = self._probe(turn, dialect=dialect)
            ending = ended[max(0, ended.rfind(_MARK[:3])) :]
            after = self._probe(turn, following, dialect=dialect).partition(ending)[2] if ending else ""
            last, first = encode(self._tokenizer, ending.rstrip())[-1:], encode(self._tokenizer, after)[:1]
            is_open = ending == ending.rstrip() and last and not is_special(self._tokenizer, last[0], tags=False)
            return (
                spelling(self._tokenizer, first[0])
                if is_open and first and is_special(self._tokenizer, first[0])
                else ""
            )

        return "" if self.closing[0] else opener(_SAID, _ASKED), opener(_CALLED, _RESULT, self._dialect)

    @cached_property
    def closing(self) -> tuple[str, str]:
        """What ends a turn of text, and what some templates add after that: an EOS, or the next turn's header."""
        closing = self._probe(_SAID).partition(_TEXT)[2]
        ids, tokenizer = encode(self._tokenizer, closing.rstrip()), self._tokenizer
        between_turns = self._probe(_SAID, _ASKED).partition(_TEXT)[2].partition(_ASKED["content"])[0]
        at = next((at for at, token in enumerate(ids) if is_special(tokenizer, token)), None)
        if at is None or (between_turns.startswith(closing.rstrip()) and is_special(tokenizer, ids[-1])):
            return closing, ""
        before, end, surplus = closing.rstrip().partition(spelling(tokenizer, ids[at]))
        return before + end, surplus

    def stop_ids(self) -> frozenset[int]:
        """The tokens that end the assistant's turn. A base model's config does not name them."""
        history, found = Conversation([_ASKED]), set()
        for turn in (_SAID, _CALLED):
            try:
                text = self.reply(history, self.render(history, to_continue=True), turn).text
            except UsageError:
                continue
            if _MARK[:3] in text:
                found |= {token for token in encode(self._tokenizer, text)[-1:] if is_special(self._tokenizer, token)}
        return frozenset(found)

    def losses(self, history: Conversation, turn: Message | None = None) -> list[str]:
        """The names of what the template leaves out of a prompt, or of the turn that follows it. Reasoning aside."""
        turns = history if turn is None else [*history, turn]
        shape = (
            turn is None,
            bool(history.tools),
            *((t["role"], bool(t["content"]), len(t.get("tool_calls", ())), *t) for t in turns),
        )
        if shape not in self._losses:
            names: dict[str, str] = {}
            marked = [_marked(each, names) for each in turns]
            schema = {
                "name": "f",
                "description": _mark("tools", names),
                "parameters": {"type": "object", "properties": {}},
            }
            asked = Conversation(
                marked[: len(history)], [{"type": "function", "function": schema}] * bool(history.tools)
            )
            text = self.render(asked, to_continue=True)
            text += "" if turn is None else self.reply(asked, text, marked[-1]).text
            missing = [name for mark, name in names.items() if mark not in text and (name != "tools" or history.tools)]
            self._losses[shape] = list(dict.fromkeys(missing))
        return self._losses[shape]


def _mark(name: str, names: dict[str, str]) -> str:
    names[mark := _MARK.format(len(names))] = name
    return mark


def _marked(turn: Message, names: dict[str, str]) -> Message:
    """The same turn, with a mark in place of each text, which `names` then explains."""
    own = {"tool_call_id", "name"} if turn["role"] == "tool" else set()
    marked = turn | {key: _mark(key, names) for key in turn if key not in STRUCTURE | own}
    if turn["content"]:
        marked["content"] = _mark("text beside calls" if "tool_calls" in turn else f"{turn['role']} turns", names)
    if "tool_calls" in turn:
        kinds = chain(["tool_calls"], repeat(PARALLEL_CALLS))
        functions = ({"name": "f", "arguments": {"x": _mark(kind, names)}} for kind in kinds)
        marked["tool_calls"] = [call | {"function": next(functions)} for call in turn["tool_calls"]]
    return marked


def _has_tools(turns: Sequence[Message]) -> bool:
    return any("tool_calls" in turn or turn["role"] == "tool" for turn in turns)


def _in_dialect(turns: Sequence[Message], dialect: _Dialect) -> Iterator[Message]:
    numbers, unanswered = count(1), list[dict]()
    for turn in turns:
        turn = turn | dict.fromkeys(REASONING, turn["reasoning_content"]) if "reasoning_content" in turn else dict(turn)
        if "tool_calls" in turn:
            calls = [{**call, "function": dict(call["function"])} for call in turn["tool_calls"]]
            for call in calls:
                if dialect.needs_ids:
                    call.setdefault("id", f"call{next(numbers):05}")  # Mistral's wants nine letters or digits
                if dialect.arguments_as_text:
                    call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            turn["tool_calls"], unanswered = calls, list(calls)
            turn["content"] = turn["content"] or (None if dialect.no_text_is_none else "")
        elif turn["role"] == "tool" and unanswered:  # results come in the order of the calls, unless they name theirs
            call = next((each for each in unanswered if each.get("id", 0) == turn.get("tool_call_id")), unanswered[0])
            unanswered.remove(call)
            turn = {"name": call["function"]["name"], **({"tool_call_id": call["id"]} if "id" in call else {}), **turn}
        yield turn

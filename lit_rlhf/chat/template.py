"""Renders a conversation in a model's chat template.

Templates differ in what they accept and in what they leave out, and they declare neither. So each template is probed:
it renders small conversations whose texts are *sentinels*, which can then be found in its output.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from importlib.resources import files
from itertools import count, product, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import TemplateError

from lit_rlhf.chat.conversation import Conversation, as_parts, marks_in, with_marks, with_placeholders
from lit_rlhf.chat.escaping import Escaper
from lit_rlhf.chat.messages import REASONING
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.text import encode, is_special, spelling
from lit_rlhf.models.processor import Processor
from lit_rlhf.types import Message, Tokenizer

WITH_TOOLS = "chatml_tools"  # This is the name of the template that the package ships.
PARALLEL_CALLS = "parallel calls"  # `losses` gives this name to every call of a turn after the first.
KNOWN_FIELDS = {"role", "content", "tool_calls", "tool_call_id", "reasoning_content", "weight"}  # We read these fields.

_SENTINEL_PREFIX = "QZX"
_SENTINEL = _SENTINEL_PREFIX + "{}XZQ"
_QUESTION = _SENTINEL.format("asked")
_TEXT = _SENTINEL.format("text")
_THOUGHT = _SENTINEL.format("thought")
_ARGUMENT = _SENTINEL.format("argument")
_USER_TURN: Message = {"role": "user", "content": _QUESTION}
_TEXT_TURN: Message = {"role": "assistant", "content": _TEXT}
_CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": _ARGUMENT}}}
_CALL_TURN: Message = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT_TURN: Message = {"role": "tool", "content": _SENTINEL.format("result")}

# Its groups are the reasoning and the answer. Data for templates that open the block themselves lacks `<think>`.
# Without that tag, a `</think>` between spaces or quotes is only mentioned, and closes nothing.
_INLINE_REASONING = re.compile(r"""\s*(?:<think>|(?!.*[ `'"]</think>[ `'"]))(.*?)</think>\s*(.*)""", re.DOTALL)
_HEADER_CHARS = 16  # This many characters at the end of a prompt identify the header of the assistant's turn.
_CALL_FOR_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_DATE_ATTRIBUTE = "_lit_rlhf_date"  # `fix_date` sets it on a tokenizer.


class Reply(NamedTuple):
    """An assistant's turn as the model writes it.

    Attributes:
        text: What follows the prompt, up to and including the token that ends the turn.
        lost_reasoning: Whether the turn has reasoning for which the template has no place.
    """

    text: str
    lost_reasoning: bool = False


class Closing(NamedTuple):
    """What a template writes after the text of the assistant's last turn.

    Attributes:
        end_of_turn: What ends the turn.
        surplus: What some templates add after that, such as an EOS or the next turn's header.
    """

    end_of_turn: str
    surplus: str = ""


class _CallStyle(NamedTuple):
    """The form in which a template wants a turn with tool calls."""

    arguments_as_json: bool = False
    needs_ids: bool = False
    empty_content_is_none: bool = False


_PLAIN_CALLS = _CallStyle()


class ChatTemplate:
    """Renders conversations and single replies, in the form that a model's chat template needs.

    Args:
        tokenizer: The tokenizer that applies the template.
        template: The Jinja text of a template to use in place of the tokenizer's own.
        variables: Further variables for the template, such as `enable_thinking`.
        processor: The image processor of a multimodal model.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str = "",
        variables: Mapping[str, Any] | None = None,
        processor: Processor | None = None,
    ) -> None:
        self.processor = processor
        self._tokenizer: Any = tokenizer
        self._options = dict(variables or {})
        if template:
            self._options["chat_template"] = template
        self._image_parts_by_role: dict[str, bool] = {}
        self._losses_by_shape: dict[tuple, list[str]] = {}

    @property
    def source(self) -> str:
        """The Jinja text of the template."""
        return str(self._options.get("chat_template") or getattr(self._tokenizer, "chat_template", ""))

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(self._tokenizer, self.source)

    # Rendering a conversation

    def render(self, conversation: Conversation, *, to_continue: bool = False) -> str:
        """Return the text, with special tokens escaped in every message. `to_continue` adds the generation prompt."""
        turns = self._with_known_roles([self.escaper.message(turn) for turn in conversation])
        is_more_than_text = any(
            len(turn) > 2 or turn["role"] == "tool" or "</think>" in turn["content"] for turn in turns
        )
        if is_more_than_text:
            if self._has_place_for_reasoning:
                turns = [_with_reasoning_apart(turn) for turn in turns]
            style = _PLAIN_CALLS
            if any("tool_calls" in turn for turn in turns):
                style = self._call_style
            turns = _in_style(turns, style)
        tools = self.escaper.values(conversation.tools, "system")
        return self._apply(turns, tools, to_continue=to_continue, text_as_parts=self._wants_text_as_parts)

    def _with_known_roles(self, turns: list[Message]) -> list[Message]:
        """Join a `developer` turn with any opening system turn, and rename it if the template lacks that role."""
        if all(turn["role"] != "developer" for turn in turns):
            return turns
        instructions = list(takewhile(lambda turn: turn["role"] in ("system", "developer"), turns))
        if len(instructions) > 1:
            joined = {"role": "developer", "content": "\n\n".join(turn["content"] for turn in instructions)}
            turns = [joined, *turns[len(instructions) :]]
        if self._knows_developer_role:
            return turns
        return [_as_system_turn(turn) for turn in turns]

    def _apply(self, turns: Sequence[Message], tools: list[dict], *, to_continue: bool, text_as_parts: bool) -> str:
        """Run the template on turns that may hold image marks, and return a text that holds the same marks."""
        marks = []
        if self.processor:
            for turn in turns:
                marks += marks_in(turn["content"])
        if marks:
            turns = [self._with_images(turn) for turn in turns]
        if text_as_parts:
            turns = [_with_text_as_part(turn) for turn in turns]
        text = self._run_template(turns, tools, to_continue=to_continue)
        if marks and self.processor:
            return with_marks(text, marks, self.processor.placeholder)
        return text

    def _with_images(self, turn: Message) -> Message:
        """Return a turn with its images as parts if the template takes those, and otherwise spelled in the text."""
        assert self.processor is not None
        if not marks_in(turn["content"]):
            return turn
        if self._takes_image_parts(turn["role"]):
            return turn | {"content": as_parts(turn["content"])}
        return turn | {"content": with_placeholders(turn["content"], self.processor.spelling)}

    def _run_template(self, turns: Sequence[Message], tools: list[dict], *, to_continue: bool) -> str:
        options = self._options | {"tokenize": False, "add_generation_prompt": to_continue}
        if tools:
            options["tools"] = tools
        date = getattr(self._tokenizer, "__dict__", {}).get(_DATE_ATTRIBUTE)
        if date and "strftime_now" in self.source:
            # transformers takes no function as a variable, so the calls are replaced in the template's text.
            source = self._tokenizer.get_chat_template(options.get("chat_template"), tools or None)
            options["chat_template"] = _CALL_FOR_TODAY.sub(lambda call: json.dumps(date.strftime(call[2])), source)
        try:
            return str(self._tokenizer.apply_chat_template(list(turns), **options))
        except (TemplateError, TypeError) as error:
            message = f"the chat template failed: {error}"
            if any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
                message += f" If it has no place for tools, set `chat_template` to {WITH_TOOLS}."
            raise UsageError(message) from None

    # Rendering one reply

    def reply(self, history: Conversation, prompt: str, turn: Message) -> Reply:
        """Return what the model writes after `prompt`, which is the rendered `history`, to produce this turn."""
        prompt_opens_reasoning = opens_reasoning(prompt)
        prompt_closes_reasoning = prompt.rstrip().endswith("</think>")
        had_reasoning_field = "reasoning_content" in turn
        turn = self.escaper.message(turn)
        if prompt_opens_reasoning or prompt_closes_reasoning or self._has_place_for_reasoning or self._strips_reasoning:
            turn = _with_reasoning_apart(turn)

        text = self._reply_with_reasoning(history, prompt, turn)
        if text is not None:
            return Reply(self._up_to_stop_token(turn, text))

        # The template does not write the reasoning as the model samples it, so it is added here.
        reasoning = turn.get("reasoning_content", "")
        answer = {key: value for key, value in turn.items() if key != "reasoning_content"}
        text = self._after_prompt(history, prompt, answer) or self._without_header(history, answer)
        lost_reasoning = False
        if prompt_opens_reasoning and reasoning:
            text = f"{reasoning.strip()}\n</think>\n\n{text}"
        elif prompt_opens_reasoning:
            text = f"</think>\n\n{text}"
        elif reasoning and not prompt_closes_reasoning and (self._strips_reasoning or not had_reasoning_field):
            text = f"<think>\n{reasoning.strip()}\n</think>\n\n{text}"
        else:
            lost_reasoning = bool(reasoning)
        return Reply(self._up_to_stop_token(turn, text), lost_reasoning)

    def _reply_with_reasoning(self, history: Conversation, prompt: str, turn: Message) -> str | None:
        """Return the turn as the template writes it, or None if that loses its reasoning or leaves the block open."""
        reasoning = turn.get("reasoning_content", "")
        with_sentinel = ""
        if reasoning or opens_reasoning(prompt):
            with_sentinel = self._after_prompt(history, prompt, turn | {"reasoning_content": _THOUGHT}) or ""
        prints_reasoning = _THOUGHT in with_sentinel
        if reasoning and not prints_reasoning:
            return None
        text = self._after_prompt(history, prompt, turn)
        if text is None and prints_reasoning:  # The template writes an empty block otherwise than the prompt opens it.
            return with_sentinel.replace(_THOUGHT, reasoning)
        if text is None or (opens_reasoning(prompt) and "</think>" not in text):
            return None
        return text

    def _after_prompt(self, history: Conversation, prompt: str, turn: Message) -> str | None:
        """Return what follows the prompt when the turn is rendered, or None if the turn does not start as it ends."""
        rendered = self._render_with(history, turn)
        if rendered.startswith(prompt):
            return rendered[len(prompt) :]
        # The turn may still start as the prompt ends, and only the earlier turns be written in another way.
        before_text = self._render_with(history, _TEXT_TURN).partition(_TEXT)[0]
        earliest = max(0, len(before_text) - 4 * _HEADER_CHARS)
        header_start = before_text.rfind(prompt[-_HEADER_CHARS:], earliest)
        header_end = header_start + _HEADER_CHARS
        if header_start < 0 or not rendered.startswith(before_text[:header_end]):
            return None
        return rendered[header_end:]

    def _without_header(self, history: Conversation, turn: Message) -> str:
        """Return a rendered turn without its header, for a template whose generation prompt is not that header."""
        rendered = self._render_with(history, turn)
        before_text = self._render_with(history, _TEXT_TURN).partition(_TEXT)[0]
        shared = os.path.commonprefix([rendered, before_text])  # noqa: RUF071 (these are not paths)
        shared = re.sub(r"<[^<>\s]*$", "", shared)  # Two different tags may begin alike.
        return rendered[len(shared) :]

    def _render_with(self, history: Conversation, turn: Message) -> str:
        return self.render(history.with_turns([*history, turn]))

    def _up_to_stop_token(self, turn: Message, text: str) -> str:
        """Return a rendered turn up to the token at which sampling stops. The line break after it is never sampled."""
        text = text.rstrip().removesuffix(self.closing.surplus).rstrip()
        return text + self.next_turn_opener(after_call="tool_calls" in turn)

    # How a turn ends

    def stop_ids(self) -> frozenset[int]:
        """Return the tokens that end the assistant's turn. A base model's config does not name them."""
        history = Conversation([_USER_TURN])
        stop_ids = set()
        for turn in (_TEXT_TURN, _CALL_TURN):
            try:
                prompt = self.render(history, to_continue=True)
                text = self.reply(history, prompt, turn).text
            except UsageError:
                continue
            if _SENTINEL_PREFIX not in text:
                continue
            ids = encode(self._tokenizer, text)
            if ids and is_special(self._tokenizer, ids[-1]):
                stop_ids.add(ids[-1])
        return frozenset(stop_ids)

    @cached_property
    def closing(self) -> Closing:
        """What the template writes after the text of the assistant's last turn."""
        after_text = self._probe(_TEXT_TURN).partition(_TEXT)[2]
        stripped = after_text.rstrip()
        ids = encode(self._tokenizer, stripped)
        special_ids = [token for token in ids if is_special(self._tokenizer, token)]
        if not special_ids:
            return Closing(after_text)
        between_turns = self._probe(_TEXT_TURN, _USER_TURN).partition(_TEXT)[2].partition(_QUESTION)[0]
        ends_every_turn = between_turns.startswith(stripped) and ids[-1] in special_ids
        if ends_every_turn:
            return Closing(after_text)
        before_token, token, surplus = stripped.partition(spelling(self._tokenizer, special_ids[0]))
        return Closing(before_token + token, surplus)

    def next_turn_opener(self, *, after_call: bool) -> str:
        """Return the token that opens the next turn if sampling stops at it, and otherwise an empty text.

        GLM, for one, has no token for the end of a turn.
        """
        if after_call:
            return self._opener_after_call
        return self._opener_after_text

    @cached_property
    def _opener_after_text(self) -> str:
        if self.closing.end_of_turn:
            return ""
        return self._opener_between(_TEXT_TURN, _USER_TURN, _PLAIN_CALLS)

    @cached_property
    def _opener_after_call(self) -> str:
        return self._opener_between(_CALL_TURN, _RESULT_TURN, self._call_style)

    def _opener_between(self, turn: Message, next_turn: Message, style: _CallStyle) -> str:
        """Return the special token that opens `next_turn`, if `turn` has no ending of its own."""
        rendered = self._probe(turn, style=style)
        ending = rendered[max(0, rendered.rfind(_SENTINEL_PREFIX)) :]
        if not ending or ending != ending.rstrip():
            return ""
        ending_ids = encode(self._tokenizer, ending)
        if not ending_ids or is_special(self._tokenizer, ending_ids[-1], tags=False):
            return ""
        following = self._probe(turn, next_turn, style=style).partition(ending)[2]
        following_ids = encode(self._tokenizer, following)
        if not following_ids or not is_special(self._tokenizer, following_ids[0]):
            return ""
        return spelling(self._tokenizer, following_ids[0])

    # What the template accepts, and what it leaves out

    def losses(self, history: Conversation, turn: Message | None = None) -> list[str]:
        """Return the names of what the template leaves out of a prompt, or of the turn that follows it.

        Reasoning is not among them: `reply` reports its loss. The result is cached by the shape of the conversation.
        """
        turns = list(history)
        if turn is not None:
            turns.append(turn)
        turn_shapes = [
            (message["role"], bool(message["content"]), len(message.get("tool_calls", ())), *message)
            for message in turns
        ]
        shape = (turn is None, bool(history.tools), *turn_shapes)
        if shape not in self._losses_by_shape:
            self._losses_by_shape[shape] = self._find_losses(history, turn)
        return self._losses_by_shape[shape]

    def _find_losses(self, history: Conversation, turn: Message | None) -> list[str]:
        """Render the conversation with a sentinel in place of each text, and name the sentinels that are missing."""
        sentinels = _Sentinels()
        probe = Conversation(map(sentinels.in_place_of, history))
        if turn is not None:
            turn = sentinels.in_place_of(turn)
        if history.tools:
            parameters = {"type": "object", "properties": {}}
            schema = {"name": "f", "description": sentinels.new("tools"), "parameters": parameters}
            probe.tools = [{"type": "function", "function": schema}]
        text = self.render(probe, to_continue=True)
        if turn is not None:
            text += self.reply(probe, text, turn).text
        return [name for name in sentinels.missing_from(text) if name != "tools" or history.tools]

    def _probe(self, *turns: Message, style: _CallStyle = _PLAIN_CALLS, text_as_parts: bool | None = None) -> str:
        """Return the rendering of a user's turn followed by these turns, or an empty text if the template refuses."""
        if text_as_parts is None:
            text_as_parts = self._wants_text_as_parts
        styled = _in_style([_USER_TURN, *turns], style)
        try:
            return self._apply(styled, [], to_continue=False, text_as_parts=text_as_parts)
        except UsageError:
            return ""

    @cached_property
    def _wants_text_as_parts(self) -> bool:
        """Whether the template prints only lists of parts, and no plain text, as some vision models' templates do."""
        if _TEXT in self._probe(_TEXT_TURN, text_as_parts=False):
            return False
        return _TEXT in self._probe(_TEXT_TURN, text_as_parts=True)

    @cached_property
    def _knows_developer_role(self) -> bool:
        turns = [{"role": "developer", "content": _TEXT}, _USER_TURN]
        with suppress(UsageError):
            text = self._apply(turns, [], to_continue=False, text_as_parts=self._wants_text_as_parts)
            return "developer" in self.source and _TEXT in text
        return False

    @cached_property
    def _call_style(self) -> _CallStyle:
        """The first style in which the template prints a call's arguments."""
        for empty_content_is_none, arguments_as_json, needs_ids in product((False, True), repeat=3):
            style = _CallStyle(arguments_as_json, needs_ids, empty_content_is_none)
            if _ARGUMENT in self._probe(_CALL_TURN, _RESULT_TURN, style=style):
                return style
        return _PLAIN_CALLS

    @cached_property
    def _has_place_for_reasoning(self) -> bool:
        """Whether the template prints the `reasoning_content` of a turn of text, or of a turn with a call."""
        reasoning = {"reasoning_content": _THOUGHT}
        with_text = self._probe(_TEXT_TURN | reasoning)
        with_call = self._probe(_CALL_TURN | reasoning, style=self._call_style)
        return _THOUGHT in with_text or _THOUGHT in with_call

    @cached_property
    def _strips_reasoning(self) -> bool:
        """Whether the template removes a `<think>` block from a turn's content."""
        rendered = self._probe(_TEXT_TURN | {"content": f"<think>{_THOUGHT}</think>{_TEXT}"})
        return _TEXT in rendered and _THOUGHT not in rendered

    def _takes_image_parts(self, role: str) -> bool:
        """Return whether the template writes the image placeholder for an image part in a turn of this role."""
        assert self.processor is not None
        if role not in self._image_parts_by_role:
            image_turn = {"role": role, "content": [{"type": "image"}]}
            if role == "user":
                turns = [image_turn]
            elif role == "tool":
                turns = [_USER_TURN, _CALL_TURN, image_turn]
            else:
                turns = [image_turn, _USER_TURN]
            try:
                rendered = self._run_template(turns, [], to_continue=False)
            except UsageError:
                rendered = ""
            self._image_parts_by_role[role] = self.processor.placeholder in rendered
        return self._image_parts_by_role[role]


def names_a_template_file(setting: str) -> bool:
    return setting.endswith(".jinja") and not _is_jinja(setting)


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def template_text(setting: str | os.PathLike) -> str:
    """Return the Jinja text for the `chat_template` option, which is that text, a file, or the name of our template."""
    if not setting:
        return ""
    setting = os.fspath(setting)
    if names_a_template_file(setting):
        try:
            setting = Path(setting).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"`chat_template`: cannot read {setting} as UTF-8 text: {error}") from error
    if setting == WITH_TOOLS:
        return files(__package__).joinpath(f"{WITH_TOOLS}.jinja").read_text("utf-8")
    require(
        _is_jinja(setting),
        f"`chat_template` must be the text of a Jinja template, a .jinja file that holds one, or {WITH_TOOLS}. For "
        "text around {prompt}, set `template`.",
    )
    return setting


def fix_date(tokenizer: object, date: str | None) -> None:
    """Have the tokenizer's chat template print this ISO date in place of today's, which Llama 3.2 and gpt-oss print."""
    if date and hasattr(tokenizer, "apply_chat_template") and hasattr(tokenizer, "__dict__"):
        vars(tokenizer)[_DATE_ATTRIBUTE] = datetime.fromisoformat(date)


def opens_reasoning(prompt: str) -> bool:
    """Return whether a prompt ends in `<think>`, so that the model's turn starts inside a block of reasoning."""
    return prompt.rstrip().endswith("<think>")


class _Sentinels:
    """Hands out numbered sentinels, and remembers the name of what each one stands for."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def new(self, name: str) -> str:
        sentinel = _SENTINEL.format(len(self._names))
        self._names[sentinel] = name
        return sentinel

    def in_place_of(self, turn: Message) -> Message:
        """Return a copy of the turn with a sentinel in place of its text, its calls and each unknown field."""
        copy = dict(turn)
        for key in turn:
            is_tool_name = key == "name" and turn["role"] == "tool"
            if key not in KNOWN_FIELDS and not is_tool_name:
                copy[key] = self.new(key)
        if turn["content"] and "tool_calls" in turn:
            copy["content"] = self.new("text beside calls")
        elif turn["content"]:
            copy["content"] = self.new(f"{turn['role']} turns")
        if "tool_calls" in turn:
            copy["tool_calls"] = []
            for index, call in enumerate(turn["tool_calls"]):
                argument = self.new("tool_calls" if index == 0 else PARALLEL_CALLS)
                copy["tool_calls"].append(call | {"function": {"name": "f", "arguments": {"x": argument}}})
        return copy

    def missing_from(self, text: str) -> list[str]:
        """Return the names whose sentinels the text lacks, each once."""
        missing = [name for sentinel, name in self._names.items() if sentinel not in text]
        return list(dict.fromkeys(missing))


def _as_system_turn(turn: Message) -> Message:
    """Return a `developer` turn as a `system` turn, and any other turn as it is."""
    if turn["role"] == "developer":
        return turn | {"role": "system"}
    return turn


def _with_text_as_part(turn: Message) -> Message:
    if isinstance(turn["content"], list):
        return turn
    return turn | {"content": [{"type": "text", "text": turn["content"]}]}


def _with_reasoning_apart(turn: Message) -> Message:
    """Return an assistant's turn with the `<think>` block of its content moved to `reasoning_content`."""
    if turn["role"] != "assistant" or "</think>" not in turn["content"] or "reasoning_content" in turn:
        return turn
    match = _INLINE_REASONING.fullmatch(turn["content"])
    if match is None:
        return turn
    reasoning, answer = match.groups()
    turn = turn | {"content": answer}
    if reasoning.strip():
        turn["reasoning_content"] = reasoning.strip()
    return turn


def _in_style(turns: Sequence[Message], style: _CallStyle) -> list[Message]:
    """Return copies of the turns as a template wants them.

    Reasoning is given under each of its names, calls are in this style, and each result names the call that it answers.
    """
    styled = []
    call_numbers = count(1)
    unanswered: list[dict] = []
    for turn in turns:
        turn = dict(turn)
        if "reasoning_content" in turn:
            turn |= dict.fromkeys(REASONING, turn["reasoning_content"])
        if "tool_calls" in turn:
            turn["tool_calls"] = [_call_in_style(call, style, call_numbers) for call in turn["tool_calls"]]
            unanswered = list(turn["tool_calls"])
            if not turn["content"]:
                turn["content"] = None if style.empty_content_is_none else ""
        elif turn["role"] == "tool" and unanswered:
            call = _answered_call(turn, unanswered)
            unanswered.remove(call)
            reference = {"name": call["function"]["name"]}
            if "id" in call:
                reference["tool_call_id"] = call["id"]
            turn = reference | turn
        styled.append(turn)
    return styled


def _call_in_style(call: dict, style: _CallStyle, call_numbers: Iterator[int]) -> dict:
    function = dict(call["function"])
    if style.arguments_as_json:
        function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    styled = {**call, "function": function}
    if style.needs_ids:
        styled.setdefault("id", f"call{next(call_numbers):05}")  # Mistral's template wants nine letters or digits.
    return styled


def _answered_call(result: Message, unanswered: list[dict]) -> dict:
    """Return the call whose id the result names. Otherwise results come in the order of the calls."""
    for call in unanswered:
        if call.get("id", 0) == result.get("tool_call_id"):  # A call whose id is 0 is read as one without an id.
            return call
    return unanswered[0]

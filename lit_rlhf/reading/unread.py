"""Columns that are meant for the model, going by their names, and that it would not see."""

import re
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

from lit_rlhf.chat.conversation import Conversation
from lit_rlhf.core.errors import UsageError
from lit_rlhf.formats.rows import normalize_name
from lit_rlhf.reading.image_cells import holds_pixels
from lit_rlhf.reading.record import Record
from lit_rlhf.reading.row_images import IMAGE_SUFFIXES

# A name with ^ must be the whole name. The others may end one, so `context` stands for `retrieved_context` too.
_NAMES = {
    "input": "^question|^problem|^query|^instruction|^input|^text|^sentence[0-9]?|^body|^tool|^function|^table"
    "|history|context|passage|paragraph|document|article|story|background|evidence|premise|hypothesis"
    "|^abstract|schema|starter_code|ctx|reason_step|choice_target"
    "|choice|option|candidate|ending|^(?:option|choice|ending|op)_?[a-j0-9]",
    "second prompt": "^prompt|^system|^system_prompt|^system_message|^system_instruction",
    "second reply": "^message|^conversation|^completion|^response|^output|[a-z]+_solution",
    "reply to a text": "summary|highlight|translation|^code|^target|^tgt",
    "reasoning": "reasoning|reasoning_content|reasoning_trace|^thinking|thought|rationale|cot|^explanation",
    "verdict": "^label|^kto_tag|correct",
    "medium": "image|img|picture|photo|video|audio|(?:image|img|video|audio)_(?:path|url|file|[0-9]+)|^object",
    "template variable": "enable_thinking|reasoning_effort|thinking_budget|chat_template_kwargs",
    "weight": "^weight|sample_weight|loss_weight|loss_scale|loss_mask|completion_mask",
}
_PATTERNS = {kind: re.compile(rf"(?:^|_)(?:{names})s?$") for kind, names in _NAMES.items()}
_PLACEHOLDERS = {"object": ("<ref-object>", "<bbox>"), "video": ("<video>",), "audio": ("<audio>",)}
_WAYS_IN = {
    "input": "Name it in `template`, as in '{fields}\\n\\n{{prompt}}'",
    "second prompt": "It says something else than the row's messages: correct one of them, or set `prompt_column`",
    "verdict": "Its reply is marked as bad, and would be imitated: leave out such rows, or train with KTO",
    "reasoning": "Write it into the reply, in <think> tags or as a message's `reasoning_content`",
    "second reply": "It differs from the reply that is read: choose one with `prompt_column` and `answer_column`",
    "reply to a text": "If it is the reply to imitate, name it in `answer_column`",
    "medium": "For images, use a policy that can see and name the column in `vision.columns`. Write the rest as text",
    "template variable": "Set it for all rows in `chat_template_kwargs`",
    "weight": "Rows cannot be weighted: leave out those that should not be trained",
}
_KINDS_BY_PURPOSE = {
    **dict.fromkeys(("prompts", "pairs", "ratings"), ("input", "second prompt", "medium", "template variable")),
    "demonstrations": tuple(_NAMES),
    "labels": ("input", "medium"),
}


def require_nothing_unseen(record: Record, purpose: str, reward_columns: Collection[str]) -> None:
    """Raise if an unread column says something to the model that the prompt and the reply do not already say."""
    suspects = _suspects(record.unread, purpose)
    for key, kind in suspects:
        value = record.columns.get(key)
        if kind == "medium":
            is_unseen = _is_unseen_medium(key, value, record, is_for_reward=key in reward_columns)
        else:
            is_unseen = key not in reward_columns and _is_unseen(kind, normalize_name(key), value, record)
        if is_unseen:
            for_rewards = "If it is only for a reward, name it as an argument of that. " * (purpose == "prompts")
            fields = "\\n".join(f"{{{other}}}" for other, other_kind in suspects if other_kind == kind)
            raise UsageError(
                f"the model would never see the column {key!r}. {_WAYS_IN[kind].format(fields=fields)}. {for_rewards}"
                f"To train without it, add {key!r} to `ignore`."
            )


@lru_cache(maxsize=256)
def _suspects(keys: tuple[Hashable, ...], purpose: str) -> list[tuple[Any, str]]:
    """Return the columns whose names call for a look at their values, each with its kind."""
    names = {key: normalize_name(key) for key in keys}
    kinds = _KINDS_BY_PURPOSE[purpose]
    found = [(key, kind) for key, name in names.items() for kind in kinds if _PATTERNS[kind].search(name)]
    letters = [key for key, name in names.items() if name in ("a", "b", "c", "d", "e")]
    if len(letters) > 2:  # one column for each choice
        found += [(key, "input") for key in letters]
    return found


def _is_unseen(kind: str, name: str, value: object, record: Record) -> bool:
    if kind == "template variable":
        return any(map(str.strip, _texts(value)))
    if kind == "verdict":
        return str(value).casefold() in ("false", "undesirable") and bool(record.reply)
    if kind == "reply to a text" and record.reply:
        return False
    if kind == "reasoning" and isinstance(value, str) and value in ("on", "off"):  # a switch
        return False
    if kind == "weight":
        return not set(_texts(value)) <= {"", "1", "1.0", "True"}
    if isinstance(value, int | float):  # an id, or the index of the right choice
        return False
    if isinstance(value, Mapping) and not value.keys().isdisjoint(("messages", "input")):  # the row's own request
        return False
    seen = " ".join(_seen_text(record).split())
    if name == "text" and isinstance(value, str) and _last_question(record) in value:
        return False  # the same row in some model's format, as Alpaca has it
    return any(" ".join(text.split()) not in seen for text in _texts(value))


def _is_unseen_medium(key: Hashable, value: object, record: Record, *, is_for_reward: bool) -> bool:
    items = [item for item in (value if isinstance(value, list | tuple) else [value]) if item is not None]
    name = normalize_name(key)
    placeholders = [each for medium, marks in _PLACEHOLDERS.items() if medium in name for each in marks]
    if items and any(placeholder in _seen_text(record) for placeholder in placeholders):
        return True
    if is_for_reward or "object" in name or record.images:
        return False
    if placeholders:
        return any(not isinstance(item, str) or re.search(r"\.\w{3,4}$", item) for item in items)
    return any(holds_pixels(item) or str(item).lower().rstrip("'}").endswith(IMAGE_SUFFIXES) for item in items)


def _last_question(record: Record) -> str:
    """Return the first line of the prompt's last turn."""
    return Conversation.of(record.prompt)[-1]["content"].strip().partition("\n")[0]


def _seen_text(record: Record) -> str:
    turns = [*Conversation.of(record.prompt), *(record.reply or ())]
    return "\n".join([record.system, record.prefill, *_texts(turns)])


def _texts(value: object) -> Iterator[str]:
    """Yield what a cell says. Of a message, a part or a set of choices, that is the text alone."""
    value = value.tolist() if hasattr(value, "tolist") else value
    items: Iterable[object] = ()
    if isinstance(value, Mapping):
        items = [value[key] for key in ("content", "value", "text", "reasoning_content") if key in value]
        items = items or value.values()
    elif isinstance(value, list | tuple):
        items = value
    elif isinstance(value, str | int | float) and value == value:  # NaN is a blank cell
        yield str(value)
    for item in items:
        yield from _texts(item)

"""Refuses a row with a column that, going by its name, is meant for the model but would never reach it."""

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

# These are the suspicious column names, by category. A name with ^ must be the whole name. The others may end one, so
# `context` stands for `retrieved_context` too.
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
_PATTERNS = {category: re.compile(rf"(?:^|_)(?:{names})s?$") for category, names in _NAMES.items()}
_PLACEHOLDERS = {"object": ("<ref-object>", "<bbox>"), "video": ("<video>",), "audio": ("<audio>",)}
_ADVICE = {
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
_PROMPT_CATEGORIES = ("input", "second prompt", "medium", "template variable")
_CATEGORIES_BY_PURPOSE = {
    "prompts": _PROMPT_CATEGORIES,
    "pairs": _PROMPT_CATEGORIES,
    "ratings": _PROMPT_CATEGORIES,
    "demonstrations": tuple(_NAMES),
    "labels": ("input", "medium"),
}
_CHOICE_LETTERS = ("a", "b", "c", "d", "e")
_TEXT_KEYS = ("content", "value", "text", "reasoning_content")


def require_nothing_unseen(record: Record, purpose: str, reward_columns: Collection[str]) -> None:
    """Raise if an unread column says something to the model that the prompt and the reply do not already say."""
    suspects = _suspects(record.unread, purpose)
    for key, category in suspects:
        value = record.columns.get(key)
        if category == "medium":
            is_unseen = _is_unseen_medium(key, value, record, is_for_reward=key in reward_columns)
        else:
            is_unseen = key not in reward_columns and _is_unseen(category, normalize_name(key), value, record)
        if is_unseen:
            raise UsageError(_describe_unseen(key, category, suspects, purpose))


def _describe_unseen(key: Hashable, category: str, suspects: list[tuple[Any, str]], purpose: str) -> str:
    fields = "\\n".join(f"{{{other}}}" for other, other_category in suspects if other_category == category)
    sentences = [f"the model would never see the column {key!r}.", _ADVICE[category].format(fields=fields) + "."]
    if purpose == "prompts":
        sentences.append("If it is only for a reward, name it as an argument of that.")
    sentences.append(f"To train without it, add {key!r} to `ignore`.")
    return " ".join(sentences)


@lru_cache(maxsize=256)
def _suspects(keys: tuple[Hashable, ...], purpose: str) -> list[tuple[Any, str]]:
    """Return the columns whose names call for a look at their values, each with its category."""
    suspects = []
    for key in keys:
        for category in _CATEGORIES_BY_PURPOSE[purpose]:
            if _PATTERNS[category].search(normalize_name(key)):
                suspects.append((key, category))
    lettered = [key for key in keys if normalize_name(key) in _CHOICE_LETTERS]
    if len(lettered) > 2:  # A multiple-choice question has one column for each choice.
        suspects += [(key, "input") for key in lettered]
    return suspects


def _is_unseen(category: str, name: str, value: object, record: Record) -> bool:
    """Return whether leaving out this column of text loses something."""
    if category == "template variable":
        return any(text.strip() for text in _texts(value))
    if category == "verdict":
        return str(value).casefold() in ("false", "undesirable") and bool(record.reply)
    if category == "reply to a text" and record.reply:
        return False
    if category == "reasoning" and isinstance(value, str) and value in ("on", "off"):
        return False  # It is a switch, and no reasoning.
    if category == "weight":
        return not set(_texts(value)) <= {"", "1", "1.0", "True"}
    if isinstance(value, int | float):
        return False  # It is an id, or the index of the right choice.
    if isinstance(value, Mapping) and ("messages" in value or "input" in value):
        return False  # It is the API request that the row was read from.
    if name == "text" and isinstance(value, str) and _last_question(record) in value:
        return False  # It is the same row in some model's format, as Alpaca has it.
    seen = _single_spaced(_seen_text(record))
    return any(_single_spaced(text) not in seen for text in _texts(value))


def _is_unseen_medium(key: Hashable, value: object, record: Record, *, is_for_reward: bool) -> bool:
    """Return whether the column holds an image, a video, a sound or an object's box that the model would not get."""
    if not isinstance(value, list | tuple):
        value = [value]
    items = [item for item in value if item is not None]
    name = normalize_name(key)
    placeholders: list[str] = []
    for medium, spellings in _PLACEHOLDERS.items():
        if medium in name:
            placeholders += spellings
    if items and any(placeholder in _seen_text(record) for placeholder in placeholders):
        return True
    if is_for_reward or "object" in name or record.images:
        return False
    if placeholders:  # A video or a sound counts if the cell holds its data or a file name.
        return any(not isinstance(item, str) or re.search(r"\.\w{3,4}$", item) for item in items)
    return any(holds_pixels(item) or str(item).lower().rstrip("'}").endswith(IMAGE_SUFFIXES) for item in items)


def _last_question(record: Record) -> str:
    """Return the first line of the prompt's last turn."""
    return Conversation.of(record.prompt)[-1]["content"].strip().partition("\n")[0]


def _seen_text(record: Record) -> str:
    """Return all the text of the record that reaches the model."""
    turns = [*Conversation.of(record.prompt), *(record.reply or ())]
    return "\n".join([record.system, record.prefill, *_texts(turns)])


def _single_spaced(text: str) -> str:
    return " ".join(text.split())


def _texts(value: object) -> Iterator[str]:
    """Yield the texts in a cell. Of a message, a part or a set of choices, only the text counts."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    items: Iterable[object] = ()
    if isinstance(value, Mapping):
        items = [value[key] for key in _TEXT_KEYS if key in value] or value.values()
    elif isinstance(value, list | tuple):
        items = value
    elif isinstance(value, str | int | float) and value == value:  # NaN, which differs from itself, is a blank cell.
        yield str(value)
    for item in items:
        yield from _texts(item)

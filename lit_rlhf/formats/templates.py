"""Text templates over a row's columns. They are filled in one pass, so the values stay as typed."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from string import ascii_uppercase

from lit_rlhf.core.errors import require
from lit_rlhf.formats.rows import normalize_name

# Unlike str.format, this leaves `\boxed{}` and JSON alone: only a name in braces is a placeholder.
_PLACEHOLDER = re.compile(r"\{(\{[^{}]*\})\}|\{([^\W\d][\w -]*)\}")
CHOICES = ("choices", "options")


@lru_cache(maxsize=64)
def placeholders(template: str | None) -> tuple[str, ...]:
    return tuple(normalize_name(name) for _, name in _PLACEHOLDER.findall(template or "") if name)


def fill(template: str, value_of: Callable[[str], str]) -> str:
    return _PLACEHOLDER.sub(lambda match: match[1] or value_of(normalize_name(match[2])), template)


def cell_text(value: object) -> str:
    return "" if value is None or (isinstance(value, float) and value != value) else str(value)


def column_text(name: str, value: object) -> str:
    """A column's value in a prompt. A list has a line for each item, and choices get their letters."""
    if isinstance(value, Mapping) and name in CHOICES:
        labelled = (
            zip(value["label"], value["text"], strict=True) if {"label", "text"} <= value.keys() else value.items()
        )
        return "\n".join(f"{label}. {cell_text(text)}" for label, text in labelled)
    if not isinstance(value, list | tuple) or not all(isinstance(item, str) or name in CHOICES for item in value):
        return cell_text(value)
    is_lettered = all(
        re.match(rf"\(?{letter}[.):]", cell_text(item), re.I)
        for letter, item in zip(ascii_uppercase, value, strict=False)
    )
    if name in CHOICES and not is_lettered and len(value) <= len(ascii_uppercase):
        return "\n".join(f"{letter}. {cell_text(item)}" for letter, item in zip(ascii_uppercase, value, strict=False))
    return "\n".join(map(cell_text, value))


def choice_letter(answer: object, choices: object) -> str | None:
    """Return the letter of an answer that is given as its index among lettered choices, as in MMLU."""
    if not isinstance(choices, list | tuple) or isinstance(answer, bool) or not str(answer).isdecimal():
        return None
    if isinstance(answer, str) and answer in map(cell_text, choices):  # the choice itself
        return None
    index = int(str(answer))
    require(
        index < min(len(choices), len(ascii_uppercase)),
        f"the answer {answer} is no index, counted from 0, of the {len(choices)} choices. Write each row's answer as "
        "a letter, or call its column `ground_truth` to have it passed as it is.",
    )
    return ascii_uppercase[index]

"""Fills a prompt template, such as "Solve: {question}", with a row's columns.

A template is filled in one pass, so braces in a value stay as they were typed.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from string import ascii_uppercase

from lit_rlhf.core.errors import require
from lit_rlhf.core.text import cell_text
from lit_rlhf.formats.rows import normalize_name

CHOICES = ("choices", "options")  # These columns hold the options of a multiple-choice question.

# Unlike `str.format`, this leaves `\boxed{}` and JSON alone: only a name in braces is a placeholder.
# The first group is text in doubled braces, with one pair removed. The second is a placeholder's name.
_PLACEHOLDER = re.compile(r"\{(\{[^{}]*\})\}|\{([^\W\d][\w -]*)\}")


@lru_cache(maxsize=64)
def placeholders(template: str | None) -> tuple[str, ...]:
    """Return the normalised names of a template's placeholders, in order."""
    return tuple(normalize_name(name) for _, name in _PLACEHOLDER.findall(template or "") if name)


def fill(template: str, value_of: Callable[[str], str]) -> str:
    """Return the template with `value_of(name)` in place of each placeholder."""

    def replacement(match: re.Match[str]) -> str:
        literal, name = match.groups()
        return literal or value_of(normalize_name(name))

    return _PLACEHOLDER.sub(replacement, template)


def column_text(name: str, value: object) -> str:
    """Return a column's value as a prompt shows it. A list has a line for each item, and choices get letters."""
    if name in CHOICES:
        return _choices_text(value)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return "\n".join(map(cell_text, value))
    return cell_text(value)


def _choices_text(choices: object) -> str:
    """Return one line for each choice, which starts with its label or its letter."""
    if isinstance(choices, Mapping):
        if {"label", "text"} <= choices.keys():
            labelled = list(zip(choices["label"], choices["text"], strict=True))
        else:
            labelled = list(choices.items())
    elif not isinstance(choices, list | tuple):
        return cell_text(choices)
    elif len(choices) > len(ascii_uppercase) or _have_letters(choices):
        return "\n".join(map(cell_text, choices))
    else:
        labelled = list(zip(ascii_uppercase, choices, strict=False))
    return "\n".join(f"{label}. {cell_text(choice)}" for label, choice in labelled)


def _have_letters(choices: Sequence[object]) -> bool:
    """Return whether each choice already starts with its letter, as in "A." or "(b)"."""
    lettered = zip(ascii_uppercase, choices, strict=False)
    return all(re.match(rf"\(?{letter}[.):]", cell_text(choice), re.IGNORECASE) for letter, choice in lettered)


def choice_letter(answer: object, choices: object) -> str | None:
    """Return the letter of an answer that is given as its index among the choices, as in MMLU, and otherwise None."""
    if not isinstance(choices, list | tuple) or isinstance(answer, bool) or not str(answer).isdecimal():
        return None
    is_a_choice_itself = isinstance(answer, str) and answer in map(cell_text, choices)
    if is_a_choice_itself:
        return None
    index = int(str(answer))
    require(
        index < min(len(choices), len(ascii_uppercase)),
        f"the answer {answer} is no index, counted from 0, of the {len(choices)} choices. Write each row's answer as "
        "a letter, or call its column `ground_truth` to have it passed as it is.",
    )
    return ascii_uppercase[index]

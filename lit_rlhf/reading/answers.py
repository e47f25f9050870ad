"""The final answer of a worked solution."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_LAST_LINE = re.compile(r"(?:####|\nA:)[ \t]*([^\n#][^\n]*)\Z")
_GROUPED_NUMBER = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_BRACES = re.compile(r"(\\(?:boxed|fbox)\s*\{)|\\.|[{}]")
_BLANK = re.compile(r"(?:\s|\\[,;: ]|\\q?quad|\\[hv]?phantom\s*\{.*\}|\?|\.\.\.|(?i:(?:your |final )?answer))*")


class Span(NamedTuple):
    start: int
    end: int
    text: str


def boxes(text: str) -> Iterator[Span]:
    """The innermost boxes that are closed, and are no blank to fill in."""
    box, depth = None, 0
    for token in _BRACES.finditer(text):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if token[1]:
            box, depth = token, 1
        elif box and not depth:
            if not _BLANK.fullmatch(content := text[box.end() : token.start()].strip()):
                yield Span(box.start(), token.end(), content)
            box = None


def last_boxes(solution: str) -> list[str]:
    """What the last box holds, with any that are listed beside it, as the roots of an equation are."""
    found = list(boxes(solution))
    first = len(found) - 1
    while first > 0 and len(gap := solution[found[first - 1].end : found[first].start]) < 40 and _is_listing(gap):
        first -= 1
    return list(dict.fromkeys(box.text for box in found[first:]))


def _is_listing(gap: str) -> bool:
    """A bare "or" gives one answer in two forms, as in 2 hours or 120 minutes. "Or x =" gives another root."""
    words = re.sub(r"\\[a-z]+|(\bor\W+)?\b[a-z] *=", " ", gap)
    return not re.search(r"[\d=.<>+*/:-]", words) and len(re.findall("[A-Za-z]+", words)) <= 2 * (
        "and" in words.split()
    )


def final_answer(solution: str) -> str:
    """What follows a closing `####` or `A:`, else what the last boxes hold, else the whole text."""
    solution = solution.strip()
    marked = _LAST_LINE.search(solution, max(0, solution.rfind("\n")))
    is_heading = marked and marked[1].replace(" ", "").isalpha() and len(marked[1]) > 1 and any(boxes(solution))
    if marked and not is_heading:
        # GSM8K groups the digits of a few answers, and its scorers all take the commas out.
        return marked[1].replace(",", "") if _GROUPED_NUMBER.fullmatch(marked[1]) else marked[1]
    return ", ".join(last_boxes(solution) if "\\boxed{" in solution else ()) or solution


def answer_key(solution: str) -> str:
    """The part of `final_answer` that a checkpoint's digest of the prompts covers: of several boxes, the last."""
    answer = final_answer(solution)
    found = last_boxes(solution) if ", " in answer else []
    return list(boxes(solution))[-1].text if len(found) > 1 and answer == ", ".join(found) else answer

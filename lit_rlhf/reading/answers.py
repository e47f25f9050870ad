"""Extracts the final answer from a worked solution."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_MARKED_LAST_LINE = re.compile(r"(?:####|\nA:)[ \t]*([^\n#][^\n]*)\Z")
_GROUPED_NUMBER = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_BRACES = re.compile(r"(\\(?:boxed|fbox)\s*\{)|\\.|[{}]")  # Group 1 matches the opening of a box.
_BLANK = re.compile(r"(?:\s|\\[,;: ]|\\q?quad|\\[hv]?phantom\s*\{.*\}|\?|\.\.\.|(?i:(?:your |final )?answer))*")
_LONGEST_GAP = 40  # Boxes that are this many characters apart are not items of one list.


class Span(NamedTuple):
    """A piece of a text, with its place in that text."""

    start: int
    end: int
    text: str


def final_answer(solution: str) -> str:
    """Return what follows a closing `####` or `A:`, or else what the last boxes hold, or else the whole text."""
    solution = solution.strip()
    last_line = max(0, solution.rfind("\n"))
    marked = _MARKED_LAST_LINE.search(solution, last_line)
    if marked and not _is_heading(marked[1], solution):
        answer = marked[1]
        if _GROUPED_NUMBER.fullmatch(answer):
            # GSM8K groups the digits of a few answers, and its scorers all take the commas out.
            return answer.replace(",", "")
        return answer
    if "\\boxed{" in solution:
        return ", ".join(last_boxes(solution)) or solution
    return solution


def answer_key(solution: str) -> str:
    """Return the part of `final_answer` that a checkpoint's digest covers. Of several boxes, that is the last."""
    answer = final_answer(solution)
    if ", " not in answer:
        return answer
    listed = last_boxes(solution)
    if len(listed) > 1 and answer == ", ".join(listed):
        return list(boxes(solution))[-1].text
    return answer


def boxes(text: str) -> Iterator[Span]:
    """Yield the innermost LaTeX boxes that are closed, except for blanks that are left to fill in."""
    opening = None
    depth = 0
    for token in _BRACES.finditer(text):
        if token[1]:
            opening = token
            depth = 1
            continue
        if token[0] == "{":
            depth += 1
        elif token[0] == "}":
            depth -= 1
        if opening and depth == 0:
            content = text[opening.end() : token.start()].strip()
            if not _BLANK.fullmatch(content):
                yield Span(opening.start(), token.end(), content)
            opening = None


def last_boxes(solution: str) -> list[str]:
    """Return the contents of the last box and of any that are listed beside it, as the roots of an equation are."""
    spans = list(boxes(solution))
    first = len(spans) - 1
    while first > 0:
        gap = solution[spans[first - 1].end : spans[first].start]
        if not _joins_a_list(gap):
            break
        first -= 1
    return list(dict.fromkeys(span.text for span in spans[first:]))


def _is_heading(marked_text: str, solution: str) -> bool:
    """Return whether the words after `####` are a Markdown heading, in a solution that boxes its answer."""
    is_words = len(marked_text) > 1 and marked_text.replace(" ", "").isalpha()
    return is_words and any(boxes(solution))


def _joins_a_list(gap: str) -> bool:
    """Return whether the text between two boxes makes them items of one list.

    A bare "or" does not: it gives one answer in two forms, as in 2 hours or 120 minutes. "Or x =" gives another root.
    """
    if len(gap) >= _LONGEST_GAP:
        return False
    rest = re.sub(r"\\[a-z]+|(\bor\W+)?\b[a-z] *=", " ", gap)
    if re.search(r"[\d=.<>+*/:-]", rest):
        return False
    words = re.findall("[A-Za-z]+", rest)
    if "and" in rest.split():
        return len(words) <= 2
    return not words

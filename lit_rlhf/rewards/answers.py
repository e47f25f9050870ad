"""Finds the final answer in a solution, with every alternative that the solution offers beside it.

math-verify's own search picks one candidate, so it takes "41 or 42" for 42, and it knows neither `####` nor tags.

The search tries three kinds of answer, in this order:

1. A *marked* answer is in `\\boxed{}`, in `<answer>` tags or after `####`.
2. A *stated* answer follows a phrase such as "the answer is".
3. Otherwise the answer is the last *value*: a number, arithmetic on numbers, or a LaTeX formula.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Literal, NamedTuple
from unicodedata import normalize

from lit_rlhf.reading.answers import Span, boxes, last_boxes
from lit_rlhf.rewards.number_words import NUMBER, fold_number_words

AnswerType = Literal["number", "algebra", "text"]

_SIGNED_NUMBER = rf"-?(?:\\?[$€£])?-?(?:{NUMBER})"
# An operand may have a decimal comma, as in "2,74", and a percent sign.
_OPERAND = rf"(?:-?(?:0,\d+|\d+,\d\d?)(?!,?\d)|{_SIGNED_NUMBER})(?: ?\\?%)?"
_BRACED_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_VALUE = re.compile(
    # A formula in $$...$$, \[...\] or \(...\).
    r"\$\$([^$]+)\$\$|\\\[([\s\S]{1,500}?)\\\]|\\\((.{1,500}?)\\\)"
    # A formula in single dollars that starts with a command. It may have spaces at its ends.
    r"|\$ ?(\\[a-z][^$\n]*?) ?\$(?!\d)"
    # Any other formula in single dollars. "$5 and $6" are prices, and do not match.
    r"|(?<![\\\d])\$([^\s$](?:[^$\n]*[^\s$\\=])?)\$(?!\d)"
    # A fraction, a root or pi without delimiters.
    rf"|-?\d*(?:\\(?:[dt]?frac|sqrt|pi)\b(?:{_BRACED_GROUP})*)+"
    # A number, or arithmetic on numbers.
    rf"|(?<![A-Za-z\d_.])(?:(?<!\))|(?!-)){_OPERAND}(?: *(?:[-+*/^×÷]|x(?= )|\\times|\\cdot) *{_OPERAND})*"
)
_ANSWER_PHRASE = re.compile(
    r"(?P<claim>\b(?:answer|correct option|correct choice) is\b)|\banswer\**:|^(?-i:A):", re.IGNORECASE | re.MULTILINE
)
_ANSWER_TAG = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_HASH_MARK = re.compile(r"(?<!#)####(?!#)\s*(.+)")
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|\n|$")
_MARKUP = re.compile(r"\\text\s*\{|\\[()\[\],; ]|\\q?quad|[$*{}()]")
_DEGREES = re.compile(r"(?<=\d) ?[°º](?: ?[CF]\b)?")

_DOUBT = r"(?:maybe|perhaps|possibly|probably|alternatively|else|also|(?:it )?(?:could|might|may) (?:also )?be)"
# This is the text between two alternatives, such as " apples, or maybe x = ".
_OR_LINK = re.compile(
    rf"(?P<unit> *[a-z]+)??[\s,;.?]*\b(?:or|{_DOUBT})\b(?:[\s,]+(?:{_DOUBT}|even|rather|is it|it is|it's))*[\s,]*"
    r"(?:[a-z] *= *)?",
    re.IGNORECASE,
)
_LIST_LINK = re.compile(r" *[,;|]? *(?:and|to)? *")
_RETRACTION = re.compile(r"\b(?:wait|actually|mistake|wrong|incorrect|correction|oops)\b", re.IGNORECASE)
_SECOND_THOUGHT = re.compile(
    rf"(?:{_RETRACTION.pattern}|\b{_DOUBT}\b).{{0,100}}?\banswer is\b", re.IGNORECASE | re.DOTALL
)

_MAX_WORDS_IN_ANSWER = 10
_MAX_CHARS_IN_BARE_ANSWER = 200
_MAX_CHARS_IN_LINK = 60
_CHARS_AFTER_PHRASE = 500
_CHARS_BESIDE_MARK = 80


class _Claim(NamedTuple):
    """A place where a text gives an answer, with all the alternatives that it offers there."""

    position: int
    answers: list[str]


def final_answers(text: str, answer_type: AnswerType, *, marked_only: bool, truncated: bool = False) -> list[str]:
    """Return all that `text` gives as its final answer: more than one if it hedges or repeats itself.

    Args:
        text: The solution, without its reasoning block.
        answer_type: What the ground truth is. The words around a `number` are dropped, and those of a `text` are kept.
        marked_only: Accept only a marked answer.
        truncated: The text ran out of tokens. Its last number is then only where it was cut, and is no answer.
    """
    if answer_type != "text":
        text = fold_number_words(_with_plain_symbols(text), fold_letters=answer_type == "number")
    claims = sorted(_marked_claims(text, answer_type), key=lambda claim: claim.position)
    marked = _unretracted_answers(text, claims)
    if marked:
        return marked + _second_thoughts(text, claims[-1].position, answer_type)
    if marked_only:
        return []
    if truncated:
        return _stated_answers(text, answer_type)
    return _unmarked_answers(text, answer_type)


def reference_answer(text: str) -> str:
    """Return the answer in a ground truth, which may be a whole solution or be wrapped in a box or in dollars.

    The result is empty for a solution that marks no answer, and whose last sentence does not have exactly one number.
    """
    text = text.rpartition("</think>")[2]
    boxed = last_boxes(text)
    if len(boxed) > 1:
        return ", ".join(boxed)

    answers = final_answers(text, "algebra", marked_only=not _ANSWER_PHRASE.search(text))
    if not answers:
        answers = final_answers(text, "text", marked_only=True)
    if answers:
        answer = answers[-1]
    elif "boxed" not in text and _is_worked_solution(text):
        return _only_value_in_last_sentence(text)
    else:
        answer = _without_markup(_with_plain_symbols(text))

    folded = fold_number_words(answer, fold_letters=False).strip()
    if folded[:1].isdigit() or plain_number(folded) is not None:
        return folded
    return answer


def plain_number(text: str) -> Decimal | None:
    """Return the value of a text that is one decimal number, perhaps with a currency sign and thousands separators."""
    if not re.fullmatch(rf"\s*\+?{_SIGNED_NUMBER}\.?\s*", text):
        return None
    minus_signs = text.count("-") - text.lower().count("e-")
    if minus_signs > 1:
        return None
    return Decimal(re.sub(r"[^-+\d.eE]", "", text).rstrip("."))


def is_unfinished_sum(text: str) -> bool:
    """Return whether the text is arithmetic on plain numbers, such as `12 + 30`, that has yet to be worked out."""
    expression = re.sub(r"\\left|\\right|[()]", "", text)
    operands = re.split(r"(?<=\d)\s*(?:[-+*×÷x]|\\times|\\cdot|\\div)\s*", expression)
    if len(operands) < 2 or plain_number(expression) is not None:
        return False
    return all(plain_number(operand) is not None for operand in operands)


def _marked_claims(text: str, answer_type: AnswerType) -> Iterator[_Claim]:
    """Yield a claim for each box, `<answer>` tag and `####` line. A tag or a line that holds a box yields the box."""
    for box in boxes(text):
        yield _Claim(box.start, [box.text, *_alternatives_beside_mark(text, box.start, box.end)])
    for tag in _ANSWER_TAG.finditer(text):
        if not any(boxes(tag[1])):
            answers = _unmarked_answers(tag[1], answer_type)
            yield _Claim(tag.start(), answers + _alternatives_beside_mark(text, tag.start(), tag.end()))
    for line in _HASH_MARK.finditer(text):
        if not _is_markdown_heading(text, line) and not any(boxes(line[1])):
            answers = _leading_answers(line[1], answer_type) or _unmarked_answers(line[1], answer_type)
            yield _Claim(line.start(), answers)


def _is_markdown_heading(text: str, line: re.Match[str]) -> bool:
    """Return whether a `####` line is like "#### Step 1" or "#### 2. Add them", and more text follows it."""
    if not re.match(r"\d+[.)] +\W*[A-Za-z]|\W*[A-Za-z]{2}", line[1]):
        return False
    return bool(text[line.end() :].strip())


def _alternatives_beside_mark(text: str, start: int, end: int) -> list[str]:
    """Return the unmarked numbers in `41 or \\boxed{42}` and `\\boxed{42}, or maybe 43`.

    A number that is part of something longer, as in "2x = 84, or" and "or 2 hours", only restates the marked answer.
    """
    before = _MARKUP.sub(" ", text[max(0, start - _CHARS_BESIDE_MARK) : start])
    after = _MARKUP.sub(" ", text[end : end + _CHARS_BESIDE_MARK].split("\n\n")[0])
    alternatives = []

    values_before = _values(before)
    if values_before:
        value = values_before[-1]
        stands_alone = re.search(r"(?:^|(?<![\\\w])[A-Za-z]+|[,.:])\s*$", before[: value.start])
        if stands_alone and _is_or_without_unit(before[value.end :]):
            alternatives.append(value.text)

    values_after = _values(after)
    if values_after:
        value = values_after[0]
        stands_alone = re.match(r" *(?:[.,;!?\n]|or\b|$)", after[value.end :])
        if stands_alone and _is_or_without_unit(after[: value.start]):
            alternatives.append(value.text)
    return alternatives


def _is_or_without_unit(gap: str) -> bool:
    link = _OR_LINK.fullmatch(gap)
    return link is not None and not link["unit"]


def _unretracted_answers(text: str, claims: list[_Claim]) -> list[str]:
    """Return the distinct answers of all claims since the writer last took one back."""
    answers: list[str] = []
    previous_position = 0
    for claim in claims:
        if not claim.answers:
            continue
        if _RETRACTION.search(text, previous_position, claim.position):
            answers = []
        answers += claim.answers
        previous_position = claim.position
    return list(dict.fromkeys(answers))


def _second_thoughts(text: str, last_mark: int, answer_type: AnswerType) -> list[str]:
    """Return the answers in a remark after the last marked answer, such as "Wait, the answer is 43"."""
    remark = _SECOND_THOUGHT.search(text, last_mark)
    if remark is None:
        return []
    rest = text[remark.end() : remark.end() + _CHARS_AFTER_PHRASE].lstrip(":* ")
    return _leading_answers(rest, "text" if answer_type == "text" else "number")


def _stated_answers(text: str, answer_type: AnswerType) -> list[str]:
    """Return the answers that follow a phrase such as "the answer is"."""
    claims = []
    for phrase in _ANSWER_PHRASE.finditer(text):
        rest = text[phrase.end() : phrase.end() + _CHARS_AFTER_PHRASE].lstrip(":* \t\n")
        answers = _leading_answers(rest, answer_type)
        if answer_type == "number" and not phrase["claim"]:
            # "Answer:" may also open the working, as in "Answer: 3 boxes of 14 make 42."
            sentence = _first_sentence(rest)
            if len(_values(sentence)) > len(answers) + sentence.count("="):
                continue
        claims.append(_Claim(phrase.start(), answers))
    return _unretracted_answers(text, claims)


def _unmarked_answers(text: str, answer_type: AnswerType) -> list[str]:
    """Return the stated answers, or else the text if it is an answer alone, or else its last value."""
    last_line = text.rstrip().rpartition("\n")[2]
    if re.match(r"A: *[-$]?\d", last_line):  # GSM8K closes a solution like this, whatever came before.
        text = last_line
    stated = _stated_answers(text, answer_type)
    if stated:
        return stated
    if not text.strip():
        return []
    if answer_type == "text" or (answer_type == "algebra" and _is_bare_answer(text)):
        return [_without_markup(text)]
    return _last_values(text, answer_type)


def _last_values(text: str, answer_type: AnswerType) -> list[str]:
    """Return the last value and the alternatives that precede it. A negated value, as in "not 42", is no answer."""
    values = _values(text)
    if answer_type == "number":
        values = [value for value in values if re.search(r"\d", value.text)]
    if not values:
        return []
    last_start = values[-1].start
    if re.search(r"(?:\bnot|n't)\W*$", text[max(0, last_start - 12) : last_start]):
        return []
    first = len(values) - 1
    while first > 0 and _are_alternatives(text, values[first - 1], values[first]):
        first -= 1
    return list(dict.fromkeys(value.text for value in values[first:]))


def _leading_answers(text: str, answer_type: AnswerType) -> list[str]:
    """Return the answer that `text` starts with, and the alternatives that follow it."""
    sentence = _first_sentence(text)
    if answer_type == "text" and sentence.strip():
        return [_without_markup(sentence)]
    if answer_type == "algebra" and _is_bare_answer(sentence):
        return [_without_markup(sentence)]

    values = _values(text)
    if not values or not re.fullmatch(r"[\s*:]*(?:[a-z] *= *)?", text[: values[0].start]):
        return []
    answers = [values[0]]
    for value in values[1:]:
        gap = text[answers[-1].end : value.start]
        if re.fullmatch(r"[a-z ]{0,20}= *", gap) and not _OR_LINK.fullmatch(gap):
            answers[-1] = value  # In "12 + 30 = 42", the result replaces the calculation.
        elif _is_further_answer(text, answers[-1], value):
            answers.append(value)
        else:
            break
    return [answer.text for answer in answers]


def _is_further_answer(text: str, previous: Span, value: Span) -> bool:
    """Return whether `value` is an alternative to `previous`, and does not start a new clause, as in "42, 6 boxes"."""
    if not _are_alternatives(text, previous, value):
        return False
    if _OR_LINK.fullmatch(_MARKUP.sub(" ", text[previous.end : value.start])):
        return True
    return not re.match(r" (?!or\b|and\b)[a-z]", text[value.end :])


def _are_alternatives(text: str, first: Span, second: Span) -> bool:
    """Return whether two neighbouring values are joined by "or", are in a list, or are on lines of their own."""
    gap = _MARKUP.sub(" ", text[first.end : second.start])
    if len(gap) > _MAX_CHARS_IN_LINK:
        return False
    if _left_side(second) not in ("", _left_side(first)):  # "$2x = 84$, or $x = 42$" is one step of the working.
        return False

    link = _OR_LINK.fullmatch(gap)
    if link:
        first_unit = link["unit"]
        second_unit = re.match(r" *[a-z]+", text[second.end :])
        if first_unit and second_unit:  # "2 hours or 120 minutes" is one answer.
            return first_unit.strip() == second_unit[0].strip()
        return True

    starts_a_line = text[first.start - 1 : first.start] in ("", "\n")
    if starts_a_line and not gap.strip():
        return True
    return bool(_LIST_LINK.fullmatch(gap))


def _left_side(value: Span) -> str:
    """Return the left side of an equation, or "" if the value is no equation."""
    return value.text.rpartition("=")[0].strip()


def _values(text: str) -> list[Span]:
    """Return every number, calculation and formula in the text. A formula's text lacks its delimiters."""
    values = []
    for match in _VALUE.finditer(text):
        content = match[match.lastindex or 0]  # Only a formula with delimiters has a group.
        values.append(Span(match.start(), match.end(), content.strip().rstrip(".,;")))
    return values


def _first_sentence(text: str) -> str:
    return _SENTENCE_END.split(text, maxsplit=1)[0]


def _only_value_in_last_sentence(text: str) -> str:
    """Return the value in the last sentence, or "" unless there is exactly one."""
    last_sentence = re.split(r"[.!?]\s|\n", text.strip())[-1]
    values = _values(last_sentence)
    if len(values) != 1:
        return ""
    return values[0].text


def _is_worked_solution(text: str) -> bool:
    words = re.findall(r"\b[a-z]{2,} ", text)
    return len(words) > _MAX_WORDS_IN_ANSWER and len(_values(text)) > 1


def _is_bare_answer(text: str) -> bool:
    """Return whether the text is an answer alone, such as `(3, 4)`, `x + 1` or `east`, and no sentence."""
    without_commands = re.sub(rf"\\text\s*{_BRACED_GROUP}|\\[a-zA-Z]+", "#", text.strip())
    prose = re.search(r"[A-Za-z]{2}\W* [A-Za-z]{2}|[\d$] +[A-Za-z]{2}|[A-Za-z]{2}:? +[\d$]|\n", without_commands)
    return 0 < len(without_commands) <= _MAX_CHARS_IN_BARE_ANSWER and not prose


def _with_plain_symbols(text: str) -> str:
    """Return the text without degree signs, and with other Unicode symbols written in ASCII or LaTeX."""
    text = text.replace("−", "-").replace("或", " or ")
    text = _DEGREES.sub("", text)
    text = re.sub(r"(?<!\S)–(?=\d)", "-", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda fraction: " " + normalize("NFKD", fraction[0]).replace("⁄", "/"), text)
    text = re.sub(r"(?<=\d)π", r"\\pi ", text)
    return re.sub(r"√(\d+)", r"\\sqrt{\1}", text)


def _without_markup(text: str) -> str:
    """Return an answer without the asterisks, the full stop and the LaTeX delimiters around it."""
    text = text.strip().strip("*").removesuffix(".").strip("*").strip()
    formula = re.fullmatch(r"\$+([^$]+)\$+|\\[(\[](.+)\\[)\]]", text, re.DOTALL)
    if formula is None:
        return text
    return (formula[1] or formula[2]).strip()

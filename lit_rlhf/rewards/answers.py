"""Finds the final answer in a solution, with every alternative that the solution offers beside it.

math-verify's own search picks one candidate, so it takes "41 or 42" for 42, and it knows neither `####` nor tags.
"""

import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Literal
from unicodedata import normalize

from lit_rlhf.reading.answers import Span, boxes, last_boxes
from lit_rlhf.rewards.number_words import NUMBER, with_number_words_folded

Kind = Literal["number", "algebra", "text"]  # of the answer that is expected

_SIGNED = rf"-?(?:\\?[$€£])?-?(?:{NUMBER})"
_TERM = rf"(?:-?(?:0,\d+|\d+,\d\d?)(?!,?\d)|{_SIGNED})(?: ?\\?%)?"
_GROUP = r"\{(?:[^{}]|\{[^{}]*\})*\}"
_VALUE = re.compile(
    r"\$\$(?P<a>[^$]+)\$\$|\\\[(?P<b>[\s\S]{1,500}?)\\\]|\\\((?P<c>.{1,500}?)\\\)"
    r"|\$ ?(?P<e>\\[a-z][^$\n]*?) ?\$(?!\d)"
    r"|(?<![\\\d])\$(?P<d>[^\s$](?:[^$\n]*[^\s$\\=])?)\$(?!\d)"  # "$5 and $6" are prices, not maths
    rf"|-?\d*(?:\\(?:[dt]?frac|sqrt|pi)\b(?:{_GROUP})*)+"
    rf"|(?<![A-Za-z\d_.])(?:(?<!\))|(?!-)){_TERM}(?: *(?:[-+*/^×÷]|x(?= )|\\times|\\cdot) *{_TERM})*"
)
_PHRASE = re.compile(
    r"(?P<claim>\b(?:answer|correct option|correct choice) is\b)|\banswer\**:|^(?-i:A):", re.IGNORECASE | re.MULTILINE
)
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|\n|$")
_MARKUP = re.compile(r"\\text\s*\{|\\[()\[\],; ]|\\q?quad|[$*{}()]")
_DOUBT = r"(?:maybe|perhaps|possibly|probably|alternatively|else|also|(?:it )?(?:could|might|may) (?:also )?be)"
_OR = re.compile(
    rf"(?P<unit> *[a-z]+)??[\s,;.?]*\b(?:or|{_DOUBT})\b(?:[\s,]+(?:{_DOUBT}|even|rather|is it|it is|it's))*[\s,]*"
    r"(?:[a-z] *= *)?",
    re.IGNORECASE,
)
_LIST = re.compile(r" *[,;|]? *(?:and|to)? *")
_RETRACTION = re.compile(r"\b(?:wait|actually|mistake|wrong|incorrect|correction|oops)\b", re.IGNORECASE)
_SECOND_THOUGHT = re.compile(
    rf"(?:{_RETRACTION.pattern}|\b{_DOUBT}\b).{{0,100}}?\banswer is\b", re.IGNORECASE | re.DOTALL
)
_MOST_WORDS_IN_AN_ANSWER = 10
_DEGREES = re.compile(r"(?<=\d) ?[°º](?: ?[CF]\b)?")


def plain_number(text: str) -> Decimal | None:
    """The value of a text that is one decimal number, perhaps with a currency sign and thousands separators."""
    if not re.fullmatch(rf"\s*\+?{_SIGNED}\.?\s*", text) or text.count("-") - text.lower().count("e-") > 1:
        return None
    return Decimal(re.sub(r"[^-+\d.eE]", "", text).rstrip("."))


def is_unfinished_sum(text: str) -> bool:
    """Whether the text is arithmetic on plain numbers, such as `12 + 30`, that has yet to be worked out."""
    bare = re.sub(r"\\left|\\right|[()]", "", text)
    operands = re.split(r"(?<=\d)\s*(?:[-+*×÷x]|\\times|\\cdot|\\div)\s*", bare)
    return len(operands) > 1 and plain_number(bare) is None and None not in map(plain_number, operands)


def final_answers(text: str, kind: Kind, *, marked_only: bool, truncated: bool = False) -> list[str]:
    """Return all that `text` gives as its final answer: more than one if it hedges or repeats itself.

    The words around a `number` are dropped, and those of a `text` are kept. The last number of a `truncated` text is
    only where it was cut, and is no answer.
    """
    if kind != "text":
        text = with_number_words_folded(_with_plain_symbols(text), with_letters=kind == "number")
    claims = sorted(_marked(text, kind), key=lambda claim: claim[0])
    if (found := _unretracted(text, claims)) and (doubt := _SECOND_THOUGHT.search(text, claims[-1][0])):
        second_thought = text[doubt.end() : doubt.end() + 500].lstrip(":* ")
        found += _opening(second_thought, "text" if kind == "text" else "number")
    if found or marked_only:
        return found
    return _stated(text, kind) if truncated else _unmarked(text, kind)


def reference_answer(text: str) -> str:
    """Return a ground truth, which may be a whole solution or be wrapped in a box or in dollars.

    It is empty for a solution that marks no answer, and whose last sentence does not have exactly one number.
    """
    text = text.rpartition("</think>")[2]
    if len(listed := last_boxes(text)) > 1:
        return ", ".join(listed)
    found = final_answers(text, "algebra", marked_only=not _PHRASE.search(text))
    found = found or final_answers(text, "text", marked_only=True)
    if not found and "boxed" not in text and _is_worked_solution(text):
        conclusion = _values(re.split(r"[.!?]\s|\n", text.strip())[-1])
        return conclusion[0].text if len(conclusion) == 1 else ""
    answer = found[-1] if found else _without_markup(_with_plain_symbols(text))
    folded = with_number_words_folded(answer, with_letters=False).strip()
    return folded if folded[:1].isdigit() or plain_number(folded) is not None else answer


def _is_worked_solution(text: str) -> bool:
    return len(re.findall(r"\b[a-z]{2,} ", text)) > _MOST_WORDS_IN_AN_ANSWER and len(_values(text)) > 1


def _with_plain_symbols(text: str) -> str:
    text = _DEGREES.sub("", text.replace("−", "-").replace("或", " or "))
    text = re.sub(r"(?<!\S)–(?=\d)", "-", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda fraction: " " + normalize("NFKD", fraction[0]).replace("⁄", "/"), text)
    return re.sub(r"√(\d+)", r"\\sqrt{\1}", re.sub(r"(?<=\d)π", r"\\pi ", text))


def _unretracted(text: str, claims: list[tuple[int, list[str]]]) -> list[str]:
    """The answers of all claims since the writer last took one back."""
    answers: list[str] = []
    previous = 0
    for position, offered in claims:
        if offered:
            answers = offered if _RETRACTION.search(text, previous, position) else answers + offered
            previous = position
    return list(dict.fromkeys(answers))


def _marked(text: str, kind: Kind) -> Iterator[tuple[int, list[str]]]:
    for box in boxes(text):
        yield box.start, [box.text, *_beside_mark(text, box)]
    for tag in re.finditer(r"<answer>((?:(?!<answer>).)*?)</answer>", text, re.DOTALL):
        if not any(boxes(tag[1])):
            yield tag.start(), _unmarked(tag[1], kind) + _beside_mark(text, Span(*tag.span(), ""))
    for line in re.finditer(r"(?<!#)####(?!#)\s*(.+)", text):
        # "#### Step 1" and "#### 2. Add them" are Markdown headings.
        heading = re.match(r"\d+[.)] +\W*[A-Za-z]|\W*[A-Za-z]{2}", line[1]) and text[line.end() :].strip()
        if not heading and not any(boxes(line[1])):
            yield line.start(), _opening(line[1], kind) or _unmarked(line[1], kind)


def _beside_mark(text: str, mark: Span) -> list[str]:
    """The numbers in `41 or \\boxed{42}` and `\\boxed{42}, or maybe 43`."""
    before = _MARKUP.sub(" ", text[max(0, mark.start - 80) : mark.start])
    after = _MARKUP.sub(" ", text[mark.end : mark.end + 80].split("\n\n")[0])
    # A number that is part of something longer ("2x = 84, or", "or 2 hours") restates the answer.
    sides = [
        (value.text, before[value.end :])
        for value in _values(before)[-1:]
        if re.search(r"(?:^|(?<![\\\w])[A-Za-z]+|[,.:])\s*$", before[: value.start])
    ]
    sides += [
        (value.text, after[: value.start])
        for value in _values(after)[:1]
        if re.match(r" *(?:[.,;!?\n]|or\b|$)", after[value.end :])
    ]
    return [other for other, gap in sides if (link := _OR.fullmatch(gap)) and not link["unit"]]


def _stated(text: str, kind: Kind) -> list[str]:
    """Return the answers that follow a phrase such as "the answer is"."""
    claims = []
    for phrase in _PHRASE.finditer(text):
        rest = text[phrase.end() : phrase.end() + 500].lstrip(":* \t\n")
        offered = _opening(rest, kind)
        sentence = _SENTENCE_END.split(rest, maxsplit=1)[0]
        # "Answer:" may as well open the working: "Answer: 3 boxes of 14 make 42."
        if phrase["claim"] or len(_values(sentence)) <= len(offered) + sentence.count("=") or kind != "number":
            claims.append((phrase.start(), offered))
    return _unretracted(text, claims)


def _unmarked(text: str, kind: Kind) -> list[str]:
    """Return a stated answer, or else a text that is an answer alone, or else its last value."""
    last_line = text.rstrip().rpartition("\n")[2]
    if re.match(r"A: *[-$]?\d", last_line):  # as GSM8K closes a solution, whatever came before
        text = last_line
    if found := _stated(text, kind):
        return found
    if kind == "text" or (kind == "algebra" and _is_bare(text)):
        return [_without_markup(text)] if text.strip() else []
    values = [value for value in _values(text) if kind != "number" or re.search(r"\d", value.text)]
    if not values or re.search(r"(?:\bnot|n't)\W*$", text[max(0, values[-1].start - 12) : values[-1].start]):
        return []
    first = len(values) - 1
    while first and _are_alternatives(text, values[first - 1], values[first]):
        first -= 1
    return list(dict.fromkeys(value.text for value in values[first:]))


def _opening(text: str, kind: Kind) -> list[str]:
    """The answer that `text` starts with, and the alternatives that follow it."""
    sentence = _SENTENCE_END.split(text, maxsplit=1)[0]
    if (kind == "text" and sentence.strip()) or (kind == "algebra" and _is_bare(sentence)):
        return [_without_markup(sentence)]
    values = _values(text)
    if not values or not re.fullmatch(r"[\s*:]*(?:[a-z] *= *)?", text[: values[0].start]):
        return []
    offered = [values[0]]
    for value in values[1:]:
        gap = text[offered[-1].end : value.start]
        if re.fullmatch(r"[a-z ]{0,20}= *", gap) and not _OR.fullmatch(gap):
            offered[-1] = value
        elif _are_alternatives(text, offered[-1], value) and (
            _OR.fullmatch(_MARKUP.sub(" ", gap)) or not re.match(r" (?!or\b|and\b)[a-z]", text[value.end :])
        ):
            offered.append(value)
        else:
            break
    return [value.text for value in offered]


def _are_alternatives(text: str, first: Span, second: Span) -> bool:
    gap = _MARKUP.sub(" ", text[first.end : second.start])
    subjects = [value.text.rpartition("=")[0].strip() for value in (first, second)]
    if len(gap) > 60 or subjects[1] not in ("", subjects[0]):  # "$2x = 84$, or $x = 42$" is one step of the working
        return False
    if link := _OR.fullmatch(gap):  # but "2 hours or 120 minutes" is one answer
        unit = re.match(r" *[a-z]+", text[second.end :])
        return not link["unit"] or not unit or unit[0].strip() == link["unit"].strip()
    on_lines_of_their_own = not gap.strip() and text[first.start - 1 : first.start] in ("", "\n")
    return on_lines_of_their_own or bool(_LIST.fullmatch(gap))


def _values(text: str) -> list[Span]:
    matches = _VALUE.finditer(text)
    return [
        Span(*match.span(), next(filter(None, match.groups()), match[0]).strip().rstrip(".,;")) for match in matches
    ]


def _is_bare(text: str) -> bool:
    """Whether the text is an answer alone, such as `(3, 4)`, `x + 1` or `east`, and no sentence."""
    without_commands = re.sub(rf"\\text\s*{_GROUP}|\\[a-zA-Z]+", "#", text.strip())
    prose = re.search(r"[A-Za-z]{2}\W* [A-Za-z]{2}|[\d$] +[A-Za-z]{2}|[A-Za-z]{2}:? +[\d$]|\n", without_commands)
    return 0 < len(without_commands) <= 200 and not prose


def _without_markup(text: str) -> str:
    text = text.strip().strip("*").removesuffix(".").strip("*").strip()
    wrapped = re.fullmatch(r"\$+([^$]+)\$+|\\[(\[](.+)\\[)\]]", text, re.DOTALL)
    return (wrapped[1] or wrapped[2]).strip() if wrapped else text

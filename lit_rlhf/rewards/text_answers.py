"""Answers that are text: words, dates, times and the letters of choices.

As algebra, ABCD would equal BDAC, and 2031-04-09 would equal 2031-09-04. So these never reach math-verify.
"""

import re

_TEXT_COMMAND = re.compile(r"\\(?:text|math(?=rm|bf)|mbox)\w*\s*\{([^{}]*)\}")
_SPACING = re.compile(r"\\[ ,;!]|~")
_ALGEBRA = re.compile(r"[\\^_{}=+*<>|]|\b(?:sqrt|pi|inf|infinity|sin|cos|tan|log|ln|exp)\b")
_DATE_OR_TIME = re.compile(r"\d:[0-5]\d(?!\d)|\d+([-/.])\d+\1\d|^\d+-\d+$|(?i:\d ?[ap]\.?m\b)")
_SEQUENCE = re.compile(r"-?\d+(?: -?\d+)+")
_GROUPED_NUMBER = re.compile(r"-?\d{1,3}(?: \d{3})+")
_UNIT = re.compile(r"[^A-Za-z]*\d(?:\\?%)? +([A-Za-z]|[A-Za-z]{2}[A-Za-z .]*)")
_WORD = re.compile(r"[^\W\d]{2}|[^\W\d]\d|^[A-Z](?:[, ]+[A-Z])+$")  # the last is an order, such as "B, D, A"
_TOKEN = re.compile(r"""(?<![^\s(])-\d+|\d+|[^\W\d]+|[^\w\s.,;:!?'"“”‘’*()/。-]|-$""")
_IS_CORRECT = r"\)? is (?:the )?correct(?: answer| option| choice)?\.?"
_LETTER = re.compile(rf"(?s)(?i:(?:option|choice) )?\(?([A-J])(?:[.):](?:\s+(.*))?|\s+[-–(](.*)|{_IS_CORRECT}|$)")
_ANOTHER_LETTER = re.compile(r"(?:^|\b(?:or|and|maybe)|[,;/\n])\s*\(?[A-J](?:[.):](?!\w)|\s*$)")


def is_text(answer: str) -> bool:
    """Return whether a ground truth is text. One that starts with a number is a quantity with its unit."""
    plain = _without_latex(answer)
    if _ALGEBRA.search(plain):
        return False
    if _SEQUENCE.fullmatch(plain):  # which algebra would add up
        return not _GROUPED_NUMBER.fullmatch(plain)
    return bool(_DATE_OR_TIME.search(plain) or (plain[:1].isalpha() and _WORD.search(plain)))


def same_text(first: str, second: str) -> bool:
    """Compare the words and numbers of two texts, in their order. Case and punctuation do not count."""
    return _tokens(first) == _tokens(second)


def have_other_units(first: str, second: str) -> bool:
    """Return whether both answers name a unit, and neither is short for the other, as `cm` is for `centimetres`."""
    found = [_UNIT.fullmatch(_without_latex(answer)) for answer in (first, second)]
    if found[0] is None or found[1] is None:
        return False
    units = [re.sub(r"s?\b|\W", "", each[1].lower()) or "s" for each in found if each]
    short, long = sorted(units, key=len)
    return not re.match(".*".join(short), long) and (short, long) not in (("lb", "pound"), ("oz", "ounce"))


def chosen_letter(answer: str) -> str | None:
    """Return the letter of `C`, `(C)` or `C. Lisbon`."""
    found = _LETTER.fullmatch(_without_latex(answer))
    return found[1] if found else None


def names_two_choices(answer: str) -> bool:
    found = _LETTER.fullmatch(_without_latex(answer))
    return bool(found and _ANOTHER_LETTER.search(found[2] or found[3] or ""))


def is_letter(answer: str) -> bool:
    return bool(re.fullmatch(r"\(?[A-J]\)?", _without_latex(answer)))


def _without_latex(text: str) -> str:
    return _SPACING.sub(" ", _TEXT_COMMAND.sub(r"\1", text)).replace("**", "").strip()


def _tokens(text: str) -> list[str]:
    plain = re.sub(r"\b([^\W\d])\.(?=[^\W\d]\b)|(?<=\d)([ap])\.(?=m)", r"\1\2", _without_latex(text).casefold())  # p.m.
    return [token.lstrip("0") or "0" for token in _TOKEN.findall(plain)]

"""Words and letters that change the value of the number beside them, as in "minus 4", "4 dozen" and "4k".

They are folded into the number before an answer is looked for. Any other word beside a number is its unit.
"""

import re
from collections.abc import Callable, Iterable
from decimal import Decimal

NUMBER = r"(?:[1-9]\d{0,2}(?:(?:,|,\\!|\{,\}|\\,| )\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?|\.\d+"

_FACTORS = {
    **{"dozen": 12, "hundred": 10**2, "thousand": 10**3, "grand": 10**3, "lakh": 10**5, "million": 10**6},
    **{"mn": 10**6, "crore": 10**7, "billion": 10**9, "bn": 10**9, "trillion": 10**12},
    **{"百": 10**2, "千": 10**3, "万": 10**4, "亿": 10**8},
}
_LETTER_FACTORS = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}
_BELOW_TWENTY = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_NUMERALS = {word: value for value, word in enumerate(_BELOW_TWENTY)}
_NUMERALS |= {word: 10 * value for value, word in enumerate(_TENS, 2)}
_COUNTS = {"a": 1, "an": 1, "one": 1, "two": 2, "three": 3, "four": 4}
_DENOMINATORS = {
    **{"half": 2, "halve": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6, "seventh": 7},
    **{"eighth": 8, "ninth": 9, "tenth": 10, "hundredth": 100, "thousandth": 1000},
}
_AFTER = {"squared": "{}^2", "²": "{}^2", "cubed": "{}^3", "³": "{}^3", "factorial": r"${}!$", "pi": r"{}\pi "}
_BEFORE = {
    **{"minus": "-{}", "negative": "-{}", "负": "-{}", "twice": "2 × {}", "half of": "{} ÷ 2"},
    **{"square root of": r"\sqrt{{{}}}", "cube root of": r"$\sqrt[3]{{{}}}$"},
    **dict.fromkeys(("±", "plus or minus"), r"$\pm {}$"),
}
_OPERATORS = {"plus": "+", "times": "×", "multiplied by": "×", "divided by": "÷", "over": "/", "to the power of": "^"}
_SUBUNITS = {"hour minute": 60, "minute second": 60, "feet inche": 12, "foot inche": 12, "dollar cent": 100}
_UNIT_LETTERS = "mgshlLCF"  # any other letter that is attached to a number makes it algebra

# Markup may stand between a number and its word, as in "$\boxed{4}$ million".
_CLOSING = r"(?P<markup>(?:[ ~$*}]|\\[,; )\]]|\\text\w* ?\{|</answer>){0,8}?)"
_OPENING = r"(?P<markup>(?:[ $*]|\\[(\[$]|\\boxed\{|<answer>){0,8})"
_WHOLE_NUMBER = rf"(?<![\d.,])(?P<number>(?>{NUMBER}))"
_WORD_END = "(?![A-Za-z])"


def _any_of(words: Iterable[str]) -> str:
    return f"(?P<word>{'|'.join(words)})"


def _value(match: re.Match[str]) -> Decimal:
    return Decimal(re.sub(r"[^-+\d.eE]", "", match["number"]))


def _plus_fraction(match: re.Match[str]) -> str:
    denominator = _DENOMINATORS[match["word"].lower()]
    numerator = _value(match) * denominator + _COUNTS[match["count"].lower()]
    quotient = numerator / denominator
    return f"{quotient:f}" if len(str(quotient)) < 20 else f"{numerator:f}/{denominator}"


def _plus_part(match: re.Match[str]) -> str:
    """Fold a mixed number, as in "3 1/2", or a smaller unit, as in "2 hours 30 minutes"."""
    groups = match.groupdict()
    denominator = int(groups.get("denominator") or _SUBUNITS.get(f"{groups['unit']} {groups['subunit']}", 0))
    if int(match["part"]) >= denominator:
        return match[0]
    return f"{_value(match) * denominator + int(match['part']):f}/{denominator}"


def _scaled(match: re.Match[str]) -> str:
    factor = _LETTER_FACTORS.get(match["word"]) or _FACTORS[match["word"].lower()]
    return f"{(_value(match) * factor).normalize():f}"


def _in_digits(match: re.Match[str]) -> str:
    value = sum(_NUMERALS[word] for word in re.split("[ -]", match["word"].casefold()))
    return f"{match['markup']}{value}"


def _divided(match: re.Match[str]) -> str:
    return f"{match['number']}/{_DENOMINATORS[match['word'].lower()]}"


def _with_operation(match: re.Match[str]) -> str:
    return (_AFTER | _BEFORE)[match["word"].lower()].format(match["number"])


def _followed_by(words: str) -> re.Pattern[str]:
    return re.compile(f"{_WHOLE_NUMBER}{_CLOSING}{words}{_WORD_END}", re.IGNORECASE)


_FOLLOWING_WORDS: list[tuple[re.Pattern[str], Callable[[re.Match[str]], str]]] = [
    (_followed_by(rf"(?:[a-z]+ )?and (?P<count>{'|'.join(_COUNTS)})[ -]{_any_of(_DENOMINATORS)}s?"), _plus_fraction),
    (_followed_by(f"(?!quarter){_any_of(_DENOMINATORS)}s"), _divided),  # quarters are mostly coins
    (_followed_by(f"{_any_of(_FACTORS)}s?"), _scaled),
    (_followed_by(_any_of(_AFTER)), _with_operation),
]
_PRECEDING_WORD = re.compile(rf"(?<![A-Za-z]){_any_of(_BEFORE)}{_OPENING}{_WHOLE_NUMBER}", re.IGNORECASE)
_WITH_A_PART = [
    re.compile(rf"{_WHOLE_NUMBER} +(?P<part>\d{{1,2}})/(?P<denominator>\d{{1,2}})(?![\d/])"),
    re.compile(rf"{_WHOLE_NUMBER} (?P<unit>[a-z]+?)s?,? (?:and )?(?P<part>\d\d?) (?P<subunit>[a-z]+?)s?\b"),
]
_NUMERAL = rf"(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_BELOW_TWENTY[1:10])}))?|{'|'.join(_BELOW_TWENTY)}"
# Only a whole answer counts, since prose uses "one" in other ways.
_SPELLED_ANSWER = re.compile(
    rf"(?ai)(?P<markup>\A\s*(?=[a-z -]+\.?\s*\Z)|answer is |<answer>|#### |\\boxed\{{(?:\\text\{{)?)"
    rf"(?P<word>{_NUMERAL})(?=[.!}}<]|\s*\Z)"
)
_FUNCTION = re.compile(r"(?<![\\A-Za-z])(sqrt|log|ln|exp|sin|cos|tan)\((\d+)\)")
_BOUND = re.compile(rf"(?<=answer is )(?:(?:less|more|greater|fewer) than|[<>≤≥]=?) ?{_WHOLE_NUMBER}")
_OPERATOR = re.compile(rf"(?<=\d) {_any_of(_OPERATORS)} (?=\d)")
_ATTACHED_FACTOR = re.compile(rf"{_WHOLE_NUMBER}(?P<markup>[$*}}]{{0,3}}){_any_of(_LETTER_FACTORS)}{_WORD_END}")
_ATTACHED_VARIABLE = re.compile(rf"(?<![A-Za-z]){_WHOLE_NUMBER}(?![{_UNIT_LETTERS}])[a-z](?=[.!]?(?:\s*$|\s*<))")


def with_number_words_folded(text: str, *, with_letters: bool) -> str:
    """Return the text with each such word folded into its number. Set `with_letters` unless `4k` may be algebra."""
    text = _OPERATOR.sub(lambda match: f" {_OPERATORS[match['word']]} ", text)
    text = _BOUND.sub(r"not \g<number>", text)
    if with_letters:
        text = _SPELLED_ANSWER.sub(_in_digits, text)
        text = _FUNCTION.sub(r"$\\\1{\2}$", text)
    for pattern in _WITH_A_PART:
        text = pattern.sub(_plus_part, text)
    rules = [*_FOLLOWING_WORDS, *[(_ATTACHED_FACTOR, _scaled)] * with_letters]
    for pattern, fold in rules:
        for _ in range(2):  # as in "4 hundred thousand"
            text = pattern.sub(lambda match, fold=fold: fold(match) + match["markup"], text)  # type: ignore[misc]
    text = _PRECEDING_WORD.sub(lambda match: match["markup"] + _with_operation(match), text)
    if with_letters:
        text = _ATTACHED_VARIABLE.sub(r"$\g<0>$", text)
    return re.sub(r"\\text\w* ?\{ *\}", "", text)

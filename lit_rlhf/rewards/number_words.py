"""Words and letters that change the value of the number beside them, as in "minus 4", "4 dozen" and "4k".

They are folded into the number before an answer is looked for. Any other word beside a number is its unit.
"""

import re
from collections.abc import Callable, Iterable
from decimal import Decimal

# A number has no sign here. It may have thousands separators, in plain text or LaTeX, and an exponent.
NUMBER = r"(?:[1-9]\d{0,2}(?:(?:,|,\\!|\{,\}|\\,| )\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3}\b)?|\.\d+"

_FACTORS = {
    "dozen": 12,
    "hundred": 10**2,
    "thousand": 10**3,
    "grand": 10**3,
    "lakh": 10**5,
    "million": 10**6,
    "mn": 10**6,
    "crore": 10**7,
    "billion": 10**9,
    "bn": 10**9,
    "trillion": 10**12,
    "百": 10**2,
    "千": 10**3,
    "万": 10**4,
    "亿": 10**8,
}
_LETTER_FACTORS = {"k": 10**3, "K": 10**3, "M": 10**6, "B": 10**9}
_ONES = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_TEENS = ("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen")
_BELOW_TWENTY = ("zero", *_ONES, "ten", "eleven", "twelve", *_TEENS)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_NUMERALS = {word: value for value, word in enumerate(_BELOW_TWENTY)}
_NUMERALS |= {word: 10 * value for value, word in enumerate(_TENS, start=2)}
_NUMERATORS = {"a": 1, "an": 1, "one": 1, "two": 2, "three": 3, "four": 4}
_DENOMINATORS = {
    "half": 2,
    "halve": 2,
    "third": 3,
    "quarter": 4,
    "fourth": 4,
    "fifth": 5,
    "sixth": 6,
    "seventh": 7,
    "eighth": 8,
    "ninth": 9,
    "tenth": 10,
    "hundredth": 100,
    "thousandth": 1000,
}
# Each operation is a format string that takes the number.
_OPERATIONS_AFTER = {
    "squared": "{}^2",
    "²": "{}^2",
    "cubed": "{}^3",
    "³": "{}^3",
    "factorial": r"${}!$",
    "pi": r"{}\pi ",
}
_OPERATIONS_BEFORE = {
    "minus": "-{}",
    "negative": "-{}",
    "负": "-{}",
    "twice": "2 × {}",
    "half of": "{} ÷ 2",
    "square root of": r"\sqrt{{{}}}",
    "cube root of": r"$\sqrt[3]{{{}}}$",
    "±": r"$\pm {}$",
    "plus or minus": r"$\pm {}$",
}
_OPERATORS = {"plus": "+", "times": "×", "multiplied by": "×", "divided by": "÷", "over": "/", "to the power of": "^"}
# The units are spelled without a final "s", so "inches" is "inche".
_SUBUNITS_PER_UNIT = {
    ("hour", "minute"): 60,
    ("minute", "second"): 60,
    ("feet", "inche"): 12,
    ("foot", "inche"): 12,
    ("dollar", "cent"): 100,
}
_UNIT_LETTERS = "mgshlLCF"  # Any other letter that is attached to a number makes it algebra.

# Markup may stand between a number and its word, as in "$\boxed{4}$ million".
_CLOSING_MARKUP = r"(?P<markup>(?:[ ~$*}]|\\[,; )\]]|\\text\w* ?\{|</answer>){0,8}?)"
_OPENING_MARKUP = r"(?P<markup>(?:[ $*]|\\[(\[$]|\\boxed\{|<answer>){0,8})"
_ENTIRE_NUMBER = rf"(?<![\d.,])(?P<number>(?>{NUMBER}))"  # It never matches only some of a number's digits.
_WORD_END = "(?![A-Za-z])"


def _any_of(words: Iterable[str]) -> str:
    """Return a pattern that matches one of the words, as the group `word`."""
    return f"(?P<word>{'|'.join(words)})"


def _number_followed_by(words: str) -> re.Pattern[str]:
    return re.compile(f"{_ENTIRE_NUMBER}{_CLOSING_MARKUP}{words}{_WORD_END}", re.IGNORECASE)


_NUMBER_AND_FRACTION = _number_followed_by(
    rf"(?:[a-z]+ )?and (?P<numerator>{'|'.join(_NUMERATORS)})[ -]{_any_of(_DENOMINATORS)}s?"
)
_NUMBER_AND_DENOMINATOR = _number_followed_by(f"(?!quarter){_any_of(_DENOMINATORS)}s")  # Quarters are mostly coins.
_NUMBER_AND_FACTOR = _number_followed_by(f"{_any_of(_FACTORS)}s?")
_NUMBER_AND_OPERATION = _number_followed_by(_any_of(_OPERATIONS_AFTER))
_OPERATION_AND_NUMBER = re.compile(
    rf"(?<![A-Za-z]){_any_of(_OPERATIONS_BEFORE)}{_OPENING_MARKUP}{_ENTIRE_NUMBER}", re.IGNORECASE
)
_MIXED_NUMBER = re.compile(rf"{_ENTIRE_NUMBER} +(?P<numerator>\d{{1,2}})/(?P<denominator>\d{{1,2}})(?![\d/])")
_UNIT_AND_SUBUNIT = re.compile(
    rf"{_ENTIRE_NUMBER} (?P<unit>[a-z]+?)s?,? (?:and )?(?P<numerator>\d\d?) (?P<subunit>[a-z]+?)s?\b"
)
_NUMERAL = rf"(?:{'|'.join(_TENS)})(?:[ -](?:{'|'.join(_ONES)}))?|{'|'.join(_BELOW_TWENTY)}"
# A number in words counts only if it is the entire answer, since prose uses "one" in other ways.
_SPELLED_ANSWER = re.compile(
    rf"(?ai)(?P<markup>\A\s*(?=[a-z -]+\.?\s*\Z)|answer is |<answer>|#### |\\boxed\{{(?:\\text\{{)?)"
    rf"(?P<word>{_NUMERAL})(?=[.!}}<]|\s*\Z)"
)
_FUNCTION_CALL = re.compile(r"(?<![\\A-Za-z])(sqrt|log|ln|exp|sin|cos|tan)\((\d+)\)")
_BOUND = re.compile(rf"(?<=answer is )(?:(?:less|more|greater|fewer) than|[<>≤≥]=?) ?{_ENTIRE_NUMBER}")
_OPERATOR = re.compile(rf"(?<=\d) {_any_of(_OPERATORS)} (?=\d)")
_ATTACHED_FACTOR = re.compile(rf"{_ENTIRE_NUMBER}(?P<markup>[$*}}]{{0,3}}){_any_of(_LETTER_FACTORS)}{_WORD_END}")
_ATTACHED_VARIABLE = re.compile(rf"(?<![A-Za-z]){_ENTIRE_NUMBER}(?![{_UNIT_LETTERS}])[a-z](?=[.!]?(?:\s*$|\s*<))")


def fold_number_words(text: str, *, fold_letters: bool) -> str:
    """Return the text with each word that changes a number folded into it, so that "4 dozen" becomes "48".

    Args:
        text: A solution or a ground truth.
        fold_letters: Also read "4k", "forty" and "sqrt(4)" as numbers. Leave it off where letters may be algebra.
    """
    text = _OPERATOR.sub(lambda match: f" {_OPERATORS[match['word']]} ", text)
    text = _BOUND.sub(r"not \g<number>", text)  # "Less than 5" does not answer 5.
    if fold_letters:
        text = _SPELLED_ANSWER.sub(_in_digits, text)
        text = _FUNCTION_CALL.sub(r"$\\\1{\2}$", text)
    text = _MIXED_NUMBER.sub(_fold_mixed_number, text)
    text = _UNIT_AND_SUBUNIT.sub(_fold_subunit, text)

    text = _fold_following_words(text, _NUMBER_AND_FRACTION, _add_fraction)
    text = _fold_following_words(text, _NUMBER_AND_DENOMINATOR, _divide)
    text = _fold_following_words(text, _NUMBER_AND_FACTOR, _multiply)
    text = _fold_following_words(text, _NUMBER_AND_OPERATION, _apply_operation)
    if fold_letters:
        text = _fold_following_words(text, _ATTACHED_FACTOR, _multiply)

    text = _OPERATION_AND_NUMBER.sub(lambda match: match["markup"] + _apply_operation(match), text)
    if fold_letters:
        text = _ATTACHED_VARIABLE.sub(r"$\g<0>$", text)  # "4x" is a formula, and not the number 4.
    return re.sub(r"\\text\w* ?\{ *\}", "", text)  # Folding may have emptied a \text{}.


def _fold_following_words(text: str, pattern: re.Pattern[str], fold: Callable[[re.Match[str]], str]) -> str:
    """Replace each number and its word by what `fold` returns, and keep the markup that stood between them."""
    for _ in range(2):  # A number may have two such words, as in "4 hundred thousand".
        text = pattern.sub(lambda match: fold(match) + match["markup"], text)
    return text


def _number_in(match: re.Match[str]) -> Decimal:
    return Decimal(re.sub(r"[^-+\d.eE]", "", match["number"]))


def _in_digits(match: re.Match[str]) -> str:
    """Turn "sixty-seven" into "67"."""
    value = sum(_NUMERALS[word] for word in re.split("[ -]", match["word"].casefold()))
    return f"{match['markup']}{value}"


def _fold_mixed_number(match: re.Match[str]) -> str:
    """Turn "3 1/2" into "7/2"."""
    return _as_one_fraction(match, int(match["denominator"]))


def _fold_subunit(match: re.Match[str]) -> str:
    """Turn "2 hours 30 minutes" into "150/60". Units that are not known stay as they are."""
    return _as_one_fraction(match, _SUBUNITS_PER_UNIT.get((match["unit"], match["subunit"]), 0))


def _as_one_fraction(match: re.Match[str], denominator: int) -> str:
    """Return a number plus a proper fraction as one fraction. With any other fraction, return the text unchanged."""
    numerator = int(match["numerator"])
    if numerator >= denominator:
        return match[0]
    return f"{_number_in(match) * denominator + numerator:f}/{denominator}"


def _add_fraction(match: re.Match[str]) -> str:
    """Turn "4 and a half" into "4.5", and "4 and two thirds" into "14/3"."""
    denominator = _DENOMINATORS[match["word"].lower()]
    numerator = _number_in(match) * denominator + _NUMERATORS[match["numerator"].lower()]
    quotient = numerator / denominator
    is_exact = len(str(quotient)) < 20
    if is_exact:
        return f"{quotient:f}"
    return f"{numerator:f}/{denominator}"


def _divide(match: re.Match[str]) -> str:
    """Turn "4 tenths" into "4/10"."""
    return f"{match['number']}/{_DENOMINATORS[match['word'].lower()]}"


def _multiply(match: re.Match[str]) -> str:
    """Turn "4 thousand" or "4k" into "4000"."""
    factor = _LETTER_FACTORS.get(match["word"]) or _FACTORS[match["word"].lower()]
    return f"{(_number_in(match) * factor).normalize():f}"


def _apply_operation(match: re.Match[str]) -> str:
    """Turn "4 squared" into "4^2", and "minus 4" into "-4"."""
    operations = _OPERATIONS_AFTER | _OPERATIONS_BEFORE
    return operations[match["word"].lower()].format(match["number"])

"""The reward for a right final answer to a maths problem.

`answers.py` finds the answer in a completion, and this file compares it with the ground truth. Numbers and algebra go
to math-verify. Words, dates, times and the letters of choices are compared as text: as algebra, ABCD would equal BDAC,
and 2031-04-09 would equal 2031-09-04.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any, Literal

from lit_rlhf._patches.math_verify import silenced
from lit_rlhf.core.errors import require, require_choice
from lit_rlhf.rewards.answers import AnswerType, final_answers, is_unfinished_sum, plain_number, reference_answer
from lit_rlhf.rewards.calling import Content, split_reasoning, text_of
from lit_rlhf.rewards.reward import Reward

# These patterns are for numbers and algebra.
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_NUMBER_BASE = re.compile(r"\d_\{?(\d+)\}?(?= |$)")
_TWO_NUMBERS = re.compile(r"(?<![a-z])or(?![a-z])\D*\d|^\d+ +\d+$")
_BOUND = r"(?:[^a-zA-Z<>\\]|\\[a-z]+(?![a-z]))+"
_SOLVED_INEQUALITY = re.compile(rf"(?:{_BOUND}[<>]=?)?[a-zA-Z](?:[<>]=?{_BOUND})?")
_QUANTITY = re.compile(r"[^A-Za-z]*\d(?:\\?%)? +(?P<unit>[A-Za-z]|[A-Za-z]{2}[A-Za-z .]*)")
_IRREGULAR_ABBREVIATIONS = (("lb", "pound"), ("oz", "ounce"))

# These patterns are for multiple choice.
_LETTER_AND_VALUE = re.compile(
    r"(?:\\(?:text|math)(?:bf|rm)?\s*\{\s*)?\((?P<letter>[A-E])\)(?:[\s~]|\\[ ,]|\})+(?P<value>\S.*)"
)
_IS_CORRECT = r"\)? is (?:the )?correct(?: answer| option| choice)?\.?"
# The first group is the letter. The second or the third is the text that follows it.
_CHOSEN_LETTER = re.compile(
    rf"(?s)(?i:(?:option|choice) )?\(?([A-J])(?:[.):](?:\s+(.*))?|\s+[-–(](.*)|{_IS_CORRECT}|$)"
)
_ANOTHER_LETTER = re.compile(r"(?:^|\b(?:or|and|maybe)|[,;/\n])\s*\(?[A-J](?:[.):](?!\w)|\s*$)")

# These patterns are for text.
_LATEX_TEXT = re.compile(r"\\(?:text|math(?=rm|bf)|mbox)\w*\s*\{([^{}]*)\}")
_LATEX_SPACE = re.compile(r"\\[ ,;!]|~")
_ALGEBRA = re.compile(r"[\\^_{}=+*<>|]|\b(?:sqrt|pi|inf|infinity|sin|cos|tan|log|ln|exp)\b")
_DATE_OR_TIME = re.compile(r"\d:[0-5]\d(?!\d)|\d+([-/.])\d+\1\d|^\d+-\d+$|(?i:\d ?[ap]\.?m\b)")
_NUMBER_SEQUENCE = re.compile(r"-?\d+(?: -?\d+)+")
_SPACED_THOUSANDS = re.compile(r"-?\d{1,3}(?: \d{3})+")
_WORD_OR_ORDER = re.compile(r"[^\W\d]{2}|[^\W\d]\d|^[A-Z](?:[, ]+[A-Z])+$")  # An order is like "B, D, A".
_DOT_IN_ABBREVIATION = re.compile(r"\b([^\W\d])\.(?=[^\W\d]\b)|(?<=\d)([ap])\.(?=m)")  # An example is "p.m.".
_TEXT_TOKEN = re.compile(r"""(?<![^\s(])-\d+|\d+|[^\W\d]+|[^\w\s.,;:!?'"“”‘’*()/。-]|-$""")


class MathReward(Reward):
    """Scores 1 if the completion's final answer equals `ground_truth`, and 0 if it is wrong or hedged.

    Numbers and algebra are compared by math-verify. Words, dates and times are compared as text.

    Args:
        mode: `strict` reads only an answer in `\\boxed{}`, after `####` or in `<answer>` tags. Where there is none,
            `lenient` reads what follows "the answer is", or else the last number, unless the text was truncated.
        name: The reward is logged as `reward/<name>`.
        weight: Multiplies the score in the total. At 0 the reward is only logged.
        timeout: Seconds allowed for one answer. None checks in the trainer's process, where an answer can hang it.
        workers: The number of processes that check answers in parallel.
        on_timeout: The score of an answer that timed out. It counts as wrong, or it would beat wrong answers.
    """

    def __init__(
        self,
        mode: Literal["lenient", "strict"] = "lenient",
        *,
        name: str = "MathReward",
        weight: float = 1.0,
        timeout: float | None = 5.0,
        workers: int = 0,
        on_timeout: float | None = 0.0,
    ) -> None:
        require_choice("mode", mode, ("lenient", "strict"))
        grader = _Grader(marked_only=mode == "strict")
        if timeout is None and on_timeout == 0:
            on_timeout = None  # `Reward` refuses an `on_timeout` without a `timeout`, and this one is only our default.
        super().__init__(grader, name, weight, timeout=timeout, workers=workers, on_timeout=on_timeout)


class _Grader:
    """The reward function of `MathReward`."""

    fails_empty_text = True
    is_rule_based = True

    def __init__(self, *, marked_only: bool) -> None:
        self._marked_only = marked_only

    def setup(self, device: object) -> None:
        _check_installation()

    def __call__(
        self,
        completions: Sequence[Content],
        ground_truth: Sequence[object],
        opens_reasoning: Sequence[bool] | None = None,
        truncated: Sequence[bool] | None = None,
    ) -> list[float | None]:
        require(isinstance(ground_truth, list), "`ground_truth` must be a list with one entry per completion.")
        all_false = [False] * len(completions)
        rows = zip(completions, opens_reasoning or all_false, ground_truth, truncated or all_false, strict=True)
        scores = []
        for completion, opened, truth, is_truncated in rows:
            text = split_reasoning(text_of(completion), opened).answer
            scores.append(self._grade(text, truth, is_truncated))
        return scores

    def _grade(self, text: str, truth: object, truncated: bool) -> float | None:
        """Return 1 if the text gives any accepted answer and 0 if not, or None if the row has no ground truth."""
        golds = _gold_answers(truth)
        forms = []
        for gold in golds:
            if gold:
                forms += _accepted_forms(gold)
        if not forms:
            return None
        is_only_form = len(forms) <= len(golds)
        return float(any(self._is_right(text, form, is_only_form, truncated) for form in forms))

    def _is_right(self, text: str, gold: str, is_only_form: bool, truncated: bool) -> bool:
        """Return whether every final answer in the text equals `gold`.

        Unless `gold` is the only form of the ground truth, it is not enough that the letter or the value of an answer
        such as "(B) 12" matches: the other half may be wrong.
        """
        if _is_letter(gold):
            choices = self._answers(text, "text", truncated)
            if any(_names_two_choices(choice) for choice in choices):
                return False

        answer_type: AnswerType = "algebra" if plain_number(gold) is None else "number"
        answers = self._answers(text, answer_type, truncated)
        if answers and all(_matches(gold, answer, in_any_form=is_only_form) for answer in answers):
            return True
        # The roots of an equation may each have a box of their own.
        if len(answers) > 1 and answer_type == "algebra" and _equal(gold, ", ".join(answers)):
            return True

        if _is_text(gold) or (_is_letter(gold) and is_only_form):
            answers = self._answers(text, "text", truncated)
            return bool(answers) and all(_is_same_text_or_choice(gold, answer) for answer in answers)
        return False

    def _answers(self, text: str, answer_type: AnswerType, truncated: bool) -> list[str]:
        return final_answers(text, answer_type, marked_only=self._marked_only, truncated=truncated)


def _gold_answers(truth: object) -> list[str]:
    """Return the answer in a ground truth, or in each entry of a list of them. None and NaN are left out."""
    entries = truth if isinstance(truth, list | tuple) else [truth]
    golds = []
    for entry in entries:
        is_missing = entry is None or entry != entry  # Only NaN differs from itself.
        if not is_missing:
            golds.append(reference_answer(str(entry)))
    return golds


def _accepted_forms(answer: str) -> list[str]:
    """Return the ways to give an answer: "(B) 12" also as "B" or "12", and "9 (apples)" as "9"."""
    choice = _LETTER_AND_VALUE.fullmatch(answer)
    if choice:
        return [answer, choice["letter"], choice["value"]]
    quantity = re.fullmatch(r"(?P<number>.+?) +\([A-Za-z .]+\)", answer)
    if quantity and plain_number(quantity["number"]) is not None:
        return [quantity["number"]]
    return [answer]


def _matches(gold: str, answer: str, *, in_any_form: bool) -> bool:
    if in_any_form:
        return any(_equal(gold, form) for form in _accepted_forms(answer))
    return _equal(gold, answer)


def _equal(gold: str, answer: str) -> bool:
    """Compare two answers as choices, as text or as maths, whichever they are."""
    if gold == answer:
        return True
    gold_choice = _LETTER_AND_VALUE.fullmatch(gold)
    given_choice = _LETTER_AND_VALUE.fullmatch(answer)
    if gold_choice and given_choice:
        return gold_choice["letter"] == given_choice["letter"] and _equal(gold_choice["value"], given_choice["value"])
    if _is_text(gold):
        return _is_same_text(gold, answer)
    # math-verify would drop both a unit and a base, as in 101_2.
    if _have_different_units(gold, answer) or _have_different_bases(gold, answer):
        return False
    return _equal_as_maths(gold, answer)


def _equal_as_maths(gold: str, answer: str) -> bool:
    """Compare plain numbers exactly, and anything else with math-verify."""
    gold_number = plain_number(gold)
    given_number = plain_number(answer)
    if gold_number is not None and given_number is not None:
        return gold_number == given_number
    if gold_number is not None:
        # math-verify would work out a copied question, and would drop "or 43" as if it were a unit.
        if is_unfinished_sum(answer) or _TWO_NUMBERS.search(answer):
            return False
        gold = f"{gold_number:f}"
    elif given_number is not None:
        if _DECIMAL_COMMA.fullmatch(gold):
            return given_number == plain_number(gold.replace(",", "."))
        answer = f"{given_number:f}"
    _check_installation()
    return _verify(gold, answer)


def _have_different_bases(first: str, second: str) -> bool:
    return len(set(_NUMBER_BASE.findall(f"{first} {second}"))) > 1


def _have_different_units(first: str, second: str) -> bool:
    """Return whether both answers name a unit, and neither is short for the other, as `cm` is for `centimetres`."""
    first_unit = _unit_of(first)
    second_unit = _unit_of(second)
    if first_unit is None or second_unit is None:
        return False
    short, long = sorted([first_unit, second_unit], key=len)
    is_abbreviation = re.match(".*".join(short), long) or (short, long) in _IRREGULAR_ABBREVIATIONS
    return not is_abbreviation


def _unit_of(answer: str) -> str | None:
    """Return the unit that follows a number, in lower case and without a plural "s" or punctuation."""
    quantity = _QUANTITY.fullmatch(_without_latex(answer))
    if quantity is None:
        return None
    return re.sub(r"s?\b|\W", "", quantity["unit"].lower()) or "s"  # A lone "s" stands for seconds.


def _verify(gold: str, answer: str) -> bool:
    """Return whether math-verify finds two expressions equal."""
    from math_verify import verify

    has_decimal_comma = plain_number(gold) is not None and bool(_DECIMAL_COMMA.fullmatch(answer))
    # A solved inequality equals its interval. If any inequality did, copying the question would score.
    is_solved = _is_solved_inequality(answer)
    with silenced():
        parsed_gold = _parse(gold)
        parsed_answer = _parse(answer, as_prose=has_decimal_comma)
        # Its own timeouts are alarms, which raise outside the main thread and cannot interrupt a huge power.
        is_equal = verify(parsed_gold, parsed_answer, allow_set_relation_comp=is_solved, timeout_seconds=None)
        return is_equal and not _are_different_tiny_numbers(parsed_gold[0], parsed_answer[0])


def _is_solved_inequality(answer: str) -> bool:
    """Return whether the answer is a lone variable with its bounds, such as `1 \\le x < 3`."""
    with_plain_signs = re.sub(r"\\(?:[lg]eq?|[lg]t)(?![a-z])", "<", answer)
    return bool(_SOLVED_INEQUALITY.fullmatch(with_plain_signs.replace(" ", "")))


def _are_different_tiny_numbers(gold: Any, answer: Any) -> bool:
    """Return whether two SymPy numbers are tiny and differ. math-verify rounds to decimal places, and misses that."""
    if not (getattr(gold, "is_number", False) and getattr(answer, "is_number", False)):
        return False
    try:
        first = gold.doit().evalf(20, strict=True)
        second = answer.doit().evalf(20, strict=True)
        are_tiny = max(abs(first), abs(second)) < 1e-4
        return bool(are_tiny and abs(first - second) > 0.01 * abs(first))
    except (TypeError, ValueError, ArithmeticError):  # A difference that cancels to 0 raises ArithmeticError.
        return False


@functools.lru_cache(maxsize=256)  # A group shares its ground truth, and often its answers.
def _parse(text: str, *, as_prose: bool = False) -> list[Any]:
    """Parse an answer with math-verify. In prose, `2,74` has a decimal comma. In LaTeX, it is a list."""
    from math_verify import LatexExtractionConfig, parse

    if as_prose:
        return parse(text, parsing_timeout=None)
    return parse(f"\\boxed{{{text}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)


@functools.cache
def _check_installation() -> None:
    """Raise if math-verify is broken. It takes any error for a wrong answer, so it would score everything 0."""
    require(
        _verify(r"\frac{\sqrt{8}}{2}", r"\sqrt{2}"),
        "math-verify fails on a known answer. Reinstall it, with the antlr4-python3-runtime that it asks for.",
    )


def _is_text(gold: str) -> bool:
    """Return whether a ground truth is text. One that starts with a number is a quantity with its unit."""
    plain = _without_latex(gold)
    if _ALGEBRA.search(plain):
        return False
    if _NUMBER_SEQUENCE.fullmatch(plain):  # As algebra, the numbers would be added up.
        return not _SPACED_THOUSANDS.fullmatch(plain)
    if _DATE_OR_TIME.search(plain):
        return True
    return plain[:1].isalpha() and bool(_WORD_OR_ORDER.search(plain))


def _is_same_text_or_choice(gold: str, answer: str) -> bool:
    if _is_letter(gold):
        return _chosen_letter(answer) == _chosen_letter(gold)
    return _is_same_text(gold, answer)


def _is_same_text(first: str, second: str) -> bool:
    """Compare the words and numbers of two texts, in their order. Case and punctuation do not count."""
    return _text_tokens(first) == _text_tokens(second)


def _text_tokens(text: str) -> list[str]:
    """Return the words, symbols and numbers of a text, in lower case and without leading zeros."""
    plain = _DOT_IN_ABBREVIATION.sub(r"\1\2", _without_latex(text).casefold())
    return [token.lstrip("0") or "0" for token in _TEXT_TOKEN.findall(plain)]


def _is_letter(answer: str) -> bool:
    """Return whether the answer is only the letter of a choice, such as `C` or `(C)`."""
    return bool(re.fullmatch(r"\(?[A-J]\)?", _without_latex(answer)))


def _chosen_letter(answer: str) -> str | None:
    """Return the letter of `C`, `(C)` or `C. Lisbon`."""
    choice = _CHOSEN_LETTER.fullmatch(_without_latex(answer))
    return choice[1] if choice else None


def _names_two_choices(answer: str) -> bool:
    """Return whether the answer hedges, as `(C) Lisbon or (D) Madrid` does."""
    choice = _CHOSEN_LETTER.fullmatch(_without_latex(answer))
    if choice is None:
        return False
    after_letter = choice[2] or choice[3] or ""
    return bool(_ANOTHER_LETTER.search(after_letter))


def _without_latex(text: str) -> str:
    """Return the text without LaTeX's commands for text and spacing, and without Markdown's bold."""
    text = _LATEX_TEXT.sub(r"\1", text)
    text = _LATEX_SPACE.sub(" ", text)
    return text.replace("**", "").strip()

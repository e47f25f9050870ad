"""The reward for a right final answer to a maths problem."""

import functools
import re
from collections.abc import Sequence
from typing import Any, Literal

from lit_rlhf._patches.math_verify import silenced
from lit_rlhf.core.errors import require, require_choice
from lit_rlhf.rewards.answers import Kind, final_answers, is_unfinished_sum, plain_number, reference_answer
from lit_rlhf.rewards.messages import Content, split_reasoning, text_of
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.rewards.text_answers import (
    chosen_letter,
    have_other_units,
    is_letter,
    is_text,
    names_two_choices,
    same_text,
)

_CHOICE = re.compile(r"(?:\\(?:text|math)(?:bf|rm)?\s*\{\s*)?\(([A-E])\)(?:[\s~]|\\[ ,]|\})+(\S.*)")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+")
_BASE = re.compile(r"\d_\{?(\d+)\}?(?= |$)")
_BOUND = r"(?:[^a-zA-Z<>\\]|\\[a-z]+(?![a-z]))+"
_SOLVED = re.compile(rf"(?:{_BOUND}[<>]=?)?[a-zA-Z](?:[<>]=?{_BOUND})?")


class MathReward(Reward):
    """1 if the completion's final answer equals `ground_truth`, and 0 if it is wrong or hedged.

    Numbers and algebra are compared by math-verify. Words, dates and times are compared as text.

    Args:
        mode: `strict` reads only an answer in `\\boxed{}`, after `####` or in `<answer>` tags. Where there is none,
            `lenient` reads what follows "the answer is", or else the last number, unless the text was truncated.
        name: It is logged as `reward/<name>`.
        weight: Multiplies its score in the total. At 0 it is only logged.
        timeout: Seconds allowed for one answer. None checks in the trainer's process, where an answer can hang it.
        workers: Processes that check answers in parallel.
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
            on_timeout = None
        super().__init__(grader, name, weight, timeout=timeout, workers=workers, on_timeout=on_timeout)


class _Grader:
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
        never = [False] * len(completions)
        rows = zip(completions, opens_reasoning or never, ground_truth, truncated or never, strict=True)
        return [
            self._grade(split_reasoning(text_of(text), opened).answer, truth, is_truncated)
            for text, opened, truth, is_truncated in rows
        ]

    def _grade(self, text: str, truth: object, truncated: bool) -> float | None:
        accepted = truth if isinstance(truth, list | tuple) else [truth]
        golds = [reference_answer(str(gold)) for gold in accepted if gold is not None and gold == gold]  # not NaN
        forms = [form for gold in golds if gold for form in _forms(gold)]
        if not forms:
            return None
        return float(any(self._is_right(text, form, len(forms) <= len(golds), truncated) for form in forms))

    def _is_right(self, text: str, gold: str, is_alone: bool, truncated: bool) -> bool:
        """Unless `gold` is the only form of the truth, half of a choice is not enough: the other half may be wrong."""
        if is_letter(gold) and any(map(names_two_choices, self._texts(text, truncated))):
            return False
        kind: Kind = "algebra" if plain_number(gold) is None else "number"
        answers = final_answers(text, kind, marked_only=self._marked_only, truncated=truncated)
        if answers and all(
            any(_equal(gold, form) for form in (_forms(each) if is_alone else [each])) for each in answers
        ):
            return True
        if len(answers) > 1 and kind == "algebra" and _equal(gold, ", ".join(answers)):  # each root in its own box
            return True
        if not (is_text(gold) or (is_letter(gold) and is_alone)):
            return False
        answers = self._texts(text, truncated)
        return bool(answers) and all(_is_same_text_or_choice(gold, each) for each in answers)

    def _texts(self, text: str, truncated: bool) -> list[str]:
        return final_answers(text, "text", marked_only=self._marked_only, truncated=truncated)


def _is_same_text_or_choice(gold: str, answer: str) -> bool:
    return chosen_letter(answer) == chosen_letter(gold) if is_letter(gold) else same_text(gold, answer)


def _forms(gold: str) -> list[str]:
    """A choice may be given by its letter or its value, and a number without the unit in brackets after it."""
    if choice := _CHOICE.fullmatch(gold):
        return [gold, choice[1], choice[2]]
    return (
        [unit[1]]
        if (unit := re.fullmatch(r"(.+?) +\([A-Za-z .]+\)", gold)) and plain_number(unit[1]) is not None
        else [gold]
    )


def _equal(gold: str, answer: str) -> bool:
    if gold == answer:
        return True
    if (choices := [_CHOICE.fullmatch(each) for each in (gold, answer)])[0] and choices[1]:
        return choices[0][1] == choices[1][1] and _equal(choices[0][2], choices[1][2])
    if is_text(gold):
        return same_text(gold, answer)
    if have_other_units(gold, answer) or len(set(_BASE.findall(f"{gold} {answer}"))) > 1:  # math-verify drops both
        return False
    wanted, given = plain_number(gold), plain_number(answer)
    if wanted is not None:
        if given is not None:
            return wanted == given
        # math-verify would work out a copied question, and would drop "or 43" as if it were a unit.
        if is_unfinished_sum(answer) or re.search(r"(?<![a-z])or(?![a-z])\D*\d|^\d+ +\d+$", answer):
            return False
    elif given is not None and _DECIMAL_COMMA.fullmatch(gold):
        return given == plain_number(gold.replace(",", "."))
    _check_installation()
    return _verify(gold if wanted is None else f"{wanted:f}", answer if given is None else f"{given:f}")


def _verify(gold: str, answer: str) -> bool:
    from math_verify import verify

    # Its own timeouts are alarms, which raise outside the main thread and cannot interrupt a huge power.
    with silenced():
        wanted = _parse(gold)
        given = _parse(answer, as_prose=plain_number(gold) is not None and bool(_DECIMAL_COMMA.fullmatch(answer)))
        # A solved inequality is its interval. Were any inequality, copying the question would score.
        is_solved = bool(_SOLVED.fullmatch(re.sub(r"\\(?:[lg]eq?|[lg]t)(?![a-z])", "<", answer).replace(" ", "")))
        equal = verify(wanted, given, allow_set_relation_comp=is_solved, timeout_seconds=None)
        return equal and not _differ_though_tiny(wanted[0], given[0])


def _differ_though_tiny(*values: Any) -> bool:
    """math-verify compares by decimal places, so it takes any two small numbers for the same."""
    if not all(getattr(value, "is_number", False) for value in values):
        return False
    try:
        first, second = (value.doit().evalf(20, strict=True) for value in values)
        return bool(max(abs(first), abs(second)) < 1e-4 and abs(first - second) > 0.01 * abs(first))
    except (TypeError, ValueError, ArithmeticError):  # the last for a difference that cancels to 0
        return False


@functools.lru_cache(maxsize=256)  # a group shares its ground truth, and often its answers
def _parse(text: str, *, as_prose: bool = False) -> list[Any]:
    """In prose, `2,74` has a decimal comma. In LaTeX, it is a list."""
    from math_verify import LatexExtractionConfig, parse

    if as_prose:
        return parse(text, parsing_timeout=None)
    return parse(f"\\boxed{{{text}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)


@functools.cache
def _check_installation() -> None:
    """math-verify takes any error for a wrong answer, so a broken installation would score everything 0."""
    require(
        _verify(r"\frac{\sqrt{8}}{2}", r"\sqrt{2}"),
        "math-verify fails on a known answer. Reinstall it, with the antlr4-python3-runtime that it asks for.",
    )

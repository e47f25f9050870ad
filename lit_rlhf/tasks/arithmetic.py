"""Sums for a small chat model, to be checked by MathReward."""

import functools
import operator
import sys
from typing import Any

from lit_rlhf.core.errors import require, require_count
from lit_rlhf.tasks.rows import Rows, Split, draw

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


class Arithmetic(Rows[dict[str, Any]]):
    """Distinct problems such as `What is 8 + 14?`, each a row with a chat `prompt` and its `answer`.

    Args:
        split: `validation` and `test` have no problem of `train`, nor one with the same numbers in another order.
            `test` has those that the default `validation` leaves, so it needs a range of some 50 numbers.
        size: Rows. The default is 4,096 for `train` and 256 for the others, or all there are if that is fewer.
        smallest: The smallest operand.
        largest: The largest operand. The default lets a small model be right now and then, which it needs to learn.
        operations: Some of `+`, `-` and `*`. Each problem uses one. A difference may be negative.
        operands: Numbers in a problem.
        template: The user's message, with `{problem}` in it.
        seed: Chooses the rows and their order.
    """

    def __init__(
        self,
        split: Split = "train",
        *,
        size: int | None = None,
        smallest: int = 0,
        largest: int = 20,
        operations: str = "+",
        operands: int = 2,
        template: str = "What is {problem}?",
        seed: int = 0,
    ) -> None:
        require_count("smallest", smallest, minimum=0)
        require_count("largest", largest, minimum=smallest)
        require_count("operands", operands, minimum=2)
        signs = sorted(set(operations))
        require(signs and set(signs) <= set(OPERATIONS), f"`operations` is {operations!r}; use some of +, - and *.")
        require("{problem}" in template, f"`template` must hold {{problem}}, and {template!r} does not.")
        span = largest - smallest + 1
        total = len(signs) * span**operands
        require(total <= sys.maxsize, "There are too many problems to number. Lower `largest` or `operands`.")

        def problem(number: int) -> tuple[str, list[int]]:
            number, sign = divmod(number, len(signs))
            return signs[sign], [smallest + number // span**place % span for place in range(operands)]

        self._rows = []
        for number in draw(total, split, size, seed, lambda number: sorted(problem(number)[1])):
            sign, values = problem(number)
            question = template.replace("{problem}", f" {sign} ".join(map(str, values)))
            answer = functools.reduce(OPERATIONS[sign], values)
            self._rows.append({"prompt": [{"role": "user", "content": question}], "answer": str(answer)})

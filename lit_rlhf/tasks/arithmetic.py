"""Sums for a small chat model, to be checked by MathReward."""

import functools
import operator
import sys
from typing import Any

from lit_rlhf.core.errors import require, require_count
from lit_rlhf.tasks.rows import Rows, Split, draw_items

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


class Arithmetic(Rows[dict[str, Any]]):
    """Distinct problems such as `What is 8 + 14?`, each a row with a chat `prompt` and its `answer`.

    Args:
        split: `validation` and `test` have no problem of `train`, nor one with the same numbers in another order.
            `test` has those that the default `validation` leaves, so it needs a range of some 50 numbers.
        size: The number of rows. The default is 4,096 for `train` and 256 for the others, or all if there are fewer.
        smallest: The smallest operand.
        largest: The largest operand. The default lets a small model be right now and then, which it needs to learn.
        operations: Some of `+`, `-` and `*`. Each problem uses one. A difference may be negative.
        operands: How many numbers a problem has.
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
        value_count = largest - smallest + 1
        total = len(signs) * value_count**operands
        require(total <= sys.maxsize, "There are too many problems to number. Lower `largest` or `operands`.")

        def problem_at(index: int) -> tuple[str, list[int]]:
            """Return the sign and the operands of a problem. They are the digits of its index."""
            index, sign_index = divmod(index, len(signs))
            values = []
            for _ in range(operands):
                index, digit = divmod(index, value_count)
                values.append(smallest + digit)
            return signs[sign_index], values

        def sorted_operands(index: int) -> list[int]:
            _, values = problem_at(index)
            return sorted(values)

        self._rows = []
        for index in draw_items(total, split, size, seed, split_key=sorted_operands):
            sign, values = problem_at(index)
            question = template.replace("{problem}", f" {sign} ".join(map(str, values)))
            answer = functools.reduce(OPERATIONS[sign], values)
            self._rows.append({"prompt": [{"role": "user", "content": question}], "answer": str(answer)})

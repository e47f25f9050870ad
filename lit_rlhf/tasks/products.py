"""A calculator, and dialogues that show a model how to call it."""

import random
import re
from typing import Any

from lit_rlhf.core.errors import require_number
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.environments.tools import schema_of
from lit_rlhf.tasks.arithmetic import OPERATIONS, Arithmetic
from lit_rlhf.tasks.rows import Rows, Split

_EXPRESSION = re.compile(r"\s*(-?\d{1,100})\s*([-+*])\s*(-?\d{1,100})\s*")


def calculator(expression: str) -> int:
    """Adds, subtracts or multiplies.

    Args:
        expression: Such as 2 * 3.
    """
    if not (match := _EXPRESSION.fullmatch(expression)):
        raise ValueError("write two whole numbers with +, - or * between them.")
    return OPERATIONS[match[2]](int(match[1]), int(match[3]))


class CalculatorDialogues(Rows[dict[str, Any]]):
    """Products of three-digit numbers, for SFT. Some answers come from the calculator, and the others are guesses.

    Args:
        split: As in `Arithmetic`.
        size: Rows.
        with_tool: The share of dialogues that call the calculator.
        seed: Chooses the rows.
    """

    def __init__(self, split: Split = "train", *, size: int = 128, with_tool: float = 0.4, seed: int = 0) -> None:
        require_number("with_tool", with_tool, at_most=1)
        problems = Arithmetic(split, size=size, smallest=100, largest=999, operations="*", seed=seed)
        chance, tools = random.Random(derive_seed(seed, split, "dialogues")), [schema_of(calculator)]
        self._rows = []
        for index in range(size):
            (question,), answer = problems[index]["prompt"], problems[index]["answer"]
            turns = [question]
            if int((index + 1) * with_tool) > int(index * with_tool):
                arguments = {"expression": question["content"].removeprefix("What is ").removesuffix("?")}
                call = {"type": "function", "function": {"name": "calculator", "arguments": arguments}}
                turns.append({"role": "assistant", "content": "", "tool_calls": [call]})
                turns.append({"role": "tool", "name": "calculator", "content": answer})
            else:
                answer = str(round(int(answer) * chance.uniform(0.9, 1.1)))
            turns.append({"role": "assistant", "content": f"It is {answer}."})
            self._rows.append({"messages": turns, "tools": tools})

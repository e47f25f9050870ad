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


# The model reads this docstring as the tool's description, so changing it changes the prompts.
def calculator(expression: str) -> int:
    """Adds, subtracts or multiplies.

    Args:
        expression: Such as 2 * 3.
    """
    match = _EXPRESSION.fullmatch(expression)
    if match is None:
        raise ValueError("write two whole numbers with +, - or * between them.")
    left, sign, right = match.groups()
    return OPERATIONS[sign](int(left), int(right))


class CalculatorDialogues(Rows[dict[str, Any]]):
    """Products of three-digit numbers, for SFT. Some answers come from the calculator, and the others are guesses.

    Args:
        split: The splits are those of `Arithmetic`.
        size: The number of rows.
        with_tool: The fraction of dialogues that call the calculator.
        seed: Chooses the rows.
    """

    def __init__(self, split: Split = "train", *, size: int = 128, with_tool: float = 0.4, seed: int = 0) -> None:
        require_number("with_tool", with_tool, at_most=1)
        problems = Arithmetic(split, size=size, smallest=100, largest=999, operations="*", seed=seed)
        rng = random.Random(derive_seed(seed, split, "dialogues"))
        tools = [schema_of(calculator)]
        self._rows = []
        for index in range(size):
            question = problems[index]["prompt"][0]
            answer = problems[index]["answer"]
            messages = [question]
            calls_tool = int((index + 1) * with_tool) > int(index * with_tool)  # This spreads the calls evenly.
            if calls_tool:
                messages += _call_and_result(question["content"], answer)
            else:
                answer = str(round(int(answer) * rng.uniform(0.9, 1.1)))
            messages.append({"role": "assistant", "content": f"It is {answer}."})
            self._rows.append({"messages": messages, "tools": tools})


def _call_and_result(question: str, answer: str) -> list[dict[str, Any]]:
    """Return the assistant's call of the calculator, and the calculator's reply."""
    expression = question.removeprefix("What is ").removesuffix("?")
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "name": "calculator", "content": answer},
    ]

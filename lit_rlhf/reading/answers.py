"""The final answer of a worked solution."""

import re

_LAST_LINE = re.compile(r"(?:####|\nA:)[ \t]*([^\n#][^\n]*)\Z")
_GROUPED_NUMBER = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")
_BRACES = re.compile(r"\\.|[{}]")


def final_answer(solution: str) -> str:
    """What follows a closing `####` or `A:`, else what the last `\\boxed` holds, else the whole text."""
    solution = solution.strip()
    if marked := _LAST_LINE.search(solution, max(0, solution.rfind("\n"))):
        # GSM8K groups the digits of a few answers, and its scorers all take the commas out.
        return marked[1].replace(",", "") if _GROUPED_NUMBER.fullmatch(marked[1]) else marked[1]
    start = solution.rfind("\\boxed{")
    if start >= 0:
        depth = 0
        for brace in _BRACES.finditer(solution, start):
            depth += (brace[0] == "{") - (brace[0] == "}")
            if brace[0] == "}" and depth == 0:
                return solution[start + len("\\boxed{") : brace.start()].strip()
    return solution

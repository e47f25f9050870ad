"""The Python examples of the README and the docs."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def examples(page):
    found = re.findall(r"(?s)(<!-- not run: [^\n]+ -->\n)?```python\n(.*?)```", (ROOT / page).read_text("utf-8"))
    return [code for left_out, code in found if not left_out]


def definition(page, name):
    """A class of that page, without the runs around it."""
    tree = ast.parse("\n".join(examples(page)))
    tree.body = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom | ast.ClassDef)]
    names = {"__name__": "manual"}
    exec(compile(tree, page, "exec"), names)
    return names[name]

import ast
import configparser
import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_imported_package_is_declared():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    names = re.findall(r"(?m)^[\w-]+", config["options"]["install_requires"])
    declared = {{"pyyaml": "yaml"}.get(name, name.replace("-", "_")) for name in names}
    imported = set()
    for file in (ROOT / "lit_rlhf").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    assert imported - declared - sys.stdlib_module_names == {"lit_rlhf"}

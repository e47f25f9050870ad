import ast
import configparser
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def test_every_imported_package_is_declared():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    extras = config["options.extras_require"]
    names = re.findall(r"(?m)^[\w-]+", config["options"]["install_requires"] + extras["qlora"] + extras["langgraph"])
    declared = {
        {"pyyaml": "yaml", "pillow": "PIL", "universal-pathlib": "upath"}.get(name, name.replace("-", "_"))
        for name in names
    }
    imported = set()
    for file in (ROOT / "lit_rlhf").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    # torch's CUDA build brings triton, and only a model that uses `kernels` makes us import it.
    # verifiers is imported by a script that runs in another Python.
    assert imported - declared - sys.stdlib_module_names == {"lit_rlhf", "triton", "kernels", "verifiers"}


@pytest.mark.slow
def test_training_from_python_needs_none_of_the_optional_heavy_libraries():
    """A GPU image may have torch, lightning, transformers and peft alone."""
    code = """
import sys
from lightning_utilities.core.imports import RequirementCache

ABSENT = ["deepspeed", "wandb", "datasets", "jsonargparse", "math_verify", "aiohttp", "tenacity", "openai"]
ABSENT += ["ijson", "webencodings", "pydantic"]
available = RequirementCache.__bool__
sys.modules.update(dict.fromkeys(ABSENT))
RequirementCache.__bool__ = lambda self: not any(name in str(self.requirement) for name in ABSENT) and available(self)

import benchmarks.gpu_parts, pytest

assert pytest.main(["-m", "cuda", "--collect-only", "-qq"]) == 0
from tests.runs import fit, make_module

print(len(fit(make_module(), max_epochs=2).rounds))
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.stdout.splitlines()[-1:] == ["2"], done.stderr

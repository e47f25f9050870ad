"""Environments of the `verifiers` package, which pins other versions than ours and so has a Python of its own."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from lit_rlhf.core.errors import require
from lit_rlhf.environments.command import AgentCommand

_SCRIPT = Path(__file__).with_name("verifiers_script.py")


class Verifiers(AgentCommand):
    """An `agent` that plays an environment of `verifiers` 0.4, and returns its reward. Train on its `rows()`.

    If several of the environment's agents are played by the policy, each is a role with its own score.

    Args:
        config: A TOML file as `vf-eval` takes it. Its `env`, `select`, `client` and `sampling` tables are read.
        python: The Python in which `verifiers` and the environment are installed.
        max_processes: How many episodes each rank runs at once. Each is a process.
    """

    def __init__(self, config: str, *, python: str, max_processes: int = 32) -> None:
        require(Path(config).is_file(), f"`config` must be a TOML file for verifiers, but there is no file {config}.")
        require(shutil.which(python), f"`python` must be the Python that has verifiers, but {python} is not found.")
        # Without -P, our modules beside the script would hide the packages of the same names.
        self._script = [str(python), "-P", str(_SCRIPT), str(config)]
        super().__init__([*self._script, "play"], stdin="{verifiers_task}", max_processes=max_processes)

    def rows(self) -> list[dict[str, str]]:
        """Return a row for each selected task. Its `verifiers_task` is the task, and its `prompt` is for the logs."""
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "rows.json")
            done = subprocess.run([*self._script, "list", file], capture_output=True, text=True, errors="replace")
            require(done.returncode == 0, f"verifiers could not load the tasks:\n{done.stderr[-4000:]}")
            return json.loads(file.read_text("utf-8"))

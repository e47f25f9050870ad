"""Every documented name, parameter, config key, command and metric of a71feed still means what it did."""

import json
import pkgutil
import re
from pathlib import Path

from tests.compatibility.record import parameters
from tests.surface import surface

RECORD = Path(__file__).with_name("a71feed")
# These default to None now, and are worked out. CHANGELOG.md has the upgrade steps. No sample depends on the first.
NOW_WORKED_OUT = ("cache_tokens", "lr", "beta", "max_new_tokens")
# The record holds this name, but no user docs have shown it.
UNDOCUMENTED = ("lit_rlhf.cli.CLI",)


def recorded_parameters(path, entry):
    """Return a recorded name's parameters, with the changes of default that CHANGELOG.md announces."""
    recorded = []
    for name, kind, default in entry["parameters"]:
        if (name in NOW_WORKED_OUT and default) or (path.endswith(".GRPO") and name == "kl_coef"):
            default = "None"
        if path.endswith(".MathReward") and name == "on_timeout":  # A timeout now counts as wrong.
            default = "0.0"
        recorded.append([name, kind, default])
    return recorded


def test_every_call_means_what_it_did():
    for path, entry in json.loads((RECORD / "names.json").read_text()).items():
        if path in UNDOCUMENTED:
            continue
        then = recorded_parameters(path, entry)
        required = {name for name, _, default in then if default is None}
        now = []
        for name, kind, default in parameters(pkgutil.resolve_name(path)):
            if name in required:  # No call changes if such a parameter gains a default.
                default = None
            now.append([name, kind, default])
        assert [parameter for parameter in then if parameter not in now] == [], path
        positional = [parameter for parameter in then if parameter[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, path
        added = [parameter for parameter in now if parameter not in then]
        assert [name for name, _, default in added if not default] == [], path


def facts(lines):
    """Return one fact for each config key, each metric and each option of a command."""
    result = set()
    for line in lines:
        category, owner, rest = line.split(" ", 2)
        items = rest.split() if category == "command" else [rest]
        result.update((category, owner, item) for item in items)
    return result


def test_config_keys_commands_and_metrics_stay():
    now = [line for line in surface() if not line.startswith("lit_rlhf")]
    then = re.sub(rf" ({'|'.join(NOW_WORKED_OUT)})=\S+", r" \1=None", (RECORD / "settings.txt").read_text())
    then = then.replace(" kl_coef=0.04", " kl_coef=None")  # Only GRPO had this default.
    assert facts(then.splitlines()) - facts(now) == set()

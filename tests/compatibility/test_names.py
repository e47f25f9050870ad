"""Every name, import path, parameter, config key, command and metric of a71feed."""

import json
import pkgutil
import re
from pathlib import Path

from tests import test_surface
from tests.compatibility.record import parameters

RECORD = Path(__file__).with_name("a71feed")
NAMES = json.loads((RECORD / "names.json").read_text())
# Each None is worked out now, and CHANGELOG.md has the upgrade step. For `cache_tokens`, no sample depends on it.
NOW_WORKED_OUT = ("cache_tokens", "lr", "beta", "max_new_tokens")
for entry in NAMES.values():
    entry["parameters"] = [
        [name, kind, "None" if name in NOW_WORKED_OUT and default else default]
        for name, kind, default in entry["parameters"]
    ]
for entry in (entry for path, entry in NAMES.items() if path.endswith(".MathReward")):  # a timeout now counts as wrong
    entry["parameters"] = [
        [name, kind, "0.0" if name == "on_timeout" else default] for name, kind, default in entry["parameters"]
    ]


def test_every_call_means_what_it_did():
    for path, entry in NAMES.items():
        then, now = entry["parameters"], parameters(pkgutil.resolve_name(path))
        required = {name for name, _, default in then if default is None}  # no call changes if one gains a default
        now = [[name, kind, None if name in required else default] for name, kind, default in now]
        assert [each for each in then if each not in now] == [], path
        positional = [each for each in then if each[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, path
        assert [name for name, kind, default in now if [name, kind, default] not in then and not default] == [], path


def test_config_keys_commands_and_metrics_stay():
    def facts(lines):
        for line in lines:
            kind, name, rest = line.split(" ", 2)
            yield from ((kind, name, each) for each in (rest.split() if kind == "command" else [rest]))

    now = [line for line in test_surface.surface() if not line.startswith("lit_rlhf")]
    then = re.sub(rf" ({'|'.join(NOW_WORKED_OUT)})=\S+", r" \1=None", (RECORD / "settings.txt").read_text())
    assert set(facts(then.splitlines())) - set(facts(now)) == set()

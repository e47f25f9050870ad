"""Builds a logged run's module again, with stand-ins for its rewards, tools, environments, agent and sampler.

A replay needs none of those: the user may since have changed their code, and their servers may be gone. The loss does
depend on whether the run had them, and on the rewards' names and weights, so the stand-ins keep that much.
"""

import copy
import pkgutil
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from lightning.pytorch import Callback
from lightning.pytorch.cli import instantiate_module

from lit_rlhf._patches.lightning import set_hyperparameters
from lit_rlhf.algorithms.on_policy import OnPolicyModule
from lit_rlhf.checkpoints.log_file import FitRecord
from lit_rlhf.checkpoints.settings import UNSTORED
from lit_rlhf.checkpoints.trust import refused_code, without_remote_code
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.redaction import SECRET, settings_with
from lit_rlhf.rewards.reward import Reward
from lit_rlhf.types import Episode, Request, Sampling

_MODELS = ("policy", "reference", "critic", "teacher", "tokenizer")
_REPLACED = ("reward", "tools", "environment_factory", "agent", "sampler")


@dataclass(frozen=True, kw_only=True)
class Supplies:
    """What the user gives for a replay, beside the log. Each field is the argument of `rewind` that has its name."""

    module_class: type[OnPolicyModule] | None = None
    arguments: Mapping[str, object] = field(default_factory=dict)
    callbacks: Sequence[Callback] = ()
    allow: Collection[str] = ()
    trust_remote_code: bool = False
    weights_only: bool | None = None


def require_buildable(fit: FitRecord, supplies: Supplies) -> None:
    """Refuse a log that lacks an argument of its module, or that names code which the user has not allowed."""
    needed = _logged_arguments(fit, supplies)
    if supplies.module_class is None:
        needed["module_class"] = {"class_path": fit.module["class"]}
    for marker, lost in ((UNSTORED, "Python objects"), (SECRET, "secrets")):
        names = dict.fromkeys(place.partition(".")[0] for place in settings_with(marker, needed))
        keywords = ", ".join(f"{name}=..." for name in names)
        require(
            not names,
            f"A log cannot store the {lost} that the run was given. Pass them again in Python, as they were before "
            f"training: lit_rlhf.rewind(run, round=..., output=..., {keywords}).",
        )
    for name in _MODELS:
        path = needed.get(name)
        require(
            not isinstance(path, str) or Path(path).exists() or not Path(fit.working_folder, path).exists(),
            f"The run's `{name}` is {path}, relative to {fit.working_folder}. Call `rewind` from that folder.",
        )
    if supplies.weights_only is False:
        return
    for setting, name in refused_code(needed, supplies.allow):
        raise UsageError(
            f"The run's `{setting}` names {name!r}, and a log does not decide which code runs. If you trust it, add "
            f"`--allow {name}`, or in Python allow=[{name!r}]."
        )


def build_module(fit: FitRecord, supplies: Supplies) -> OnPolicyModule:
    """Return the module as that `fit` had it before it loaded any weights. Call `require_buildable` first."""
    module_class = supplies.module_class or _import_class(fit.module["class"])
    # A model that the user gave is trained in place, and the next `fit` must find it untouched.
    given: dict[str, Any] = copy.deepcopy(dict(supplies.arguments))
    arguments = _logged_arguments(fit, supplies) | _stand_ins(fit) | given
    settings = fit.module["settings"]
    if "_instantiator" in settings:  # LightningCLI built it, so its settings hold classes as a config does.
        module = instantiate_module(module_class, arguments)
    else:
        module = module_class(**arguments)
    set_hyperparameters(module, settings)
    module.config_has_defaults = fit.module["config_has_defaults"]
    module.restore_defaults(fit.module["defaults"])
    module.fix_seed(fit.module["seed"])
    module.date = fit.module["date"]
    if fit.trainer["device"] != "cpu":  # The log then has no experts.
        module.routing_replay = False
    return module


def _import_class(path: str) -> type[OnPolicyModule]:
    try:
        module_class = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise UsageError(f"The run's module is a {path}, which cannot be imported here: {error}.") from error
    is_module = isinstance(module_class, type) and issubclass(module_class, OnPolicyModule)
    require(is_module, f"The log names {path} as its module, which is no `OnPolicyModule`.")
    return module_class


def _logged_arguments(fit: FitRecord, supplies: Supplies) -> dict[str, Any]:
    """Return the module's arguments that are taken from the log."""
    arguments = {}
    for name, value in fit.module["settings"].items():
        if not name.startswith("_") and name not in _REPLACED and name not in supplies.arguments:
            arguments[name] = value
    if arguments.get("model_kwargs"):  # Without the token that the run was given, the hub's client finds its own.
        arguments["model_kwargs"] = {key: value for key, value in arguments["model_kwargs"].items() if value != SECRET}
    if supplies.trust_remote_code or supplies.weights_only is False:
        return arguments
    return without_remote_code(arguments)


def _stand_ins(fit: FitRecord) -> dict[str, Any]:
    """Return a stand-in for each of the `_REPLACED` arguments that the run was given."""
    settings = fit.module["settings"]
    by_argument = {
        "tools": [_tool],
        "environment_factory": _Environment,
        "agent": _agent,
        "sampler": None if fit.module["has_builtin_sampler"] else _Sampler(),
    }
    stand_ins: dict[str, Any] = {name: stand_in for name, stand_in in by_argument.items() if settings.get(name)}
    if "reward" in settings or stand_ins.keys() & {"environment_factory", "agent"}:  # Those two may give scores.
        function = _RewardFunction(is_rule_based=fit.module["is_rule_based"])
        stand_ins["reward"] = [Reward(function, name, weight) for name, weight in fit.reward_weights.items()] or None
    return stand_ins


def _never_called() -> NoReturn:
    raise UsageError("The module asked for a sample or a score of its own, and a replay has only those of the log.")


@dataclass
class _RewardFunction:
    is_rule_based: bool  # It decides GRPO's default `kl_coef`.

    def __call__(self, completions: list) -> list[float]:
        _never_called()


def _tool() -> str:
    """Stand in for the run's tools."""
    _never_called()


class _Environment:
    def reset(self) -> None:
        _never_called()


def _agent(base_url: str, api_key: str) -> None:
    _never_called()


class _Sampler:
    def sample(self, policy: Any, requests: Sequence[Request], sampling: Sampling) -> list[Episode]:
        _never_called()

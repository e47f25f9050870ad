"""The format version, the upgrade of older checkpoints, and the checks that a checkpoint fits a run's models."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.checkpoints.import_paths import with_public_paths
from lit_rlhf.core.errors import require

# The key of our part in Lightning's checkpoint.
KEY = "lit_rlhf"
FORMAT_VERSION = 1


def lit_rlhf_part(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return our part of a checkpoint, and refuse a checkpoint that has none or is of another format version."""
    require(
        isinstance(checkpoint, Mapping) and KEY in checkpoint, "This checkpoint was not saved by a lit_rlhf module."
    )
    version = checkpoint[KEY].get("format_version")
    require(
        version == FORMAT_VERSION,
        f"The checkpoint has format version {version}, and this lit_rlhf reads up to {FORMAT_VERSION}: "
        "upgrade lit_rlhf.",
    )
    return checkpoint[KEY]


def data_part(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the data module's state. Lightning stores it under the name of the class, which may have changed."""
    for part in checkpoint.values():
        if isinstance(part, dict) and "stepped_data" in part:
            return part
    return None


def saved_defaults(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of the `Defaults` with which a checkpoint's run began."""
    return lit_rlhf_part(checkpoint)["state"]["defaults"]


# Upgrading older checkpoints


def migrate(checkpoint: dict[str, Any]) -> None:
    """Upgrade a checkpoint of any release in place, so that it holds everything that a current one does.

    Every reader calls this, and a second call changes nothing.
    """
    saved = lit_rlhf_part(checkpoint)
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        if key in checkpoint:
            checkpoint[key] = with_public_paths(checkpoint[key])
    for key in ("tokenizer", "rewards", "trainer"):
        saved.setdefault(key, {})
    _migrate_run_state(saved, checkpoint.get("hyper_parameters", {}))
    _migrate_policy(saved["state"]["policy"], saved["shapes"])
    data = data_part(checkpoint)
    if data:
        _migrate_data(data, checkpoint["global_step"], checkpoint["epoch"])


def _migrate_run_state(saved: dict[str, Any], settings: Mapping[str, Any]) -> None:
    """Fill in the keys of the module's `run_state` that older releases did not save."""
    state = saved["state"]
    if "defaults" not in state:  # The releases a71feed and 71a96b9 saved none.
        state["defaults"] = _released_defaults(state, settings)
        prompt_format = state["prompt_format"]
        has_template_alone = prompt_format.get("template") and prompt_format.get("chat") is None
        if has_template_alone:  # In those releases, a `template` was a raw format unless a `chat_template` was given.
            prompt_format["chat"] = None if prompt_format.get("chat_template") else False

    # The optimizer's class is known only where the run used the default one.
    uses_default_optimizer = "optimizer" in settings and settings["optimizer"] is None
    state.setdefault("optimizer_name", "AdamW" if uses_default_optimizer else "")
    state.setdefault("tools", [])

    started = saved.get("run", {}).get("started")
    date = None
    if started:
        date = datetime.fromtimestamp(started).isoformat()
    state.setdefault("date", date)


def _released_defaults(state: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of the `Defaults` with which every run began, up to the release 71a96b9."""
    overridden_by_optimizer = {}
    if settings.get("optimizer", True):
        overridden_by_optimizer = {name: settings.get(name) for name in ("lr", "weight_decay")}
    return {
        "adapter_lr_factor": 1.0,
        "head_lr": 0.0,
        "simpo_beta": 0.1,
        "max_new_tokens": 128,
        "mixed_precision": False,
        "overridden_by_optimizer": overridden_by_optimizer,
        "critic_in_policy_group": "critic_lr" in settings and settings["critic_lr"] is None,
        "raw_templates": not state["prompt_format"].get("chat"),
        "routing_replay": False,
        "rule_based_kl_coef": 0.04,
        "adaptive_selection": False,
    }


def _migrate_policy(recipe: dict[str, Any], trained_shapes: Mapping[str, list[int]]) -> None:
    """Fill in the keys of `describe_policy` that older releases did not save."""
    recipe.setdefault("loads_as_causal_lm", True)
    adapter = recipe["lora"]
    if adapter and "target_parameters" not in adapter:
        adapter["target_parameters"] = None
        if any(".experts.lora_A." in name for name in trained_shapes):
            # These are the parameters of experts that peft's "all-linear" adapted.
            adapter["target_parameters"] = ["gate.weight", "gate_up_proj", "down_proj"]


def _migrate_data(data: dict[str, Any], step: int, epoch: int) -> None:
    """Fill in the keys of the data module's state that older releases did not save.

    `may_be_misread` marks a run whose conversations may have been tokenised differently than they are today.
    """
    if data["stepped_data"] == "examples":
        data.setdefault("may_be_misread", True)
        data.setdefault("step", step)
        data.setdefault("epoch", epoch)
        data.setdefault("steps_per_epoch", None)
        data.setdefault("start", [0, 0])
    elif data["stepped_data"] == "rounds":
        data.setdefault("may_be_misread", "stream" not in data)  # Only the release a71feed has no `stream`.
        data.setdefault("columns", [])
        data.setdefault("column_names", ["ground_truth", *(name for digests in data["columns"] for name in digests)])
        data.setdefault("ahead", [])
        data.setdefault("unscored", [])
        data.setdefault("num_prompts", None)
        data.setdefault("selection", None)
        if data["experience"]:
            data["experience"].setdefault("policy_version", data["first_step"])
    data.setdefault("stream", None)


# Checking that a checkpoint fits a run's models


def require_same_shapes(saved: Mapping[str, list[int]], current: Mapping[str, list[int]]) -> None:
    """Refuse a checkpoint unless it trained the same parameters as this run, in the same shapes."""
    for name in {**saved, **current}:
        in_checkpoint = _describe_shape(saved.get(name))
        in_run = _describe_shape(current.get(name))
        require(
            in_checkpoint == in_run,
            f"The checkpoint was made with another model, algorithm, `critic` or `lora`: {name} {in_checkpoint} there, "
            f"and {in_run} here.",
        )


def _describe_shape(shape: list[int] | None) -> str:
    if shape is None:
        return "is not trained"
    return f"has shape {shape}"


def require_same_sources(saved: Mapping[str, Tensor], current: Mapping[str, Tensor]) -> None:
    """Refuse a checkpoint unless each network's fingerprint matches. An empty fingerprint matches any other."""
    for name in sorted(saved.keys() & current.keys()):
        if not len(saved[name]) or not len(current[name]):
            continue
        require(
            same_weights(saved[name], current[name]),
            f"The checkpoint was made from another base model: `{name}` does not have the weights that its run "
            f"started from. Give the same `{name}` as then. If that was an export which has been replaced, it is "
            "now in `earlier` beside it.",
        )


def same_weights(first: Tensor, second: Tensor) -> bool:
    """Return whether two fingerprints are equal, but for values that one of them has cast to 16 bits."""
    if first.shape != second.shape:
        return False
    first = first.cpu()
    second = second.cpu()
    for dtype in (torch.bfloat16, torch.float16):
        for exact, rounded in ((first, second), (second, first)):
            # ZeRO-3 used to round weights as they loaded, except those that a model keeps in fp32.
            if ((rounded == exact.to(dtype).float()) | (rounded == exact)).all():
                return True
    return False

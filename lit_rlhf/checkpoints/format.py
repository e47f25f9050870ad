"""The format version, the upgrade of older checkpoints, and the checks that a checkpoint belongs to this run."""

from collections.abc import Mapping
from datetime import datetime
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.core.errors import require

KEY = "lit_rlhf"  # our part of Lightning's checkpoint
FORMAT_VERSION = 1


def own_part(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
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


def migrate(checkpoint: dict[str, Any]) -> None:
    """Give a checkpoint of any release all that today's hold. Every reader calls this, perhaps twice."""
    saved = own_part(checkpoint)
    state = saved["state"]
    settings = checkpoint.get("hyper_parameters", {})
    if "defaults" not in state:  # a71feed and 71a96b9
        state["defaults"] = _released_defaults(state, settings)
        prompt_format = state["prompt_format"]
        if prompt_format.get("template") and prompt_format.get("chat") is None:  # a `template` was a raw format
            prompt_format["chat"] = None if prompt_format.get("chat_template") else False
    # The class of any other optimizer than the default was not recorded.
    state.setdefault("optimizer_name", "AdamW" if settings.get("optimizer", "unknown") is None else "")
    state.setdefault("tools", [])
    started = saved.get("run", {}).get("started")
    state.setdefault("date", datetime.fromtimestamp(started).isoformat() if started else None)
    saved.setdefault("tokenizer", {})
    saved.setdefault("rewards", {})
    saved.setdefault("trainer", {})
    recipe = state["policy"]
    recipe.setdefault("loads_as_causal_lm", True)
    if recipe["lora"] and "target_parameters" not in recipe["lora"]:  # what peft's "all-linear" made of experts
        has_experts = any(".experts.lora_A." in name for name in saved["shapes"])
        recipe["lora"]["target_parameters"] = ["gate.weight", "gate_up_proj", "down_proj"] if has_experts else None
    if data := data_part(checkpoint):
        _migrate_data(data, checkpoint["global_step"], checkpoint["epoch"])


def _released_defaults(state: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of the `Defaults` with which every run began, up to 71a96b9."""
    overridden = {name: settings.get(name) for name in ("lr", "weight_decay")}
    return {
        "adapter_lr_factor": 1.0,
        "head_lr": 0.0,
        "simpo_beta": 0.1,
        "max_new_tokens": 128,
        "mixed_precision": False,
        "overridden_by_optimizer": overridden if settings.get("optimizer", True) else {},
        "critic_in_policy_group": settings.get("critic_lr", "unknown") is None,
        "raw_templates": not state["prompt_format"].get("chat"),
    }


def _migrate_data(data: dict[str, Any], step: int, epoch: int) -> None:
    """`may_be_misread` marks a run whose conversations may have had other tokens than they have today."""
    if data["stepped_data"] == "examples":
        data.setdefault("may_be_misread", True)
        data.setdefault("step", step)
        data.setdefault("epoch", epoch)
        data.setdefault("steps_per_epoch", None)
        data.setdefault("start", [0, 0])
    elif data["stepped_data"] == "rounds":
        data.setdefault("may_be_misread", "stream" not in data)  # a71feed
        data.setdefault("columns", [])
        data.setdefault("ahead", [])
        data.setdefault("num_prompts", None)
        if data["experience"]:
            data["experience"].setdefault("policy_version", data["first_step"])
    data.setdefault("stream", None)


def data_part(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the data module's state. Lightning files it under the name of its class, which may have changed."""
    return next((part for part in checkpoint.values() if isinstance(part, dict) and "stepped_data" in part), None)


def saved_defaults(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of the `Defaults` with which a checkpoint's run began."""
    return own_part(checkpoint)["state"]["defaults"]


def same_weights(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    first, second = first.cpu(), second.cpu()
    halves = (torch.bfloat16, torch.float16)
    rounded = any(
        torch.equal(a.to(dtype).float(), b) for a, b in ((first, second), (second, first)) for dtype in halves
    )
    return rounded or torch.equal(first, second)


def require_same_sources(saved: Mapping[str, Tensor], current: Mapping[str, Tensor]) -> None:
    for name in sorted(saved.keys() & current.keys()):
        require(
            not len(saved[name]) or not len(current[name]) or same_weights(saved[name], current[name]),
            f"The checkpoint was made from another base model: `{name}` does not have the weights that its run "
            f"started from. Give the same `{name}` as then. If that was an export which has been replaced, it is "
            "now in `earlier` beside it.",
        )


def require_same_shapes(saved: Mapping[str, list[int]], current: Mapping[str, list[int]]) -> None:
    for name in {**saved, **current}:
        there, here = (
            f"has shape {shapes[name]}" if name in shapes else "is not trained" for shapes in (saved, current)
        )
        require(
            there == here,
            f"The checkpoint was made with another model, algorithm, `critic` or `lora`: {name} {there} there, "
            f"and {here} here.",
        )

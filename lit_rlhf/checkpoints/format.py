"""The format version, and the checks that a checkpoint belongs to this run."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.errors import require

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


def saved_defaults(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of the `Defaults` with which a checkpoint's run began.

    Up to 71a96b9 a checkpoint stored none, and they were always the ones below.
    """
    state = own_part(checkpoint)["state"]
    if "defaults" in state:
        return state["defaults"]
    settings = checkpoint.get("hyper_parameters", {})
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


def saved_prompt_format(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return how a run formatted its prompts. Up to 71a96b9, a `template` was a raw format unless `chat` was stored."""
    settings = dict(state["prompt_format"])
    if "defaults" not in state and settings.get("template") and settings.get("chat") is None:
        settings["chat"] = None if settings.get("chat_template") else False
    return settings


def saved_optimizer_name(checkpoint: Mapping[str, Any]) -> str | None:
    """Return the name of the class whose state a checkpoint holds. Of an older one, only the default is known."""
    used_the_default = checkpoint.get("hyper_parameters", {}).get("optimizer", "unknown") is None
    return own_part(checkpoint)["state"].get("optimizer_name", "AdamW" if used_the_default else None) or None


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

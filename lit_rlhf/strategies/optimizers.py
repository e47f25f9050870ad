"""Parameter groups, and the Adam that suits the strategy."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import nn
from torch.optim import Optimizer

from lit_rlhf.errors import require
from lit_rlhf.strategies.zero import offloads_optimizer


def build_optimizer(
    trainer: Trainer,
    parameters: Iterable[tuple[str, nn.Parameter]],
    *,
    given: Callable[[Any], Optimizer] | None,
    lr: float,
    weight_decay: float,
    rates: Mapping[str, float],
    multipliers: Mapping[str, float],
) -> Optimizer:
    """One optimizer, as DeepSpeed demands. `rates` are absolute, by name prefix; `multipliers` go by name part."""
    trainable = {name: parameter for name, parameter in parameters if parameter.requires_grad}
    require(trainable, "Every parameter of `policy` is frozen, so there is nothing to train.")
    for part in multipliers:
        require(
            any(part in name for name in trainable), f"`lr_multipliers`: no trained parameter has {part!r} in its name."
        )
    members: dict[tuple[float | None, float], list[nn.Parameter]] = {}
    for name, parameter in trainable.items():
        rate = next((rate for prefix, rate in rates.items() if name.startswith(prefix)), None)
        multiplier = next((multiplier for part, multiplier in multipliers.items() if part in name), 1.0)
        members.setdefault((rate, multiplier), []).append(parameter)

    groups = [{"params": group} for group in members.values()]
    if given is None:
        # A fused step unscales fp16 gradients itself, too late for clipping and for our checks.
        fused = getattr(trainer.precision_plugin, "scaler", None) is None and not offloads_optimizer(trainer)
        optimizer: Optimizer = torch.optim.AdamW(groups, lr=lr, weight_decay=weight_decay, fused=fused or None)
    else:
        optimizer = given(groups)
    for group, (rate, multiplier) in zip(optimizer.param_groups, members, strict=True):
        group["lr"] = (group["lr"] if rate is None else rate) * multiplier
    is_adam = type(optimizer) in (torch.optim.Adam, torch.optim.AdamW)
    return _as_cpu_adam(optimizer) if is_adam and offloads_optimizer(trainer) else optimizer


def _as_cpu_adam(adam: Optimizer) -> Optimizer:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    if adam.defaults["amsgrad"] or adam.defaults["maximize"]:
        return adam  # DeepSpeed's kernel has neither
    shared = ("lr", "betas", "eps", "weight_decay")
    groups = [{key: group[key] for key in ("params", *shared)} for group in adam.param_groups]
    defaults = {key: adam.defaults[key] for key in shared}
    return DeepSpeedCPUAdam(groups, adamw_mode=adam.defaults["decoupled_weight_decay"], **defaults)

"""One optimizer, with a rate for each kind of parameter and a schedule that counts optimizer steps."""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import transformers
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_rlhf.checkpoints.settings import plain
from lit_rlhf.core.defaults import Defaults
from lit_rlhf.core.errors import require, require_choice, require_count, require_number
from lit_rlhf.data.steps import planned_steps
from lit_rlhf.distributed.strategy import default_optimizer, for_strategy, require_shardable_optimizer

Decay = Literal["constant", "linear", "cosine"]
_SCHEDULES = {"constant": "constant_with_warmup", "linear": "linear", "cosine": "cosine"}


class Rates(NamedTuple):
    """What a module says about its learning rates.

    Attributes:
        whole_weights: The default rate of weights that train whole.
        by_prefix: Rates that the user set for a part, such as the critic, by the start of a parameter's name.
        new_head: The parameters of a value head or a score head that starts untrained.
        head_inputs: The width of the hidden state that this head reads.
        lr_covers_head: Whether an explicit `lr` holds for that head too. It does not if the head has its own option.
    """

    whole_weights: float
    by_prefix: Mapping[str, float] = {}
    new_head: Collection[nn.Parameter] = frozenset()
    head_inputs: int = 1
    lr_covers_head: bool = True


class _Group(NamedTuple):
    """Parameters that share a learning rate."""

    kind: Literal["weights", "adapters", "new head", "own rate"]
    own_rate: float | None
    multiplier: float


@dataclass
class Optimization:
    """Each field is the module's option of the same name."""

    lr: float | None
    weight_decay: float
    optimizer: Callable | None
    lr_multipliers: dict[str, float] | None
    warmup_steps: int
    lr_decay: Decay
    lr_scheduler: Callable | None

    def __post_init__(self) -> None:
        if self.lr is not None:
            require_number("lr", self.lr)
        require_number("weight_decay", self.weight_decay)
        require_count("warmup_steps", self.warmup_steps, minimum=0)
        require_choice("lr_decay", self.lr_decay, _SCHEDULES)
        self.lr_multipliers = dict(self.lr_multipliers or {})
        for multiplier in self.lr_multipliers.values():
            require_number("lr_multipliers", multiplier)
        require(not (self.lr_scheduler and self._has_schedule), "Set `lr_scheduler`, or `warmup_steps` and `lr_decay`.")
        self.optimizer = _maker("optimizer", self.optimizer)
        self.lr_scheduler = _maker("lr_scheduler", self.lr_scheduler)
        self.optimizer_settings: list[dict[str, Any]] = []  # of each parameter group, as configured
        self.rates_in_use: dict[str, float] = {}  # by kind of parameter, before any multiplier
        self.optimizer_name = ""  # of the class in use
        self.resumed_optimizer_name: str | None = None  # of the class whose state a checkpoint is about to bring
        # Lightning's own CLI writes each default of an optimizer into the config, where it looks like the user's.
        self.config_has_defaults = True

    @property
    def _has_schedule(self) -> bool:
        return bool(self.warmup_steps) or self.lr_decay != "constant"

    def configure(self, trainer: Trainer, module: LightningModule, rates: Rates, defaults: Defaults) -> Any:
        """Return what `configure_optimizers` returns."""
        optimizer = for_strategy(trainer, self._build_optimizer(trainer, module, rates, defaults))
        keys = ("lr", "betas", "eps", "weight_decay", "momentum")
        self.optimizer_settings = [plain({k: group[k] for k in keys if k in group}) for group in optimizer.param_groups]
        if self.lr_scheduler:
            scheduler = self.lr_scheduler(optimizer)
            require(
                not isinstance(scheduler, ReduceLROnPlateau), "`lr_scheduler` counts steps; it cannot watch a metric."
            )
        elif self._has_schedule:
            steps = planned_steps(trainer)
            require(steps or self.lr_decay == "constant", "`lr_decay` needs the Trainer's `max_epochs` or `max_steps`.")
            scheduler = transformers.get_scheduler(_SCHEDULES[self.lr_decay], optimizer, self.warmup_steps, steps)
        else:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _build_optimizer(
        self, trainer: Trainer, module: LightningModule, rates: Rates, defaults: Defaults
    ) -> Optimizer:
        """DeepSpeed takes one optimizer only, so each rate is a parameter group of it."""
        members = self._group_parameters(module, rates, defaults)
        groups = [{"params": parameters} for parameters in members.values()]
        if self.optimizer is None:
            optimizer = default_optimizer(trainer, groups, rates.whole_weights, self.weight_decay)
        else:
            optimizer = self.optimizer(groups)
        self._require_usable(optimizer, trainer)
        spec = module.hparams.get("optimizer") if self.config_has_defaults else None
        in_config = spec.get("init_args", {}) if isinstance(spec, Mapping) else {}
        agree = partial(_agreed_value, type(optimizer), in_config, defaults)

        self.rates_in_use = {}
        for parameter_group, group in zip(optimizer.param_groups, members, strict=True):
            lr = self.lr
            if self.optimizer:
                lr = agree("lr", self.lr, parameter_group["lr"])
            if self.optimizer and self.weight_decay:
                require("weight_decay" in parameter_group, "`weight_decay` is set, but `optimizer` has no decay.")
                parameter_group["weight_decay"] = agree(
                    "weight_decay", self.weight_decay, parameter_group["weight_decay"]
                )
            rate = _rate_of(group, lr, rates, defaults)
            parameter_group["lr"] = rate * group.multiplier
            self.rates_in_use[group.kind] = rate
        return optimizer

    def _require_usable(self, optimizer: Optimizer, trainer: Trainer) -> None:
        require_shardable_optimizer(type(optimizer), trainer)
        self.optimizer_name = type(optimizer).__name__
        saved = self.resumed_optimizer_name
        require(
            saved is None or _state_layout(saved) == _state_layout(self.optimizer_name),
            f"The checkpoint holds the state of {saved}, which the `optimizer` {self.optimizer_name} cannot use. "
            "Resume with the same optimizer, or export the model and start a new run from it.",
        )

    def _group_parameters(
        self, module: nn.Module, rates: Rates, defaults: Defaults
    ) -> dict[_Group, list[nn.Parameter]]:
        """The groups do not depend on `lr`, so that a resumed run may change it."""
        trainable = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        require(trainable, "Every parameter of `policy` is frozen, so there is nothing to train.")
        multipliers = self.lr_multipliers or {}
        for part in multipliers:
            is_used = any(part in name for name in trainable)
            require(is_used, f"`lr_multipliers`: no trained parameter has {part!r} in its name.")
        members: dict[_Group, list[nn.Parameter]] = {}
        for name, parameter in trainable.items():
            own_rate = next((rate for prefix, rate in rates.by_prefix.items() if name.startswith(prefix)), None)
            multiplier = next((factor for part, factor in multipliers.items() if part in name), 1.0)
            if defaults.critic_in_policy_group and own_rate == self.lr:  # as the saved optimizer state has it
                own_rate = None
            if own_rate is not None:
                group = _Group("own rate", own_rate, multiplier)
            elif defaults.head_lr and parameter in rates.new_head:
                group = _Group("new head", None, multiplier)
            elif defaults.adapter_lr_factor != 1 and ".lora_" in name:
                group = _Group("adapters", None, multiplier)
            else:
                group = _Group("weights", None, multiplier)
            members.setdefault(group, []).append(parameter)
        return members


def _state_layout(optimizer_name: str) -> str:
    """Return one name for the optimizers that can use each other's state."""
    return optimizer_name.removeprefix("Paged").removeprefix("DeepSpeedCPU").replace("AdamW", "Adam")


def _rate_of(group: _Group, lr: float | None, rates: Rates, defaults: Defaults) -> float:
    if group.own_rate is not None:
        return group.own_rate
    if group.kind == "new head" and (lr is None or not rates.lr_covers_head):
        # Adam moves each of the head's weights by about the rate, so its output moves in proportion to its width.
        head_lr = min(defaults.head_lr, 1 / rates.head_inputs)
        return max(lr or rates.whole_weights, head_lr)
    if lr is not None:
        return lr
    return rates.whole_weights * (defaults.adapter_lr_factor if group.kind == "adapters" else 1)


def _agreed_value(
    kind: type,
    in_config: Mapping[str, Any],
    defaults: Defaults,
    name: str,
    of_module: float | None,
    of_optimizer: float,
) -> float | None:
    """Return a setting that the module and a user's optimizer both take, from whichever was given it.

    It is None if neither was. A default of the optimizer's class, such as AdamW's rate of 1e-3, counts as not given.
    """
    overridden = defaults.overridden_by_optimizer
    if name in overridden and of_module in (None, overridden[name]):
        return of_optimizer
    signatures = (inspect.signature(parent).parameters for parent in kind.__mro__ if issubclass(parent, Optimizer))
    of_class = next((parameters[name].default for parameters in signatures if name in parameters), None)
    # A value that the user wrote is another object than the default, even if the two are equal.
    was_left_out = of_optimizer is of_class
    may_be_filled_in = name in in_config and of_optimizer == of_class
    if of_module is None:
        require(
            not (was_left_out and may_be_filled_in),
            f"`optimizer` has its class's default `{name}` of {of_optimizer}, which is not meant for language models. "
            f"Set the module's `{name}`.",
        )
        return None if was_left_out else of_optimizer
    require(
        was_left_out or may_be_filled_in or of_optimizer == of_module,
        f"`{name}` is {of_module}, but `optimizer` sets its own to {of_optimizer}. Set it in one place only.",
    )
    return of_module


def _maker(name: str, given: Callable | str | None) -> Callable | None:
    maker = pkgutil.resolve_name(given) if isinstance(given, str) else given  # a checkpoint holds its import path
    require(maker is None or callable(maker), f"`{name}` takes a class or a function that makes one, not an instance.")
    return maker


def clip_gradients(module: nn.Module, limit: float | None, *, by_value: bool, norms: Mapping[str, float]) -> None:
    """Parameters whose name starts with a key of `norms` are clipped to that norm, apart from the rest."""
    shares: dict[str | None, list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.grad is not None:
            shares.setdefault(next(filter(name.startswith, norms), None), []).append(parameter)
    for prefix, parameters in shares.items():
        if prefix is not None:
            torch.nn.utils.clip_grad_norm_(parameters, norms[prefix])
        elif limit:
            (torch.nn.utils.clip_grad_value_ if by_value else torch.nn.utils.clip_grad_norm_)(parameters, limit)

"""One optimizer, with a rate for each kind of parameter and a schedule that counts optimizer steps."""

import inspect
import math
import pkgutil
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from lit_rlhf.checkpoints.settings import plain
from lit_rlhf.core.defaults import Defaults
from lit_rlhf.core.errors import UsageError, require, require_choice, require_count, require_number
from lit_rlhf.data.steps import planned_steps
from lit_rlhf.distributed.strategy import default_optimizer, for_strategy, require_shardable_optimizer

Decay = Literal["constant", "linear", "cosine"]

_RECORDED_SETTINGS = ("lr", "betas", "eps", "weight_decay", "momentum")


class Rates(NamedTuple):
    """What a module says about its learning rates.

    Attributes:
        default_lr: The default rate of weights that train without an adapter.
        by_prefix: Rates that the user set for a part, such as the critic, by the start of a parameter's name.
        new_head: The parameters of a value head or a score head that starts untrained.
        head_inputs: The width of the hidden state that this head reads.
        lr_covers_head: Whether an explicit `lr` holds for that head too. It does not if the head has its own option.
    """

    default_lr: float
    by_prefix: Mapping[str, float] = {}
    new_head: Collection[nn.Parameter] = frozenset()
    head_inputs: int = 1
    lr_covers_head: bool = True


class _GroupKey(NamedTuple):
    """What the parameters that share a learning rate have in common."""

    role: Literal["weights", "adapters", "new head", "own rate"]
    own_rate: float | None
    multiplier: float


@dataclass
class Optimization:
    """Builds a module's optimizer and schedule. Each field is the module's option of the same name."""

    lr: float | None
    weight_decay: float
    optimizer: Callable | None
    lr_multipliers: dict[str, float] | None
    warmup_steps: int | float
    lr_decay: Decay
    min_lr_ratio: float
    lr_scheduler: Callable | None

    def __post_init__(self) -> None:
        if self.lr is not None:
            require_number("lr", self.lr)
        require_number("weight_decay", self.weight_decay)
        require_number("warmup_steps", self.warmup_steps)
        if self.warmup_steps >= 1:
            require_count("warmup_steps", self.warmup_steps)
        require_choice("lr_decay", self.lr_decay, get_args(Decay))
        require_number("min_lr_ratio", self.min_lr_ratio, at_most=1)
        require(not self.min_lr_ratio or self.lr_decay != "constant", "`min_lr_ratio` needs an `lr_decay`.")
        self.lr_multipliers = dict(self.lr_multipliers or {})
        for multiplier in self.lr_multipliers.values():
            require_number("lr_multipliers", multiplier)
        require(not (self.lr_scheduler and self._has_schedule), "Set `lr_scheduler`, or `warmup_steps` and `lr_decay`.")
        self.optimizer = _resolve_factory("optimizer", self.optimizer)
        self.lr_scheduler = _resolve_factory("lr_scheduler", self.lr_scheduler)
        self.optimizer_settings: list[dict[str, Any]] = []  # of each parameter group, as configured
        self.rates_in_use: dict[str, float] = {}  # by the parameters' role, before any multiplier
        self.optimizer_name = ""  # of the class in use
        self.resumed_optimizer_name: str | None = None  # of the class whose state a checkpoint is about to bring

    @property
    def _has_schedule(self) -> bool:
        return bool(self.warmup_steps) or self.lr_decay != "constant"

    def configure(
        self, trainer: Trainer, module: LightningModule, rates: Rates, defaults: Defaults, *, config_has_defaults: bool
    ) -> Any:
        """Return what `configure_optimizers` returns.

        DeepSpeed takes only one optimizer, so each learning rate is a parameter group of it. `config_has_defaults`
        says that a parser may have written the optimizer's own defaults into the module's config.
        """
        groups = self._group_parameters(module, rates, defaults)
        parameter_groups = [{"params": parameters} for parameters in groups.values()]
        if self.optimizer is None:
            optimizer = default_optimizer(trainer, parameter_groups, rates.default_lr, self.weight_decay)
        else:
            optimizer = self.optimizer(parameter_groups)
        self._require_usable(optimizer, trainer)

        in_config = {}
        spec = module.hparams.get("optimizer")
        if config_has_defaults and isinstance(spec, Mapping):
            in_config = spec.get("init_args", {})
        self._set_rates(optimizer, list(groups), rates, defaults, in_config)

        optimizer = for_strategy(trainer, optimizer)
        self.optimizer_settings = [_recorded_settings(group) for group in optimizer.param_groups]
        scheduler = self._build_scheduler(trainer, optimizer)
        if scheduler is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def _group_parameters(
        self, module: nn.Module, rates: Rates, defaults: Defaults
    ) -> dict[_GroupKey, list[nn.Parameter]]:
        """Group the parameters that train. The groups do not depend on `lr`, so that a resumed run may change it."""
        trainable = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
        require(trainable, "Every parameter of `policy` is frozen, so there is nothing to train.")
        for part in self.lr_multipliers or {}:
            is_used = any(part in name for name in trainable)
            require(is_used, f"`lr_multipliers`: no trained parameter has {part!r} in its name.")
        groups: dict[_GroupKey, list[nn.Parameter]] = {}
        for name, parameter in trainable.items():
            key = self._group_key(name, parameter, rates, defaults)
            groups.setdefault(key, []).append(parameter)
        return groups

    def _group_key(self, name: str, parameter: nn.Parameter, rates: Rates, defaults: Defaults) -> _GroupKey:
        multipliers = self.lr_multipliers or {}
        multiplier = next((factor for part, factor in multipliers.items() if part in name), 1.0)
        own_rate = next((rate for prefix, rate in rates.by_prefix.items() if name.startswith(prefix)), None)
        if defaults.critic_in_policy_group and own_rate == self.lr:  # The saved optimizer state has them in one group.
            own_rate = None
        if own_rate is not None:
            return _GroupKey("own rate", own_rate, multiplier)
        if defaults.head_lr and parameter in rates.new_head:
            return _GroupKey("new head", None, multiplier)
        if defaults.adapter_lr_factor != 1 and ".lora_" in name:
            return _GroupKey("adapters", None, multiplier)
        return _GroupKey("weights", None, multiplier)

    def _require_usable(self, optimizer: Optimizer, trainer: Trainer) -> None:
        """Refuse an optimizer that the strategy cannot shard, or that cannot use the checkpoint's state."""
        require_shardable_optimizer(type(optimizer), trainer)
        self.optimizer_name = type(optimizer).__name__
        saved = self.resumed_optimizer_name
        require(
            saved is None or _state_layout(saved) == _state_layout(self.optimizer_name),
            f"The checkpoint holds the state of {saved}, which the `optimizer` {self.optimizer_name} cannot use. "
            "Resume with the same optimizer, or export the model and start a new run from it.",
        )

    def _set_rates(
        self,
        optimizer: Optimizer,
        keys: list[_GroupKey],
        rates: Rates,
        defaults: Defaults,
        in_config: Mapping[str, Any],
    ) -> None:
        """Give each parameter group its learning rate and, in a user's optimizer, the module's weight decay."""
        agreed_value = partial(_agreed_value, type(optimizer), in_config, defaults)
        self.rates_in_use = {}
        for group, key in zip(optimizer.param_groups, keys, strict=True):
            lr = self.lr
            if self.optimizer:
                lr = agreed_value("lr", self.lr, group["lr"])
            if self.optimizer and self.weight_decay:
                require("weight_decay" in group, "`weight_decay` is set, but `optimizer` has no decay.")
                group["weight_decay"] = agreed_value("weight_decay", self.weight_decay, group["weight_decay"])
            rate = _rate_of(key, lr, rates, defaults)
            group["lr"] = rate * key.multiplier
            self.rates_in_use[key.role] = rate

    def _build_scheduler(self, trainer: Trainer, optimizer: Optimizer) -> LRScheduler | None:
        if self.lr_scheduler:
            scheduler = self.lr_scheduler(optimizer)
            watches_a_metric = isinstance(scheduler, ReduceLROnPlateau)
            require(not watches_a_metric, "`lr_scheduler` counts steps; it cannot watch a metric.")
            return scheduler
        if not self._has_schedule:
            return None
        steps = planned_steps(trainer) or 0
        require(steps or self.lr_decay == "constant", "`lr_decay` needs the Trainer's `max_epochs` or `max_steps`.")
        warmup = self.warmup_steps
        if 0 < warmup < 1:
            require(steps, "A fraction as `warmup_steps` needs the Trainer's `max_epochs` or `max_steps`.")
            warmup = math.ceil(warmup * steps)
        curve = partial(_share_of_rate, warmup=int(warmup), steps=steps, decay=self.lr_decay, floor=self.min_lr_ratio)
        return LambdaLR(optimizer, curve)


def _share_of_rate(step: int, *, warmup: int, steps: int, decay: Decay, floor: float) -> float:
    """Return the share of the full learning rate that an optimizer step gets. The first step is 0."""
    if step < warmup:
        return step / warmup
    if decay == "constant":
        return 1.0
    decay_steps = max(1, steps - warmup)
    if decay == "linear":
        remaining = max(0, steps - step) / decay_steps
    else:
        progress = (step - warmup) / decay_steps
        remaining = (1 + math.cos(math.pi * progress)) / 2
    return floor + (1 - floor) * remaining


def clip_gradients(module: nn.Module, limit: float | None, *, by_value: bool, norms: Mapping[str, float]) -> None:
    """Clip gradients to `limit`. Those whose name starts with a key of `norms` are clipped to that norm instead."""
    by_prefix: dict[str | None, list[nn.Parameter]] = {}
    for name, parameter in module.named_parameters():
        if parameter.grad is not None:
            prefix = next(filter(name.startswith, norms), None)
            by_prefix.setdefault(prefix, []).append(parameter)
    for prefix, parameters in by_prefix.items():
        if prefix is not None:
            clip_grad_norm_(parameters, norms[prefix])
        elif limit and by_value:
            clip_grad_value_(parameters, limit)
        elif limit:
            clip_grad_norm_(parameters, limit)


def _resolve_factory(option: str, factory: Callable | str | None) -> Callable | None:
    """Return the class or function that an option names. A checkpoint holds it as an import path."""
    try:
        resolved = pkgutil.resolve_name(factory) if isinstance(factory, str) else factory
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(
            f"`{option}` takes a class, a function or its import path, and {factory!r} cannot be imported: {error}"
        ) from error
    require(
        resolved is None or callable(resolved),
        f"`{option}` takes a class or a function that makes one, not an instance.",
    )
    return resolved


def _recorded_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a parameter group that a checkpoint records, so that a resumed run can change them."""
    return plain({name: group[name] for name in _RECORDED_SETTINGS if name in group})


def _state_layout(optimizer_name: str) -> str:
    """Return one name for the optimizers that can use each other's state."""
    return optimizer_name.removeprefix("Paged").removeprefix("DeepSpeedCPU").replace("AdamW", "Adam")


def _rate_of(key: _GroupKey, lr: float | None, rates: Rates, defaults: Defaults) -> float:
    """Return a group's learning rate before its multiplier. `lr` is None if the user set none."""
    if key.own_rate is not None:
        return key.own_rate
    if key.role == "new head" and (lr is None or not rates.lr_covers_head):
        # Adam moves each of the head's weights by about the rate, so its output moves in proportion to its width.
        head_lr = min(defaults.head_lr, 1 / rates.head_inputs)
        return max(lr or rates.default_lr, head_lr)
    if lr is not None:
        return lr
    if key.role == "adapters":
        return rates.default_lr * defaults.adapter_lr_factor
    return rates.default_lr


def _agreed_value(
    optimizer_class: type,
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
    of_class = _class_default(optimizer_class, name)
    # A value that the user wrote is another object than the default, even if the two are equal.
    was_left_out = of_optimizer is of_class
    may_be_filled_in = name in in_config and of_optimizer == of_class
    if of_module is None:
        if not was_left_out:
            return of_optimizer
        require(
            not may_be_filled_in,
            f"`optimizer` has its class's default `{name}` of {of_optimizer}, which is not meant for language models. "
            f"Set the module's `{name}`.",
        )
        return None
    require(
        was_left_out or may_be_filled_in or of_optimizer == of_module,
        f"`{name}` is {of_module}, but `optimizer` sets its own to {of_optimizer}. Set it in one place only.",
    )
    return of_module


def _class_default(optimizer_class: type, name: str) -> object:
    """Return the default of a setting in the nearest constructor that names it, or None if none does."""
    for parent in optimizer_class.__mro__:
        if issubclass(parent, Optimizer):
            parameters = inspect.signature(parent).parameters
            if name in parameters:
                return parameters[name].default
    return None

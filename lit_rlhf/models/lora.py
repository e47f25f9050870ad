"""LoRA through peft. The adapters are injected into the stock model, which stays the module that we call.

A model has at most two adapters: the one that trains, and a frozen copy that serves as the reference.
"""

import copy
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import find_adapter_config_file

from lit_rlhf._patches.peft import adapter_switches, is_adapter_layer, making_fp32_adapters
from lit_rlhf._patches.torch import COMPILED_PREFIX, view
from lit_rlhf._patches.transformers import forget_adapters
from lit_rlhf.core.errors import UsageError, require, require_count, require_number
from lit_rlhf.distributed.placement import cast_now, has_pending_weights
from lit_rlhf.models.loading import file_options, find_file, load_tokenizer, loading
from lit_rlhf.models.parts import linears, plain_linears, routers, towers, vision_towers

# The names of the two adapters.
TRAINED = "default"
FROZEN = "reference"

# These fields of peft's `LoraConfig` change no training. They describe the model, or follow from it.
_DESCRIPTIVE_PEFT_FIELDS = {
    "task_type",
    "base_model_name_or_path",
    "revision",
    "auto_mapping",
    "peft_version",
    "inference_mode",
    "fan_in_fan_out",
}


@dataclass(frozen=True, kw_only=True)
class LoRA:
    """Low-rank adapters, with the field names of peft's `LoraConfig`.

    Args:
        r: Rank of the update.
        lora_alpha: The update is scaled by lora_alpha / r.
        target_modules: Ends of module names, a regular expression, or "all-linear" for the text model's linear
            layers, without its output head, its routers, and those whose weight the model reads without calling them.
            None leaves the choice to peft, which mostly takes the query and value projections.
        lora_dropout: Kept in an exported adapter's config. Training here runs without dropout.
        use_rslora: Scale by lora_alpha / sqrt(r) instead.
        modules_to_save: Modules whose own weights train, beside the adapters.
        target_parameters: Ends of the names of stacked experts' weights, such as "experts.gate_up_proj".
    """

    r: int = 16
    lora_alpha: int | float = 32
    target_modules: list[str] | str | None = "all-linear"
    lora_dropout: float = 0.0
    use_rslora: bool = False
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None

    def __post_init__(self) -> None:
        require_count("lora.r", self.r)
        require_number("lora.lora_alpha", self.lora_alpha, positive=True)


def from_peft_config(value: Any) -> Any:
    """Return peft's `LoraConfig` as the `LoRA` with the same settings. Any other value is returned as it is."""
    if type(value).__name__ != "LoraConfig":  # Importing peft takes seconds, so only runs with adapters do it.
        return value
    given = vars(value)
    peft_defaults = vars(type(value)())
    settings = {name: given[name] for name in asdict(LoRA())}
    if isinstance(settings["target_modules"], set):
        settings["target_modules"] = sorted(settings["target_modules"])
    others = peft_defaults.keys() - settings.keys() - _DESCRIPTIVE_PEFT_FIELDS
    unsupported = sorted(name for name in others if given[name] != peft_defaults[name])
    require(
        not unsupported,
        f"`lora` does not take this `LoraConfig`'s {', '.join(unsupported)}. Add the adapter yourself, and give "
        "`peft.get_peft_model(model, config)` as `policy`.",
    )
    return LoRA(**settings)


def add_adapter(model: Any, settings: LoRA | Mapping[str, Any], *, with_vision: bool = False) -> None:
    """Inject a new adapter to train. Settings that are given as a mapping go to peft unchanged."""
    from peft import LoraConfig, inject_adapter_in_model

    has_transposed_weights = any(isinstance(module, Conv1D) for module in model.modules())
    if isinstance(settings, LoRA):
        settings = _peft_fields(model, settings, with_vision=with_vision)
    fields = {"fan_in_fan_out": has_transposed_weights, **settings}
    try:
        with _unrounded_adapters(model):
            inject_adapter_in_model(LoraConfig(**fields), model, TRAINED)
    except ValueError as error:
        raise UsageError(f"`lora`: {error}") from error
    _spell_out_targets(model)
    vars(model)["starts_as_base"] = True  # a new adapter adds 0, so the bare base is the starting policy


def _unrounded_adapters(model: nn.Module) -> AbstractContextManager:
    """Return a context in which a new adapter's weights do not depend on the dtype that a base is stored in."""
    if has_pending_weights(model):
        return making_fp32_adapters()
    return nullcontext()


def _peft_fields(model: nn.Module, settings: LoRA, *, with_vision: bool) -> dict[str, Any]:
    """Return the fields of peft's `LoraConfig`, with our meaning of "all-linear".

    peft's own "all-linear" includes towers, routers and experts, and some layers that it then refuses to adapt.
    """
    fields = asdict(settings)
    targets = plain_linears(model)
    adapted_towers = {}
    if with_vision:
        adapted_towers = vision_towers(model)
        prefixes = tuple(f"{name}." for name in adapted_towers)
        targets |= {name: layer for name, layer in linears(model).items() if f"{name}.".startswith(prefixes)}

    if settings.target_modules == "all-linear" and (routers(model) or targets != linears(model)):
        fully_trained = set(settings.modules_to_save or ())
        fields["target_modules"] = [name for name in targets if fully_trained.isdisjoint(name.split("."))]
        return fields
    excluded_towers = [re.escape(name) for name in towers(model) if name not in adapted_towers]
    if excluded_towers:
        fields["exclude_modules"] = rf"({'|'.join(excluded_towers)})(\..*)?"
    return fields


def _spell_out_targets(model: Any) -> None:
    """Put the full names of the adapted layers into the config of a mixture of experts.

    peft shortens the names, and would later take "down_proj" to mean the stacked experts' weights too.
    """
    if not routers(model):
        return
    names = set()
    for name, layer in model.named_modules():
        if "lora_alpha" in vars(layer) and "parameter_name" not in vars(layer):
            names.add(name)
    model.peft_config[TRAINED].target_modules = names


def unwrap(model: Any) -> nn.Module:
    """Return the transformers model inside a `PeftModel`, with its adapter. Any other module is returned as it is."""
    configs = getattr(model, "peft_config", None)
    if not configs:
        return model
    require(list(configs) == [TRAINED], f"`policy` must have one adapter, named {TRAINED!r}.")
    require(configs[TRAINED].peft_type == "LORA", "Of peft's methods, only LoRA is supported.")
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    _spell_out_targets(model)
    return model


class Base(NamedTuple):
    """Where a model's full weights are: the source itself or, if that holds an adapter, the model that it adapts."""

    source: str
    model_kwargs: dict[str, Any]
    is_adapted: bool = False


def base_of(source: str, model_kwargs: Mapping[str, Any]) -> Base:
    """Return where the full weights of `source` are, and the options that load them.

    If `source` holds an adapter, `revision` and `subfolder` refer to the adapter, whose config names the base's
    revision.
    """
    try:
        is_adapter = find_adapter_config_file(source, **file_options(model_kwargs)) is not None
    except (OSError, ValueError):
        is_adapter = False  # loading it as a model will report the error
    if not is_adapter:
        return Base(source, dict(model_kwargs))
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(source, **file_options(model_kwargs))
    require(
        config.base_model_name_or_path,
        f"The adapter in {source!r} does not name its base model; load both with peft and pass the module.",
    )
    require(
        not getattr(config, "megatron_config", None),
        f"The adapter in {source!r} has a `megatron_config`, for which peft imports a module that the file names.",
    )
    options = {key: value for key, value in model_kwargs.items() if key not in ("revision", "subfolder")}
    revision = config.revision
    if os.path.isdir(source):  # a folder has no revisions, so the user's `revision` must mean the base's
        revision = model_kwargs.get("revision") or revision
    if revision:
        options["revision"] = revision
    return Base(str(config.base_model_name_or_path), options, is_adapted=True)


def tokenizer_of(source: str, model_kwargs: Mapping[str, Any]) -> Any:
    """Load the tokenizer of a model, or of its base if it is an adapter that brings none."""
    base = base_of(source, model_kwargs)
    if base.is_adapted and not find_file(source, "tokenizer_config.json", model_kwargs):
        return load_tokenizer(base.source, base.model_kwargs)
    return load_tokenizer(source, model_kwargs)


def load_adapter(model: Any, source: str, setting: str, model_kwargs: Mapping[str, Any]) -> None:
    """Load the adapter in `source` into its base `model`, as the adapter that trains."""
    from peft import PeftConfig, PeftModel, load_peft_weights

    folder = str(_adapter_file(source, setting, model_kwargs).parent)  # offline, peft itself finds no subfolder
    with loading(setting, source):
        weights = load_peft_weights(folder, device="cpu")
        cast_now(_overwritten_weights(model, weights, PeftConfig.from_pretrained(folder)))
        # The run that made the adapter may have added tokens. Then the base must be resized first.
        embeddings = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
        for name, weight in weights.items():
            is_embedding = name.replace(".base_layer", "").endswith(f"{embeddings}.weight")
            if is_embedding and len(weight) != model.config.get_text_config().vocab_size:
                model.resize_token_embeddings(len(weight), mean_resizing=False)
        with _unrounded_adapters(model):
            unwrap(PeftModel.from_pretrained(model, folder, is_trainable=True))


def _overwritten_weights(model: nn.Module, saved_names: Iterable[str], config: object) -> list[nn.Parameter]:
    """Return the base's weights that loading an adapter may write to. In the stored dtype, they would round."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    names = [name.removeprefix("base_model.model.").replace(".base_layer", "") for name in saved_names]
    replaced = [name for name in names if "lora_" not in name]
    rewrites_base = getattr(config, "init_lora_weights", True) not in (True, False, "gaussian")  # as PiSSA does
    if rewrites_base or not parameters.keys() >= set(replaced):
        return list(model.parameters())
    return [parameters[name] for name in replaced]


def _adapter_file(source: str, setting: str, model_kwargs: Mapping[str, Any]) -> Path:
    """Return the local path of an adapter's weights."""
    for name in ("adapter_model.safetensors", "adapter_model.bin"):
        path = find_file(source, name, model_kwargs)
        if path is not None:
            return path
    raise UsageError(f"`{setting}`: the adapter {source!r} has no adapter_model.safetensors.")


def outline_adapter(model: Any, source: str, setting: str, model_kwargs: Mapping[str, Any]) -> None:
    """Give a model without weights the layers of the adapter in `source`."""
    from peft import PeftConfig, inject_adapter_in_model

    with loading(setting, source):
        config: Any = PeftConfig.from_pretrained(source, **file_options(model_kwargs))
        config.inference_mode = False
        config.init_lora_weights = True  # other initialisations read the base's weights
        inject_adapter_in_model(config, model, TRAINED)


def add_frozen_adapter(model: nn.Module) -> None:
    """Add a frozen copy of the trained adapter, to serve as the reference."""
    from peft import inject_adapter_in_model

    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    configs = vars(model).pop("peft_config")  # otherwise peft warns about a second adapter
    config = copy.deepcopy(configs[TRAINED])
    config.init_lora_weights = True  # other initialisations rewrite the base's weights
    root = model
    if routers(model):
        # If peft saw the model's config, it would move the second adapter from the shared experts to the routed ones.
        root = nn.ModuleDict(dict(model.named_children()))
    inject_adapter_in_model(config, root, FROZEN)

    # Injecting has activated the new adapter, and changed which weights train. Undo both.
    model.peft_config = configs
    for layer in _adapter_layers(model):
        vars(layer).update(adapter_switches(TRAINED))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trainable)
    for frozen, trained in adapter_pairs(model):
        frozen.data = trained.detach().clone()


def adapter_pairs(model: nn.Module) -> list[tuple[nn.Parameter, nn.Parameter]]:
    """Return each weight of the frozen adapter, paired with the same weight of the trained adapter."""
    pairs: list[tuple[nn.Parameter, nn.Parameter]] = []
    for module in model.modules():
        if isinstance(module, nn.ParameterDict) and FROZEN in module:
            pairs.append((module[FROZEN], module[TRAINED]))
        elif isinstance(module, nn.ModuleDict) and FROZEN in module:
            pairs.extend(zip(module[FROZEN].parameters(), module[TRAINED].parameters(), strict=True))
    return pairs


def saved_module_pairs(model: nn.Module) -> list[tuple[nn.Parameter, nn.Parameter]]:
    """Return each weight of the frozen adapter's `modules_to_save`, paired with the base's weight that it replaces."""
    pairs: list[tuple[nn.Parameter, nn.Parameter]] = []
    for layer in _adapter_layers(model):
        if FROZEN in getattr(layer, "modules_to_save", ()):
            frozen = layer.modules_to_save[FROZEN]
            pairs.extend(zip(frozen.parameters(), layer.original_module.parameters(), strict=True))
    return pairs


def _adapter_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_adapter_layer(module)]


def with_adapter(model: nn.Module, name: str | None) -> nn.Module:
    """Return a view of the model that applies the named adapter. None gives the bare base."""
    switches = adapter_switches(name or TRAINED, enabled=name is not None)
    return view(model, lambda module: switches if is_adapter_layer(module) else None)


def mergeable_layers(model: nn.Module) -> list[tuple[Any, str | None]]:
    """Return the linear layers that only add a low-rank update, each with the name of the adapter that it applies.

    The name is None for a layer whose adapters are switched off.
    """
    layers: list[tuple[Any, str | None]] = []
    layer: Any
    for layer in model.modules():
        if not adds_only_low_rank(layer):
            continue
        if layer.disable_adapters:
            layers.append((layer, None))
        else:
            layers.append((layer, layer.active_adapters[0]))
    return layers


def adds_only_low_rank(layer: nn.Module) -> bool:
    """Return whether this is peft's linear layer with plain LoRA, and not a variant such as DoRA."""
    from peft.tuners.lora import Linear

    if type(layer) is not Linear or "forward" in vars(layer):
        return False
    return not (layer.merged or layer.lora_variant or any(layer.lora_bias.values()))


def merge_adapter(replica: nn.Module) -> None:
    """Merge the trained adapter into fp32 copies of a replica's weights, and take peft's layers out of the replica."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    # Inner layers come first, because stacked experts have nested adapter layers, one for each weight.
    layer: Any
    for name, layer in reversed(list(replica.named_modules())):
        if isinstance(layer, BaseTunerLayer):
            base_layer = layer.get_base_layer()
            weight_name = getattr(layer, "parameter_name", "weight")
            weight = getattr(base_layer, weight_name).detach().clone().float()
            setattr(base_layer, weight_name, nn.Parameter(weight, requires_grad=False))
            layer.merged_adapters = []  # the old list is shared with the model that trains
            layer.merge(adapter_names=[TRAINED])
            replica.set_submodule(name, base_layer)
        elif isinstance(layer, ModulesToSaveWrapper):
            replica.set_submodule(name, layer.modules_to_save[TRAINED])
    forget_adapters(replica)


def portable_config(model: Any) -> Any:
    """Return a copy of the trained adapter's config, with the names that its layers have in an uncompiled model."""
    config = copy.deepcopy(model.peft_config[TRAINED])
    if not isinstance(config.target_modules, str | None):
        config.target_modules = {name.removeprefix(COMPILED_PREFIX) for name in config.target_modules}
    return config

"""LoRA through peft. The adapters are injected into the stock model, which stays the module that we call."""

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import find_adapter_config_file

from lit_rlhf._patches.peft import adapter_switches, is_adapter_layer
from lit_rlhf._patches.torch import COMPILED_PREFIX, view
from lit_rlhf._patches.transformers import forget_adapters
from lit_rlhf.core.errors import UsageError, require, require_count, require_number
from lit_rlhf.models.loading import file_options, find_file, load_tokenizer, loading
from lit_rlhf.models.parts import linears, plain_linears, routers, towers, vision_towers

TRAINED, FROZEN = "default", "reference"  # adapter names


@dataclass(frozen=True, kw_only=True)
class LoRA:
    """Low-rank adapters, with the field names of peft's `LoraConfig`.

    Args:
        r: Rank of the update.
        lora_alpha: The update is scaled by lora_alpha / r.
        target_modules: Ends of module names, a regular expression, or "all-linear" for the text model's linear
            layers, without its output head, its routers, and those whose weight the model reads without calling them.
        lora_dropout: Kept in an exported adapter's config. Training here runs without dropout.
        use_rslora: Scale by lora_alpha / sqrt(r) instead.
        modules_to_save: Modules that train whole, beside the adapters.
        target_parameters: Ends of the names of stacked experts' weights, such as "experts.gate_up_proj".
    """

    r: int = 16
    lora_alpha: int | float = 32
    target_modules: list[str] | str = "all-linear"
    lora_dropout: float = 0.0
    use_rslora: bool = False
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None

    def __post_init__(self) -> None:
        require_count("lora.r", self.r)
        require_number("lora.lora_alpha", self.lora_alpha, positive=True)


def has_adapter(model: nn.Module) -> bool:
    return bool(getattr(model, "peft_config", None))


def unwrap(model: nn.Module) -> nn.Module:
    """The transformers model inside a `PeftModel`, adapters included."""
    if not (configs := getattr(model, "peft_config", None)):
        return model
    require(list(configs) == [TRAINED], f"`policy` must have one adapter, named {TRAINED!r}.")
    require(configs[TRAINED].peft_type == "LORA", "Of peft's methods, only LoRA is supported.")
    _spell_out_targets(inner := getattr(model, "get_base_model", lambda: model)())
    return inner


def _spell_out_targets(model: Any) -> None:
    """peft shortens the layers' names, and in a mixture of experts then takes "down_proj" to mean the experts' too."""
    if routers(model):
        layers = ((name, vars(layer)) for name, layer in model.named_modules())
        names = {name for name, layer in layers if "lora_alpha" in layer and "parameter_name" not in layer}
        model.peft_config[TRAINED].target_modules = names


class Base(NamedTuple):
    """Where a model's whole weights are: the source itself, or the model that its adapter adapts."""

    source: str
    model_kwargs: dict[str, Any]
    is_adapted: bool = False


def base_of(source: str, model_kwargs: Mapping[str, Any]) -> Base:
    """If `source` holds an adapter, `revision` and `subfolder` are the adapter's, and it names its base's revision."""
    try:
        is_adapter = find_adapter_config_file(source, **file_options(model_kwargs)) is not None
    except (OSError, ValueError):
        is_adapter = False  # loading it as a model gives the message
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
    given = model_kwargs.get("revision") if os.path.isdir(source) else None  # a folder has no revisions of its own
    if revision := given or config.revision:
        options["revision"] = revision
    return Base(str(config.base_model_name_or_path), options, is_adapted=True)


def tokenizer_of(source: str, model_kwargs: Mapping[str, Any]) -> Any:
    """Load the tokenizer of a model, or of its base if it is an adapter that brings none."""
    base = base_of(source, model_kwargs)
    if base.is_adapted and not find_file(source, "tokenizer_config.json", model_kwargs):
        return load_tokenizer(base.source, base.model_kwargs)
    return load_tokenizer(source, model_kwargs)


def load_adapter(model: Any, source: str, setting: str, model_kwargs: Mapping[str, Any]) -> None:
    from peft import PeftModel, load_peft_weights

    files = (find_file(source, f"adapter_model.{suffix}", model_kwargs) for suffix in ("safetensors", "bin"))
    weights = next(filter(None, files), None)
    if weights is None:
        raise UsageError(f"`{setting}`: the adapter {source!r} has no adapter_model.safetensors.")
    folder = str(weights.parent)  # peft's own download does not find a subfolder offline
    with loading(setting, source):
        embeddings = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
        for name, weight in load_peft_weights(folder, device="cpu").items():  # its run may have added tokens
            is_embedding = name.replace(".base_layer", "").endswith(f"{embeddings}.weight")
            if is_embedding and len(weight) != model.config.get_text_config().vocab_size:
                model.resize_token_embeddings(len(weight), mean_resizing=False)
        unwrap(PeftModel.from_pretrained(model, folder, is_trainable=True))


def outline_adapter(model: Any, source: str, setting: str, model_kwargs: Mapping[str, Any]) -> None:
    """Give a model without weights the layers of the adapter in `source`."""
    from peft import PeftConfig, inject_adapter_in_model

    with loading(setting, source):
        config: Any = PeftConfig.from_pretrained(source, **file_options(model_kwargs))
        config.inference_mode = False
        config.init_lora_weights = True  # other initialisations read the base's weights
        inject_adapter_in_model(config, model, TRAINED)


def peft_fields(model: nn.Module, settings: LoRA, *, with_vision: bool = False) -> dict[str, Any]:
    """peft's own "all-linear" takes in towers, routers and experts, and layers that it then refuses."""
    fields, plain = asdict(settings), plain_linears(model)
    adapted = vision_towers(model) if with_vision else {}
    if adapted:
        in_towers = tuple(f"{name}." for name in adapted)
        plain |= {name: layer for name, layer in linears(model).items() if f"{name}.".startswith(in_towers)}
    if settings.target_modules == "all-linear" and (routers(model) or plain != linears(model)):
        saved = set(settings.modules_to_save or ())
        fields["target_modules"] = [name for name in plain if saved.isdisjoint(name.split("."))]
    elif names := [name for name in towers(model) if name not in adapted]:
        fields["exclude_modules"] = rf"({'|'.join(map(re.escape, names))})(\..*)?"
    return fields


def add_adapter(model: Any, settings: LoRA | Mapping[str, Any], *, with_vision: bool = False) -> None:
    """A mapping goes to peft as it is."""
    from peft import LoraConfig, inject_adapter_in_model

    transposed = any(isinstance(module, Conv1D) for module in model.modules())
    fields = peft_fields(model, settings, with_vision=with_vision) if isinstance(settings, LoRA) else settings
    try:
        inject_adapter_in_model(LoraConfig(**{"fan_in_fan_out": transposed, **fields}), model, TRAINED)
    except ValueError as error:
        raise UsageError(f"`lora`: {error}") from error
    _spell_out_targets(model)
    vars(model)["starts_as_base"] = True  # a new adapter adds 0, so the bare base is the starting policy


def portable_config(model: Any) -> Any:
    """Return a copy of the trained adapter's config, with the names that its layers have in an uncompiled model."""
    config = copy.deepcopy(model.peft_config[TRAINED])
    if not isinstance(config.target_modules, str | None):
        config.target_modules = {name.removeprefix(COMPILED_PREFIX) for name in config.target_modules}
    return config


def add_frozen_adapter(model: nn.Module) -> None:
    """A second adapter of the same shape, to hold the reference."""
    from peft import inject_adapter_in_model

    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    configs = vars(model).pop("peft_config")  # or peft warns of a second adapter
    config = copy.deepcopy(configs[TRAINED])
    config.init_lora_weights = True  # other initialisations rewrite the base
    # Shown the config of a mixture of experts, peft would move the second adapter from shared experts to routed ones.
    inject_adapter_in_model(config, nn.ModuleDict(dict(model.named_children())) if routers(model) else model, FROZEN)
    model.peft_config = configs
    for layer in _adapter_layers(model):
        vars(layer).update(adapter_switches(TRAINED))
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trainable)
    for frozen, trained in adapter_pairs(model):
        frozen.data = trained.detach().clone()


def adapter_pairs(model: nn.Module) -> list[tuple[nn.Parameter, nn.Parameter]]:
    """Each weight of the frozen adapter, with its twin in the trained one."""
    pairs: list[tuple[nn.Parameter, nn.Parameter]] = []
    for holder in model.modules():
        if isinstance(holder, nn.ParameterDict) and FROZEN in holder:
            pairs.append((holder[FROZEN], holder[TRAINED]))
        elif isinstance(holder, nn.ModuleDict) and FROZEN in holder:
            pairs += zip(holder[FROZEN].parameters(), holder[TRAINED].parameters(), strict=True)
    return pairs


def base_values(model: nn.Module) -> list[tuple[nn.Parameter, nn.Parameter]]:
    """Each weight of the frozen adapter's `modules_to_save`, with the base's weight that it stands in for."""
    wrappers = [layer for layer in _adapter_layers(model) if FROZEN in getattr(layer, "modules_to_save", ())]
    return [
        pair
        for layer in wrappers
        for pair in zip(layer.modules_to_save[FROZEN].parameters(), layer.original_module.parameters(), strict=True)
    ]


def _adapter_layers(model: nn.Module) -> list[Any]:
    return list(filter(is_adapter_layer, model.modules()))


def with_adapter(model: nn.Module, name: str | None) -> nn.Module:
    """A view of the model that applies another adapter than the trained one. None is the bare base."""
    switches = adapter_switches(name or TRAINED, enabled=name is not None)
    return view(model, lambda module: switches if is_adapter_layer(module) else None)


def mergeable_layers(model: nn.Module) -> list[tuple[Any, str | None]]:
    """The linear layers that only add a low-rank update, each with the adapter that it applies, if any."""
    if not has_adapter(model):
        return []
    from peft.tuners.lora import Linear

    layers = [layer for layer in model.modules() if type(layer) is Linear and "forward" not in vars(layer)]
    plain = [layer for layer in layers if not (layer.merged or layer.lora_variant or any(layer.lora_bias.values()))]
    return [(layer, None if layer.disable_adapters else layer.active_adapters[0]) for layer in plain]


def merge_adapter(replica: nn.Module) -> None:
    """Fold the trained adapter into fp32 copies of a replica's weights, and take peft's layers out of it."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    layer: Any
    for name, layer in reversed(list(replica.named_modules())):  # inner ones first: experts have one for each weight
        if isinstance(layer, BaseTunerLayer):
            base, own = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
            setattr(base, own, nn.Parameter(getattr(base, own).detach().clone().float(), requires_grad=False))
            layer.merged_adapters = []  # the list is shared with the model that trains
            layer.merge(adapter_names=[TRAINED])
            replica.set_submodule(name, base)
        elif isinstance(layer, ModulesToSaveWrapper):
            replica.set_submodule(name, layer.modules_to_save[TRAINED])
    forget_adapters(replica)

"""A checkpoint's policy and tokenizer, without its module, reward or reference."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor, nn

from lit_rlhf._patches.torch import COMPILED_PREFIX, uncompiled
from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.base_config import parse_config
from lit_rlhf.checkpoints.format import own_part, require_same_sources, same_weights
from lit_rlhf.checkpoints.processor import own_processor_files
from lit_rlhf.checkpoints.settings import plain, storable
from lit_rlhf.checkpoints.weights import unknown_names
from lit_rlhf.core.errors import require
from lit_rlhf.models import lora, nf4
from lit_rlhf.models.loading import AS_STORED, DTYPE_OPTIONS, load_tokenizer, quantized_like, quietly
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.sources import base_parameters, fingerprint, open_model, vocabulary_size, widen

_ADAPTER_FIELDS = (
    *("r", "lora_alpha", "lora_dropout", "target_modules", "modules_to_save", "use_rslora", "use_dora", "bias"),
    *("rank_pattern", "alpha_pattern", "layers_to_transform", "fan_in_fan_out", "exclude_modules", "target_parameters"),
)
_PREFIX = "policy.model."
_packed: WeakKeyDictionary[Networks, tuple[object, dict[str, Tensor]]] = WeakKeyDictionary()


def describe_policy(networks: Networks) -> dict:
    model, config = uncompiled(networks.policy.model), networks.policy.exported_config
    adapter = lora.portable_config(model) if lora.has_adapter(model) else None
    generation = networks.generation_config
    given, tokenizer = networks.source, networks.tokenizer
    return plain(
        {
            "source": (getattr(model, "name_or_path", None) or None) if isinstance(given, nn.Module) else given,
            "tokenizer": getattr(tokenizer, "name_or_path", None) or None,
            "chat_template": getattr(tokenizer, "chat_template", None),
            "processor": own_processor_files(networks),
            **storable({"model_kwargs": networks.model_kwargs}),
            "class": type(model).__name__,
            "config": config and config.to_json_string(use_diff=False),
            "generation_config": generation and generation.to_json_string(),
            "partly_frozen": not all(parameter.requires_grad for parameter in model.parameters()),
            "loads_as_causal_lm": networks.loads_as_causal_lm,
            "quantization": networks.quantization,
            "compiled": model is not networks.policy.model,
            "resized": networks.is_resized,
            "lora": adapter and {name: getattr(adapter, name) for name in _ADAPTER_FIELDS},
        }
    )


def loads_as_causal_lm(checkpoint: str | os.PathLike | Mapping[str, Any] | None) -> bool:
    """The `Networks` attribute for a run that goes on from this. A damaged file is reported when it loads."""
    saved = files.outline_if_readable(checkpoint)
    return saved is not None and own_part(saved)["state"]["policy"]["loads_as_causal_lm"]


def pack_tokenizer(networks: Networks) -> dict[str, Tensor]:
    """Its files, as bytes. The source's may lack tokens that were added since."""
    tokenizer = networks.tokenizer
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        return {}
    state = (id(tokenizer), len(tokenizer), repr(tokenizer.special_tokens_map), repr(tokenizer.chat_template))
    if networks not in _packed or _packed[networks][0] != state:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            found = {str(f.relative_to(folder)): f.read_bytes() for f in Path(folder).rglob("*") if f.is_file()}
        packed = {name: torch.frombuffer(bytearray(data), dtype=torch.uint8) for name, data in found.items() if data}
        _packed[networks] = state, packed
    return _packed[networks][1]


def saved_tokenizer(checkpoint: Mapping[str, Any], source: str | None, fallback: str | None) -> Any:
    """`source` replaces the checkpoint's, and `fallback` stands in where the checkpoint names none."""
    saved = own_part(checkpoint)
    recipe, packed = saved["state"]["policy"], saved["tokenizer"]
    if source or not packed:
        source = source or recipe["tokenizer"] or fallback
        require(source, "The run's tokenizer was a Python object: pass `--tokenizer` with a folder that holds it.")
        return load_tokenizer(source, recipe["model_kwargs"])
    with tempfile.TemporaryDirectory() as folder:
        for name, data in packed.items():
            require(Path(folder, name).resolve().is_relative_to(Path(folder).resolve()), "The checkpoint is damaged.")
            Path(folder, name).parent.mkdir(exist_ok=True)
            Path(folder, name).write_bytes(data.numpy().tobytes())
        return load_tokenizer(folder, {"trust_remote_code": recipe["model_kwargs"].get("trust_remote_code", False)})


def policy_weights(checkpoint: Mapping[str, Any]) -> dict[str, Tensor]:
    return _of_policy(checkpoint["state_dict"])


def _of_policy(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    own = {name.removeprefix(_PREFIX): value for name, value in weights.items() if name.startswith(_PREFIX)}
    return {name.removeprefix(COMPILED_PREFIX): value for name, value in own.items()}


def saved_policy(checkpoint: dict[str, Any], source: str | None = None) -> Any:
    """The trained model. `source` replaces the one that the run started from."""
    saved = own_part(checkpoint)
    recipe = saved["state"]["policy"]
    require(
        recipe["config"], "The policy is not a transformers model: use `load_from_checkpoint` and `export` in Python."
    )
    model = _untrained(saved, source or recipe["source"])
    report = model.load_state_dict(policy_weights(checkpoint), strict=False)
    unknown = unknown_names(model, report.unexpected_keys)
    require(not unknown, f"The checkpoint's weights do not fit `policy`: {unknown[:3]}.")
    return model


def _untrained(saved: Mapping[str, Any], source: str | None) -> Any:
    """The policy before training, or an empty one where the checkpoint has every weight."""
    recipe = saved["state"]["policy"]
    kind = getattr(transformers, recipe["class"], None)
    is_model = kind is None or (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel))
    require(is_model, f"The checkpoint is damaged: its policy is of the class {recipe['class']!r}.")
    config = parse_config(recipe["config"])
    if kind is not None and not recipe["partly_frozen"]:
        with quietly():
            model = kind(kind.config_class.from_dict(config))
    else:
        require(
            source,
            "The checkpoint leaves out frozen weights: pass `--policy` with the model that the run started from.",
        )
        options, quantized = dict(recipe["model_kwargs"]), bool(recipe.get("quantization"))
        if kind is not None and not recipe.get("resized"):
            base = lora.base_of(str(source), options)
            options["config"] = quantized_like(base.source, kind.config_class.from_dict(config), base.model_kwargs)
        if not quantized:  # which must start from the very values that the run quantised
            options = {key: value for key, value in options.items() if key not in DTYPE_OPTIONS}
        elif not options.keys() & DTYPE_OPTIONS:
            options["dtype"] = AS_STORED
        new_head = not recipe["generation_config"]
        model = open_model(str(source), "policy", options, kind=kind, frozen=bool(recipe["lora"]), new_head=new_head)
        _complete(model, saved, config)
        if quantized:
            nf4.require_usable(recipe["quantization"])
            nf4.quantize(model, torch.device("cpu"))
            widen(model, frozen_too=True)
    if recipe["generation_config"]:
        with quietly():
            model.generation_config = transformers.GenerationConfig.from_dict(json.loads(recipe["generation_config"]))
    return model


def _complete(model: Any, saved: Mapping[str, Any], config: dict[str, Any]) -> None:
    """Give the source's model the run's vocabulary and adapter, and check that it is the right one."""
    recipe, as_loaded = saved["state"]["policy"], fingerprint(base_parameters(model))
    if recipe.get("compiled"):  # the run could not tell its trunk from its head
        as_loaded = fingerprint(base_parameters(nn.ModuleList([model])))
    if recipe.get("resized"):
        config_class = type(model.config)
        size = config_class.from_dict(config).get_text_config().vocab_size
        if size != vocabulary_size(model):
            model.resize_token_embeddings(size, mean_resizing=False)
        model.config = config_class.from_dict(config)
    if recipe["lora"] and not lora.has_adapter(model):
        lora.add_adapter(model, {name: value for name, value in recipe["lora"].items() if name in _ADAPTER_FIELDS})
    model.load_state_dict(_of_policy(saved["snapshots"]), strict=False)
    # The run may have resized the model before it took the fingerprint, or after.
    if not same_weights(saved["fingerprints"].get("policy", as_loaded), as_loaded):
        current = fingerprint(base_parameters(model)) if recipe.get("resized") else as_loaded
        require_same_sources(saved["fingerprints"], {"policy": current})

"""Rebuilds a checkpoint's policy and tokenizer, without its module, reward or reference.

`describe_policy` and `pack_tokenizer` record what is needed when a checkpoint is saved. The policy's record is called
its recipe. `saved_policy` and `saved_tokenizer` build the objects again. An export needs only one weight at a time, so
it takes `unread_policy` and `trained_weights` instead of `saved_policy`.
"""

import json
import os
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import transformers
from torch import Tensor, nn

from lit_rlhf._patches.lazy_weights import Reader
from lit_rlhf._patches.torch import COMPILED_PREFIX, uncompiled
from lit_rlhf._patches.transformers import quietly
from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.base_model import leaving_in_files, parse_config
from lit_rlhf.checkpoints.format import lit_rlhf_part, require_same_sources, same_weights
from lit_rlhf.checkpoints.preprocessors import changed_processor_files
from lit_rlhf.checkpoints.settings import plain, storable
from lit_rlhf.checkpoints.weights import unknown_names
from lit_rlhf.core.errors import require
from lit_rlhf.models import lora, nf4
from lit_rlhf.models.loading import AS_STORED, DTYPE_OPTIONS, config_overrides, load_tokenizer, quantized_like
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.parts import has_adapter
from lit_rlhf.models.sources import base_parameters, cast_to_fp32, fingerprint, open_model, vocabulary_size
from lit_rlhf.models.writing import Revision

T = TypeVar("T")

# The fields of peft's `LoraConfig` that a recipe holds.
_ADAPTER_FIELDS = (
    "r",
    "lora_alpha",
    "lora_dropout",
    "target_modules",
    "modules_to_save",
    "use_rslora",
    "use_dora",
    "bias",
    "rank_pattern",
    "alpha_pattern",
    "layers_to_transform",
    "fan_in_fan_out",
    "exclude_modules",
    "target_parameters",
)
_POLICY_PREFIX = "policy.model."
# Each run's packed tokenizer is kept for its next checkpoint, with a key that changes when the tokenizer does.
_packed_tokenizers: WeakKeyDictionary[Networks, tuple[object, dict[str, Tensor]]] = WeakKeyDictionary()


# Saving


def describe_policy(networks: Networks) -> dict:
    """Return the recipe from which `saved_policy` builds the policy."""
    model = uncompiled(networks.policy.model)
    config = networks.policy.exported_config
    generation_config = networks.generation_config
    source: object = networks.source
    if isinstance(source, nn.Module):
        source = getattr(model, "name_or_path", None) or None
    recipe = {
        "source": source,
        "tokenizer": getattr(networks.tokenizer, "name_or_path", None) or None,
        "chat_template": getattr(networks.tokenizer, "chat_template", None),
        "processor": changed_processor_files(networks),
        **storable({"model_kwargs": networks.model_kwargs}),
        "class": type(model).__name__,
        "config": config.to_json_string(use_diff=False) if config else None,
        "generation_config": generation_config.to_json_string() if generation_config else None,
        "partly_frozen": not all(parameter.requires_grad for parameter in model.parameters()),
        "loads_as_causal_lm": networks.loads_as_causal_lm,
        "quantization": networks.quantization,
        "compiled": model is not networks.policy.model,
        "resized": networks.is_resized,
        "lora": _describe_adapter(model),
    }
    return plain(recipe)


def _describe_adapter(model: nn.Module) -> dict[str, Any] | None:
    if not has_adapter(model):
        return None
    config = lora.portable_config(model)
    return {name: getattr(config, name) for name in _ADAPTER_FIELDS}


def pack_tokenizer(networks: Networks) -> dict[str, Tensor]:
    """Return the tokenizer's files as tensors of bytes. The files at its source may lack tokens that were added."""
    tokenizer = networks.tokenizer
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        return {}
    key = (id(tokenizer), len(tokenizer), repr(tokenizer.special_tokens_map), repr(tokenizer.chat_template))
    cached_key, packed = _packed_tokenizers.get(networks, (None, {}))
    if cached_key == key:
        return packed
    packed = {}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        for path in Path(folder).rglob("*"):
            if path.is_file() and path.stat().st_size:
                content = bytearray(path.read_bytes())
                packed[str(path.relative_to(folder))] = torch.frombuffer(content, dtype=torch.uint8)
    _packed_tokenizers[networks] = (key, packed)
    return packed


# Loading


def loads_as_causal_lm(checkpoint: str | os.PathLike | Mapping[str, Any] | None) -> bool:
    """Return `Networks.loads_as_causal_lm` for a run that resumes from this checkpoint.

    A damaged file gives False here, and is reported when it is loaded.
    """
    outline = files.outline_if_readable(checkpoint)
    if outline is None:
        return False
    return lit_rlhf_part(outline)["state"]["policy"]["loads_as_causal_lm"]


def saved_tokenizer(checkpoint: Mapping[str, Any], source: str | None, fallback: str | None) -> Any:
    """Return a checkpoint's tokenizer.

    Args:
        checkpoint: A loaded checkpoint.
        source: A folder or hub id whose tokenizer replaces the checkpoint's.
        fallback: A folder or hub id to use if the checkpoint neither holds nor names a tokenizer.
    """
    saved = lit_rlhf_part(checkpoint)
    recipe = saved["state"]["policy"]
    packed = saved["tokenizer"]
    if source or not packed:
        source = source or recipe["tokenizer"] or fallback
        require(source, "The run's tokenizer was a Python object: pass `--tokenizer` with a folder that holds it.")
        return load_tokenizer(source, recipe["model_kwargs"])
    with tempfile.TemporaryDirectory() as folder:
        for name, content in packed.items():
            path = Path(folder, name)
            require(path.resolve().is_relative_to(Path(folder).resolve()), "The checkpoint is damaged.")
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content.numpy().tobytes())
        return load_tokenizer(folder, {"trust_remote_code": recipe["model_kwargs"].get("trust_remote_code", False)})


def saved_policy(checkpoint: dict[str, Any], source: str | None = None) -> Any:
    """Return a checkpoint's trained model. `source` replaces the model that the run started from."""
    saved = lit_rlhf_part(checkpoint)
    model = _untrained_policy(saved, source or saved["state"]["policy"]["source"])
    report = model.load_state_dict(_policy_part(checkpoint["state_dict"]), strict=False)
    _require_known(model, report.unexpected_keys)
    return model


def unread_policy(checkpoint: Mapping[str, Any], source: str | None, scratch: Path | None) -> Any:
    """Return a checkpoint's model before training, for an export. `source` is the model that the run started from.

    Its frozen weights stay in the base's files, or in temporary ones under `scratch`. If the checkpoint has every
    weight, the model is on the meta device.
    """
    saved = lit_rlhf_part(checkpoint)
    recipe = saved["state"]["policy"]
    if not source or not _needs_base(recipe):
        with torch.device("meta"):
            return _untrained_policy(saved, source)
    with leaving_in_files(lora.base_of(source, recipe["model_kwargs"]), scratch):
        return _untrained_policy(saved, source)


def trained_weights(model: nn.Module, checkpoint: Mapping[str, Any]) -> dict[Tensor, Revision]:
    """Return revisions that give the model the weights and buffers of a checkpoint that was read lazily."""
    readers = _policy_part(checkpoint["state_dict"])
    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    _require_known(model, [name for name in readers if name not in tensors])
    revisions: dict[Tensor, Revision] = {}
    for name, read in readers.items():
        if name in tensors:
            revisions[tensors[name]] = partial(_read_instead, read, name)
    if any(tensor.is_meta for tensor in tensors.values()):
        lacking = [name for name, tensor in model.state_dict(keep_vars=True).items() if tensor not in revisions]
        require(not lacking, f"The checkpoint lacks weights of `policy`: {lacking[:3]}.")
    return revisions


def _read_instead(read: Reader, name: str, untrained: Tensor) -> Tensor:
    weight = read()
    require(
        weight.shape == untrained.shape,
        f"The checkpoint's weights do not fit `policy`: {name} has shape {list(weight.shape)} there.",
    )
    return weight


def _require_known(model: nn.Module, unexpected: list[str]) -> None:
    unknown = unknown_names(model, unexpected)
    require(not unknown, f"The checkpoint's weights do not fit `policy`: {unknown[:3]}.")


def _needs_base(recipe: Mapping[str, Any]) -> bool:
    """Return whether the policy has frozen weights, or code of its own."""
    return recipe["partly_frozen"] or not hasattr(transformers, recipe["class"])


def _policy_part(module_weights: Mapping[str, T]) -> dict[str, T]:
    """Return the policy's entries, under the names that its transformers model gives them."""
    weights = {}
    for name, weight in module_weights.items():
        if name.startswith(_POLICY_PREFIX):
            weights[name.removeprefix(_POLICY_PREFIX).removeprefix(COMPILED_PREFIX)] = weight
    return weights


def _untrained_policy(saved: Mapping[str, Any], source: str | None) -> Any:
    """Return the policy as it was before training, or with random weights if the checkpoint has every weight."""
    recipe = saved["state"]["policy"]
    require(
        recipe["config"], "The policy is not a transformers model: use `load_from_checkpoint` and `export` in Python."
    )
    model_class = getattr(transformers, recipe["class"], None)  # This is None for a model with its own code.
    if model_class is not None:
        is_model = isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
        require(is_model, f"The checkpoint is damaged: its policy is of the class {recipe['class']!r}.")
    config = parse_config(recipe["config"])
    if model_class is not None and not _needs_base(recipe):
        with quietly():
            model = model_class(model_class.config_class.from_dict(config))
    else:
        require(
            source,
            "The checkpoint leaves out frozen weights: pass `--policy` with the model that the run started from.",
        )
        model = _load_base(str(source), model_class, recipe, config)
        _adapt_base(model, saved, config)
        if recipe.get("quantization"):
            nf4.require_usable(recipe["quantization"])
            nf4.quantize(model, torch.device("cpu"))
            cast_to_fp32(model, frozen_too=True)
    if recipe["generation_config"]:
        with quietly():
            model.generation_config = transformers.GenerationConfig.from_dict(json.loads(recipe["generation_config"]))
    return model


def _load_base(source: str, model_class: Any, recipe: Mapping[str, Any], config: dict[str, Any]) -> Any:
    """Load the model that the run started from, for the sake of its frozen weights."""
    options = dict(recipe["model_kwargs"])
    if model_class is not None and not recipe.get("resized"):
        base = lora.base_of(source, options)
        run_config = model_class.config_class.from_dict(config)
        for name in config_overrides(options, run_config):  # Beside a config, transformers gives these to the model.
            del options[name]
        options["config"] = quantized_like(base.source, run_config, base.model_kwargs)
    if not recipe.get("quantization"):
        options = {key: value for key, value in options.items() if key not in DTYPE_OPTIONS} | {"dtype": torch.float32}
    elif not options.keys() & DTYPE_OPTIONS:  # Quantizing must start from the very values that the run quantized.
        options["dtype"] = AS_STORED
    new_head = not recipe["generation_config"]
    return open_model(source, "policy", options, kind=model_class, frozen=bool(recipe["lora"]), new_head=new_head)


def _adapt_base(model: Any, saved: Mapping[str, Any], config: dict[str, Any]) -> None:
    """Give the base model the run's vocabulary, adapter and snapshots, and check that it is the right model."""
    recipe = saved["state"]["policy"]
    if recipe.get("compiled"):  # The run could not tell the trunk of a compiled model from its head.
        as_loaded = fingerprint(base_parameters(nn.ModuleList([model])))
    else:
        as_loaded = fingerprint(base_parameters(model))
    if recipe.get("resized"):
        config_class = type(model.config)
        size = config_class.from_dict(config).get_text_config().vocab_size
        if size != vocabulary_size(model):
            model.resize_token_embeddings(size, mean_resizing=False)
        model.config = config_class.from_dict(config)
    if recipe["lora"] and not has_adapter(model):
        lora.add_adapter(model, {name: value for name, value in recipe["lora"].items() if name in _ADAPTER_FIELDS})
    snapshots = _policy_part(saved["snapshots"])
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in snapshots:  # A weight that was left in the base's file has that file's dtype, and would round it.
            parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, snapshots[name].dtype))
    model.load_state_dict(snapshots, strict=False)

    # The run may have resized the model before it took the fingerprint, or after. Either fingerprint may match.
    if same_weights(saved["fingerprints"].get("policy", as_loaded), as_loaded):
        return
    current = as_loaded
    if recipe.get("resized"):
        current = fingerprint(base_parameters(model))
    require_same_sources(saved["fingerprints"], {"policy": current})

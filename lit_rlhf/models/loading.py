"""Loads models and tokenizers from a hub id or a folder.

In these functions, `setting` is the name of the option that gave the source, such as "policy". Errors quote it.
"""

import copy
import inspect
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils import cached_file

from lit_rlhf._patches.transformers import cast_buffers_to_fp32, keep_used_renamings, quietly
from lit_rlhf._patches.weight_files import OnLoaded, reading_one_by_one
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.models.parts import is_multimodal
from lit_rlhf.types import Tokenizer

ModelSource = str | os.PathLike | nn.Module
TokenizerSource = str | transformers.PreTrainedTokenizerBase | Tokenizer

DTYPE_OPTIONS = frozenset({"dtype", "torch_dtype"})
AS_STORED = "as stored"  # a value of `dtype`: the weights keep the file's dtype, and the buffers are fp32

_FILE_OPTIONS = ("revision", "cache_dir", "local_files_only", "subfolder", "token")
# With one of these options, transformers itself decides where and how the weights are held.
_PLACING_OPTIONS = frozenset({"device_map", "quantization_config", "gguf_file", "distributed_config"})


def load_model(
    source: str,
    setting: str,
    model_kwargs: Mapping[str, Any],
    *,
    kind: type | None = None,
    frozen: bool = False,
    new_head: bool = False,
    on_loaded: OnLoaded | None = None,
) -> nn.Module:
    """Load a transformers model, and refuse a source that lacks some of its weights.

    Args:
        source: A hub id or a folder.
        setting: The option that named the source.
        model_kwargs: Passed to `from_pretrained`.
        kind: The class to load. By default, it is the language model that the config names.
        frozen: Whether the weights stay fixed. Only then does `model_kwargs["dtype"]` apply, because weights that train
            are loaded in fp32.
        new_head: Whether the head may be missing from the source, and be initialised at random.
        on_loaded: It gets each parameter as it is read, and must then see to its cast. See `reading_one_by_one`.
    """
    options = {"trust_remote_code": False, **model_kwargs}
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
    if not (frozen and dtype):
        dtype = torch.float32
    with loading(setting, source, model_kwargs):
        config = _config_of(source, options)
        dequantizing = {}
        if "quantization_config" not in options:
            dequantizing = _dequantizing_options(config, setting, source, frozen=frozen)
        stays_quantized = _quantization_of(config) and not dequantizing
        if stays_quantized or options.keys() & _PLACING_OPTIONS:
            on_loaded = None
        reading: AbstractContextManager = nullcontext()
        if on_loaded:
            reading = reading_one_by_one(on_loaded, keep_dtype=not dequantizing)
        options |= dequantizing
        model_class: Any = kind or _declared_class(config)
        _require_classifier_exists(model_class, config, setting, source)
        _import_submodel_classes(config)
        options["dtype"] = "auto" if dtype == AS_STORED else dtype
        options["output_loading_info"] = True
        # Some models draw random numbers as they load.
        with torch.random.fork_rng(devices=[], enabled=not new_head), reading:
            model, report = model_class.from_pretrained(source, **options)
            if dtype == AS_STORED:
                cast_buffers_to_fp32(model)
    keep_used_renamings(model)
    if "quantization_config" in options and not getattr(model, "is_quantized", False):
        _forget_quantization(model)
        if dtype in (torch.float32, "float32") and not on_loaded:
            model.float()  # transformers 5.17 leaves MXFP4's weights in bf16

    missing = sorted(report["missing_keys"])
    if new_head:
        vars(model)["lacked_head"] = bool(missing or report["mismatched_keys"])
        missing = [name for name in missing if name.startswith(model.base_model_prefix + ".") and "pooler" not in name]
    require(
        not missing,
        f"`{setting}`: {source!r} lacks weights that {type(model).__name__} needs, such as {', '.join(missing[:3])}.",
    )
    return model


def load_outline(
    source: str, setting: str, model_kwargs: Mapping[str, Any], *, kind: Any = None, frozen: bool = False
) -> nn.Module:
    """Return the model of `load_model` on the meta device, where it takes no memory."""
    dtype = model_kwargs.get("dtype") or model_kwargs.get("torch_dtype")
    if not (frozen and dtype):
        dtype = torch.float32
    with loading(setting, source, model_kwargs):
        config = copy.deepcopy(_config_of(source, model_kwargs))
        overrides = config_overrides(model_kwargs, config)
        if overrides:
            config = type(config).from_dict(config.to_dict(), **overrides)
        if dtype == "auto":
            dtype = config.dtype or torch.float32
        model_class: Any = kind or _declared_class(config)
        _require_classifier_exists(model_class, config, setting, source)
        with torch.device("meta"):
            if hasattr(model_class, "from_config"):
                trust_remote_code = hub_options(model_kwargs)["trust_remote_code"]
                model = model_class.from_config(config, trust_remote_code=trust_remote_code)
            else:
                model = model_class(config)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(getattr(torch, str(dtype).removeprefix("torch.")))
    quantization = _quantization_of(config) or model_kwargs.get("quantization_config")
    stays_quantized = frozen and "bitsandbytes" in str(quantization).lower()
    vars(model).update(stays_quantized=stays_quantized, is_dequantized=bool(quantization) and not stays_quantized)
    return model


def load_tokenizer(source: object, model_kwargs: Mapping[str, Any]) -> Any:
    """Return a tokenizer from a hub id or a folder, or the object that was given."""
    if not isinstance(source, str | os.PathLike):
        require(
            hasattr(source, "encode") and hasattr(source, "decode"),
            "`tokenizer` takes a hub id, a folder, or an object with `encode`, `decode` and `eos_token_id`.",
        )
        return source
    with loading("tokenizer", source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(os.fspath(source), **hub_options(model_kwargs))
    # When the files are missing, transformers builds a tokenizer that has only special tokens.
    has_vocabulary = len(tokenizer) > len(set(tokenizer.all_special_ids))
    require(has_vocabulary, f"`tokenizer`: {str(source)!r} holds no tokenizer; pass `tokenizer`.")
    return tokenizer


@contextmanager
def loading(setting: str, source: object, model_kwargs: Collection[str] = ()) -> Iterator[None]:
    """Silence transformers within the block, and turn a failure to load into a `UsageError` that names the source."""
    try:
        with quietly():
            yield
    except UsageError:
        raise
    except (OSError, ValueError, TypeError, ImportError) as error:
        cause = " ".join(str(error).split())[:400]
        how = "as a local folder or a hub id"
        if model_kwargs and isinstance(error, TypeError):
            how = f"with these `model_kwargs`: {', '.join(model_kwargs)}"
        raise UsageError(f"`{setting}`: cannot load {str(source)!r} {how}. {cause}") from error


def config_overrides(model_kwargs: Mapping[str, Any], config: transformers.PreTrainedConfig) -> dict[str, Any]:
    """Return the options that change the model's config, such as `max_position_embeddings`."""
    names = model_kwargs.keys() - DTYPE_OPTIONS - {"quantization_config"}
    return {name: value for name, value in model_kwargs.items() if name in names and hasattr(config, name)}


def file_options(model_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that say where a source's files are."""
    return {key: model_kwargs[key] for key in _FILE_OPTIONS if key in model_kwargs}


def hub_options(model_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options for loading a config, tokenizer or processor. Remote code runs only if the user allows it."""
    return {"trust_remote_code": model_kwargs.get("trust_remote_code", False), **file_options(model_kwargs)}


def find_file(source: str, name: str, model_kwargs: Mapping[str, Any]) -> Path | None:
    """Return the path of a file of a folder or a hub repository, or None if it has none or cannot be reached."""
    try:
        path = cached_file(source, name, **file_options(model_kwargs))
    except (OSError, ValueError):
        return None
    if not path:
        return None
    return Path(path)


def _config_of(source: str, options: Mapping[str, Any]) -> transformers.PreTrainedConfig:
    """Return the config that `from_pretrained` would use with these options."""
    config = options.get("config") or source
    if isinstance(config, transformers.PreTrainedConfig):
        return config
    config_options = hub_options(options)
    if "gguf_file" in options:
        config_options["gguf_file"] = options["gguf_file"]
    return transformers.AutoConfig.from_pretrained(config, **config_options)


def _declared_class(config: transformers.PreTrainedConfig) -> type:
    """Return the class that loads the whole language model of a config.

    `AutoModelForCausalLM` would refuse a multimodal model, or leave its towers behind.
    """
    if not is_multimodal(config):
        return transformers.AutoModelForCausalLM
    for name in config.architectures or ():
        model_class = getattr(transformers, name, None)
        if model_class is not None and model_class.can_generate() and model_class.config_class is type(config):
            return model_class
    is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    is_image_text_model = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if is_image_text_model and not is_causal_lm:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _require_classifier_exists(
    model_class: type, config: transformers.PreTrainedConfig, setting: str, source: str
) -> None:
    """Refuse to load a sequence classifier of a family for which transformers has none."""
    if model_class is transformers.AutoModelForSequenceClassification and not getattr(config, "auto_map", None):
        require(
            type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
            f"`{setting}`: transformers has no sequence classifier for {config.model_type} models, so {source!r} "
            "cannot be a reward model. Use one of another family.",
        )


def _import_submodel_classes(config: transformers.PreTrainedConfig) -> None:
    """Import the classes of a multimodal model's parts before it is built.

    A class that is first imported while ZeRO-3 builds the model loses what its decorators add to `__init__`.
    """
    for name in config.sub_configs:
        sub_config = getattr(config, name, None)
        if isinstance(sub_config, transformers.PreTrainedConfig):
            transformers.MODEL_MAPPING.get(type(sub_config), None)  # the look-up imports the class
            _import_submodel_classes(sub_config)


def _quantization_of(config: transformers.PreTrainedConfig) -> Any:
    """Return the `quantization_config` of a config or of its text config, if either has one."""
    quantization = getattr(config, "quantization_config", None)
    return quantization or getattr(config.get_text_config(), "quantization_config", None)


def quantized_like(source: str, config: Any, model_kwargs: Mapping[str, Any]) -> Any:
    """Give `config` the quantisation of `source` back, and return it.

    The config of a model that was loaded as floats has lost that entry, and needs it to load `source` again.
    """
    with loading("policy", source):
        quantization = _quantization_of(_config_of(source, model_kwargs))
        if quantization:
            config.quantization_config = quantization
    return config


def _dequantizing_options(
    config: transformers.PreTrainedConfig, setting: str, source: str, *, frozen: bool
) -> dict[str, Any]:
    """Return the options that load a quantised source as floats. Frozen bitsandbytes layers can stay quantised."""
    quantization = _quantization_of(config)
    if not quantization:
        return {}
    if not isinstance(quantization, dict):
        quantization = quantization.to_dict()
    method = quantization.get("quant_method", "an unnamed method")
    if method == "bitsandbytes" and frozen:
        return {}

    config_class: Any = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)
    if config_class is not None and "dequantize" in inspect.signature(config_class).parameters:
        return {"quantization_config": config_class.from_dict(quantization | {"dequantize": True})}
    message = (
        f"`{setting}`: {source!r} is quantised with {method}, which transformers cannot turn back into weights that "
        "train. Start from the model that it was made from; `quantization: nf4` saves as much memory."
    )
    if method == "bitsandbytes":
        message += " With `lora`, it can stay as it is."
    raise UsageError(message)


def _forget_quantization(model: transformers.PreTrainedModel) -> None:
    """Remove the quantisation from the configs, or an export would still declare it."""
    vars(model)["is_dequantized"] = True
    for config in (model.config, model.config.get_text_config()):
        vars(config).pop("quantization_config", None)

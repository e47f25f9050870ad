"""Models and tokenizers from a hub id or a folder."""

import copy
import inspect
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.utils import cached_file

from lit_rlhf._patches.transformers import keep_used_renamings, widen_buffers
from lit_rlhf._patches.transformers import quietly as quietly
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.models.parts import is_multimodal
from lit_rlhf.types import Tokenizer

ModelSource = str | os.PathLike | nn.Module
TokenizerSource = str | transformers.PreTrainedTokenizerBase | Tokenizer

DTYPE_OPTIONS = frozenset({"dtype", "torch_dtype"})
AS_STORED = "as stored"  # a `dtype`: the file's for the weights, and fp32 for the buffers

_HUB_OPTIONS = ("revision", "trust_remote_code", "cache_dir", "local_files_only", "subfolder", "token")


def hub_options(model_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {"trust_remote_code": False} | {key: model_kwargs[key] for key in _HUB_OPTIONS if key in model_kwargs}


def file_options(model_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that say where a source's files are."""
    return {key: value for key, value in hub_options(model_kwargs).items() if key != "trust_remote_code"}


def find_file(source: str, name: str, model_kwargs: Mapping[str, Any]) -> Path | None:
    """Return the path of a file of a folder or a hub repository, or None if it has none or cannot be reached."""
    try:
        path = cached_file(source, name, **file_options(model_kwargs))
    except (OSError, ValueError):
        return None
    return Path(path) if path else None


@contextmanager
def loading(setting: str, source: object) -> Iterator[None]:
    try:
        with quietly():
            yield
    except UsageError:
        raise
    except (OSError, ValueError, TypeError, ImportError) as error:
        cause = " ".join(str(error).split())[:400]
        raise UsageError(f"`{setting}`: cannot load {str(source)!r} as a local folder or a hub id. {cause}") from error


def load_model(
    source: str,
    setting: str,
    model_kwargs: Mapping[str, Any],
    *,
    kind: type | None = None,
    frozen: bool = False,
    new_head: bool = False,
) -> nn.Module:
    """Weights that will train load as fp32; `model_kwargs["dtype"]` holds for `frozen` ones.

    Without a `kind`, it is a language model of the class that its config names.
    """
    options = {"trust_remote_code": False, **model_kwargs}
    wanted = options.pop("dtype", None) or options.pop("torch_dtype", None)
    with loading(setting, source):
        config = _config_of(source, options)
        if "quantization_config" not in options:
            options |= _dequantizing(config, f"`{setting}`: {source!r}", frozen=frozen)
        dtype, kind = wanted if frozen and wanted else torch.float32, kind or declared_class(config)
        _require_classifier(kind, config, setting, source)
        _import_parts(config)
        options |= {"dtype": "auto" if dtype == AS_STORED else dtype, "output_loading_info": True}
        with torch.random.fork_rng(devices=[], enabled=not new_head):  # under ZeRO-3, some models draw as they load
            model, report = kind.from_pretrained(source, **options)  # type: ignore[attr-defined]
            if dtype == AS_STORED:
                widen_buffers(model)
    keep_used_renamings(model)
    if "quantization_config" in options and not getattr(model, "is_quantized", False):
        _as_floats(model, dtype)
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
    wanted = model_kwargs.get("dtype") or model_kwargs.get("torch_dtype")
    with loading(setting, source):
        config = copy.deepcopy(_config_of(source, model_kwargs))
        settings = model_kwargs.keys() - DTYPE_OPTIONS - {"quantization_config"}
        config.update({key: model_kwargs[key] for key in settings if hasattr(config, key)})
        dtype = wanted if frozen and wanted else torch.float32
        if dtype == "auto":
            dtype = config.dtype or torch.float32
        kind = kind or declared_class(config)
        _require_classifier(kind, config, setting, source)
        with torch.device("meta"):
            if hasattr(kind, "from_config"):
                model = kind.from_config(config, trust_remote_code=hub_options(model_kwargs)["trust_remote_code"])
            else:
                model = kind(config)
        for parameter in model.parameters():
            parameter.data = parameter.data.to(getattr(torch, str(dtype).removeprefix("torch.")))
    quantization = _quantization_of(config) or model_kwargs.get("quantization_config")
    vars(model)["stays_quantized"] = frozen and "bitsandbytes" in str(quantization).lower()
    return model


def _require_classifier(kind: type, config: transformers.PreTrainedConfig, setting: str, source: str) -> None:
    if kind is transformers.AutoModelForSequenceClassification and not getattr(config, "auto_map", None):
        require(
            type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
            f"`{setting}`: transformers has no sequence classifier for {config.model_type} models, so {source!r} "
            "cannot be a reward model. Use one of another family.",
        )


def _config_of(source: str, options: Mapping[str, Any]) -> transformers.PreTrainedConfig:
    config = options.get("config") or source
    if isinstance(config, transformers.PreTrainedConfig):
        return config
    gguf = {key: options[key] for key in ("gguf_file",) if key in options}
    return transformers.AutoConfig.from_pretrained(config, **hub_options(options), **gguf)


def declared_class(config: transformers.PreTrainedConfig) -> type:
    """`AutoModelForCausalLM` would leave a wrapper's towers behind, or refuse it."""
    for name in config.architectures or () if is_multimodal(config) else ():
        kind = getattr(transformers, name, None)
        if kind is not None and kind.can_generate() and kind.config_class is type(config):
            return kind
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and is_multimodal(config)
    return transformers.AutoModelForImageTextToText if sees and not is_causal else transformers.AutoModelForCausalLM


def _import_parts(config: transformers.PreTrainedConfig) -> None:
    """A class that is first imported while ZeRO-3 builds a wrapper loses what its decorators add to `__init__`."""
    for part in (getattr(config, name, None) for name in config.sub_configs):
        if isinstance(part, transformers.PreTrainedConfig):
            transformers.MODEL_MAPPING.get(type(part), None)
            _import_parts(part)


def _quantization_of(config: transformers.PreTrainedConfig) -> Any:
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )


def quantized_like(source: str, config: Any, model_kwargs: Mapping[str, Any]) -> Any:
    """`config`, of a model that was loaded as floats, as it must be to load `source` again."""
    with loading("policy", source):
        if declared := _quantization_of(_config_of(source, model_kwargs)):
            config.quantization_config = declared
    return config


def _dequantizing(config: transformers.PreTrainedConfig, named: str, *, frozen: bool) -> dict[str, Any]:
    """The options that load a quantised source as floats. Under an adapter, bitsandbytes' layers can stay."""
    if not (declared := _quantization_of(config)):
        return {}
    declared = declared if isinstance(declared, dict) else declared.to_dict()
    method = declared.get("quant_method", "an unnamed method")
    if method == "bitsandbytes" and frozen:
        return {}
    other_way = " With `lora`, it can stay as it is." if method == "bitsandbytes" else ""
    kind: Any = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)
    require(
        kind is not None and "dequantize" in inspect.signature(kind).parameters,
        f"{named} is quantised with {method}, which transformers cannot turn back into weights that train. Start from "
        f"the model that it was made from; `quantization: nf4` saves as much memory.{other_way}",
    )
    return {"quantization_config": kind.from_dict(declared | {"dequantize": True})}


def _as_floats(model: transformers.PreTrainedModel, dtype: object) -> None:
    """Or an export would still say that they are quantised. transformers 5.17 also leaves MXFP4's in bf16."""
    for config in (model.config, model.config.get_text_config()):
        vars(config).pop("quantization_config", None)
    if dtype in (torch.float32, "float32"):
        model.float()


def load_tokenizer(source: object, model_kwargs: Mapping[str, Any]) -> Any:
    """Return a tokenizer from a hub id or a folder, or the object that was given."""
    setting = "tokenizer"
    if not isinstance(source, str | os.PathLike):
        usable = all(hasattr(source, name) for name in ("encode", "decode"))
        require(
            usable, "`tokenizer` takes a hub id, a folder, or an object with `encode`, `decode` and `eos_token_id`."
        )
        return source
    with loading(setting, source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(os.fspath(source), **hub_options(model_kwargs))
    empty = len(tokenizer) <= len(set(tokenizer.all_special_ids))  # transformers builds one when the files are missing
    require(not empty, f"`{setting}`: {str(source)!r} holds no tokenizer; pass `tokenizer`.")
    return tokenizer


def stop_ids(model: nn.Module, tokenizer: Tokenizer) -> frozenset[int]:
    """The tokenizer's EOS and all that the model declares: nothing else is taken from its generation config."""
    found: set[int] = set()
    for holder in (tokenizer, getattr(model, "generation_config", None) or getattr(model, "config", None)):
        ids = getattr(holder, "eos_token_id", None)
        found.update([] if ids is None else [ids] if isinstance(ids, int) else ids)
    return frozenset(found)

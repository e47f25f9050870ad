"""Models and tokenizers from a hub id or a folder."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from lit_rlhf.errors import UsageError, require
from lit_rlhf.runtime.patches.transformers import quietly as quietly
from lit_rlhf.types import Tokenizer

ModelSource = str | os.PathLike | nn.Module
TokenizerSource = str | transformers.PreTrainedTokenizerBase | Tokenizer

_HUB_OPTIONS = ("revision", "trust_remote_code", "cache_dir", "local_files_only", "subfolder", "token")


def hub_options(model_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {"trust_remote_code": False} | {key: model_kwargs[key] for key in _HUB_OPTIONS if key in model_kwargs}


@contextmanager
def loading(setting: str, source: object) -> Iterator[None]:
    try:
        with quietly():
            yield
    except UsageError:
        raise
    except (OSError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split())[:400]
        raise UsageError(f"`{setting}`: cannot load {str(source)!r} as a local folder or a hub id. {cause}") from error


def load_model(
    source: str,
    setting: str,
    model_kwargs: Mapping[str, Any],
    *,
    kind: type = transformers.AutoModelForCausalLM,
    frozen: bool = False,
    new_head: bool = False,
) -> nn.Module:
    """Weights that will train load as fp32; `model_kwargs["dtype"]` holds for `frozen` ones."""
    options = {"trust_remote_code": False, **model_kwargs}
    wanted = options.pop("dtype", None) or options.pop("torch_dtype", None)
    with loading(setting, source):
        dtype = wanted if frozen and wanted else torch.float32
        model, report = kind.from_pretrained(source, dtype=dtype, output_loading_info=True, **options)  # type: ignore[attr-defined]
    missing = sorted(report["missing_keys"])
    if new_head:
        missing = [name for name in missing if name.startswith(model.base_model_prefix + ".") and "pooler" not in name]
    require(
        not missing,
        f"`{setting}`: {source!r} lacks weights that {type(model).__name__} needs, such as {', '.join(missing[:3])}.",
    )
    return model


def load_tokenizer(source: object, model_kwargs: Mapping[str, Any], *, fallback: str | None = None) -> Any:
    """An adapter's folder may hold no tokenizer; its base, given as `fallback`, then does."""
    setting = "tokenizer"
    if not isinstance(source, str | os.PathLike):
        usable = all(hasattr(source, name) for name in ("encode", "decode"))
        require(
            usable, "`tokenizer` takes a hub id, a folder, or an object with `encode`, `decode` and `eos_token_id`."
        )
        return source
    folder = Path(source)
    if fallback and (folder / "adapter_config.json").exists() and not (folder / "tokenizer_config.json").exists():
        source = fallback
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

"""Writes an export's tokenizer and processor, as the base model's own files with the changes of the run.

transformers 5 writes a tokenizer that version 4 cannot load, and leaves out the SentencePiece model that GGUF needs.
So the base's tokenizer files are preferred wherever they give the same tokenizer.

A processor's files tell a server how to prepare a multimodal model's images, video and sound. They are copied as
text, since loading a processor would need a library for each medium.
"""

import json
import os
import tempfile
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import nn
from transformers import ProcessorMixin

from lit_rlhf.checkpoints.base_model import Config, read_json, write_json
from lit_rlhf.core.errors import UsageError
from lit_rlhf.models.loading import find_file, load_tokenizer
from lit_rlhf.models.lora import Base
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.parts import towers
from lit_rlhf.models.processor import Processor

_VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "spm.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "tiktoken.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
)
_TOKENIZER_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS_MAP = "special_tokens_map.json"
TOKENIZER_FILES = (*_VOCABULARY_FILES, _TOKENIZER_CONFIG, _SPECIAL_TOKENS_MAP)

_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKENIZER_SETTINGS = (*_NAMED_TOKENS, "model_max_length", "padding_side", "truncation_side", "response_template")
_ADDED_TOKEN_FIELDS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")

_PROCESSOR_CONFIG = "processor_config.json"
_IMAGE_PROCESSOR_CONFIG = "preprocessor_config.json"
_PROCESSOR_CHAT_TEMPLATE = "chat_template.json"
_PROCESSOR_FILES = (
    _PROCESSOR_CONFIG,
    _IMAGE_PROCESSOR_CONFIG,
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    _PROCESSOR_CHAT_TEMPLATE,
)


# The tokenizer


def write_tokenizer(tokenizer: Any, folder: Path, base: Base | None) -> None:
    """Write the base's files if they load as this very tokenizer, and otherwise those that transformers writes."""
    tokenizer.save_pretrained(folder)
    if base is None:
        return
    original = _load_if_possible(base)
    if original is None:
        return
    from_transformers = {name: (folder / name).read_bytes() for name in TOKENIZER_FILES if (folder / name).exists()}
    _write_from_base(tokenizer, original, folder, base)

    trust_remote_code = base.model_kwargs.get("trust_remote_code", False)
    written = _load_if_possible(Base(str(folder), {"trust_remote_code": trust_remote_code}))
    if written is None or _behaviour(written) != _behaviour(tokenizer):
        for name in TOKENIZER_FILES:
            (folder / name).unlink(missing_ok=True)
        for name, content in from_transformers.items():
            (folder / name).write_bytes(content)


def _write_from_base(tokenizer: Any, original: Any, folder: Path, base: Base) -> None:
    """Overwrite the folder's tokenizer files by the base's, changed where `tokenizer` differs from the `original`."""

    def base_file(name: str) -> Path | None:
        return find_file(base.source, name, base.model_kwargs)

    config = {"tokenizer_class": read_json(folder / _TOKENIZER_CONFIG).get("tokenizer_class")}
    config |= read_json(base_file(_TOKENIZER_CONFIG))
    if _vocabulary(tokenizer) == _vocabulary(original):
        for name in _VOCABULARY_FILES:
            path = base_file(name)
            if path:
                (folder / name).write_bytes(path.read_bytes())
    else:
        config["added_tokens_decoder"] = _added_tokens(tokenizer)
    changes = _config_changes(tokenizer, original, config)
    write_json(folder / _TOKENIZER_CONFIG, config | changes)

    special_tokens = read_json(base_file(_SPECIAL_TOKENS_MAP))
    if special_tokens:
        special_tokens |= {name: value for name, value in changes.items() if name.endswith(("_token", "_tokens"))}
        write_json(folder / _SPECIAL_TOKENS_MAP, {name: value for name, value in special_tokens.items() if value})


def _config_changes(tokenizer: Any, original: Any, config: Config) -> Config:
    """Return the entries of the base's tokenizer `config` that must change to turn the `original` into `tokenizer`."""
    original_settings = _settings(original)
    changes = {name: value for name, value in _settings(tokenizer).items() if value != original_settings[name]}
    if set(tokenizer.all_special_tokens) != set(original.all_special_tokens):
        named = {getattr(tokenizer, name) for name in _NAMED_TOKENS}
        unnamed = [token for token in tokenizer.all_special_tokens if token not in named]
        if isinstance(config.get("extra_special_tokens"), list):
            changes["extra_special_tokens"] = unnamed
        else:
            changes["additional_special_tokens"] = unnamed
    if "chat_template" in config and tokenizer.chat_template != original.chat_template:
        changes["chat_template"] = tokenizer.chat_template
    return changes


def _added_tokens(tokenizer: Any) -> Config:
    """Return the added tokens as a tokenizer's config lists them."""
    entries = {}
    for token_id, token in tokenizer.added_tokens_decoder.items():
        entries[str(token_id)] = {name: getattr(token, name) for name in _ADDED_TOKEN_FIELDS}
    return entries


def _load_if_possible(model: Base) -> Any:
    """Return a stored model's tokenizer, or None if the model has moved or has no tokenizer."""
    try:
        return load_tokenizer(model.source, model.model_kwargs)
    except UsageError:
        return None


def _behaviour(tokenizer: Any) -> object:
    """Return a value that is equal for two tokenizers if either can stand in for the other."""
    return _vocabulary(tokenizer), _settings(tokenizer), tokenizer.chat_template, set(tokenizer.all_special_tokens)


def _vocabulary(tokenizer: Any) -> object:
    """Return everything that decides a text's ids. Padding and truncation are left out: each call sets them anew."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer.get_vocab()
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    stages = [backend[name] for name in ("added_tokens", "normalizer", "pre_tokenizer", "model", "decoder")]
    ids_around_a_text = tokenizer("")["input_ids"]
    return ids_around_a_text, stages


def _settings(tokenizer: Any) -> Config:
    return {name: getattr(tokenizer, name, None) for name in _TOKENIZER_SETTINGS}


# The processor


def write_processor(files: Mapping[str, str], folder: Path) -> None:
    """Write a processor's files. Call this after `write_tokenizer`, so that it sees the run's chat template."""
    has_chat_template = (folder / "chat_template.jinja").exists()
    for name in _PROCESSOR_FILES:
        if name == _PROCESSOR_CHAT_TEMPLATE and has_chat_template:
            continue  # A processor would prefer this older file to the template that the run used.
        if name in files:
            (folder / name).write_text(files[name], "utf-8")


def base_processor_files(model: nn.Module, base: Base | None) -> dict[str, str]:
    """Return the text of each of the base's processor files, by name. A text-only model has none."""
    if base is None or not towers(model):
        return {}
    return _read_processor_files(base.source, base.model_kwargs)


def changed_processor_files(networks: Networks) -> dict[str, str]:
    """Return the files that replace the base's, if the run has another processor or other settings for it."""
    processor = networks.processor
    if not processor:
        return {}
    if networks.vision.processor_kwargs or processor.source != networks.policy.model.name_or_path:
        return _files_of_processor(processor)
    return {}


@lru_cache(maxsize=4)  # Without the cache, each checkpoint would ask the hub.
def _files_of_processor(processor: Processor) -> dict[str, str]:
    """Return the files that load as this processor, with the run's `processor_kwargs` written into them."""
    if isinstance(processor.source, ProcessorMixin):
        with tempfile.TemporaryDirectory() as folder:
            processor.source.save_pretrained(folder)
            return _read_processor_files(folder, {})
    files = {}
    if processor.source:
        files = _read_processor_files(os.fspath(processor.source), processor.model_kwargs)
    if processor.vision.processor_kwargs:
        settings = json.loads(processor.stock.to_json_string())
        changes_by_file = {_PROCESSOR_CONFIG: settings, _IMAGE_PROCESSOR_CONFIG: settings["image_processor"]}
        for name, changes in changes_by_file.items():
            stored = json.loads(files.get(name, "{}"))
            files[name] = json.dumps(stored | changes, indent=2)
    return files


def _read_processor_files(source: str, model_kwargs: Mapping[str, Any]) -> dict[str, str]:
    files = {}
    for name in _PROCESSOR_FILES:
        path = find_file(source, name, model_kwargs)
        if path:  # A processor has only some of these files.
            files[name] = path.read_text("utf-8")
    return files

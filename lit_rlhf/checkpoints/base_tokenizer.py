"""An export's tokenizer, as its base's own files with the changes of the run.

transformers 5 writes a tokenizer that version 4 cannot load, and leaves out the SentencePiece model that GGUF needs.
"""

import json
from pathlib import Path
from typing import Any

from lit_rlhf.checkpoints.base_config import Config, read_json, write_json
from lit_rlhf.core.errors import UsageError
from lit_rlhf.models.loading import find_file, load_tokenizer
from lit_rlhf.models.lora import Base

VOCABULARY_FILES = (
    *("tokenizer.json", "tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model", "tekken.json"),
    *("tiktoken.model", "vocab.json", "vocab.txt", "merges.txt", "added_tokens.json"),
)
_CONFIG = "tokenizer_config.json"
_SPECIAL_TOKENS_MAP = "special_tokens_map.json"
TOKENIZER_FILES = (*VOCABULARY_FILES, _CONFIG, _SPECIAL_TOKENS_MAP)
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_SETTINGS = (*_NAMED_TOKENS, "model_max_length", "padding_side", "truncation_side", "response_template")
_TOKEN_FIELDS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def write_tokenizer(tokenizer: Any, folder: Path, base: Base | None) -> None:
    """Write the base's files if they load as this very tokenizer, and otherwise those that transformers writes."""
    tokenizer.save_pretrained(folder)
    original = _load(base)
    if base is None or original is None:
        return
    saved = {name: _bytes_of(folder / name) for name in TOKENIZER_FILES}
    _write_from_base(tokenizer, original, folder, base)
    written = _load(Base(str(folder), {"trust_remote_code": base.model_kwargs.get("trust_remote_code", False)}))
    if written is None or _behaviour(written) != _behaviour(tokenizer):
        for name, content in saved.items():
            (folder / name).unlink(missing_ok=True)
            if content is not None:
                (folder / name).write_bytes(content)


def _write_from_base(tokenizer: Any, original: Any, folder: Path, base: Base) -> None:
    def base_file(name: str) -> Path | None:
        return find_file(base.source, name, base.model_kwargs)

    base_settings = _settings(original)
    changes = {name: value for name, value in _settings(tokenizer).items() if value != base_settings[name]}
    config = {"tokenizer_class": read_json(folder / _CONFIG).get("tokenizer_class")} | read_json(base_file(_CONFIG))
    tokens_map = read_json(base_file(_SPECIAL_TOKENS_MAP))
    if _vocabulary(tokenizer) == _vocabulary(original):
        for name in VOCABULARY_FILES:
            if path := base_file(name):
                (folder / name).write_bytes(path.read_bytes())
    else:
        added = tokenizer.added_tokens_decoder.items()
        config["added_tokens_decoder"] = {
            str(index): {name: getattr(token, name) for name in _TOKEN_FIELDS} for index, token in added
        }
    if set(tokenizer.all_special_tokens) != set(original.all_special_tokens):
        named = {getattr(tokenizer, name) for name in _NAMED_TOKENS}
        key = (
            "extra_special_tokens"
            if isinstance(config.get("extra_special_tokens"), list)
            else "additional_special_tokens"
        )
        changes[key] = [token for token in tokenizer.all_special_tokens if token not in named]
    if "chat_template" in config and tokenizer.chat_template != original.chat_template:
        changes["chat_template"] = tokenizer.chat_template
    write_json(folder / _CONFIG, config | changes)
    if tokens_map:
        tokens = {name: value for name, value in changes.items() if name.endswith(("_token", "_tokens"))}
        write_json(
            folder / _SPECIAL_TOKENS_MAP, {name: value for name, value in (tokens_map | tokens).items() if value}
        )


def _load(source: Base | None) -> Any:
    try:
        return load_tokenizer(source.source, source.model_kwargs) if source else None
    except UsageError:  # it has moved, or holds no tokenizer
        return None


def _bytes_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _settings(tokenizer: Any) -> Config:
    return {name: getattr(tokenizer, name, None) for name in _SETTINGS}


def _vocabulary(tokenizer: Any) -> object:
    """Return all that decides a text's ids. Padding and truncation are left over from the latest call."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer.get_vocab()
    parts = json.loads(tokenizer.backend_tokenizer.to_str())
    framing = tokenizer("")["input_ids"]
    return framing, [parts[name] for name in ("added_tokens", "normalizer", "pre_tokenizer", "model", "decoder")]


def _behaviour(tokenizer: Any) -> object:
    return _vocabulary(tokenizer), _settings(tokenizer), tokenizer.chat_template, set(tokenizer.all_special_tokens)

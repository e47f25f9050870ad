"""Writes a small random model, to train from scratch."""

import filecmp
import os
import shutil
import string
import tempfile
from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lit_rlhf._patches.transformers import quietly
from lit_rlhf.core.errors import require, require_choice, require_count
from lit_rlhf.core.seeds import seeded
from lit_rlhf.tasks.dates import Dates

_FAMILIES = ("llama", "rwkv")
_HEAD_SIZE = 16
_MODEL_FILE_ENDINGS = ("config.json", "tokenizer.json", ".safetensors", ".bin")


def new_model(
    folder: str,
    *,
    family: str = "llama",
    characters: str = "",
    hidden_size: int = 64,
    layers: int = 2,
    context: int = 1024,
    seed: int = 0,
) -> None:
    """Write a small random language model, with a character-level tokenizer.

    Args:
        folder: Where to write. It can then be named as `policy`.
        family: llama or rwkv.
        characters: Characters to have in the vocabulary beside printable ASCII and those of the dates task.
        hidden_size: The width of the model, a multiple of 16.
        layers: The depth of the model.
        context: The context length, in tokens.
        seed: Fixes the weights.
    """
    require_choice("family", family, _FAMILIES)
    require_count("hidden_size", hidden_size)
    min_layers = 2 if family == "rwkv" else 1  # RWKV's initialisation divides by `layers - 1`.
    require_count("layers", layers, minimum=min_layers)
    require_count("context", context)
    require(hidden_size % _HEAD_SIZE == 0, f"`hidden_size` must be a multiple of {_HEAD_SIZE}, not {hidden_size}.")
    require(not Path(folder).is_file(), f"Cannot write a model to {folder}: it is a file.")
    require("://" not in str(folder), f"A model loads from a local folder, so it cannot be written to {folder}.")

    tokens = ["</s>", "<unk>", *sorted({*string.printable, *Dates.ALPHABET, *characters})]
    config = _model_config(family, len(tokens), hidden_size, layers, context)
    with quietly(), seeded(seed, "new model"), tempfile.TemporaryDirectory() as scratch:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(scratch)
        _character_tokenizer(tokens).save_pretrained(scratch)
        _copy_model(scratch, folder)


def _model_config(
    family: str, vocab_size: int, hidden_size: int, layers: int, context: int
) -> transformers.PreTrainedConfig:
    family_options: dict[str, Any]
    if family == "llama":
        family_options = {"num_attention_heads": hidden_size // _HEAD_SIZE, "max_position_embeddings": context}
    else:
        family_options = {"context_length": context, "rescale_every": 0}
    return transformers.AutoConfig.for_model(
        family,
        vocab_size=vocab_size,
        hidden_size=hidden_size,
        intermediate_size=2 * hidden_size,
        num_hidden_layers=layers,
        bos_token_id=None,
        eos_token_id=0,
        **family_options,
    )


def _character_tokenizer(tokens: list[str]) -> transformers.PreTrainedTokenizerFast:
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>")


def _copy_model(source: str, folder: str) -> None:
    """Copy a model's files, unless `folder` holds a different model. An equal one is fine, so a script can rerun."""
    if Path(folder).is_dir():
        existing = [name for name in os.listdir(folder) if name.endswith(_MODEL_FILE_ENDINGS)]
        equal, _, _ = filecmp.cmpfiles(source, folder, existing, shallow=False)
        require(equal == existing, f"{folder} holds another model already. Choose another folder, or delete that one.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in os.listdir(source):
        shutil.copyfile(Path(source, name), Path(folder, name))

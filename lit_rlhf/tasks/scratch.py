"""A model to train from scratch."""

import filecmp
import os
import shutil
import string
import tempfile
from pathlib import Path

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lit_rlhf.core.errors import require, require_choice, require_count
from lit_rlhf.core.seeds import seeded
from lit_rlhf.models.loading import quietly
from lit_rlhf.tasks.dates import Dates

_FAMILIES = ("llama", "rwkv")
_HEAD_SIZE = 16
_OF_A_MODEL = ("config.json", "tokenizer.json", ".safetensors", ".bin")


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
        hidden_size: Width of the model, a multiple of 16.
        layers: Depth of the model.
        context: The context length, in tokens.
        seed: Fixes the weights.
    """
    require_choice("family", family, _FAMILIES)
    require_count("hidden_size", hidden_size)
    require_count("layers", layers, minimum=2 if family == "rwkv" else 1)  # RWKV's initialisation divides by one less
    require_count("context", context)
    require(hidden_size % _HEAD_SIZE == 0, f"`hidden_size` must be a multiple of {_HEAD_SIZE}, not {hidden_size}.")
    require(not Path(folder).is_file(), f"Cannot write a model to {folder}: it is a file.")
    require("://" not in str(folder), f"A model loads from a local folder, so it cannot be written to {folder}.")
    tokens = ["</s>", "<unk>", *sorted({*string.printable, *Dates.ALPHABET, *characters})]
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    shapes = {
        "llama": {"num_attention_heads": hidden_size // _HEAD_SIZE, "max_position_embeddings": context},
        "rwkv": {"context_length": context, "rescale_every": 0},
    }
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokens),
        hidden_size=hidden_size,
        intermediate_size=2 * hidden_size,
        num_hidden_layers=layers,
        bos_token_id=None,
        eos_token_id=0,
        **shapes[family],
    )
    with quietly(), seeded(seed, "new model"), tempfile.TemporaryDirectory() as scratch:
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(scratch)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")
        tokenizer.save_pretrained(scratch)
        # The same model again does no harm, so a script may run twice.
        held = [name for name in os.listdir(folder) if name.endswith(_OF_A_MODEL)] if Path(folder).is_dir() else []
        same, _, _ = filecmp.cmpfiles(scratch, folder, held, shallow=False)
        require(same == held, f"{folder} holds another model already. Choose another folder, or delete that one.")
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name in os.listdir(scratch):
            shutil.copyfile(Path(scratch, name), Path(folder, name))

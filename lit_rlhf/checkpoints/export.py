"""To a folder that transformers, or peft, loads alone."""

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.format import own_part, require_same_sources
from lit_rlhf.checkpoints.settings import plain
from lit_rlhf.errors import require
from lit_rlhf.models import lora
from lit_rlhf.models.adapter import ModuleAdapter
from lit_rlhf.models.loading import load_tokenizer, quietly
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.sources import base_parameters, fingerprint, open_model
from lit_rlhf.strategies.sharding import replicate
from lit_rlhf.types import Tokenizer

_ADAPTER_FIELDS = [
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
]


def whole_copy(model: nn.Module) -> Any:
    """On the host. A collective if the model is sharded."""
    return replicate(model, lambda weight: weight.cpu())


def write_model(
    replica: nn.Module,
    folder: str | os.PathLike,
    *,
    config: PreTrainedConfig | None,
    tokenizer: Tokenizer,
    chat_template: str | None,
    adapter: bool,
) -> None:
    folder = Path(folder)
    require(not folder.is_file(), f"Cannot export to {folder}: it is a file.")
    require(not adapter or lora.has_adapter(replica), "`adapter` is for runs that trained with `lora`.")
    # transformers would load an adapter found there in place of the model, or on top of it.
    clash = folder / ("config.json" if adapter else "adapter_config.json")
    require(
        not clash.exists(),
        f"{folder} already holds {'a whole model' if adapter else 'an adapter'}; use another folder.",
    )
    folder.mkdir(parents=True, exist_ok=True)
    with quietly():
        if adapter:
            _write_adapter(replica, folder)
        else:
            if lora.has_adapter(replica):
                lora.merge_adapter(replica)
            _write_whole(replica, folder, config)
        if hasattr(tokenizer, "save_pretrained"):
            tokenizer = copy.deepcopy(tokenizer) if chat_template else tokenizer
            if chat_template:
                tokenizer.chat_template = chat_template  # type: ignore[attr-defined]
            tokenizer.save_pretrained(folder)


def _write_whole(replica: nn.Module, folder: Path, config: PreTrainedConfig | None) -> None:
    if len({parameter.dtype for parameter in replica.parameters()}) > 1:
        replica.float()  # rounding merged weights to a bf16 base would lose most of a small update
    if not isinstance(replica, PreTrainedModel):
        own = replica.module if isinstance(replica, ModuleAdapter) else replica
        return torch.save(own.state_dict(), folder / "weights.pt")
    replica.config = copy.deepcopy(config or replica.config)
    head, embeddings = replica.get_output_embeddings(), replica.get_input_embeddings()
    if getattr(config, "tie_word_embeddings", False) and head is not None:
        # LoRA on either end parts them, and a loader that believed the config would drop the head.
        replica.config.tie_word_embeddings = torch.equal(head.weight, embeddings.get_parameter("weight"))
    replica.save_pretrained(folder)


def _write_adapter(replica: Any, folder: Path) -> None:
    from peft import get_peft_model_state_dict
    from safetensors.torch import save_file

    weights = get_peft_model_state_dict(replica, adapter_name=lora.TRAINED, save_embedding_layers=False)
    renamed = {f"base_model.model.{name}": value.contiguous() for name, value in weights.items()}
    save_file(renamed, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = copy.deepcopy(replica.peft_config[lora.TRAINED])
    config.base_model_name_or_path, config.inference_mode = replica.name_or_path or None, True
    config.task_type = config.task_type or ("CAUSAL_LM" if replica.can_generate() else "SEQ_CLS")
    config.save_pretrained(folder)


def describe_policy(networks: Networks) -> dict:
    """What `export_checkpoint` needs to rebuild the policy, without the module, its reward or its reference."""
    model, config = networks.policy.model, networks.policy.original_config
    adapter = model.peft_config[lora.TRAINED] if lora.has_adapter(model) else None
    generation = getattr(model, "generation_config", None)
    given, tokenizer = networks.source, networks.tokenizer
    return plain(
        {
            "source": (getattr(model, "name_or_path", None) or None) if isinstance(given, nn.Module) else given,
            "tokenizer": getattr(tokenizer, "name_or_path", None) or None,
            "chat_template": getattr(tokenizer, "chat_template", None),
            "model_kwargs": networks.model_kwargs,
            "class": type(model).__name__,
            "config": config and config.to_json_string(use_diff=False),
            "generation_config": generation and generation.to_json_string(),
            "partly_frozen": not all(parameter.requires_grad for parameter in model.parameters()),
            "lora": adapter and {name: getattr(adapter, name) for name in _ADAPTER_FIELDS},
        }
    )


def export_checkpoint(
    checkpoint: str, folder: str, *, adapter: bool = False, policy: str | None = None, tokenizer: str | None = None
) -> None:
    """Write a checkpoint's policy as a folder that transformers loads alone.

    Args:
        checkpoint: A checkpoint file, or a ZeRO or FSDP2 folder.
        folder: Where to write.
        adapter: For a LoRA run, write the adapter alone instead of merging it.
        policy: The model that the run started from, if it has moved or was given as an object.
        tokenizer: The run's tokenizer, if it has moved or was given as an object.
    """
    loaded = files.read(checkpoint)
    saved = own_part(loaded)
    recipe: Mapping[str, Any] = saved["state"]["policy"]
    require(
        recipe["config"], "The policy is not a transformers model: use `load_from_checkpoint` and `export` in Python."
    )
    weights = files.read_weights(checkpoint, loaded)
    weights = {name.removeprefix("policy.model."): v for name, v in weights.items() if name.startswith("policy.model.")}
    model = _rebuild(recipe, policy or recipe["source"], saved["fingerprints"])
    report = model.load_state_dict(weights, strict=False)
    require(not report.unexpected_keys, f"The checkpoint's weights do not fit `policy`: {report.unexpected_keys[:3]}.")
    source = tokenizer or recipe["tokenizer"] or policy
    require(source, "The run's tokenizer was a Python object: pass `--tokenizer` with a folder that holds it.")
    write_model(
        whole_copy(model),
        folder,
        config=model.config,
        tokenizer=load_tokenizer(source, recipe["model_kwargs"]),
        chat_template=saved["state"]["prompt_format"].get("chat_template") or recipe["chat_template"],
        adapter=adapter,
    )


def _rebuild(recipe: Mapping[str, Any], source: str | None, fingerprints: Mapping[str, torch.Tensor]) -> Any:
    """The policy before training, or an empty one where the checkpoint has every weight."""
    kind = getattr(transformers, recipe["class"], None)
    if kind is not None and not recipe["partly_frozen"]:
        with quietly():
            model = kind(kind.config_class.from_dict(json.loads(recipe["config"])))
        if recipe["generation_config"]:
            model.generation_config = transformers.GenerationConfig.from_dict(json.loads(recipe["generation_config"]))
        return model
    require(
        source, "The checkpoint leaves out frozen weights: pass `--policy` with the model that the run started from."
    )
    assert source is not None
    options = {key: value for key, value in recipe["model_kwargs"].items() if key not in ("dtype", "torch_dtype")}
    if kind is not None:
        options["config"] = kind.config_class.from_dict(json.loads(recipe["config"]))
    kind = kind or transformers.AutoModelForCausalLM
    model = open_model(source, "policy", options, kind=kind, new_head=not recipe["generation_config"])
    require_same_sources(fingerprints, {"policy": fingerprint(base_parameters(model))})
    if recipe["lora"] and not lora.has_adapter(model):
        lora.add_adapter(model, recipe["lora"])
    return model

"""`lit-rlhf check` shows whether a model would take the fast paths or the fallbacks in a run, and why."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal

import torch
from torch import nn

from lit_rlhf._patches.console import info_on_stdout
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.models import nf4
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.parts import is_recurrent_layer, linears, plain_linears, routers, stacked_experts, towers
from lit_rlhf.models.processor import Processor
from lit_rlhf.rollout.collector import Collector
from lit_rlhf.types import Sampling

_AUTOCAST_DTYPES = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def check(
    model: str,
    *,
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] = "32-true",
    accelerator: Literal["auto", "cpu", "cuda"] = "auto",
    lora: bool = False,
    quantization: nf4.Quantization | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Load a model, run the start-up checks of a run, and say which paths it takes and why.

    Args:
        model: A hub id, a folder, or an adapter's folder.
        precision: The Trainer's precision.
        accelerator: The device to check on. By default, it is a GPU if there is one.
        lora: Check the model with the default adapter.
        quantization: Check the model with the default adapter on a 4-bit base.
        trust_remote_code: Run the code in the model's repository.
    """
    device = _choose_device(accelerator)
    dtype = _AUTOCAST_DTYPES[precision]
    adapter = LoRA() if lora or quantization else None
    networks = Networks(
        model, model_kwargs={"trust_remote_code": trust_remote_code}, lora=adapter, quantization=quantization
    )
    networks.frozen_dtype = dtype
    networks.quantizing_device = device
    networks.load_policy()
    policy = networks.policy.to(device)

    autocast = partial(torch.autocast, device.type, dtype, enabled=dtype is not None)
    sampler = LocalSampler(None)
    ranks = Ranks(device=device)
    collector = Collector(networks, None, sampling=Sampling(), group_size=1, sampler=sampler, context=autocast)
    print(f"Model: {model}, a {type(policy.model).__name__}, in {precision} on {device.type}.")
    print(*_describe_layers(policy.model), sep="\n")
    processor = _load_processor(networks)
    with info_on_stdout():  # A check that fails logs its reason.
        with autocast():
            networks.verify_fast_paths(ranks, expects_images=bool(processor))
        collector.backends.verify_fast_paths(ranks)
    if policy.has_experts and dtype is not None:
        reason = collector.backends.verify_routing_replay(ranks)
        print(f"Routing replay: off, because {reason}." if reason else "Routing replay: on.")
    print(*_describe_paths(networks, sampler, processor), sep="\n")


def _choose_device(accelerator: str) -> torch.device:
    if accelerator != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    require(accelerator in ("auto", "cpu"), "`accelerator` is cuda, but torch finds no GPU.")
    return torch.device("cpu")


def _load_processor(networks: Networks) -> Processor | None:
    """Return the model's processor, if it has one that loads. The checks on text need no processor or tokenizer."""
    try:
        return networks.processor
    except UsageError as error:
        print(f"Images: not tried. {error}")
        return None


def _describe_paths(networks: Networks, sampler: LocalSampler, processor: Processor | None) -> Iterator[str]:
    """Yield the lines that report the outcome of the checks."""
    if networks.policy.fast:
        yield "Training: fast, in packed rows."
    else:
        yield "Training: fallback, in padded rows."
    yield f"Sampling: {_describe_sampling(sampler)}."
    if processor:
        yield f"Images: {processor.refusal or 'verified against the stock multimodal model.'}"
    if networks.policy.fast:
        yield "Each fast path gave the log-probs of the model's own forward."
    else:
        yield "The engine is only tried on a model that trains on the fast path."


def _describe_sampling(sampler: LocalSampler) -> str:
    fallback = sampler.loop
    if fallback is None:
        return f"{sampler.path}, in the engine"
    batching = "one completion at a time"
    if fallback.batched:
        batching = "prompts of equal length together"
    if fallback.cached:
        return f"fallback, {batching}, with its own cache"
    return f"fallback, {batching}, without a cache"


def _describe_layers(model: nn.Module) -> Iterator[str]:
    """Yield the lines that name a model's special layers, and those that the default adapter would train."""
    recurrent_layers = [module for module in model.modules() if is_recurrent_layer(module)]
    if recurrent_layers:
        classes = _join_unique(type(layer).__name__ for layer in recurrent_layers)
        yield f"Recurrent layers: {len(recurrent_layers)} ({classes})."
    if routers(model):
        yield f"Layers with experts: {len(routers(model))}."
    if towers(model):
        yield f"Frozen by default, and exported with the model: {', '.join(towers(model))}."
    adapted = _join_unique(_short_name(name) for name in plain_linears(model) if ".lora_" not in name)
    yield f"LoRA() adapts: {adapted}."
    not_adapted = left_alone(model)
    if not_adapted:
        yield f"LoRA() leaves alone: {not_adapted}."


def left_alone(model: nn.Module) -> str:
    """Return the names of the layers that `LoRA()` does not adapt in the text model, besides its head."""
    in_towers_or_routers: set[nn.Module] = set()
    for module in [*towers(model).values(), *routers(model)]:
        in_towers_or_routers.update(module.modules())
    adapted = plain_linears(model)
    names = []
    for name, layer in linears(model).items():
        if name not in adapted and layer not in in_towers_or_routers:
            names.append(_short_name(name))
    if routers(model):
        names.append("routers")
    if stacked_experts(model):
        names.append("stacked experts")
    return _join_unique(names)


def _short_name(layer_name: str) -> str:
    """Return the end of a layer's name, such as `self_attn.q_proj`, which is the same in every block."""
    last_parts = layer_name.removesuffix(".base_layer").split(".")[-2:]
    return ".".join(part for part in last_parts if not part.isdigit())


def _join_unique(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))

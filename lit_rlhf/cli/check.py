"""`lit-rlhf check`: the paths that a model would take in a run, and why."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal

import torch
from torch import nn

from lit_rlhf._patches.console import info_on_stdout
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.generation.fallback import Loop
from lit_rlhf.models import nf4
from lit_rlhf.models.lora import LoRA
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.parts import is_mixer, linears, plain_linears, routers, stacked_experts, towers
from lit_rlhf.rollout.collector import Collector
from lit_rlhf.types import Sampling

_MIXED = {"32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def check(
    model: str,
    *,
    precision: Literal["32-true", "bf16-mixed", "16-mixed"] = "32-true",
    accelerator: Literal["auto", "cpu", "cuda"] = "auto",
    lora: bool = False,
    quantization: nf4.Quantization | None = None,
    trust_remote_code: bool = False,
) -> None:
    """Load a model, run the proofs that a run starts with, and say which paths it takes and why.

    Args:
        model: A hub id, a folder, or an adapter's folder.
        precision: The Trainer's.
        accelerator: By default, a GPU if there is one.
        lora: Check it with the default adapter.
        quantization: Check it with the default adapter on a 4-bit base.
        trust_remote_code: Run the code in the model's repository.
    """
    device = torch.device("cuda" if accelerator != "cpu" and torch.cuda.is_available() else "cpu")
    require(accelerator in ("auto", device.type), "`accelerator` is cuda, but torch finds no GPU.")
    adapter = LoRA() if lora or quantization else None
    networks = Networks(
        model, model_kwargs={"trust_remote_code": trust_remote_code}, lora=adapter, quantization=quantization
    )
    networks.frozen_dtype, networks.quantizing_device = _MIXED[precision], device
    networks.load_policy()
    policy = networks.policy.to(device)
    autocast = partial(torch.autocast, device.type, _MIXED[precision], enabled=precision != "32-true")
    sampler, ranks = LocalSampler(None), Ranks(device=device)
    collector = Collector(networks, None, sampling=Sampling(), group_size=1, sampler=sampler, context=autocast)
    print(f"Model: {model}, a {type(policy.model).__name__}, in {precision} on {device.type}.")
    print(*_parts(policy.model), sep="\n")
    try:
        processor = networks.processor
    except UsageError as error:  # the proofs on text need no tokenizer
        processor = None
        print(f"Images: not tried. {error}")
    with info_on_stdout():  # a proof that fails says why
        with autocast():
            networks.verify_fast_paths(ranks, expects_images=bool(processor))
        collector.verify_fast_paths(ranks)
    print(f"Training: {'fast, in packed rows' if policy.fast else 'general, in padded rows'}.")
    print(f"Sampling: {sampler.path}, {_how(sampler.loop)}.")
    if processor:
        print(f"Images: {processor.refusal or 'proven against the stock wrapper.'}")
    if policy.fast:
        print("Each fast path gave the log-probs of the model's own forward.")
    else:
        print("The engine is only tried on a model that trains on the fast path.")


def _how(loop: Loop | None) -> str:
    if loop is None:
        return "in the engine"
    rows = "prompts of equal length together" if loop.batched else "one completion at a time"
    return f"{rows}, {'with its own' if loop.cached else 'without a'} cache"


def _parts(model: nn.Module) -> Iterator[str]:
    if mixers := list(filter(is_mixer, model.modules())):
        yield f"Recurrent layers: {len(mixers)} ({_listed(type(each).__name__ for each in mixers)})."
    if routers(model):
        yield f"Layers with experts: {len(routers(model))}."
    if towers(model):
        yield f"Frozen by default, and exported with the model: {', '.join(towers(model))}."
    yield f"LoRA() adapts: {_listed(_end(name) for name in plain_linears(model) if '.lora_' not in name)}."
    if others := left_alone(model):
        yield f"LoRA() leaves alone: {others}."


def left_alone(model: nn.Module) -> str:
    """What `LoRA()` does not adapt in the text model, besides its head."""
    named = {part for module in [*towers(model).values(), *routers(model)] for part in module.modules()}
    plain = plain_linears(model)
    others = [_end(name) for name, layer in linears(model).items() if name not in plain and layer not in named]
    return _listed(others + ["routers"] * bool(routers(model)) + ["stacked experts"] * bool(stacked_experts(model)))


def _end(name: str) -> str:
    return ".".join(part for part in name.removesuffix(".base_layer").split(".")[-2:] if not part.isdigit())


def _listed(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))

"""Counts the kernels that one layer launches in a decode step of the built-in sampler, in `bf16-mixed`."""

from typing import NamedTuple
from unittest.mock import patch

import torch
from kernels._internals.layer.layer import _replace_forward

from lit_rlhf import LoRA, Request, Sampling
from lit_rlhf.generation import builtin, engine
from lit_rlhf.generation.sequence import Sequences
from lit_rlhf.models import lora
from lit_rlhf.models.attention import fuse_layers_on
from tests.cuda.simulated.device import DEVICE, NAME, state
from tests.tiny import make_model


class Case(NamedTuple):
    family: str
    has_adapter: bool = False
    has_large_biases: bool = False
    has_room_to_merge: bool = True
    has_hub_kernels: bool = False


DECODE_CASES = {
    "Qwen2": Case("qwen2"),
    "Qwen2, LoRA merged": Case("qwen2", has_adapter=True),
    "Qwen2, LoRA merged except at large biases": Case("qwen2", has_adapter=True, has_large_biases=True),
    "Qwen2, LoRA not merged": Case("qwen2", has_adapter=True, has_room_to_merge=False),
    "Qwen3": Case("qwen3"),
    "Qwen3, LoRA merged": Case("qwen3", has_adapter=True),
    "Qwen3, LoRA not merged": Case("qwen3", has_adapter=True, has_room_to_merge=False),
    "Qwen3, with kernels from the Hub": Case("qwen3", has_hub_kernels=True),
}


class OneLaunch(torch.nn.Module):
    """Stands in for a kernel from the Hub."""

    def forward(self, inputs):
        return inputs.clone()


def launches_per_layer(name, *, fused):
    case = DECODE_CASES[name]
    return _launches_per_step(case, 2, fused) - _launches_per_step(case, 1, fused)


def _launches_per_step(case, layers, fused):
    model = make_model(case.family, vocab_size=16, num_hidden_layers=layers).eval()
    if case.has_large_biases:
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.data.fill_(100)
    if case.has_adapter:
        lora.add_adapter(model, LoRA())
    if case.has_hub_kernels:
        for module in model.modules():
            if type(module).__name__.endswith(("RMSNorm", "SiLUActivation")):
                _replace_forward(module, OneLaunch, repo=object())
    fuse_layers_on(DEVICE if fused else None, model.to(DEVICE))
    sampler = builtin.LocalSampler(None)
    sampler.triton = True
    counts = []

    def counted_forward(*arguments, forward=engine._decode_forward):
        before = state.launches
        hidden = forward(*arguments)
        counts.append(state.launches - before)
        return hidden

    with (
        patch("triton.runtime.interpreter.GridExecutor.__call__", lambda *_, **__: None),  # Kernels are only counted.
        patch("lit_rlhf.kernels.triton_draw.draw", lambda logits, *_: logits.max(1)[::-1]),
        patch("torch.nn.functional.rms_norm", lambda inputs, *_: inputs.clone()),  # On CUDA it is one kernel.
        patch.object(engine.Engine, "_logits", lambda self, hidden: torch.zeros(len(hidden), 16, device=DEVICE)),
        patch.object(engine, "_decode_forward", counted_forward),
        patch.object(builtin, "MOST_MERGED", builtin.MOST_MERGED * case.has_room_to_merge),
        torch.no_grad(),
        torch.autocast(NAME, torch.bfloat16),
        sampler.engine(model, Sequences(Sampling(max_new_tokens=3))) as running,
    ):
        running.finish([Request(prompt_ids=[3, 4, 5], seeds=[0, 1]), Request(prompt_ids=[6], seeds=[2])])
    return counts[-1]

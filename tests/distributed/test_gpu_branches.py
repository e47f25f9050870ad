"""What the libraries do only on a GPU, forced on a CPU."""

from contextlib import nullcontext
from functools import partial
from types import MethodType
from unittest.mock import patch

import pytest
import torch
from kernels import Mode
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from lit_rlhf import UsageError
from tests.processes import jobs
from tests.processes.launch import launch_shared
from tests.runs import PROMPTS, fit, make_module, sgd


def forward_without_backward(norm, inputs):
    return LlamaRMSNorm.forward(norm, inputs).detach()


def kernelize(model, **options):
    """Replace each norm's `forward`, as transformers does with a Hub kernel. The one for inference has no backward."""
    model._use_kernels = True
    forward = forward_without_backward
    if model.kernels_mode == Mode.TRAINING:
        forward = LlamaRMSNorm.forward
    for module in model.modules():
        if isinstance(module, LlamaRMSNorm):
            module.forward = MethodType(forward, module)


def with_hub_kernels(base, strategy):
    with (
        patch("transformers.integrations.hub_kernels.kernelize", kernelize),
        patch("transformers.modeling_utils.kernelize", kernelize),
    ):
        return validated_each_round(base, strategy)


def validated_each_round(base, strategy):
    return jobs.train(base, strategy, module={"optimizer": sgd}, data={"val_prompts": PROMPTS[:2]})


@pytest.mark.parametrize(
    "strategy", ["single", pytest.param("zero3", marks=pytest.mark.slow), pytest.param("fsdp2", marks=pytest.mark.slow)]
)
def test_hub_kernels_stay_in_training_mode_and_on_their_own_weights(base, strategy):
    run = with_hub_kernels
    if strategy != "single":
        run = partial(launch_shared, with_hub_kernels)
    found = run(base, strategy)
    assert found["fast"] == (True, True)
    assert jobs.largest_difference(found, validated_each_round(base, "single")) < 1e-5


def in_bf16_over_nccl(base, strategy):
    trainer, model, data, recorder = jobs.set_up(
        base, strategy, data={"val_prompts": PROMPTS[:2]}, precision="bf16-mixed"
    )
    gathered = set()

    def note(module, *_):
        if type(module).__name__ == "LlamaMLP" and torch.is_grad_enabled():
            gathered.add(module.up_proj.weight.dtype)

    with torch.nn.modules.module.register_module_forward_hook(note):
        trainer.fit(model, datamodule=data)
    with patch("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False):  # It hides gloo.
        trainer.validate(model, datamodule=data, verbose=False)
    kept = {parameter.dtype for parameter in model.policy.parameters()}
    return gathered, kept, model.sampler.path, max(metrics["policy/sampler_gap"] for metrics in recorder.metrics)


@pytest.mark.slow
def test_fsdp2_gathers_in_bf16_and_validates_where_lightning_would_use_inference_mode(base):
    gathered, kept, path, gap = launch_shared(in_bf16_over_nccl, base, "fsdp2")
    assert (gathered, kept, path) == ({torch.bfloat16}, {torch.float32}, "fast")
    assert gap < 0.03


def test_a_run_in_bf16_on_a_card_that_emulates_it_stops_before_a_model_loads(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", lambda device: nullcontext())
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(CPUAccelerator, "setup_device", lambda self, device: None)
    on_a_t4 = {"accelerator": "auto", "strategy": SingleDeviceStrategy("cuda:0", CPUAccelerator())}
    with pytest.raises(UsageError, match="only emulates bf16"):
        fit(make_module(policy="no/such-model"), precision="bf16-mixed", **on_a_t4)

"""What the libraries do only on a GPU, forced on a CPU."""

from types import MethodType
from unittest.mock import patch

import pytest
import torch
from kernels import Mode
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tests.processes import jobs
from tests.processes.launch import launch_shared
from tests.runs import PROMPTS, sgd


def kernelize(model, **options):
    """As transformers does with a hub kernel. The one for inference has no backward."""
    model._use_kernels = True
    stock = LlamaRMSNorm.forward
    forward = stock if model.kernels_mode == Mode.TRAINING else lambda own, inputs: stock(own, inputs).detach()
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
    "strategy", ["single", *(pytest.param(each, marks=pytest.mark.slow) for each in ("zero3", "fsdp2"))]
)
def test_hub_kernels_stay_in_training_mode_and_on_their_own_weights(base, strategy):
    found = (
        with_hub_kernels(base, strategy) if strategy == "single" else launch_shared(with_hub_kernels, base, strategy)
    )
    assert found["fast"] == (True, True) and jobs.largest_difference(found, validated_each_round(base, "single")) < 1e-5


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
    with patch("lightning.pytorch.loops.utilities._distributed_is_initialized", lambda: False):  # so no gloo is seen
        trainer.validate(model, datamodule=data, verbose=False)
    kept = {parameter.dtype for parameter in model.policy.parameters()}
    return gathered, kept, model.sampler.path, max(each["policy/sampler_gap"] for each in recorder.metrics)


@pytest.mark.slow
def test_fsdp2_gathers_in_bf16_and_validates_where_lightning_would_use_inference_mode(base):
    gathered, kept, path, gap = launch_shared(in_bf16_over_nccl, base, "fsdp2")
    assert (gathered, kept, path) == ({torch.bfloat16}, {torch.float32}, "fast") and gap < 0.03

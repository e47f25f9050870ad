"""What the Trainer's precision means for weights, and which precisions a device can train in."""

from typing import Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision

from lit_rlhf.errors import require
from lit_rlhf.strategies.zero import zero_stage

_WITHOUT_FP32_WEIGHTS = ("bf16-true", "16-true", "transformer-engine", "transformer-engine-float16")


def mixed_dtype(trainer: Trainer | None) -> torch.dtype | None:
    """The dtype of matmuls under autocast. None without it, as under DeepSpeed, which casts the weights themselves."""
    if trainer is None or not isinstance(trainer.precision_plugin, MixedPrecision):
        return None
    return torch.bfloat16 if trainer.precision.startswith("bf16") else torch.float16


def supports_bf16(gpu: torch.device) -> bool:
    """Whether the card computes in bf16 itself. torch emulates it on older ones, such as the T4 and the V100."""
    with torch.cuda.device(gpu):
        return torch.cuda.is_bf16_supported(including_emulation=False)


def best_mixed_precision(gpu: torch.device) -> Literal["bf16-mixed", "16-mixed"]:
    return "bf16-mixed" if supports_bf16(gpu) else "16-mixed"


def require_native_precision(precision: str, device: torch.device) -> None:
    if device.type == "cuda" and precision.startswith("bf16"):
        require(
            supports_bf16(device),
            f"`precision` is {precision}, but this GPU only emulates bf16, which is slow and has no fused attention. "
            "Set `precision` to 16-mixed.",
        )


def require_fp32_weights(trainer: Trainer) -> None:
    """Refuse to train weights that are kept in 16 bits only. DeepSpeed keeps an fp32 master copy in any precision."""
    require(
        trainer.precision not in _WITHOUT_FP32_WEIGHTS or zero_stage(trainer),
        f"`precision` is {trainer.precision}, which keeps the weights in 16 bits. Those round a small update away, so "
        "most weights would never move. Set `precision` to bf16-mixed (or 16-mixed on a GPU without bf16), or use a "
        "DeepSpeed strategy, which keeps fp32 master weights.",
    )

"""What the Trainer's precision means for weights."""

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins import MixedPrecision


def mixed_dtype(trainer: Trainer | None) -> torch.dtype | None:
    """The dtype of matmuls under autocast. None without it, as under DeepSpeed, which casts the weights themselves."""
    if trainer is None or not isinstance(trainer.precision_plugin, MixedPrecision):
        return None
    return torch.bfloat16 if trainer.precision.startswith("bf16") else torch.float16

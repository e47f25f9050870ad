"""What differs between one device, DDP, DeepSpeed and FSDP2."""

from lit_rlhf.strategies.cpu_deepspeed import DeepSpeedStrategy

__all__ = ["DeepSpeedStrategy"]

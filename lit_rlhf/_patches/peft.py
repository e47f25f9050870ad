"""The switches on peft's layers. Its public ones also flip `requires_grad`, which sharded weights must keep."""

from torch import nn


def is_adapter_layer(module: nn.Module) -> bool:
    return "_disable_adapters" in vars(module)


def adapter_switches(name: str, *, enabled: bool = True) -> dict[str, object]:
    """The attributes of a layer that applies the adapter `name`, or, if not `enabled`, its base layer alone."""
    return {"_active_adapter": [name], "_disable_adapters": not enabled}

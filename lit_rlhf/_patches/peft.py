"""The private attributes that switch adapters on peft's layers.

peft's public methods also change `requires_grad`, which sharded weights must keep.
"""

from torch import nn


def is_adapter_layer(module: nn.Module) -> bool:
    return "_disable_adapters" in vars(module)


def adapter_switches(name: str, *, enabled: bool = True) -> dict[str, object]:
    """Return the attributes that make a layer apply the adapter `name`, or only its base layer if not `enabled`."""
    return {"_active_adapter": [name], "_disable_adapters": not enabled}

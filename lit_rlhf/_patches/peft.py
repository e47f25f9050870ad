"""The private attributes that switch adapters on peft's layers, and the dtype that it gives a new adapter.

peft's public methods also change `requires_grad`, which sharded weights must keep.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from torch import nn


def is_adapter_layer(module: nn.Module) -> bool:
    return "_disable_adapters" in vars(module)


def adapter_switches(name: str, *, enabled: bool = True) -> dict[str, object]:
    """Return the attributes that make a layer apply the adapter `name`, or only its base layer if not `enabled`."""
    return {"_active_adapter": [name], "_disable_adapters": not enabled}


@contextmanager
def making_fp32_adapters() -> Iterator[None]:
    """Leave the adapters that are made inside in fp32 on the host. peft would round them to the dtype of their base."""
    from peft.tuners.lora.layer import ParamWrapper
    from peft.tuners.tuners_utils import BaseTunerLayer

    def stay(*args: object, **kwargs: object) -> None:
        pass

    name = "_move_adapter_to_device_of_base_layer"
    with patch.object(BaseTunerLayer, name, stay), patch.object(ParamWrapper, name, stay):
        yield

"""A checkpoint holds what trains and what cannot be loaded again; of other frozen weights, only a fingerprint."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lit_rlhf.checkpoints.format import require_same_shapes, require_same_sources
from lit_rlhf.core.errors import require
from lit_rlhf.distributed.sharding import assign, full_shape, full_tensor
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.reference import AdapterReference


def frozen_names(module: nn.Module) -> set[str]:
    """The keys that the state dict leaves out."""
    frozen = {name for name, p in module.named_parameters(remove_duplicate=False) if not p.requires_grad}
    return frozen | {name for name, _ in module.named_buffers() if name.startswith(("reference.", "teacher."))}


def unknown_names(module: nn.Module, unexpected: list[str]) -> list[str]:
    """Of the keys that a load did not take. bitsandbytes saves a frozen weight's scales, and takes none back."""
    own = nn.Module.state_dict(module) if unexpected else ()
    return [name for name in unexpected if name not in own]


def describe_weights(module: nn.Module, networks: Networks) -> dict[str, Any]:
    kept = networks.without_source()
    return {
        "fingerprints": networks.fingerprints,
        "shapes": _trained_shapes(module),
        "snapshots": {name: full_tensor(p).cpu() for name, p in module.named_parameters() if name in kept},
        "bare_reference": isinstance(networks.reference, AdapterReference) and networks.reference.is_bare,
    }


def require_same_weights(module: nn.Module, networks: Networks, saved: Mapping[str, Any]) -> None:
    require_same_shapes(saved["shapes"], _trained_shapes(module))
    for name, parameter in module.named_parameters():
        shape = list(saved["snapshots"][name].shape) if name in saved["snapshots"] else full_shape(parameter)
        require(shape == full_shape(parameter), f"In the checkpoint, {name} has shape {shape}: resize `policy` to it.")
    before = saved["state"].get("policy", {}).get("quantization")
    require(
        before == networks.quantization,
        f"The checkpoint was made with `quantization` {before}, and its base differs from one with "
        f"{networks.quantization}. To change it, export the adapter and start a new run from that.",
    )
    require_same_sources(saved["fingerprints"], networks.fingerprints)


def restore_frozen(module: nn.Module, networks: Networks, saved: Mapping[str, Any]) -> None:
    for name, parameter in module.named_parameters():
        if name in saved["snapshots"]:
            assign(parameter, saved["snapshots"][name])
            networks.snapshots.add(name)
    if saved.get("bare_reference") and isinstance(networks.reference, AdapterReference):
        networks.reference.return_to_base()  # `policy` may be the very module whose adapter that run trained


def _trained_shapes(module: nn.Module) -> dict[str, list[int]]:
    return {name: full_shape(p) for name, p in module.named_parameters() if p.requires_grad}

"""Decides which weights a checkpoint holds, and checks them against the run that loads it.

A checkpoint holds the weights that train, and a snapshot of each frozen weight that cannot be loaded again from its
source. Of all other frozen weights it holds only a fingerprint.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn

from lit_rlhf.checkpoints.format import require_same_shapes, require_same_sources
from lit_rlhf.core.errors import require
from lit_rlhf.distributed.strategy import assign, full_shape, full_tensor
from lit_rlhf.models.layers import make_room_for
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.reference import AdapterReference


def frozen_names(module: nn.Module) -> set[str]:
    """Return the keys that the module's state dict leaves out."""
    parameters = module.named_parameters(remove_duplicate=False)
    frozen = {name for name, parameter in parameters if not parameter.requires_grad}
    buffers = {name for name, _ in module.named_buffers() if name.startswith(("reference.", "teacher."))}
    return frozen | buffers


def unknown_names(module: nn.Module, unexpected: list[str]) -> list[str]:
    """Return those of a load's unexpected keys that the module would not save either.

    bitsandbytes saves the scales of a frozen weight, and then reports them as unexpected when they are loaded.
    """
    if not unexpected:
        return []
    saved_names = nn.Module.state_dict(module)
    return [name for name in unexpected if name not in saved_names]


def describe_weights(module: nn.Module, networks: Networks) -> dict[str, Any]:
    """Return what a checkpoint records about the weights, besides its state dict."""
    snapshot_names = networks.without_source()
    snapshots = {}
    for name, parameter in module.named_parameters():
        if name in snapshot_names:
            snapshots[name] = full_tensor(parameter).cpu()
    return {
        "fingerprints": networks.fingerprints,
        "shapes": _trained_shapes(module),
        "snapshots": snapshots,
        "bare_reference": isinstance(networks.reference, AdapterReference) and networks.reference.is_bare,
    }


def require_same_weights(module: nn.Module, networks: Networks, saved: Mapping[str, Any]) -> None:
    """Refuse a checkpoint whose shapes, quantization or base models differ from the module's."""
    require_same_shapes(saved["shapes"], _trained_shapes(module))
    for name, parameter in module.named_parameters():
        if name in saved["snapshots"]:
            shape = list(saved["snapshots"][name].shape)
            require(
                shape == full_shape(parameter), f"In the checkpoint, {name} has shape {shape}: resize `policy` to it."
            )
    saved_quantization = saved["state"].get("policy", {}).get("quantization")
    require(
        saved_quantization == networks.quantization,
        f"The checkpoint was made with `quantization` {saved_quantization}, and its base differs from one with "
        f"{networks.quantization}. To change it, export the adapter and start a new run from that.",
    )
    require_same_sources(saved["fingerprints"], networks.fingerprints)


def restore_frozen(module: nn.Module, networks: Networks, saved: Mapping[str, Any]) -> None:
    """Load a checkpoint's snapshots of frozen weights into the module."""
    for name, parameter in module.named_parameters():
        if name in saved["snapshots"]:
            make_room_for(saved["snapshots"][name], module.get_submodule(name.rpartition(".")[0]))
            assign(parameter, saved["snapshots"][name])
            networks.snapshots.add(name)
    if saved.get("bare_reference") and isinstance(networks.reference, AdapterReference):
        # `policy` may be the very object whose adapter the checkpoint's run trained, and the reference must not use it.
        networks.reference.return_to_base()


def _trained_shapes(module: nn.Module) -> dict[str, list[int]]:
    return {name: full_shape(parameter) for name, parameter in module.named_parameters() if parameter.requires_grad}

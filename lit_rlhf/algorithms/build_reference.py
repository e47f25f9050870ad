"""Gives a module a frozen reference."""

import copy
from typing import Any

from torch import nn

from lit_rlhf.errors import require
from lit_rlhf.models import lora
from lit_rlhf.models.reference import AdapterReference, FrozenPolicy, Reference
from lit_rlhf.models.sources import vocabulary_size


def build_reference(module: Any, source: Any, *, refreshed: bool) -> Reference:
    """The cheapest one that is right: the policy's own base under LoRA, or else the source loaded again."""
    policy, origin = module.policy, module._sources["policy"]
    source = None if source is origin or (isinstance(source, str) and source == origin) else source
    reference: Reference
    if source is None and lora.has_adapter(policy.model):
        began_adapted = not vars(policy.model).pop("starts_as_base", False)
        reference, snapshot = AdapterReference(policy, copy_adapter=refreshed or began_adapted), True
    elif source is None and isinstance(origin, nn.Module):
        reference, snapshot = FrozenPolicy(copy.deepcopy(policy.model), like=policy), True
    else:
        model = module.open_network("reference", origin if source is None else source, trains=False)
        sizes = vocabulary_size(model), vocabulary_size(policy.model)
        require(
            None in sizes or sizes[0] == sizes[1], f"`reference` has {sizes[0]} tokens, but the policy has {sizes[1]}."
        )
        reference, snapshot = FrozenPolicy(model, like=policy), refreshed
        same_parts = [name for name, _ in reference.named_parameters()] == [
            name for name, _ in policy.named_parameters()
        ]
        require(
            same_parts or not refreshed, "To be refreshed, `reference` must be built like the policy; leave it unset."
        )
    module.reference = reference
    if snapshot:
        own = {id(parameter) for parameter in reference.own_parameters()}
        module._snapshot_names = {name for name, parameter in module.named_parameters() if id(parameter) in own}
    return reference

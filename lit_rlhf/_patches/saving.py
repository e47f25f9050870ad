"""The steps by which `save_pretrained` turns a model's weights into stored tensors, for use on a few at a time."""

from collections import defaultdict
from typing import Any

from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key, revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict


def saved_state(model: Any) -> dict[str, Tensor]:
    """Return the parameters and buffers that `save_pretrained` keeps. Of tied ones, it keeps one."""
    ignored = model._keys_to_ignore_on_save or ()
    state = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name not in ignored}
    return remove_tied_weights_from_state_dict(state, model)


def as_stored(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo what loading did to these weights, such as renaming them or stacking experts."""
    return revert_weight_conversion(model, weights)


def converted_together(model: Any, names: list[str]) -> list[list[str]]:
    """Return the groups of weights that `as_stored` must be given together. It only renames those in no group."""
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
    converters: list[Any] = [
        each.reverse_transform() for each in conversions[::-1] if isinstance(each, WeightConverter)
    ]
    groups = defaultdict(list)
    for name in names:
        target, matched_pattern = rename_source_key(name, [], converters, reverse=True)
        if matched_pattern is not None:
            groups[target].append(name)
    return list(groups.values())

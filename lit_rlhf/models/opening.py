"""Makes one model ready for a run: reads it, takes its fingerprint, adds the adapter, and settles each weight's dtype.

Weights that train are fp32. Frozen ones keep the 16 bits that they are stored in, wherever that changes no result.
"""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from lit_rlhf.core.errors import require
from lit_rlhf.distributed.placement import Placement, planned_dtype
from lit_rlhf.models import nf4
from lit_rlhf.models.layers import cast_frozen_to_16_bits, keep_in_stored_16_bits
from lit_rlhf.models.loading import AS_STORED, DTYPE_OPTIONS, ModelSource
from lit_rlhf.models.lora import TRAINED, LoRA, add_adapter
from lit_rlhf.models.parts import has_adapter, trunk_of, vision_towers
from lit_rlhf.models.sources import (
    base_parameters,
    cast_to_fp32,
    fingerprint,
    freeze_unused_parts,
    open_model,
    open_outline,
)


@dataclass(frozen=True, kw_only=True)
class Opener:
    """The settings with which a run opens its models. `Networks` describes them.

    Attributes:
        quantizing_device: It is None for a run without `quantization`.
        trains_vision: Whether the policy's vision tower trains.
    """

    model_kwargs: Mapping[str, Any]
    lora: LoRA | None
    quantizing_device: torch.device | None
    trains_vision: bool
    frozen_dtype: torch.dtype | None
    placement: Placement
    loads_as_causal_lm: bool
    without_weights: bool

    def open(
        self,
        setting: str,
        source: ModelSource,
        *,
        model_class: type | None = None,
        trains: bool = True,
        overwritten: bool = False,
        trunk_only: bool = False,
        new_head: Mapping[str, Any] | None = None,
    ) -> tuple[Any, Tensor]:
        """Return a model that is ready for the run, and the fingerprint of its weights as they were loaded.

        Args:
            setting: The option that named the model, such as "policy".
            source: A hub id, a folder or a module.
            model_class: The class to load. By default, it is the language model that the config names.
            trains: Whether the model trains. Only then does it get an adapter.
            overwritten: Whether a frozen model will be given trained weights, which the stored dtype would round.
            trunk_only: Whether only the trunk will be used, so that the head needs no adapter.
            new_head: The config entries of a head that the source may lack.
        """
        is_users_module = isinstance(source, nn.Module)
        as_stored = bool(self.quantizing_device) and not (is_users_module or self._has_dtype or self.without_weights)
        model = self._read(setting, source, model_class, trains=trains, as_stored=as_stored, new_head=new_head)
        trains_vision = setting == "policy" and self.trains_vision
        if not self.loads_as_causal_lm:
            freeze_unused_parts(model, besides=list(vision_towers(model).values()) if trains_vision else ())

        used_part = trunk_of(model) if trunk_only else model
        needs_adapter = trains and self.lora is not None and not has_adapter(model)
        # A checkpoint overwrites the trainable weights of a user's module, whatever their values are now.
        as_loaded = _fingerprint(model, frozen_only=is_users_module and trains and not needs_adapter)
        if needs_adapter:
            self._add_adapter(used_part, with_vision=trains_vision)
        if not (trains or is_users_module):
            model.requires_grad_(False)

        if self.quantizing_device and trains:
            _require_quantizable(used_part)
        if self.quantizing_device and not self.without_weights:
            vars(model)["fingerprint_before_quantizing"] = as_loaded  # a later run may get this module
            _quantize(model, self.quantizing_device)
        if trains or as_stored:
            cast_to_fp32(used_part, frozen_too=as_stored or not has_adapter(used_part))
        if is_users_module:  # its owner may have other uses for it
            return model, as_loaded

        self.cast_for_autocast(used_part)
        stays_frozen = has_adapter(used_part) if trains else not overwritten
        if stays_frozen and not self._has_dtype and not self.placement.keep_as_stored(used_part):
            keep_in_stored_16_bits(used_part, with_towers=not trains_vision)
        self.placement.place_opened(used_part)
        return model, as_loaded

    def cast_for_autocast(self, model: nn.Module) -> None:
        """Save memory under mixed precision, unless the user has chosen the dtype of frozen weights."""
        if self.frozen_dtype and not self._has_dtype:
            cast_frozen_to_16_bits(model, self.frozen_dtype)

    @property
    def _has_dtype(self) -> bool:
        return bool(self.model_kwargs.keys() & DTYPE_OPTIONS)

    def _read(
        self,
        setting: str,
        source: ModelSource,
        model_class: type | None,
        *,
        trains: bool,
        as_stored: bool,
        new_head: Mapping[str, Any] | None,
    ) -> Any:
        """Return the model as its source holds it, or only its outline if `without_weights` is set."""
        options = {**self.model_kwargs, **(new_head or {})}
        if as_stored:
            options["dtype"] = AS_STORED
        if model_class is None and self.loads_as_causal_lm:
            model_class = transformers.AutoModelForCausalLM
        frozen = not trains or self.lora is not None
        if self.without_weights and isinstance(source, str | os.PathLike):
            return open_outline(os.fspath(source), setting, options, kind=model_class, frozen=frozen)
        return open_model(
            source, setting, options, kind=model_class, frozen=frozen, new_head=bool(new_head), placement=self.placement
        )

    def _add_adapter(self, model: nn.Module, *, with_vision: bool) -> None:
        assert self.lora is not None
        if self.loads_as_causal_lm:
            add_adapter(model, asdict(self.lora))  # peft then chooses the layers, as it did when the run began
        else:
            add_adapter(model, self.lora, with_vision=with_vision)


def _fingerprint(model: nn.Module, *, frozen_only: bool) -> Tensor:
    parameters = list(base_parameters(model))
    if frozen_only:
        parameters = [parameter for parameter in parameters if not parameter.requires_grad]
    return vars(model).get("fingerprint_before_quantizing", fingerprint(parameters))


def _quantize(model: nn.Module, device: torch.device) -> None:
    """Quantise the values that a plain load with the same `dtype` gives, because an export repeats it from those."""
    for weight in model.parameters():
        weight.data = weight.data.to(planned_dtype(weight))
    nf4.quantize(model, device)


def _require_quantizable(model: Any) -> None:
    """Refuse to quantise a model that trains, unless only an adapter trains and never reads the base's weights."""
    require(has_adapter(model), "`quantization` needs `lora`: 4-bit weights cannot train.")
    adapter = model.peft_config[TRAINED]
    require(
        not (adapter.use_dora or adapter.target_parameters),
        "`quantization` cannot be used with DoRA or `target_parameters`, which read the base's weights. peft "
        "may take down_proj in `target_modules` to mean stacked experts too; the default leaves them alone.",
    )

"""What the policy and a separate critic have in common.

No pass edits the model. What a pass needs changed (attention, an adapter, eval mode) it changes in a view: a second
tree of modules over the same parameters, made for that pass alone.
"""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from lit_rlhf._patches.torch import is_dropout, uncompiled, view
from lit_rlhf._patches.transformers import (
    keep_soft_cap,
    keeping_kernels,
    stop_checkpointing,
    stop_rescaling,
    use_training_kernels,
)
from lit_rlhf.core.errors import require
from lit_rlhf.distributed.sharding import gathered_dtype, is_sharded, replicate
from lit_rlhf.experience import Experience
from lit_rlhf.models.attention import is_checkpointing, run_trunk, set_checkpointing, supports_checkpointing
from lit_rlhf.models.encoding import Encode, Encoder, encode
from lit_rlhf.models.experts import with_cast_experts, with_steady_routers
from lit_rlhf.models.nf4 import keep_packing
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.padded import Padded, pad
from lit_rlhf.models.parts import routers
from lit_rlhf.models.processor import Processor

LONGROPE_LIMIT = (
    "A model with LongRoPE can train on {:,} tokens, its `original_max_position_embeddings`. Past that, a token's "
    "log-prob depends on what else is in the batch."
)


class Network(nn.Module):
    """A stock model with its dropout zeroed.

    Attributes:
        model: The transformers model or the user's own module, whose code is unchanged.
        fast: Whether the packed pass has been proven on it.
        needs_eval_mode: Whether it has noise in train mode that is not a dropout rate.
        has_experts: Whether it is a mixture of experts.
        original_config: Its config as it came, for export.
        encoder: Of its frozen vision tower, once that has been proven on an image.
        trains_tower_with: The processor, if its vision tower trains. Each pass then encodes its own images.
    """

    must_be_causal = True
    encoder: Encoder | None = None
    trains_tower_with: Processor | None = None

    def __init__(self, model: nn.Module, *, gradient_checkpointing: bool = False) -> None:
        super().__init__()
        self.model: Any = model
        self.fast = False
        self.needs_eval_mode = False
        self.has_experts = bool(routers(model))
        self.original_config: Any = (
            copy.deepcopy(model.config) if isinstance(uncompiled(model), PreTrainedModel) else None
        )
        _zero_dropout(model)
        stop_rescaling(model)
        keep_soft_cap(model)
        keep_packing(model)
        use_training_kernels(model)
        set_checkpointing(model, enable=gradient_checkpointing)
        self.train()

    def train(self, mode: bool = True) -> Self:
        with keeping_kernels(self.model):
            super().train(mode)
            if self.needs_eval_mode:
                self.model.eval()
        return self

    @property
    def exported_config(self) -> Any:
        """`original_config`, with the vocabulary that the model has now."""
        if self.original_config is not None:
            self.original_config.get_text_config().vocab_size = self.model.config.get_text_config().vocab_size
        return self.original_config

    @property
    def context_length(self) -> int | None:
        """None for a model without a limit, such as a recurrent one."""
        config = getattr(self.model, "config", None)
        config = config.get_text_config() if isinstance(config, PreTrainedConfig) else config
        if getattr(config, "model_type", None) == "rwkv":
            return None
        if limit := self.longrope_limit:
            return limit
        return getattr(config, "max_position_embeddings", None) or getattr(self.model, "context_length", None)

    @property
    def longrope_limit(self) -> int | None:
        """The length past which LongRoPE changes the positions of every sequence in a pass, and of cached keys."""
        if self.original_config is None:
            return None
        config = self.original_config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        for each in (rope, *rope.values()):  # some models have settings for each type of layer
            if isinstance(each, dict) and each.get("rope_type") == "longrope":
                return each.get("original_max_position_embeddings") or config.original_max_position_embeddings
        return None

    @property
    def can_checkpoint(self) -> bool:
        """Whether gradient checkpointing would save memory. transformers skips it in eval mode."""
        return supports_checkpointing(self.model) and not self.needs_eval_mode

    @contextmanager
    def checkpointing(self) -> Iterator[None]:
        """Switch gradient checkpointing on for one forward and backward pass, if the model can use it."""
        if is_checkpointing(self.model) or not self.can_checkpoint:
            yield
            return
        set_checkpointing(self.model, enable=True)
        try:
            yield
        finally:
            stop_checkpointing(self.model)

    def noiseless_model(self) -> Any:
        """What a pass calls. After validation, Lightning restores train mode without calling `train`."""
        model = eval_view(self.model) if self.needs_eval_mode and self.model.training else self.model
        if not self.has_experts:
            return model
        model = with_steady_routers(model)
        return with_cast_experts(model) if torch.is_autocast_enabled(self.model.device.type) else model

    def sampling_model(self, *, gather: bool) -> AbstractContextManager[nn.Module]:
        return sampling_model(self.model, gather=gather)

    def encoder_for(self, model: nn.Module) -> Encode | None:
        """For sampling from a `sampling_model`."""
        return Encoder(model, self.trains_tower_with) if self.trains_tower_with else self.encoder

    def lay_out(self, model: nn.Module, batch: Experience, packing: Packing | None = None) -> Packing | Padded:
        """The input of a pass through `model`, a view of ours. A `packing` forces the fast path."""
        images: Encode | None = self.encoder if any(batch.images) else None
        if self.trains_tower_with:  # also without an image, because every rank must go through the tower
            images = partial(encode, model, self.trains_tower_with)
        require(
            images or not any(batch.images), "The model has not been proven on images: call `verify_fast_paths` first."
        )
        packing = packing or self.pack(batch)
        return packing.encode_images(images) if packing else pad(batch, batch.ids.device, images)

    def pack(self, batch: Experience) -> Packing | None:
        """None on the general path."""
        if limit := self.longrope_limit:
            rows = zip(batch.groups.tolist(), batch.lengths.tolist(), strict=True)
            longest = max((len(batch.prompts[group]) + length for group, length in rows), default=0)
            require(longest <= limit, f"A sequence has {longest:,} tokens. {LONGROPE_LIMIT.format(limit)}")
        return Packing(batch, batch.ids.device) if self.fast else None

    def probe(self, batch: Experience, packing: Packing | None = None) -> Tensor:
        """The (T,) numbers that the proof compares between the two paths. A `packing` forces the fast one."""
        raise NotImplementedError


def _zero_dropout(model: nn.Module) -> None:
    for module in set(model.modules()) - set(routers(model)):
        if is_dropout(module):
            vars(module)["p"] = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("drop" in name or "jitter" in name):
                setattr(module, name, 0.0)


def packed_hidden(model: nn.Module, packing: Packing) -> Tensor:
    """(T, H): the state from which each completion token was predicted."""
    hidden = run_trunk(model, packing.ids, packing.positions, packing, packing.splice)
    return hidden.squeeze(0).index_select(0, packing.predictors)


@contextmanager
def sampling_model(model: nn.Module, *, gather: bool) -> Iterator[nn.Module]:
    """A stand-in for `model`, in eval mode. Gathering is a collective; after it, each rank runs alone."""
    with torch.no_grad():
        yield replicate(model, dtype=gathered_dtype(model)) if gather and is_sharded(model) else eval_view(model)


def eval_view(model: nn.Module) -> nn.Module:
    copy = view(model, lambda module: {})
    with keeping_kernels(copy):
        return copy.eval()

"""The base class of every model in a run: the policy, the reference, a separate critic and a reward model.

No pass edits the user's model. What a pass needs changed (attention, an adapter, eval mode) it changes in a view: a
second tree of modules over the same parameters, which is made for that pass alone.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from lit_rlhf._patches.torch import is_dropout, temporary_copies, uncompiled, view
from lit_rlhf._patches.transformers import (
    keep_soft_cap,
    keeping_kernels,
    stop_checkpointing,
    stop_rescaling,
    use_training_kernels,
)
from lit_rlhf.core.errors import require
from lit_rlhf.distributed.context_parallel import context_ranks
from lit_rlhf.distributed.strategy import gathered_dtype, is_sharded, replicate
from lit_rlhf.experience import Experience
from lit_rlhf.models.attention import (
    has_fused_layers,
    is_checkpointing,
    run_trunk,
    set_checkpointing,
    supports_checkpointing,
)
from lit_rlhf.models.encoding import Encode, Encoder, encode
from lit_rlhf.models.experts import with_cast_experts, with_routers_in_eval_mode
from lit_rlhf.models.nf4 import stop_repacking
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.padded import Padded, pad
from lit_rlhf.models.parts import routers
from lit_rlhf.models.processor import Processor
from lit_rlhf.models.split_packing import SplitPacking
from lit_rlhf.models.tiles import with_tiles

LONGROPE_LIMIT = (
    "A model with LongRoPE can train on {:,} tokens, its `original_max_position_embeddings`. Past that, a token's "
    "log-prob depends on what else is in the batch."
)


class Network(nn.Module):
    """Holds a stock model with its dropout set to 0, and prepares the passes through it.

    Attributes:
        model: The transformers model or the user's own module, whose code is unchanged.
        fast: Whether the start-up check has verified the fast path for this model.
        why_fallback: The reason why that check failed, if it did.
        needs_eval_mode: Whether the model has noise in train mode that does not come from a dropout rate.
        has_experts: Whether the model is a mixture of experts.
        original_config: The model's config as it was given, for export.
        must_be_causal: Whether the start-up check refuses a model that sees later tokens.
        encoder: Encodes images with the model's frozen vision tower. The start-up check on an image sets it.
        trains_tower_with: The processor, if the vision tower trains. Each pass then encodes its own images.
    """

    must_be_causal = True
    why_fallback: str | None = None
    encoder: Encoder | None = None
    trains_tower_with: Processor | None = None
    _tile_tokens: int | None = None

    def __init__(self, model: nn.Module, *, gradient_checkpointing: bool = False) -> None:
        super().__init__()
        self.model: Any = model
        self.fast = False
        self.needs_eval_mode = False
        self.has_experts = bool(routers(model))
        self.original_config: Any = None
        if isinstance(uncompiled(model), PreTrainedModel):
            self.original_config = copy.deepcopy(model.config)
        _zero_dropout(model)
        stop_rescaling(model)
        keep_soft_cap(model)
        stop_repacking(model)
        use_training_kernels(model)
        set_checkpointing(model, enable=gradient_checkpointing)
        self.train()

    def noiseless_model(self) -> Any:
        """Return the model, or a view of it, as a pass should call it: without any random noise."""
        model = self.model
        # After validation, Lightning restores train mode without calling `train`.
        if self.needs_eval_mode and model.training:
            model = eval_view(model)
        if self.has_experts:
            model = with_routers_in_eval_mode(model)
            if torch.is_autocast_enabled(self.model.device.type):
                model = with_cast_experts(model)
        if self._tile_tokens:
            model = with_tiles(model, self._tile_tokens, fused=self.fast and has_fused_layers(model))
        return model

    def prepare_inputs(self, model: nn.Module, batch: Experience, packing: Packing | None = None) -> Packing | Padded:
        """Return the input of a pass: one packed row on the fast path, and padded rows on the fallback.

        `model` is the view that the pass will call. A `packing` forces the fast path.
        """
        encode_images: Encode | None = None
        if self.trains_tower_with:  # even without an image, because every rank must go through the tower
            encode_images = partial(encode, model, self.trains_tower_with)
        elif batch.has_images:
            require(self.encoder, "The model has not been verified on images: call `verify_fast_paths` first.")
            encode_images = self.encoder
        packing = packing or self.pack(batch)
        if packing is None:
            return pad(batch.by_sequence(), batch.ids.device, encode_images)
        return packing.encode_images(encode_images)

    def pack(self, batch: Experience) -> Packing | None:
        """Return the batch as one packed row, or None if this network takes the fallback."""
        limit = self.longrope_limit
        if limit:
            sequences = batch.by_sequence()
            rows = zip(sequences.groups.tolist(), sequences.lengths.tolist(), strict=True)
            longest = max((len(sequences.prompts[group]) + length for group, length in rows), default=0)
            require(longest <= limit, f"A sequence has {longest:,} tokens. {LONGROPE_LIMIT.format(limit)}")
        if not self.fast:
            return None
        if batch.context_parallel_size > 1:
            return SplitPacking(batch, context_ranks(batch.context_parallel_size, batch.ids.device))
        return Packing(batch, batch.ids.device)

    def probe(self, batch: Experience, packing: Packing | None = None) -> Tensor:
        """Return the numbers that the start-up check compares between the paths. A `packing` forces the fast path."""
        raise NotImplementedError

    def sampling_model(self, *, gather: bool) -> AbstractContextManager[nn.Module]:
        """Return a context that yields the model to sample from. See the function of the same name."""
        return sampling_model(self.model, gather=gather)

    def encoder_for(self, model: nn.Module) -> Encode | None:
        """Return the function that encodes images while sampling from `model`, which came from `sampling_model`."""
        if self.trains_tower_with:
            return Encoder(model, self.trains_tower_with)
        return self.encoder

    def train(self, mode: bool = True) -> Self:
        """Set the mode as any module does, but keep a noisy model in eval mode."""
        with keeping_kernels(self.model):
            super().train(mode)
            if self.needs_eval_mode:
                self.model.eval()
        return self

    @property
    def can_checkpoint(self) -> bool:
        """Whether gradient checkpointing would save memory. transformers skips it in eval mode."""
        return supports_checkpointing(self.model) and not self.needs_eval_mode

    @contextmanager
    def checkpointing(self, tile_tokens: int | None = None, offloading_above: float = math.inf) -> Iterator[None]:
        """Save memory in the passes inside the block, by gradient checkpointing if the model can use it.

        Args:
            tile_tokens: If set, the MLPs take at most so many tokens at a time, also in passes without gradients.
            offloading_above: In a pass of more tokens than this, the layers' inputs wait for backward on the host.
        """
        was_checkpointing = is_checkpointing(self.model)
        if self.can_checkpoint:
            set_checkpointing(self.model, enable=True, offloading_above=offloading_above)
        self._tile_tokens = tile_tokens
        try:
            yield
        finally:
            self._tile_tokens = None
            if was_checkpointing:
                set_checkpointing(self.model, enable=False)  # It stays on, without the offload.
            elif self.can_checkpoint:
                stop_checkpointing(self.model)

    @property
    def exported_config(self) -> Any:
        """The `original_config`, with the vocabulary size that the model has now."""
        if self.original_config is not None:
            self.original_config.get_text_config().vocab_size = self.model.config.get_text_config().vocab_size
        return self.original_config

    @property
    def context_length(self) -> int | None:
        """The longest sequence that the model takes, or None if it has no limit, as a recurrent model has none."""
        config = getattr(self.model, "config", None)
        if isinstance(config, PreTrainedConfig):
            config = config.get_text_config()
        if getattr(config, "model_type", None) == "rwkv":
            return None
        return (
            self.longrope_limit
            or getattr(config, "max_position_embeddings", None)
            or getattr(self.model, "context_length", None)
        )

    @property
    def longrope_limit(self) -> int | None:
        """The length past which LongRoPE changes the positions of every sequence in a pass, and of cached keys."""
        if self.original_config is None:
            return None
        config = self.original_config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or {}
        for settings in (rope, *rope.values()):  # some models have settings for each type of layer
            if isinstance(settings, dict) and settings.get("rope_type") == "longrope":
                return settings.get("original_max_position_embeddings") or config.original_max_position_embeddings
        return None


def packed_hidden(model: nn.Module, packing: Packing) -> Tensor:
    """Run the fast path, and return the hidden states (T, H) from which the completions' tokens are predicted."""
    if isinstance(packing, SplitPacking):
        return packing.hidden_states(model).index_select(0, packing.predictors)
    hidden = run_trunk(model, packing.ids, packing.positions, packing, packing.splice)
    return hidden.squeeze(0).index_select(0, packing.predictors)


@contextmanager
def sampling_model(model: nn.Module, *, gather: bool) -> Iterator[nn.Module]:
    """Yield `model` for sampling: in eval mode, and without gradients.

    With `gather`, a sharded model's weights are gathered into a copy. That is a collective, after which each rank can
    sample by itself.
    """
    with torch.no_grad(), temporary_copies():
        if gather and is_sharded(model):
            yield replicate(model, dtype=gathered_dtype(model))
        else:
            yield eval_view(model)


def eval_view(model: nn.Module) -> nn.Module:
    """Return a view of the model in eval mode. The model itself keeps its mode."""
    every_module_copied = view(model, lambda module: {})
    with keeping_kernels(every_module_copied):
        return every_module_copied.eval()


def eos_ids(holder: object) -> list[int]:
    """Return the `eos_token_id` of a tokenizer or a config as a list. It may be one id, several, or missing."""
    ids = getattr(holder, "eos_token_id", None)
    if ids is None:
        return []
    if isinstance(ids, int):
        return [ids]
    return list(ids)


def _zero_dropout(model: nn.Module) -> None:
    """Set every rate of dropout and jitter to 0. Routers are left out: `with_routers_in_eval_mode` handles them."""
    for module in set(model.modules()) - set(routers(model)):
        if is_dropout(module):
            vars(module)["p"] = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("drop" in name or "jitter" in name):
                setattr(module, name, 0.0)

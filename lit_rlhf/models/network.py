"""What the policy and a separate critic have in common."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_rlhf.experience import Experience
from lit_rlhf.models.attention import run_trunk, set_checkpointing
from lit_rlhf.models.packing import Packing


class Network(nn.Module):
    """A stock model with its dropout zeroed.

    Attributes:
        model: The transformers model or the user's own module, whose code is unchanged.
        fast: Whether the packed pass has been proven on it.
        original_config: Its config as it came, for export.
    """

    must_be_causal = True

    def __init__(self, model: nn.Module, *, gradient_checkpointing: bool = False) -> None:
        super().__init__()
        self.model: Any = model
        self.fast = False
        self.needs_eval_mode = False
        self.last_windows: list[int | None] = []  # for the proof
        self.original_config = copy.deepcopy(model.config) if isinstance(model, PreTrainedModel) else None
        _zero_dropout(model)
        _stop_rescaling(model)
        set_checkpointing(model, enable=gradient_checkpointing)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.needs_eval_mode:
            self.model.eval()
        return self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if self.needs_eval_mode and self.model.training:  # after validation, Lightning sets modes without `train`
            self.model.eval()
        return super().__call__(*arguments, **options)

    @property
    def context_length(self) -> int | None:
        """None for a model without a limit, such as a recurrent one."""
        config = getattr(self.model, "config", None)
        if getattr(config, "model_type", None) == "rwkv":
            return None
        return getattr(config, "max_position_embeddings", None) or getattr(self.model, "context_length", None)

    def packed_hidden(self, batch: Experience) -> Tensor:
        """(T, H): the state from which each completion token was predicted."""
        packing = Packing(batch, batch.ids.device)
        hidden = run_trunk(self.model, packing.ids, packing.positions, packing)
        self.last_windows = list(packing.windows)
        return hidden.squeeze(0).index_select(0, packing.predictors)

    def probe(self, batch: Experience) -> Tensor:
        """The (T,) numbers that the proof compares between the two paths."""
        raise NotImplementedError


def _zero_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("drop" in name or "jitter" in name):
                setattr(module, name, 0.0)


def _stop_rescaling(model: Any) -> None:
    """RWKV divides its weights in place whenever it enters eval mode, which would corrupt training and saving."""
    if getattr(getattr(model, "config", None), "rescale_every", 0):
        if model.base_model.layers_are_rescaled:
            model.train()
            with torch.no_grad():
                model.base_model._rescale_layers()
        model.config.rescale_every = 0

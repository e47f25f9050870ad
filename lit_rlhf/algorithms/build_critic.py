"""Gives PPO its critic."""

import copy
import os
from typing import Any

import torch
import transformers
from torch import nn

from lit_rlhf.errors import require
from lit_rlhf.models import lora
from lit_rlhf.models.critic import Critic, Trunk
from lit_rlhf.models.loading import hub_options, loading
from lit_rlhf.models.sources import vocabulary_size
from lit_rlhf.strategies.sharding import full_shape, full_tensor


def build_critic(module: Any, source: Any, *, pooled: bool, orthogonal: bool) -> Critic:
    trunk, score = (None, None) if source is None else _open_trunk(module, source)
    critic = Critic(_hidden_size(module, trunk), trunk, pooled=pooled, orthogonal=orthogonal)
    if score is not None:
        with torch.no_grad():
            for name, parameter in score.named_parameters():
                critic.head.get_parameter(name).copy_(full_tensor(parameter))
    return critic


def _open_trunk(module: Any, source: Any) -> tuple[Trunk, nn.Linear | None]:
    """Also returns a reward model's scalar head."""
    if isinstance(source, nn.Module):
        whole: Any = lora.unwrap(source)
        whole = copy.deepcopy(whole) if whole is module.policy.model else whole
        model = module.open_network("critic", getattr(whole, "base_model", whole))
    else:
        with loading("critic", source):
            config = transformers.AutoConfig.from_pretrained(os.fspath(source), **hub_options(module.model_kwargs))
        scores = any(name.endswith("ForSequenceClassification") for name in config.architectures or ())
        kind = transformers.AutoModelForSequenceClassification if scores else transformers.AutoModel
        whole = module.open_network("critic", source, kind=kind, trunk_only=True)
        model = whole.base_model
    sizes = vocabulary_size(model), vocabulary_size(module.policy.model)
    if sizes[0] and sizes[1]:
        require(sizes[0] >= sizes[1], f"`critic` reads the policy's {sizes[1]} tokens, but has only {sizes[0]}.")
    score = getattr(whole, "score", None)
    scalar = isinstance(score, nn.Linear) and full_shape(score.weight)[0] == 1
    return Trunk(model, gradient_checkpointing=module.gradient_checkpointing), score if scalar else None


def _hidden_size(module: Any, trunk: Trunk | None) -> int:
    model = (trunk or module.policy).model
    if isinstance(model, transformers.PreTrainedModel):
        config = model.config.get_text_config()
        return getattr(config, "word_embed_proj_dim", None) or config.hidden_size
    batch = module.probe_batch().to(next(model.parameters()).device)
    with torch.no_grad():
        hidden = trunk(batch) if trunk else module.policy.hidden(batch)
    require(
        hidden is not None,
        "A value head on a module of your own needs `last_hidden_state` beside its `logits`; or pass a `critic`.",
    )
    return hidden.shape[1]

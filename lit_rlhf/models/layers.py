"""Stand-ins for stock layers: fused ones that are faster, and frozen ones that keep their weights in 16 bits."""

from collections.abc import Iterator
from fnmatch import fnmatch
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from lit_rlhf.distributed.sharding import gathered_dtype
from lit_rlhf.kernels import ops
from lit_rlhf.kernels.ops import GELU, RMSNorm, rms_norm
from lit_rlhf.models.experts import casting_class
from lit_rlhf.models.parts import plain_linears, reads_its_head, stacked_experts, towers


@lru_cache(maxsize=256)  # always the same class, or `torch.compile` would compile again in every pass
def fused_class(kind: type[nn.Module]) -> type[nn.Module] | None:
    """A subclass with the fused `forward`, if there is one. A `forward` that was set on an instance still wins."""
    if kind is NewGELUActivation:
        return type(kind.__name__, (kind,), {"forward": _gelu})
    # Each family has a class of its own, and most are copies of Llama's. A name would not tell them from the others.
    if _code(kind.forward) == _code(LlamaRMSNorm.forward):
        return type(kind.__name__, (kind,), {"forward": _norm})
    return None


def with_faster_matmul(layer: nn.Module) -> type[nn.Module] | None:
    """A subclass for a large linear layer. The sizes are its own, because ZeRO-3 leaves the weight empty."""
    if type(layer) is nn.Linear and layer.in_features * layer.out_features >= ops.FEWEST_WEIGHTS:
        return _Linear
    return _Conv1D if type(layer) is Conv1D and layer.nx * layer.nf >= ops.FEWEST_WEIGHTS else None


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return ops.large_linear(inputs, self.weight, self.bias)


class _Conv1D(Conv1D):
    def forward(self, inputs: Tensor) -> Tensor:
        if ops.is_onednn_faster(inputs, self.weight):
            return ops.large_linear(inputs, self.weight, self.bias, transposed=True)
        return super().forward(inputs)


def _code(function: object) -> tuple | None:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def _gelu(module: NewGELUActivation, inputs: Tensor) -> Tensor:
    return GELU.apply(inputs) if ops.available(inputs) else F.gelu(inputs, approximate="tanh")


def _norm(module: LlamaRMSNorm, inputs: Tensor) -> Tensor:
    weight = module.weight
    if not inputs.is_cpu and weight.dtype == inputs.dtype and weight.shape == inputs.shape[-1:]:
        return F.rms_norm(inputs, weight.shape, weight, module.variance_epsilon).to(
            inputs.dtype
        )  # one launch, of eight
    if not (ops.available(inputs) and ops.available(weight) and weight.shape == inputs.shape[-1:]):
        return LlamaRMSNorm.forward(module, inputs)
    return (RMSNorm.apply if torch.is_grad_enabled() else rms_norm)(inputs, weight, module.variance_epsilon)


class NarrowLinear(nn.Linear):
    """Under autocast, it gives the very results of the fp32 layer. Outside, it still takes fp32 inputs."""

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight if torch.is_autocast_enabled(inputs.device.type) else self.weight.to(inputs.dtype)
        return F.linear(inputs, weight, self.bias)


class NarrowEmbedding(nn.Embedding):
    """Gives its rows in the dtype of `like`, a weight that the Trainer's precision casts with the model."""

    like: list[Tensor]

    def forward(self, ids: Tensor) -> Tensor:
        rows = F.embedding(ids, self.weight).to(self.like[0].dtype)
        return rows if (scale := getattr(self, "embed_scale", None)) is None else rows * scale


def narrow_ends(model: Any, *, with_towers: bool = True) -> None:
    """The frozen embeddings, head and towers that 16 bits hold exactly, which would outweigh a 4-bit base."""
    for weight in (weight for tower in towers(model).values() for weight in tower.parameters() if with_towers):
        _narrow_exactly(weight)
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    like = [weight for weight in model.parameters() if weight.ndim == 1 and weight.dtype == torch.float32][-1:]
    if like and _is_table(table) and type(head) in (nn.Linear, type(None)) and not reads_its_head(model):
        tables: list[Any] = list(filter(_is_table, _in_use(model)))
        for layer in (each for each in tables if each.num_embeddings == table.num_embeddings):
            if _narrow_exactly(layer.weight):
                layer.like, layer.__class__ = like, NarrowEmbedding
        if head is not None and _narrow_exactly(head.weight):
            head.__class__ = NarrowLinear


def _is_table(layer: nn.Module) -> bool:
    return type(layer) is nn.Embedding or type(layer).__name__.endswith("ScaledWordEmbedding")


def _narrow_exactly(weight: Tensor) -> bool:
    if _is_frozen_fp32(weight):
        copies = (weight.data.to(dtype) for dtype in (torch.bfloat16, torch.float16))
        weight.data = next((copy for copy in copies if torch.equal(copy.float(), weight)), weight.data)
    return weight.itemsize == 2


def narrow_frozen(model: nn.Module, dtype: torch.dtype) -> None:
    """The linear layers that tensor parallelism could split, which a model only ever calls, and stacked experts.

    It may compute with other weights itself, as with a router's or Mamba's. Those stay, and so do embeddings and norms,
    so a reference still equals the policy that it copies.
    """
    if not isinstance(model, PreTrainedModel):
        return
    plan = model.config.get_text_config().base_model_tp_plan or {}
    split = [f"*{pattern}" for pattern, style in plan.items() if "colwise" in style or "rowwise" in style]
    for name, layer in plain_linears(model).items():
        is_split = any(fnmatch(name.removesuffix(".base_layer"), each) for each in split)
        if type(layer) is nn.Linear and is_split and _is_frozen_fp32(layer.weight):
            layer.weight.data, layer.__class__ = layer.weight.data.to(dtype), NarrowLinear
    for experts in stacked_experts(model):
        for weight in filter(_is_frozen_fp32, experts.parameters(recurse=False)):
            weight.data, experts.__class__ = weight.data.to(dtype), casting_class(experts)


def _is_frozen_fp32(weight: Tensor) -> bool:
    return not weight.requires_grad and weight.dtype == torch.float32


def like_activations(model: nn.Module) -> Tensor:
    """A weight of their dtype and device outside autocast: as a rule, the embeddings."""
    first = next(module for module in _in_use(model) if next(module.parameters(recurse=False), None) is not None)
    return first.like[0] if isinstance(first, NarrowEmbedding) else next(first.parameters(recurse=False))


def _in_use(model: nn.Module) -> list[nn.Module]:
    idle = {part for whole in model.modules() for tower in towers(whole).values() for part in tower.modules()}
    return [module for module in model.modules() if module not in idle]


def working_dtypes(model: nn.Module) -> Iterator[torch.dtype]:
    """Those in which a pass would compute now."""
    for module in _in_use(model):
        if dtype := gathered_dtype(module):
            yield dtype
        if not (isinstance(module, NarrowLinear | NarrowEmbedding) or hasattr(module, "stock_class")):
            yield from (parameter.dtype for parameter in module.parameters(recurse=False))
    if torch.is_autocast_enabled(device := next(model.parameters()).device.type):
        yield torch.get_autocast_dtype(device)

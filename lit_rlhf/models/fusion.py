"""Stock modules that spell one formula as many operations. On the fast path, each runs as a single fused one."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.pytorch_utils import Conv1D

from lit_rlhf.kernels import matmul, ops
from lit_rlhf.kernels.differentiable import GELU, RMSNorm, rms_norm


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
    if type(layer) is nn.Linear and layer.in_features * layer.out_features >= matmul.FEWEST_WEIGHTS:
        return _Linear
    return _Conv1D if type(layer) is Conv1D and layer.nx * layer.nf >= matmul.FEWEST_WEIGHTS else None


class _Linear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        return matmul.linear(inputs, self.weight, self.bias)


class _Conv1D(Conv1D):
    def forward(self, inputs: Tensor) -> Tensor:
        if matmul.is_faster(inputs, self.weight):
            return matmul.linear(inputs, self.weight, self.bias, transposed=True)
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

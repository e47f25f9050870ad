"""Stock modules that spell one formula as many operations. On the fast path, each runs as a single fused one."""

from collections.abc import Callable
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from lit_rlhf.kernels import ops
from lit_rlhf.kernels.differentiable import GELU, RMSNorm, rms_norm


def fused_forward(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """What may replace the module's `forward`. One that someone else has set on the module stays."""
    kind = type(module)
    if (kind is not NewGELUActivation and not _is_rms_norm(kind.forward)) or "forward" in vars(module):
        return None
    return _gelu if kind is NewGELUActivation else partial(_norm, module)


@lru_cache(maxsize=256)
def _is_rms_norm(forward: object) -> bool:
    """Each family has a class of its own, and most are copies of Llama's. A name would not tell them from others."""
    return _code(forward) == _code(LlamaRMSNorm.forward)


def _code(function: object) -> tuple | None:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def _gelu(inputs: Tensor) -> Tensor:
    return GELU.apply(inputs) if ops.available(inputs) else F.gelu(inputs, approximate="tanh")


def _norm(module: LlamaRMSNorm, inputs: Tensor) -> Tensor:
    weight = module.weight
    if not (ops.available(inputs) and ops.available(weight) and weight.shape == inputs.shape[-1:]):
        return type(module).forward(module, inputs)
    return (RMSNorm.apply if torch.is_grad_enabled() else rms_norm)(inputs, weight, module.variance_epsilon)

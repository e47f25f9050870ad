"""Stock modules that spell one formula as many operations. For the length of a fast pass, each makes a single one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from lit_rlhf.kernels import ops
from lit_rlhf.kernels.differentiable import GELU, RMSNorm, rms_norm

Fusions = list[tuple[nn.Module, Callable[[Tensor], Tensor]]]

_FOUND: WeakKeyDictionary[nn.Module, Fusions] = WeakKeyDictionary()


def fusions(model: nn.Module) -> Fusions:
    if model not in _FOUND:
        _FOUND[model] = [(module, forward) for module in model.modules() if (forward := _fused_forward(module))]
    return _FOUND[model]


@contextmanager
def fused(replacements: Fusions) -> Iterator[None]:
    """Hooks still run, and a `forward` that someone else has set on a module stays."""
    free = [(vars(module), forward) for module, forward in replacements if "forward" not in vars(module)]
    for attributes, forward in free:
        attributes["forward"] = forward
    try:
        yield
    finally:
        for attributes, _ in free:
            del attributes["forward"]


def _fused_forward(module: nn.Module) -> Callable[[Tensor], Tensor] | None:
    if type(module) is NewGELUActivation:
        return _gelu
    # Each family has a class of its own, and most are copies of Llama's. A name would not tell them from the others.
    return partial(_norm, module) if _code(type(module).forward) == _code(LlamaRMSNorm.forward) else None


def _code(function: Any) -> Any:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def _gelu(inputs: Tensor) -> Tensor:
    return GELU.apply(inputs) if ops.available(inputs) else F.gelu(inputs, approximate="tanh")


def _norm(module: Any, inputs: Tensor) -> Tensor:
    weight = module.weight
    if not (ops.available(inputs) and ops.available(weight) and weight.shape == inputs.shape[-1:]):
        return type(module).forward(module, inputs)
    return (RMSNorm.apply if torch.is_grad_enabled() else rms_norm)(inputs, weight, module.variance_epsilon)

"""Fused stand-ins for Llama's decoder layer, its attention and its MLP, on a GPU.

Most families copy this code, and a module is recognised by its bytecode. Each of the three is replaced by itself, so a
mixture of experts keeps its own MLP. A stand-in reads the weights of its submodules instead of calling them, except for
a submodule that has hooks, as all have under ZeRO-3, or a `forward` of its own.
"""

from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from inspect import unwrap
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama

from lit_rlhf._patches.torch import runs_only_its_class
from lit_rlhf._patches.transformers import attention_name
from lit_rlhf.models.layers import bytecode, fused_class, is_fused_rms_norm
from lit_rlhf.models.projections import can_project, matmul_dtype, project

if TYPE_CHECKING:
    from lit_rlhf.kernels.triton_layers import Norm


def fused_forward(module: nn.Module) -> Callable[..., Any] | None:
    """Return the `forward` that can stand in for that of the module's class, if there is one."""
    stock_class: type = module.__class__
    return _fused_forward_of(stock_class)


@lru_cache(maxsize=256)
def _fused_forward_of(stock_class: type[nn.Module]) -> Callable[..., Any] | None:
    code = _code_in_transformers(stock_class.forward)
    if code is None:
        return None
    for family, kind, forward in _STAND_INS:
        if not stock_class.__name__.endswith(kind):  # This spares most models the import of another family.
            continue
        file = import_module(f"transformers.models.{family.lower()}.modeling_{family.lower()}")
        if code != _code_in_transformers(getattr(file, family + kind).forward):
            continue
        family_names = unwrap(stock_class.forward).__globals__
        if kind != "Attention" or _rotates_as_llama(family_names["apply_rotary_pos_emb"]):
            return forward
    return None


def is_wholly_fused(layer: Any) -> bool:
    """Return whether this is a decoder layer in which, on a GPU, none of the stock code would run."""
    if fused_forward(layer) is not _decoder_layer or not (fused_forward(layer.self_attn) and fused_forward(layer.mlp)):
        return False
    for name, module in chain(layer.named_children(), layer.self_attn.named_children(), layer.mlp.named_children()):
        module_class: type = module.__class__
        if name.endswith("norm") and not (fused_class(module_class) and runs_only_its_class(module)):
            return False
        if name.endswith("_proj") and not can_project(module):
            return False
    return _is_silu(layer.mlp.act_fn)


def _code_in_transformers(function: Callable[..., object]) -> tuple | None:
    """Return the bytecode inside a function's decorators, or None if a user has replaced or decorated the function.

    Our subclass of a decoder layer gets transformers' decorator for gradient checkpointing by itself.
    """
    wrapper: object = function
    while wrapper is not None:
        if not getattr(wrapper, "__globals__", {}).get("__name__", "").startswith(("transformers.", "kernels.")):
            return None
        wrapper = getattr(wrapper, "__wrapped__", None)
    return bytecode(unwrap(function))


def _rotates_as_llama(apply_rotary_pos_emb: Callable[..., tuple[Tensor, Tensor]]) -> bool:
    """Return whether a family's rotary embedding is Llama's. Some pair other features, or turn only a part of them.

    This compares what the functions do, because the `kernels` library hides their code.
    """
    query, key, cos, sin = torch.arange(32, dtype=torch.float32, device="cpu").view(4, 1, 1, 8)

    def result(rotate: Callable[..., tuple[Tensor, Tensor]], width: int) -> list | None:
        try:
            return [tensor.tolist() for tensor in rotate(query[None], key[None], cos[..., :width], sin[..., :width])]
        except (RuntimeError, TypeError, ValueError, IndexError):  # Llama's refuses too few angles.
            return None

    llamas = modeling_llama.apply_rotary_pos_emb
    return all(result(apply_rotary_pos_emb, width) == result(llamas, width) for width in (8, 4))


@torch.compiler.disable  # A compiled model then rounds as the sampler does.
def _decoder_layer(layer: Any, hidden_states: Tensor, **options: object) -> Tensor:
    residual, normalized = _add_and_normalize(hidden_states, None, layer.input_layernorm, reader=layer.self_attn)
    attended, _ = layer.self_attn(hidden_states=normalized, **options)
    residual, normalized = _add_and_normalize(residual, attended, layer.post_attention_layernorm, reader=layer.mlp)
    return residual + layer.mlp(normalized)


def _add_and_normalize(
    residual: Tensor, update: Tensor | None, norm: nn.Module, reader: nn.Module
) -> tuple[Tensor, Tensor]:
    """Return the residual stream with `update` added, and the input of the module `reader`."""
    from lit_rlhf.kernels import triton_layers

    parameters = _norm_parameters(norm, residual)
    keeps_its_dtype = update is None or torch.promote_types(residual.dtype, update.dtype) == residual.dtype
    if parameters is None or not keeps_its_dtype:
        if update is not None:
            residual = residual + update
        return residual, norm(residual)
    dtype = torch.promote_types(residual.dtype, parameters.weight.dtype)
    forward = getattr(type(reader), "untiled_forward", type(reader).forward)  # `tiles.py` may have wrapped it.
    only_projects = forward in _ONLY_PROJECT_THEIR_INPUT and runs_only_its_class(reader)
    if only_projects:  # Any other reader, such as a router, may want all the bits.
        dtype = matmul_dtype(residual)
    return triton_layers.add_and_normalize(residual, update, parameters, dtype)


def _norm_parameters(norm: Any, inputs: Tensor) -> "Norm | None":
    """Return the parameters of Llama's RMSNorm, or None if calling `norm` on these inputs might do something else."""
    from lit_rlhf.kernels.triton_layers import Norm

    if is_fused_rms_norm(type(norm)) and runs_only_its_class(norm) and norm.weight.shape == inputs.shape[-1:]:
        return Norm(norm.weight, norm.variance_epsilon)
    return None


@torch.compiler.disable
def _mlp(module: Any, inputs: Tensor) -> Tensor:
    from lit_rlhf.kernels import triton_layers

    gate, up = project(inputs, module.gate_proj, module.up_proj)
    if _is_silu(module.act_fn):
        activated = triton_layers.swiglu(gate, up)
    else:
        activated = module.act_fn(gate) * up
    (outputs,) = project(activated, module.down_proj)
    return outputs


def _is_silu(activation: nn.Module) -> bool:
    return type(activation) in (nn.SiLU, SiLUActivation) and runs_only_its_class(activation)


def _llama_attention(module: Any, *inputs: Any, **options: Any) -> tuple[Tensor, None]:
    return _attention(module, (None, None), *inputs, **options)


def _mistral_attention(module: Any, *inputs: Any, **options: Any) -> tuple[Tensor, None]:
    window = getattr(module.config, "sliding_window", None)
    return _attention(module, (None, None), *inputs, sliding_window=window, **options)


def _qwen2_attention(module: Any, *inputs: Any, **options: Any) -> tuple[Tensor, None]:
    return _attention(module, (None, None), *inputs, sliding_window=module.sliding_window, **options)


def _qwen3_attention(module: Any, *inputs: Any, **options: Any) -> tuple[Tensor, None]:
    norms = (module.q_norm, module.k_norm)
    return _attention(module, norms, *inputs, sliding_window=module.sliding_window, **options)


@torch.compiler.disable
def _attention(
    module: Any,
    norms: tuple[nn.Module | None, nn.Module | None],
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    """Run an attention module, with these `norms` on its queries and keys. A fast pass gives it no cache to update."""
    projected = project(hidden_states, module.q_proj, module.k_proj, module.v_proj)
    query, key, value = (tensor.unflatten(-1, (-1, module.head_dim)) for tensor in projected)
    query = _rotate(query, norms[0], *position_embeddings)
    key = _rotate(key, norms[1], *position_embeddings)

    attend = AttentionInterface()[attention_name(module.config)]
    by_head = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    dropout = module.attention_dropout if module.training else 0.0
    attended, _ = attend(module, *by_head, attention_mask, dropout=dropout, scaling=module.scaling, **options)
    (outputs,) = project(attended.flatten(2), module.o_proj)
    return outputs, None


def _rotate(heads: Tensor, norm: nn.Module | None, cos: Tensor, sin: Tensor) -> Tensor:
    from lit_rlhf.kernels import triton_layers

    parameters = None
    if norm is not None:
        parameters = _norm_parameters(norm, heads)
        if parameters is None:
            heads = norm(heads)
    return triton_layers.rotate(heads, cos, sin, parameters)


# Each entry names a class of transformers by its family and its kind, and gives the stand-in for that class's code.
_STAND_INS: list[tuple[str, str, Callable[..., Any]]] = [
    ("Llama", "DecoderLayer", _decoder_layer),
    ("Mixtral", "DecoderLayer", _decoder_layer),
    ("Llama", "MLP", _mlp),
    ("Qwen2", "MLP", _mlp),
    ("Llama", "Attention", _llama_attention),
    ("Qwen2", "Attention", _qwen2_attention),
    ("Qwen3", "Attention", _qwen3_attention),
    ("Mistral", "Attention", _mistral_attention),
]
_ONLY_PROJECT_THEIR_INPUT = {forward for _, kind, forward in _STAND_INS if kind != "DecoderLayer"}

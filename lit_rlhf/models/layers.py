"""Replacements for stock layers: fused ones that are faster, and frozen ones that keep their weights in 16 bits."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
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

from lit_rlhf._patches.torch import view
from lit_rlhf.distributed.placement import SIXTEEN_BITS, planned_dtype, set_dtype
from lit_rlhf.distributed.strategy import gathered_dtype, is_sharded
from lit_rlhf.kernels import ops
from lit_rlhf.kernels.ops import GELU, RMSNorm, rms_norm
from lit_rlhf.models.experts import casting_class
from lit_rlhf.models.parts import plain_linears, reads_its_head, stacked_experts, towers, with_submodules

_Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # It computes what `F.linear` does.


@lru_cache(maxsize=256)  # a new class in every pass would make `torch.compile` compile again
def fused_class(stock_class: type[nn.Module]) -> type[nn.Module] | None:
    """Return a subclass with a fused `forward`, if we have one. A `forward` that was set on an instance still wins."""
    if stock_class is NewGELUActivation:
        return type(stock_class.__name__, (stock_class,), {"forward": _fused_gelu})
    # Each family has an RMSNorm class of its own, and most are copies of Llama's. Only their code tells which are.
    if bytecode(stock_class.forward) == bytecode(LlamaRMSNorm.forward):
        return type(stock_class.__name__, (stock_class,), {"forward": _fused_rms_norm})
    return None


def is_fused_rms_norm(module_class: type[nn.Module]) -> bool:
    """Return whether this is the `fused_class` of a copy of Llama's RMSNorm."""
    return module_class.forward is _fused_rms_norm


def bytecode(function: object) -> tuple | None:
    """Return what tells whether two functions have the same code, whatever their variables are called."""
    code = getattr(function, "__code__", None)
    if code is None:
        return None
    return code.co_code, code.co_names, code.co_consts


def _fused_gelu(module: NewGELUActivation, inputs: Tensor) -> Tensor:
    if ops.available(inputs):
        return GELU.apply(inputs)
    return F.gelu(inputs, approximate="tanh")


def _fused_rms_norm(module: LlamaRMSNorm, inputs: Tensor) -> Tensor:
    weight = module.weight
    if weight.shape != inputs.shape[-1:]:
        return LlamaRMSNorm.forward(module, inputs)
    if not inputs.is_cpu and weight.dtype == inputs.dtype:
        # This launches one GPU kernel, where the stock code launches eight.
        return F.rms_norm(inputs, weight.shape, weight, module.variance_epsilon).to(inputs.dtype)
    if not (ops.available(inputs) and ops.available(weight)):
        return LlamaRMSNorm.forward(module, inputs)
    if torch.is_grad_enabled():
        return RMSNorm.apply(inputs, weight, module.variance_epsilon)
    return rms_norm(inputs, weight, module.variance_epsilon)


def onednn_class(layer: nn.Module) -> type[nn.Module] | None:
    """Return a subclass that multiplies with oneDNN where that is faster, if `layer` is a large linear layer.

    The sizes come from the layer's attributes, because ZeRO-3 leaves its weight empty.
    """
    if type(layer) is nn.Linear and layer.in_features * layer.out_features >= ops.FEWEST_WEIGHTS:
        return _OneDNNLinear
    if type(layer) is Linear16Bit and layer.in_features * layer.out_features >= ops.FEWEST_WEIGHTS:
        return _OneDNNLinear16Bit
    if type(layer) is Conv1D and layer.nx * layer.nf >= ops.FEWEST_WEIGHTS:
        return _OneDNNConv1D
    return None


def with_onednn(model: nn.Module, parts: Iterable[nn.Module]) -> nn.Module:
    """Return a view in which the large linear layers of these parts use oneDNN, on a CPU where that is faster."""
    if not (ops.prefers_onednn() and next(model.parameters()).is_cpu):
        return model
    changes = {}
    for part in parts:
        for layer in part.modules():
            faster_class = onednn_class(layer)
            if faster_class is not None:
                changes[layer] = {"__class__": faster_class}
    return view(model, changes.get)


class _OneDNNLinear(nn.Linear):
    """A linear layer whose large CPU matmuls go to oneDNN."""

    def forward(self, inputs: Tensor) -> Tensor:
        return ops.large_linear(inputs, self.weight, self.bias)


class _OneDNNConv1D(Conv1D):
    """GPT-2's transposed linear layer, whose large CPU matmuls go to oneDNN."""

    def forward(self, inputs: Tensor) -> Tensor:
        if ops.is_onednn_faster(inputs, self.weight):
            return ops.large_linear(inputs, self.weight, self.bias, transposed=True)
        return super().forward(inputs)


class _StoredIn16Bits(nn.Module):
    """A layer whose 16-bit weight does not round a state dict's wider one."""

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        value = state_dict.get(f"{prefix}weight")
        if isinstance(value, Tensor):
            make_room_for(value, self)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Linear16Bit(_StoredIn16Bits, nn.Linear):
    """A frozen linear layer that stores its weight in 16 bits.

    It gives exactly the results of an fp32 layer with the same values, under autocast and outside it.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        return _linear_with_cast(F.linear, inputs, self.weight, self.bias)


class _OneDNNLinear16Bit(Linear16Bit):
    """A `Linear16Bit` whose large CPU matmuls go to oneDNN."""

    def forward(self, inputs: Tensor) -> Tensor:
        return _linear_with_cast(ops.large_linear, inputs, self.weight, self.bias)


def _linear_with_cast(linear: _Linear, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `linear` in autocast's dtype, or without autocast in the dtype of the inputs."""
    if torch.is_autocast_enabled(inputs.device.type) or weight.dtype == inputs.dtype:
        return linear(inputs, weight, bias)
    if bias is not None:
        bias = bias.to(inputs.dtype)
    if weight.requires_grad or (bias is not None and bias.requires_grad):
        return linear(inputs, weight.to(inputs.dtype), bias)
    return _CastingTwice.apply(inputs, weight, bias, linear)


class _CastingTwice(torch.autograd.Function):
    """A frozen linear layer that casts its weight again in backward. Autograd would keep every layer's fp32 copy."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, linear: _Linear) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.linear = linear
        return linear(inputs, weight.to(inputs.dtype), bias)

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return ctx.linear(d_output.contiguous(), weight.to(d_output.dtype).T, None), None, None, None


class Embedding16Bit(_StoredIn16Bits, nn.Embedding):
    """A frozen embedding table that stores its weight in 16 bits.

    Attributes:
        dtype_source: One other weight of the model, which the Trainer's precision casts with it. The table returns its
            rows in that weight's dtype. The list keeps torch from registering the weight as a parameter here.
    """

    dtype_source: list[Tensor]

    def forward(self, ids: Tensor) -> Tensor:
        rows = F.embedding(ids, self.weight).to(self.dtype_source[0].dtype)
        scale = getattr(self, "embed_scale", None)
        if scale is None:
            return rows
        return rows * scale


def cast_frozen_to_16_bits(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast the frozen weights that autocast would cast anyway to a 16-bit `dtype`, to save memory.

    These are the stacked experts, and the linear layers that tensor parallelism could split, because a model only ever
    calls those. It may compute with other weights itself, such as a router's or Mamba's. Those are not rounded,
    nor are embeddings and norms, so a reference still equals the policy that it copies.
    """
    if not isinstance(model, PreTrainedModel):
        return
    parallel_plan = model.config.get_text_config().base_model_tp_plan or {}
    patterns = [f"*{pattern}" for pattern, style in parallel_plan.items() if "colwise" in style or "rowwise" in style]
    for name, layer in plain_linears(model).items():
        could_be_split = any(fnmatch(name.removesuffix(".base_layer"), pattern) for pattern in patterns)
        if type(layer) is nn.Linear and could_be_split and _is_frozen_fp32(layer.weight):
            set_dtype(layer.weight, dtype)
            layer.__class__ = Linear16Bit
    for experts in stacked_experts(model):
        for weight in experts.parameters(recurse=False):
            if _is_frozen_fp32(weight):
                set_dtype(weight, dtype)
                experts.__class__ = casting_class(experts)


def keep_in_stored_16_bits(model: Any, *, with_towers: bool = True) -> None:
    """Leave the frozen weights that are stored in 16 bits as they are, and have their layers cast them in each call.

    This changes no result. It covers pending linear layers, embeddings, heads and towers. It leaves out stacked
    experts, because each gets so few tokens that a cast in every pass would slow it down.
    """
    if with_towers:
        for tower in towers(model).values():
            for weight in tower.parameters():
                _keep_stored_dtype(weight)

    # With `target_parameters`, peft adds its update to the weight itself, in the weight's dtype.
    updated = with_submodules(module for module in model.modules() if "parameter_name" in vars(module))
    # A head inside an adapter looks like any other layer, but its weight may also be that of the embeddings.
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    layer: Any
    for layer in plain_linears(model).values():
        can_cast = type(layer) is nn.Linear and layer not in updated and layer.weight not in tables
        if can_cast and _keep_stored_dtype(layer.weight):
            layer.__class__ = Linear16Bit

    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    vectors = [weight for weight in model.parameters() if weight.ndim == 1]
    fp32_vectors = [vector for vector in vectors if planned_dtype(vector) == torch.float32]
    has_plain_head = head is None or type(head) is nn.Linear
    if not (fp32_vectors and _is_embedding_table(embeddings) and has_plain_head) or reads_its_head(model):
        return
    for layer in _modules_outside_towers(model):
        embeds_tokens = _is_embedding_table(layer) and layer.num_embeddings == embeddings.num_embeddings
        if embeds_tokens and _keep_stored_dtype(layer.weight):
            layer.dtype_source = [fp32_vectors[-1]]
            layer.__class__ = Embedding16Bit
    if head is not None and _keep_stored_dtype(head.weight):
        head.__class__ = Linear16Bit


def weights_cast_in_each_pass(module: nn.Module) -> set[Tensor]:
    """Return the weights of the linear layers that a pass in fp32 would cast from 16 bits."""
    weights = (layer.weight for layer in module.modules() if isinstance(layer, Linear16Bit))
    return {weight for weight in weights if weight.dtype in SIXTEEN_BITS}


@contextmanager
def held_in_fp32(weights: set[Tensor]) -> Iterator[None]:
    """Cast 16-bit weights to fp32 for the block. They get their dtype back unless they were changed or unfrozen."""
    stored_dtypes = {weight: weight.dtype for weight in weights}
    for weight in weights:
        set_dtype(weight, torch.float32)
    try:
        yield
    finally:
        for weight, dtype in stored_dtypes.items():
            as_stored = weight.data.to(dtype)
            if not weight.requires_grad and torch.equal(as_stored, weight):
                weight.data = as_stored


def restore_casting_head(model: Any) -> None:
    """Make a 16-bit head cast its weight again, after `resize_token_embeddings` has put a stock layer in its place."""
    if not isinstance(model, PreTrainedModel):
        return
    head = model.get_output_embeddings()
    if type(head) is nn.Linear and any(isinstance(layer, Embedding16Bit) for layer in model.modules()):
        head.__class__ = Linear16Bit


def make_room_for(value: Tensor, layer: nn.Module) -> None:
    """Cast a 16-bit layer's weight to the dtype of a value that it is about to be given, if it would round that."""
    if isinstance(layer, Linear16Bit | Embedding16Bit) and value.ndim == 2 and not is_sharded(layer):
        set_dtype(layer.weight, torch.promote_types(layer.weight.dtype, value.dtype))


def _is_embedding_table(layer: nn.Module) -> bool:
    return type(layer) is nn.Embedding or type(layer).__name__.endswith("ScaledWordEmbedding")


def _keep_stored_dtype(weight: Tensor) -> bool:
    """Cancel the planned cast of a frozen 16-bit weight to fp32. Return whether the weight will have 16 bits."""
    if _is_frozen_fp32(weight) and weight.dtype in SIXTEEN_BITS:
        set_dtype(weight, weight.dtype)
    return planned_dtype(weight) in SIXTEEN_BITS


def _is_frozen_fp32(weight: Tensor) -> bool:
    return not weight.requires_grad and planned_dtype(weight) == torch.float32


def like_activations(model: nn.Module) -> Tensor:
    """Return a weight with the dtype and device that activations have outside autocast: as a rule, the embeddings."""
    modules = _modules_outside_towers(model)
    first = next(module for module in modules if next(module.parameters(recurse=False), None) is not None)
    if isinstance(first, Embedding16Bit):
        return first.dtype_source[0]
    return next(first.parameters(recurse=False))


def working_dtypes(model: nn.Module) -> Iterator[torch.dtype]:
    """Yield the dtypes in which a pass through the model would compute now."""
    modules = _modules_outside_towers(model)
    gathered_dtypes = set(filter(None, map(gathered_dtype, modules)))
    yield from gathered_dtypes
    for module in modules:
        casts_its_weights = isinstance(module, Linear16Bit | Embedding16Bit) or hasattr(module, "stock_class")
        if not (gathered_dtypes or casts_its_weights):
            yield from (parameter.dtype for parameter in module.parameters(recurse=False))
    device_type = next(model.parameters()).device.type
    if torch.is_autocast_enabled(device_type):
        yield torch.get_autocast_dtype(device_type)


def computes_in_fp32(model: nn.Module) -> bool:
    """Return whether a pass would now compute in fp32 from unquantised weights, whatever dtype they are held in."""
    is_quantized = not all(weight.is_floating_point() for weight in model.parameters())
    return not is_quantized and set(working_dtypes(model)) == {torch.float32}


def _modules_outside_towers(model: nn.Module) -> list[nn.Module]:
    """Return the modules that text goes through. `model` may be a multimodal model, or hold one."""
    all_towers: list[nn.Module] = []
    for module in model.modules():
        all_towers.extend(towers(module).values())
    in_towers = with_submodules(all_towers)
    return [module for module in model.modules() if module not in in_towers]

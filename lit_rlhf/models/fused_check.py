"""Compares the outputs and gradients of fused layers with the stock code's, on a model of one small layer.

A backward pass through the run's own model would set off its strategy's hooks, which reduce and store gradients. So the
small model takes the real one's place. It has the same widths wherever a norm is taken, and the same dtypes and rank.
"""

from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from lit_rlhf.distributed.strategy import gathered_dtype
from lit_rlhf.models.attention import fuse_layers_on, run_trunk
from lit_rlhf.models.fused_layers import fused_forward
from lit_rlhf.models.layers import like_activations
from lit_rlhf.models.lora import TRAINED, LoRA, add_adapter
from lit_rlhf.models.parts import LayerSettings, RecurrentForward, has_adapter

# These are fractions of a tensor's largest number. The first allows for TF32 matmuls.
_FP32_TOLERANCE = 5e-3
_16_BIT_TOLERANCE = 0.05
_SEQUENCES = 2
_LENGTH = 9


def fused_layer_mismatch(model: nn.Module, device: torch.device) -> str | None:
    """Return why fused layers cannot be trusted in this model's precision on this device, or None if they can."""
    weight_dtype = next(filter(None, map(gathered_dtype, model.modules())), like_activations(model).dtype)
    uses_autocast = torch.is_autocast_enabled(device.type)
    with torch.inference_mode(False), torch.enable_grad():
        small = _small_model(model, weight_dtype).to(device)
        (layer,) = small.layers
        if not all(fused_forward(module) for module in (layer, layer.self_attn, layer.mlp)):
            return "transformers' decoder layers have been patched"
        fuse_layers_on(next(small.parameters()).device, small)
        with torch.autocast(device.type, enabled=False):
            expected = _results(small, fused=False)
            reason = _difference(_results(small, fused=True), expected, _FP32_TOLERANCE)
        if reason is None and (uses_autocast or weight_dtype != torch.float32):
            reason = _difference(_results(small.to(weight_dtype), fused=True), expected, _16_BIT_TOLERANCE)
    return reason


def _small_model(model: Any, weight_dtype: torch.dtype) -> Any:
    """Return an fp32 trunk of one layer, with seeded weights that `weight_dtype` can hold."""
    config = model.config.get_text_config()
    family = "qwen2"  # It has biases, and Qwen3 has norms on its queries and keys.
    if any(hasattr(module, "q_norm") for module in model.modules()):
        family = "qwen3"
    head_sizes = [vars(module).get("head_dim") for module in model.modules() if fused_forward(module)]
    small_config = transformers.AutoConfig.for_model(
        family,
        vocab_size=_SEQUENCES * _LENGTH,
        hidden_size=config.hidden_size,
        head_dim=next(filter(None, head_sizes), 64),
        intermediate_size=160,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        attn_implementation="eager",
    )
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model_class: Any = transformers.MODEL_MAPPING[type(small_config)]
        small = model_class(small_config).float()
        if has_adapter(model):
            rank = model.peft_config[TRAINED].r
            add_adapter(small, LoRA(r=rank, lora_alpha=rank / 2))
            small.embed_tokens.requires_grad_()  # so that backward goes through the whole layer

    generator = torch.Generator().manual_seed(0)
    for name, parameter in small.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            values = 1 + values / 4
        elif "proj" in name and parameter.ndim == 2:
            values /= parameter.shape[1] ** 0.5
        parameter.data = values.to(weight_dtype).float()
    return small


class _WholeRows:
    """The `Layout` in which each row of a batch is one sequence."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        output = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=layer.scale, enable_gqa=True)
        return output.transpose(1, 2)

    def run_recurrent(self, recurrent_layer: RecurrentForward, hidden: Tensor) -> Tensor:
        return recurrent_layer(hidden, None)


def _results(small: nn.Module, *, fused: bool) -> dict[str, Tensor]:
    """Return the outputs of a training pass, its gradients, and the outputs of a pass in a decode step's shape."""
    device = next(small.parameters()).device
    ids = torch.arange(_SEQUENCES * _LENGTH, device=device).view(_SEQUENCES, _LENGTH)

    def run(tokens: Tensor) -> Tensor:
        positions = 3 * tokens
        if fused:
            return run_trunk(small, tokens, positions, _WholeRows())
        mask = torch.ones_like(tokens)  # Without one, a gap in the positions would start a new sequence.
        return small(input_ids=tokens, position_ids=positions, attention_mask=mask, use_cache=False).last_hidden_state

    output = run(ids)
    d_output = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(device, output.dtype)
    trained = {name: parameter for name, parameter in small.named_parameters() if parameter.requires_grad}
    with torch.autocast(device.type, enabled=False):
        gradients = torch.autograd.grad(output, list(trained.values()), d_output)
    results = {"the output": output.detach()}
    results |= {f"the gradient of {name}": gradient for name, gradient in zip(trained, gradients, strict=True)}
    with torch.no_grad():
        results["a decode step"] = run(ids.view(-1, 1))
    return results


def _difference(actual: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> str | None:
    for name, tensor in expected.items():
        error = float((actual[name] - tensor).abs().max() / tensor.abs().max())
        if not error <= tolerance:  # NaN fails too
            return f"{name} differs from the stock layer's by {error:.1%}"
    return None

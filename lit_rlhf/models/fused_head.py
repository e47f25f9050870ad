"""The output head on a GPU, and its start-up check.

It goes by the chunks and slabs of `head.py`. Triton kernels do all but the matmuls, so the logits stay in 16 bits.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.models import head
from lit_rlhf.models.checks import check_on_all_ranks, fast_path_obstacle
from lit_rlhf.models.head import (
    Distribution,
    HeadContext,
    LogitRule,
    chunked_statistics,
    dense_statistics,
    head_gradients,
)
from lit_rlhf.models.layers import working_dtypes
from lit_rlhf.models.network import Network
from lit_rlhf.models.policy import Policy

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# The sizes of the start-up check.
_TOKENS = 6
_HIDDEN = 16
_VOCABULARY = 4608  # more than one block of the kernels, and a multiple of `_ALIGNMENT`
_ALIGNMENT = 16  # Triton compiles a kernel of its own for sizes that are multiples of this

# The largest errors that are allowed, as fractions of the largest number. A gradient is rounded to 16 bits, or to TF32.
_TOLERANCES = {
    "log-probs": 1e-4,
    "entropy": 1e-4,
    "inputs' gradient": 0.03,
    "weight's gradient": 0.03,
    "bias's gradient": 0.03,
}


class FusedHead(torch.autograd.Function):
    """The output head, the log-probs and the entropy as one operation. Its third result, the KL, is 0."""

    @staticmethod
    def forward(
        ctx: HeadContext,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        rule: LogitRule,
        targets: Tensor,
        chunks: list[slice],
        slabs: list[slice] | None,
        chunks_to_keep: int,
    ) -> tuple[Tensor, Tensor, Tensor]:
        from lit_rlhf.kernels.triton_head import Softmax, statistics

        distribution = Distribution(inputs, weight, bias, rule)
        softmax = inputs.new_empty(len(Softmax._fields), len(targets), dtype=torch.float32)
        ctx.kept = {}
        with torch.autocast(inputs.device.type, enabled=False):
            for index, rows in enumerate(chunks):
                logits = distribution.head_output(rows)
                statistics(logits, targets[rows], rule, out=Softmax(*softmax[:, rows]))
                if index < chunks_to_keep:
                    ctx.kept[index] = logits
                del logits  # free them before the next chunk is made
        ctx.save_for_backward(inputs, weight, bias, targets, softmax)
        ctx.rule = rule
        ctx.chunks = chunks
        ctx.slabs = slabs
        logprobs, entropy, _, _ = softmax
        return logprobs.clone(), entropy.clone(), torch.zeros_like(entropy)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: HeadContext, d_logprobs: Tensor, d_entropy: Tensor, _d_kl: Tensor) -> Any:
        from lit_rlhf.kernels.triton_head import Softmax, to_gradient_

        rule = ctx.rule
        inputs, weight, bias, targets, softmax = ctx.saved_tensors
        distribution = Distribution(inputs, weight, bias, rule)
        gradients = torch.stack([d_logprobs, d_entropy]).mul_(rule.scale / rule.temperature)

        def of_chunk(rows: slice, logits: Tensor | None) -> Tensor:
            if logits is None:
                logits = distribution.head_output(rows)
            to_gradient_(logits, 0, targets[rows], rule, Softmax(*softmax[:, rows]), *gradients[:, rows])
            return logits

        def of_slab(tokens: slice) -> Tensor:
            logits = distribution.of_tokens(tokens).head_output(slice(None))
            to_gradient_(logits, tokens.start, targets, rule, Softmax(*softmax), *gradients)
            return logits

        d_inputs, d_weight, d_bias = head_gradients(ctx, distribution, of_chunk, of_slab)
        return d_inputs, d_weight, d_bias, None, None, None, None, None


def verify_fused_head(networks: Iterable[Network], device: torch.device, ranks: Ranks) -> None:
    """Allow the fused head on this device, if its results and gradients are right. Call this in the run's precision."""
    for dtype in _DTYPES:
        head.FUSED.pop((device, dtype), None)
    cases = _cases(networks)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        reason = check_on_all_ranks(partial(_first_mismatch, cases, device), ranks)
    if reason:
        rank_zero_info(f"The output head runs without its Triton kernels, which is slower: {reason}.")
    else:
        head.FUSED.update({(device, dtype): FusedHead.apply for dtype, _, _ in cases})


def _cases(networks: Iterable[Network]) -> list[tuple[torch.dtype, LogitRule, int]]:
    """Return a dtype, a rule and a small vocabulary for each variant of the kernels that the networks will launch."""
    cases = []
    for network in networks:
        if not isinstance(network, Policy) or fast_path_obstacle(network):
            continue
        rule = LogitRule.of(network.model.config, network.temperature)
        vocabulary = _VOCABULARY + network.model.get_output_embeddings().out_features % _ALIGNMENT
        used = set(working_dtypes(network.model))
        cases += [(dtype, rule, vocabulary) for dtype in _DTYPES if dtype in used]
    return list(dict.fromkeys(cases))


def _first_mismatch(cases: list[tuple[torch.dtype, LogitRule, int]], device: torch.device) -> str | None:
    return next(filter(None, (_mismatch(*case, device) for case in cases)), None)


def _mismatch(dtype: torch.dtype, rule: LogitRule, vocabulary: int, device: torch.device) -> str | None:
    """Compare the fused head with plain autograd in fp64 on the CPU, for one chunk and for several."""
    generator = torch.Generator().manual_seed(0)
    draw = partial(torch.randint, generator=generator, device="cpu")
    # Every logit is a small multiple of 1/8, so no dtype rounds it.
    tensors = [draw(-1, 2, (_TOKENS, _HIDDEN)), draw(-8, 9, (vocabulary, _HIDDEN)) / 8, draw(-8, 9, (vocabulary,)) / 8]
    targets = torch.linspace(0, vocabulary - 1, _TOKENS, device="cpu").long()
    d_outputs = draw(1, 9, (2, _TOKENS)).float()

    inputs, weight, bias = (tensor.double().requires_grad_() for tensor in tensors)
    logits = (inputs @ weight.T + bias) * rule.scale
    if rule.soft_cap:
        logits = rule.soft_cap * torch.tanh(logits / rule.soft_cap)
    outputs = dense_statistics(logits / rule.temperature, targets, None)
    expected = _with_gradients(outputs, [inputs, weight, bias], d_outputs)

    inputs, weight, bias = (tensor.to(device, dtype).requires_grad_() for tensor in tensors)
    all_bytes = _TOKENS * vocabulary * dtype.itemsize
    for budget in (2 * all_bytes, all_bytes):  # with the second, backward recomputes, by slabs in 16 bits
        distribution = Distribution(inputs, weight, bias, rule)
        outputs = chunked_statistics(distribution, targets.to(device), None, budget, fused=FusedHead.apply)
        found = _with_gradients(outputs, [inputs, weight, bias], d_outputs.to(device))
        for (name, tolerance), actual, wanted in zip(_TOLERANCES.items(), found, expected, strict=True):
            error = float((actual - wanted).abs().max() / wanted.abs().max())
            if not error <= tolerance:  # NaN fails too
                return f"in {dtype}, they differ from plain autograd by {error:.2%} in the {name}"
    return None


def _with_gradients(outputs: tuple[Tensor, ...], leaves: list[Tensor], d_outputs: Tensor) -> list[Tensor]:
    """Return the log-probs, the entropy and the gradient of each leaf, on the CPU."""
    logprobs, entropy, _ = outputs
    loss = (torch.stack([logprobs, entropy]) * d_outputs).sum()
    return [tensor.detach().cpu() for tensor in (logprobs, entropy, *torch.autograd.grad(loss, leaves))]

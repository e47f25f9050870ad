"""How much the sampler may hold."""

import sys

import torch

from lit_rlhf.strategies.hardware import is_cuda, total_bytes

DEFAULT_CACHE_TOKENS = 65536
_CACHE_SHARE = 0.85  # of free memory; the rest is for prefills, graphs and the allocator's gaps
_SHARE_WITHOUT_KERNEL = 0.3  # torch's attention copies a layer's keys and values, padded to the longest row
LOGIT_COPIES = 6  # of fp32, while tokens are drawn without a kernel
_STATE_COPIES = 3  # a sequence's own, at most one more for its prompt, and one while a step is recorded


def rows_for(device: torch.device, bytes_per_state: int, most: int) -> int:
    """How many sequences of a recurrent model may be under way: a power of 2, so that it seldom changes."""
    if not bytes_per_state:
        return most
    room = _free_bytes(device) / 2 if is_cuda(device) else total_bytes(device) / 4
    return min(most, 1 << max(0, int(room / _STATE_COPIES / bytes_per_state).bit_length() - 1))


def cache_tokens_for(
    device: torch.device, bytes_per_token: int, logits: int, *, triton: bool, state_bytes: int = 0
) -> int:
    """What fits on a GPU beside a step's `logits` and states. A CPU's memory is shared, and more gains it little."""
    if state_bytes and not bytes_per_token:  # a model without attention, whose pages hold nothing
        return sys.maxsize
    if not is_cuda(device) or not bytes_per_token:
        return DEFAULT_CACHE_TOKENS
    free = _free_bytes(device) - _STATE_COPIES * state_bytes
    share = _CACHE_SHARE if triton else _SHARE_WITHOUT_KERNEL
    tokens = max(1, int(share * max(free / 2, free - 4 * LOGIT_COPIES * logits) / bytes_per_token))
    step = 1 << max(0, tokens.bit_length() - 4)  # coarse, so that a little more or less memory changes no batch
    return tokens // step * step


def _free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)

"""Layers that carry a state from token to token: linear attention, Mamba, short convolutions and RWKV.

Each runs its own stock code. A layout only decides which tokens form a sequence, and where the state is kept.
"""

import inspect
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lit_rlhf.models.parts import is_mamba
from lit_rlhf.runtime.patches.transformers import cache_holding, states_in

State = dict[str, Tensor]  # of one layer, each (B, ...). An empty one starts new sequences, and is filled in
Mixer = Callable[[Tensor, State | None], Tensor]  # (B, S, H) to (B, S, H). It updates the state in place
Mix = Callable[[Mixer, Tensor], Tensor]

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")
_RWKV_START = {"numerator": 0.0, "denominator": 0.0, "maximum": -1e30}


def is_mixer(module: nn.Module) -> bool:
    """Those that use transformers' cache all begin with a causal convolution. RWKV's shift their input instead."""
    kind: type = module.__class__
    if "layer_idx" in vars(module):
        return _convolutions(module) > 0 and _cache_name(kind) is not None
    return "layer_id" in vars(module) and hasattr(module, "time_shift")


def has_mixers(model: nn.Module) -> bool:
    return any(map(is_mixer, model.modules()))


@lru_cache(maxsize=64)
def mixing_class(kind: Any) -> type[nn.Module]:
    """A subclass that hands its input to the `Mix` in its attribute `lit_rlhf_mix`."""
    cache_name = _cache_name(kind)

    @torch.compiler.disable  # the sequences differ from row to row
    def forward(self: Any, hidden_states: Tensor, *_: object, **__: object) -> Any:
        stock = partial(kind.forward, self)
        if cache_name is None:
            return self.lit_rlhf_mix(partial(_shifting, self, stock), hidden_states), None
        return self.lit_rlhf_mix(partial(_convolving, self, stock, cache_name), hidden_states)

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


@lru_cache(maxsize=256)
def _cache_name(kind: type[nn.Module]) -> str | None:
    return next((name for name in _CACHE_NAMES if name in inspect.signature(kind.forward).parameters), None)


def _convolutions(module: nn.Module) -> int:
    return sum(isinstance(child, nn.Conv1d) for child in module.children())


def _convolving(module: Any, stock: Callable, cache_name: str, hidden: Tensor, state: State | None) -> Tensor:
    if state is None:
        return stock(hidden)
    if state and hidden.shape[1] > 1 and is_mamba(module) and module.A_log.ndim > 1:
        # Given several tokens, Mamba 1 silently starts from an empty state.
        return torch.cat([_convolving(module, stock, cache_name, token, state) for token in hidden.split(1, 1)], 1)
    cache = cache_holding(state, module.layer_idx, _convolutions(module))
    output = stock(hidden, **{cache_name: cache})
    state.update(states_in(cache))
    return output


class _OneLayer(NamedTuple):
    """Stands for one of RWKV's state tensors, which it indexes by layer."""

    read: Tensor
    written: Tensor

    def __getitem__(self, _: object) -> Any:
        return self.read

    def __setitem__(self, _: object, value: Tensor) -> None:
        self.written.copy_(value)


def _shifting(module: Any, stock: Callable, hidden: Tensor, state: State | None) -> Tensor:
    if state is None:
        return stock(hidden)[0]
    if not state:
        state["last"] = torch.zeros_like(hidden[:, 0])
        for name, value in _RWKV_START.items() if hasattr(module, "time_decay") else ():
            state[name] = hidden.new_full((len(hidden), len(module.time_decay)), value, dtype=torch.float32)
    last, *sums = state.values()
    # Its step of one token forgets the axis of time, and so mixes up the rows of a batch.
    shifted = _OneLayer(last[:, None] if hidden.shape[1] == 1 else last, last)
    return stock(hidden, state=[shifted, shifted, *(_OneLayer(each, each) for each in sums)])[0]

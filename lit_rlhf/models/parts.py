"""Finds a model's parts, such as towers, experts and recurrent layers, by its structure and never by its name."""

import inspect
import re
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_rlhf._patches.transformers import cache_holding, states_in

_WEIGHT_READ = re.compile(r"(\w+)\.(\w+)\.weight\b(?!\[|\.(?:dtype|device|shape|size))")


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Whether the text model is one of several, as beside a vision tower."""
    return config.get_text_config() is not config and not getattr(config, "is_encoder_decoder", False)


def trunk_of(model: Any) -> Any:
    """All but the output head. Llama 4's `base_model` still has it."""
    trunk = model.base_model
    if not (isinstance(trunk, PreTrainedModel) and trunk.can_generate()):
        return trunk
    text = type(trunk.config.get_text_config())
    inner = (child for child in trunk.children() if isinstance(child, PreTrainedModel) and type(child.config) is text)
    return trunk if (child := next(inner, None)) is None else trunk_of(child)


def towers(model: nn.Module) -> dict[str, nn.Module]:
    """By name, what a wrapper holds for other inputs than text: encoders and their projectors."""
    if not (isinstance(model, PreTrainedModel) and is_multimodal(model.config)):
        return {}
    if (text := _outermost_text_model(model)) is None:
        return {}
    heads = (model.get_output_embeddings(), getattr(model, "score", None))

    def beside(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        for name, child in module.named_children():
            if not any(part is text for part in child.modules()):
                yield from [] if child in heads else [(prefix + name, child)]
            elif child is not text:
                yield from beside(child, f"{prefix}{name}.")

    return dict(beside(model, ""))


def _outermost_text_model(model: Any) -> PreTrainedModel | None:
    kind = type(model.config.get_text_config())
    inner = (part for part in model.modules() if isinstance(part, PreTrainedModel) and type(part.config) is kind)
    return next(inner, None)


def text_model(model: nn.Module) -> nn.Module:
    """Of a wrapper, the layers that text goes through, without the head."""
    return trunk_of(_outermost_text_model(model))


def tower_holder(model: nn.Module) -> nn.Module:
    """Of a wrapper, the module that joins the towers to the text model."""
    return model.get_submodule(next(iter(towers(model))).rpartition(".")[0])


def tower_parameters(model: nn.Module) -> list[nn.Parameter]:
    loose = tower_holder(model).parameters(recurse=False)  # as LLaVA's `image_newline`
    return [*(parameter for tower in towers(model).values() for parameter in tower.parameters()), *loose]


def vision_towers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: tower for name, tower in towers(model).items() if "audio" not in name}


def routers(model: nn.Module) -> list[nn.Module]:
    """In each mixture of experts, the module that chooses among them."""
    found = (dict(block.named_children()) for block in _blocks_of_experts(model))
    return [router for parts in found if (router := parts.get("router", parts.get("gate"))) is not None]


def indexers(model: nn.Module) -> list[nn.Module]:
    """In each layer of sparse attention, the module that chooses the keys. Its choice has no gradient."""
    layers = model.named_modules() if isinstance(model, PreTrainedModel) else ()
    return [module for name, module in layers if name.endswith(".indexer")]


def stacked_experts(model: nn.Module) -> list[nn.Module]:
    """The modules that hold all of a layer's experts in a few tensors, and have no adapter."""
    found: Iterator[Any] = (block.experts for block in _blocks_of_experts(model))
    return [experts for experts in found if next(experts.parameters(recurse=False), None) is not None]


def _blocks_of_experts(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, PreTrainedModel):
        return []
    return [module for module in model.modules() if isinstance(getattr(module, "experts", None), nn.Module)]


def is_mamba(module: nn.Module) -> bool:
    return hasattr(module, "A_log") and hasattr(module, "D")


def linears(model: nn.Module) -> dict[str, nn.Module]:
    """By name, all the linear layers but the output head."""
    head = model.get_output_embeddings() if isinstance(model, PreTrainedModel) else None
    layers = model.named_modules()
    return {name: layer for name, layer in layers if isinstance(layer, nn.Linear | Conv1D) and layer is not head}


def plain_linears(model: nn.Module) -> dict[str, nn.Module]:
    """The text model's ordinary linear layers that it only ever calls, without the routers."""
    layers = linears(model)
    apart: list[Any] = [*towers(model).values(), *routers(model), *indexers(model)]
    apart += [getattr(block, "shared_expert_gate", None) for block in _blocks_of_experts(model)]
    apart += [getattr(mamba, "out_proj", None) for mamba in model.modules() if is_mamba(mamba)]  # peft refuses it
    apart += [layer for layer in layers.values() if "n_groups" in vars(layer)]  # block-diagonal
    left_alone = {part for module in apart if module is not None for part in module.modules()}
    return {name: layer for name, layer in layers.items() if layer not in left_alone and not _is_read(model, name)}


def readers_of_weights(model: nn.Module, *, besides: Collection[nn.Module]) -> list[nn.Module]:
    """The blocks that use a linear layer's weight without calling the layer, other than within `besides`."""
    known = {part for module in besides for part in module.modules()}
    read = {layer for name, layer in linears(model).items() if layer not in known and _is_read(model, name)}
    blocks = (block for block in model.modules() if isinstance(block, GradientCheckpointingLayer))
    return [block for block in blocks if not read.isdisjoint(block.modules())]


def reads_its_head(model: nn.Module) -> bool:
    """As Mamba does, which rounds its last hidden states to the head's dtype."""
    kind: type = model.__class__
    return "lm_head.weight" in _stock_source(kind)


def _is_read(model: nn.Module, name: str) -> bool:
    """Whether code around a layer uses its weight as a tensor, and so would pass over an adapter on it.

    Mamba does for its GPU kernels, Gemma 3n only while it trains, and RWKV only while it does not. No pass shows all.
    """
    *path, leaf = name.removesuffix(".base_layer").split(".")
    around: list[type] = [model.get_submodule(".".join(path[:depth])).__class__ for depth in range(len(path) + 1)]
    by_parent = ("self", leaf) in _weights_read_by(around[-1])
    return by_parent or any((*path[-1:], leaf) in _weights_read_by(kind) for kind in around)


@lru_cache(maxsize=256)
def _weights_read_by(kind: type) -> frozenset[tuple[str, str]]:
    """Each `a.b` whose `.weight` a class of transformers uses for more than its shape, dtype or device."""
    return frozenset(_WEIGHT_READ.findall(_stock_source(kind)))


def _stock_source(kind: type) -> str:
    functions = inspect.getmembers(kind, inspect.isfunction)
    methods = (inspect.unwrap(each) for name, each in functions if "init" not in name)
    stock = (inspect.getsource(each) for each in methods if each.__module__.startswith("transformers.models."))
    return "".join(stock)


# Each runs its own stock code. A layout only decides which tokens form a sequence, and where the state is kept.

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

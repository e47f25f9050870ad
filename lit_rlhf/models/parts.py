"""Finds a model's parts by its structure, never by its family's name, and describes its layers to a `Layout`.

- The trunk is all of a model but its output head.
- A multimodal model holds a text model, and towers: the encoders and projectors for images, video or sound.
- In a mixture of experts, a router chooses among the experts, whose weights may be stacked in a few tensors.
- A recurrent layer, such as Mamba's, carries a state from token to token. It always runs its own stock code. A layout
  only decides which tokens form a sequence, and where the state is kept.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GradientCheckpointingLayer, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_rlhf._patches.transformers import cache_holding, states_in

# The state of one recurrent layer, as tensors of shape (B, ...). An empty one starts new sequences, and is filled in.
State = dict[str, Tensor]
# Runs a recurrent layer on hidden states (B, S, H), and updates the state in place. With None, no state is kept.
RecurrentForward = Callable[[Tensor, State | None], Tensor]

# Matches `a.b.weight` in source code, unless the code only indexes the weight or asks for its dtype, device or shape.
_WEIGHT_READ = re.compile(r"(\w+)\.(\w+)\.weight\b(?!\[|\.(?:dtype|device|shape|size))")
_CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")  # the names by which recurrent layers take a cache
_RWKV_INITIAL_STATE = {"numerator": 0.0, "denominator": 0.0, "maximum": -1e30}


# Trunks and towers


def trunk_of(model: Any) -> Any:
    """Return all of a transformers model but its output head."""
    trunk = model.base_model
    if isinstance(trunk, PreTrainedModel) and trunk.can_generate():  # Llama 4's `base_model` still has the head
        text_config_class = type(trunk.config.get_text_config())
        for child in trunk.children():
            if isinstance(child, PreTrainedModel) and type(child.config) is text_config_class:
                return trunk_of(child)
    return trunk


def has_adapter(model: nn.Module) -> bool:
    """Return whether peft has added an adapter to the model."""
    return bool(getattr(model, "peft_config", None))


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Return whether the config's text model is one of several models, as it is beside a vision tower."""
    return config.get_text_config() is not config and not getattr(config, "is_encoder_decoder", False)


def text_model(model: nn.Module) -> nn.Module:
    """Return the layers of a multimodal model that text goes through, without the head."""
    return trunk_of(_outermost_text_model(model))


def _outermost_text_model(model: Any) -> PreTrainedModel | None:
    text_config_class = type(model.config.get_text_config())
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and type(module.config) is text_config_class:
            return module
    return None


def towers(model: nn.Module) -> dict[str, nn.Module]:
    """Return a multimodal model's encoders and projectors for other inputs than text, by name."""
    if not (isinstance(model, PreTrainedModel) and is_multimodal(model.config)):
        return {}
    text = _outermost_text_model(model)
    if text is None:
        return {}
    heads = (model.get_output_embeddings(), getattr(model, "score", None))
    return {name: module for name, module in _modules_beside(text, model) if module not in heads}


def _modules_beside(text: nn.Module, parent: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the largest modules within `parent` that do not contain `text`, with their names."""
    for name, child in parent.named_children():
        if child is text:
            continue
        if text in child.modules():
            yield from _modules_beside(text, child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def vision_towers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: tower for name, tower in towers(model).items() if "audio" not in name}


def tower_holder(model: nn.Module) -> nn.Module:
    """Return the module of a multimodal model that joins the towers to the text model."""
    first_tower_name = next(iter(towers(model)))
    return model.get_submodule(first_tower_name.rpartition(".")[0])


def tower_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Return the towers' parameters, and those that stand beside the towers, such as LLaVA's `image_newline`."""
    parameters: list[nn.Parameter] = []
    for tower in towers(model).values():
        parameters.extend(tower.parameters())
    parameters.extend(tower_holder(model).parameters(recurse=False))
    return parameters


def with_submodules(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """Return these modules, and all the modules within them."""
    result: set[nn.Module] = set()
    for module in modules:
        result.update(module.modules())
    return result


# Mixtures of experts


def routers(model: nn.Module) -> list[nn.Module]:
    """Return the module that chooses among the experts, for each layer that has experts."""
    result = []
    for block in expert_blocks(model).values():
        children = dict(block.named_children())
        router = children.get("router", children.get("gate"))
        if router is not None:
            result.append(router)
    return result


def stacked_experts(model: nn.Module) -> list[nn.Module]:
    """Return the modules that hold all of a layer's experts in a few tensors, and have no adapter."""
    all_experts = [block.experts for block in expert_blocks(model).values()]
    return [experts for experts in all_experts if next(experts.parameters(recurse=False), None) is not None]


def expert_blocks(model: nn.Module) -> dict[str, Any]:
    """Return the modules that hold a router and its experts, by name."""
    if not isinstance(model, PreTrainedModel):
        return {}
    modules = model.named_modules()
    return {name: module for name, module in modules if isinstance(getattr(module, "experts", None), nn.Module)}


# Linear layers


def linears(model: nn.Module) -> dict[str, nn.Module]:
    """Return all the linear layers but the output head, by name."""
    head = None
    if isinstance(model, PreTrainedModel):
        head = model.get_output_embeddings()
    layers = model.named_modules()
    return {name: layer for name, layer in layers if isinstance(layer, nn.Linear | Conv1D) and layer is not head}


def plain_linears(model: nn.Module) -> dict[str, nn.Module]:
    """Return the text model's ordinary linear layers by name. These can be adapted, quantised or cast to 16 bits.

    That leaves out routers, and layers whose weight the model reads without calling them.
    """
    layers = linears(model)
    special: list[Any] = [*towers(model).values(), *routers(model), *indexers(model)]
    special += [getattr(block, "shared_expert_gate", None) for block in expert_blocks(model).values()]
    special += [getattr(module, "out_proj", None) for module in model.modules() if _is_mamba(module)]  # peft refuses it
    special += [layer for layer in layers.values() if "n_groups" in vars(layer)]  # these are block-diagonal
    excluded = with_submodules(module for module in special if module is not None)
    return {name: layer for name, layer in layers.items() if layer not in excluded and not _is_weight_read(model, name)}


def readers_of_weights(model: nn.Module, *, besides: Collection[nn.Module]) -> list[nn.Module]:
    """Return the blocks that use a linear layer's weight without calling the layer, other than within `besides`."""
    excluded = with_submodules(besides)
    read = {layer for name, layer in linears(model).items() if layer not in excluded and _is_weight_read(model, name)}
    blocks = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    return [block for block in blocks if not read.isdisjoint(block.modules())]


def reads_its_head(model: nn.Module) -> bool:
    """Return whether the model's code reads its head's weight. Mamba rounds its last hidden states to that dtype."""
    model_class: type = model.__class__
    return "lm_head.weight" in _stock_source(model_class)


def _is_weight_read(model: nn.Module, name: str) -> bool:
    """Return whether code around the named layer uses its weight as a tensor, and so would bypass an adapter on it.

    We search the source code, because no single pass shows every case. Mamba reads weights for its GPU kernels, Gemma
    3n only while it trains, and RWKV only while it does not.
    """
    *path, layer_name = name.removesuffix(".base_layer").split(".")
    ancestors: list[type] = [model.get_submodule(".".join(path[:depth])).__class__ for depth in range(len(path) + 1)]
    if ("self", layer_name) in _weights_read_by(ancestors[-1]):
        return True
    return bool(path) and any((path[-1], layer_name) in _weights_read_by(ancestor) for ancestor in ancestors)


@lru_cache(maxsize=256)
def _weights_read_by(module_class: type) -> frozenset[tuple[str, str]]:
    """Return each (a, b) for which a transformers class uses `a.b.weight` for more than its shape, dtype or device."""
    return frozenset(_WEIGHT_READ.findall(_stock_source(module_class)))


def _stock_source(module_class: type) -> str:
    """Return the source code of a class's methods that come from a transformers model, without its initialisers."""
    sources = []
    for name, function in inspect.getmembers(module_class, inspect.isfunction):
        if "init" in name:
            continue
        method = inspect.unwrap(function)
        if method.__module__.startswith("transformers.models."):
            sources.append(inspect.getsource(method))
    return "".join(sources)


# Attention layers


class LayerSettings(NamedTuple):
    """How one attention layer attends.

    Attributes:
        scale: The factor of the scores.
        window: If set, a token sees only itself and the `window - 1` tokens before it.
        soft_cap: If set, each score becomes soft_cap * tanh(score / soft_cap).
        chunked: Whether windows start at each multiple of their size, and do not slide.
        sinks: (heads,) in fp32. For each head, this is the score of one more key, whose value is 0.
    """

    scale: float
    window: int | None
    soft_cap: float | None
    chunked: bool = False
    sinks: Tensor | None = None

    def hides(self, behind: Tensor, positions: Tensor) -> Tensor:
        """Return True where a query at `positions` cannot see the key that lies `behind` tokens before it."""
        is_ahead = behind < 0
        if not self.window:
            return is_ahead
        if self.chunked:
            return is_ahead | (behind > positions % self.window)
        return is_ahead | (behind > self.window - 1)


def indexers(model: nn.Module) -> list[nn.Module]:
    """Return the module that chooses the keys, for each layer of sparse attention. Its choice has no gradient."""
    if not isinstance(model, PreTrainedModel):
        return []
    return [module for name, module in model.named_modules() if name.endswith(".indexer")]


# Recurrent layers


def is_recurrent_layer(module: nn.Module) -> bool:
    """Return whether a module is a recurrent layer.

    Those that use transformers' cache all begin with a causal convolution. RWKV's layers shift their input instead.
    """
    module_class: type = module.__class__
    if "layer_idx" in vars(module):
        return _count_convolutions(module) > 0 and _cache_argument(module_class) is not None
    return "layer_id" in vars(module) and hasattr(module, "time_shift")


def contains_recurrent_layers(model: nn.Module) -> bool:
    """Return whether a model has any recurrent layer."""
    return any(map(is_recurrent_layer, model.modules()))


@lru_cache(maxsize=64)
def redirected_class(stock_class: Any) -> type[nn.Module]:
    """Return a subclass of a recurrent layer whose `forward` calls the function in its attribute `lit_rlhf_redirect`.

    That function gets the stock layer, as a `RecurrentForward`, and the hidden states.
    """
    cache_argument = _cache_argument(stock_class)

    @torch.compiler.disable  # the sequences differ from row to row
    def forward(self: Any, hidden_states: Tensor, *_: object, **__: object) -> Any:
        stock_forward = partial(stock_class.forward, self)
        if cache_argument is None:  # RWKV's layers return their state as well, which nothing reads here
            return self.lit_rlhf_redirect(partial(_run_rwkv_layer, self, stock_forward), hidden_states), None
        return self.lit_rlhf_redirect(partial(_run_cached_layer, self, stock_forward, cache_argument), hidden_states)

    return type(stock_class.__name__, (stock_class,), {"forward": forward, "__module__": stock_class.__module__})


@lru_cache(maxsize=256)
def _cache_argument(module_class: type[nn.Module]) -> str | None:
    """Return the name of the argument by which a layer's `forward` takes a cache, if it takes one."""
    parameters = inspect.signature(module_class.forward).parameters
    return next((name for name in _CACHE_ARGUMENTS if name in parameters), None)


def _count_convolutions(module: nn.Module) -> int:
    return sum(isinstance(child, nn.Conv1d) for child in module.children())


def _is_mamba(module: nn.Module) -> bool:
    return hasattr(module, "A_log") and hasattr(module, "D")


def _run_cached_layer(
    module: Any, stock_forward: Callable, cache_argument: str, hidden: Tensor, state: State | None
) -> Tensor:
    """Run a recurrent layer that keeps its state in transformers' cache."""
    if state is None:
        return stock_forward(hidden)
    if state and hidden.shape[1] > 1 and _is_mamba(module) and module.A_log.ndim > 1:
        # Given several tokens, Mamba 1 silently starts from an empty state. So it gets one token at a time.
        outputs = [
            _run_cached_layer(module, stock_forward, cache_argument, token, state) for token in hidden.split(1, 1)
        ]
        return torch.cat(outputs, 1)
    cache = cache_holding(state, module.layer_idx, _count_convolutions(module))
    output = stock_forward(hidden, **{cache_argument: cache})
    state.update(states_in(cache))
    return output


def _run_rwkv_layer(module: Any, stock_forward: Callable, hidden: Tensor, state: State | None) -> Tensor:
    """Run one of RWKV's layers. Its state is the last input and, in its attention layers, three running sums."""
    if state is None:
        return stock_forward(hidden)[0]
    if not state:
        state["last"] = torch.zeros_like(hidden[:, 0])
        if hasattr(module, "time_decay"):
            for name, value in _RWKV_INITIAL_STATE.items():
                state[name] = hidden.new_full((len(hidden), len(module.time_decay)), value, dtype=torch.float32)
    last, *sums = state.values()
    last_input = _RWKVLayerState(read=last, written=last)
    if hidden.shape[1] == 1:
        # RWKV's step of one token forgets the axis of time, and would then mix up the rows of a batch.
        last_input = _RWKVLayerState(read=last[:, None], written=last)
    running_sums = [_RWKVLayerState(read=tensor, written=tensor) for tensor in sums]
    return stock_forward(hidden, state=[last_input, last_input, *running_sums])[0]


class _RWKVLayerState(NamedTuple):
    """Stands in for one of RWKV's state tensors, which it indexes by layer. Any index gives this layer's part."""

    read: Tensor
    written: Tensor

    def __getitem__(self, _: object) -> Any:
        return self.read

    def __setitem__(self, _: object, value: Tensor) -> None:
        self.written.copy_(value)

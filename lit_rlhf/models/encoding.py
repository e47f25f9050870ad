"""From images to what the text model is given for them.

Each family merges, places and masks its images in its own way. So the stock wrapper runs up to its text model, and what
it hands over there is kept.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lit_rlhf._patches.torch import subclass, view
from lit_rlhf.core.errors import require
from lit_rlhf.core.images import LazyImage
from lit_rlhf.distributed.sharding import gathered_dtype, replicate
from lit_rlhf.kernels import ops
from lit_rlhf.models.layers import like_activations, with_faster_matmul
from lit_rlhf.models.parts import text_model, tower_holder, tower_parameters, towers
from lit_rlhf.models.processor import Processor

DEEP_FEATURES, DEEP_MASK = "deepstack_visual_embeds", "visual_pos_masks"  # Qwen3-VL adds these in its first layers
SPLICE = "lit_rlhf_splice"  # on the view of a text model
_LAYER_TYPES = {"full_attention": False, "sliding_attention": True}  # whether it has a window


class Encoded(NamedTuple):
    """An image whose span has L tokens, of which n take its features."""

    slots: Tensor  # (n,) in the span
    features: Tensor  # (1 + layers that add some, n, H); the first replace the embeddings
    positions: Tensor | None  # (axes, L + 1) from 0, with the next token's; None if they count up as text's do
    token_types: tuple[str, ...]  # the model's inputs that are 1 at the slots
    both_ways: frozenset[bool]  # the layers in which neighbouring slots all see each other, by whether they slide

    @property
    def shift(self) -> int:
        """What it adds to the position of every later token."""
        return 0 if self.positions is None else int(self.positions[-1, -1]) + 1 - self.positions.shape[1]


Encode = Callable[[Sequence[LazyImage]], Mapping[LazyImage, Encoded]]


class Encoder:
    """Encodes each image once, by itself, with a whole copy of the towers. Only making one is a collective.

    Features stay on the host, for as long as the `LazyImage` that first asked for them lives.
    """

    def __init__(self, model: Any, processor: Processor) -> None:
        dtype, kept = gathered_dtype(model) or like_activations(model).dtype, tower_parameters(model)
        others = set(model.parameters()) - set(kept)
        self.model = replicate(model, lambda x: x.to(dtype) if x.is_floating_point() else x, besides=others)
        self.processor = processor
        self._known: dict[bool, WeakKeyDictionary[LazyImage, Encoded]] = {}  # by whether autocast is on

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}}

    def __call__(self, images: Sequence[LazyImage]) -> dict[LazyImage, Encoded]:
        is_mixed = torch.is_autocast_enabled(tower_parameters(self.model)[0].device.type)
        known = self._known.setdefault(is_mixed, WeakKeyDictionary())
        return {image: known.get(image) or known.setdefault(image, self._encode(image)) for image in images}

    def _encode(self, image: LazyImage) -> Encoded:
        with torch.inference_mode(False), torch.no_grad():  # the sampler's features also enter the update
            encoded = encode(self.model, self.processor, [image])[image]
            return encoded._replace(features=encoded.features.cpu())

    def equals(self, other: "Encoder") -> bool:
        ours, theirs = tower_parameters(self.model), tower_parameters(other.model)
        return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def encode(model: nn.Module, processor: Processor, images: Sequence[LazyImage]) -> dict[LazyImage, Encoded]:
    """In one pass through the towers, so that sharded ranks stay in step. Without images, it encodes a stand-in."""
    images = images or [processor.probe_image]
    inputs = processor.inputs(images)
    handed, ids = handed_over(_with_faster_matmuls(model), inputs), inputs["input_ids"][0]
    is_slot, places = ids == processor.slot_id, processor.place(ids.tolist(), images)
    embeddings = handed["inputs_embeds"][0, is_slot.to(handed["inputs_embeds"].device)]
    features = torch.stack([embeddings, *(each.to(embeddings.dtype) for each in handed.get(DEEP_FEATURES) or ())])
    per_token = (name for name, value in inputs.items() if value.shape == inputs["input_ids"].shape)
    types = tuple(name for name in per_token if name not in ("input_ids", "attention_mask"))
    axes = handed.get("position_ids")
    axes = axes[:, 0].cpu() if axes is not None and axes.ndim == 3 else None
    found = {}
    for placed in places:
        slots, first = is_slot[placed.start : placed.stop].nonzero()[:, 0], int(is_slot[: placed.start].sum())
        positions = (
            None if axes is None else axes[:, placed.start : placed.stop + 1] - axes[:, placed.start - 1, None] - 1
        )
        both_ways = _sees_ahead(handed.get("attention_mask"), placed.start)
        found[placed.image] = Encoded(slots, features[:, first : first + len(slots)], positions, types, both_ways)
    return found


def _sees_ahead(mask: object, token: int) -> frozenset[bool]:
    """Gemma's wrapper builds the masks. Other models leave that to the text model, which is causal."""
    masks: Mapping[str, Any] = mask if isinstance(mask, Mapping) else dict.fromkeys(_LAYER_TYPES, mask)
    built = {name: each for name, each in masks.items() if each is not None and len(each.shape) == 4}
    require(all(isinstance(each, Tensor) for each in built.values()), "Images need the attention `sdpa` or `eager`.")
    ahead = {name: each[0, 0, token, token + 1] for name, each in built.items()}
    return frozenset(_LAYER_TYPES[name] for name, each in ahead.items() if each == (each.dtype == torch.bool))


def _with_faster_matmuls(model: nn.Module) -> nn.Module:
    if not (ops.prefers_onednn() and next(model.parameters()).is_cpu):
        return model
    layers = {layer for tower in towers(model).values() for layer in tower.modules()}
    faster = {layer: {"__class__": kind} for layer in layers if (kind := with_faster_matmul(layer))}
    return view(model, faster.get)


class _Reached(Exception):
    def __init__(self, inputs: dict[str, Any]) -> None:
        self.inputs = inputs


def handed_over(model: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
    """The keywords that the wrapper gives its text model. Text is embedded as zeros, so it reads no text weight."""
    text, like = text_model(model), like_activations(model)
    tables = (layer for layer in text.modules() if isinstance(layer, nn.Embedding))
    changes: dict[nn.Module, dict[str, object]] = {
        table: {"__class__": subclass(table, __call__=_zeros), "zero": like.new_zeros(())} for table in tables
    }
    changes[text] = {"__class__": subclass(text, __call__=_stop)}
    given = {name: x.to(like.device, like.dtype if x.is_floating_point() else None) for name, x in inputs.items()}
    try:  # past the wrapper's hooks, which would not see it return
        tower_holder(view(model, changes.get)).forward(**given, use_cache=False)
    except _Reached as reached:
        return reached.inputs
    raise NotImplementedError("its wrapper does not call its text model")


def _stop(text: nn.Module, **inputs: object) -> None:
    splice = vars(text).get(SPLICE)
    raise _Reached(splice.added_to(text, inputs) if splice else inputs)


def _zeros(table: nn.Embedding, ids: Tensor) -> Tensor:
    return vars(table)["zero"].new_zeros(*ids.shape, table.embedding_dim)

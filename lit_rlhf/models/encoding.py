"""Encodes images into what a multimodal model's text model is given for them.

Each family merges, places and masks its images in its own way. So we run the stock multimodal model up to the call of
its text model, stop it there, and keep the arguments of that call. `splicing.py` puts them into later passes.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from lit_rlhf._patches.torch import subclass, view
from lit_rlhf.core.errors import require
from lit_rlhf.core.images import LazyImage, PlacedImage
from lit_rlhf.distributed.strategy import gathered_dtype, replicate
from lit_rlhf.models.layers import like_activations, with_onednn
from lit_rlhf.models.parts import text_model, tower_holder, tower_parameters, towers
from lit_rlhf.models.processor import Processor

# The keywords with which Qwen3-VL's text model takes further image features, to add in its first layers.
DEEP_FEATURES = "deepstack_visual_embeds"
DEEP_MASK = "visual_pos_masks"

SPLICE = "lit_rlhf_splice"  # the attribute in which the view of a text model keeps its `Splice`
_HAS_WINDOW = {"full_attention": False, "sliding_attention": True}  # by the type of layer


class EncodedImage(NamedTuple):
    """An image that spans L tokens. The n tokens that take its features are its slots.

    Attributes:
        slots: (n,) their indices within the span.
        features: (1 + layers that add features, n, H). The first entry replaces the slots' embeddings.
        positions: (axes, L + 1) the positions of the span's tokens and of the next token, counted from 0. None if they
            count up as those of text do.
        token_types: The names of the model's inputs that are 1 at the slots.
        bidirectional_in: The layers in which neighbouring slots all see each other. It holds True if they do in layers
            with a sliding window, and False if they do in layers without one.
    """

    slots: Tensor
    features: Tensor
    positions: Tensor | None
    token_types: tuple[str, ...]
    bidirectional_in: frozenset[bool]

    @property
    def shift(self) -> int:
        """What this image adds to the position of every later token."""
        if self.positions is None:
            return 0
        return int(self.positions[-1, -1]) + 1 - self.positions.shape[1]


Encode = Callable[[Sequence[LazyImage]], Mapping[LazyImage, EncodedImage]]


class Encoder:
    """Encodes each image once, by itself, with an unsharded copy of a model's frozen towers.

    Making an encoder is a collective, but calling it is not. An image's features stay on the host for as long as the
    `LazyImage` that first asked for them lives.
    """

    def __init__(self, model: Any, processor: Processor) -> None:
        dtype = gathered_dtype(model) or like_activations(model).dtype

        def cast(weight: Tensor) -> Tensor:
            return weight.to(dtype) if weight.is_floating_point() else weight

        outside_towers = set(model.parameters()) - set(tower_parameters(model))
        self.model = replicate(model, cast, besides=outside_towers)
        self.processor = processor
        self._known: dict[bool, WeakKeyDictionary[LazyImage, EncodedImage]] = {}  # by whether autocast is on

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}}

    def __call__(self, images: Sequence[LazyImage]) -> dict[LazyImage, EncodedImage]:
        uses_autocast = torch.is_autocast_enabled(tower_parameters(self.model)[0].device.type)
        cache = self._known.setdefault(uses_autocast, WeakKeyDictionary())
        result = {}
        for image in images:
            encoded = cache.get(image)
            if encoded is None:
                encoded = cache.setdefault(image, self._encode(image))
            result[image] = encoded
        return result

    def _encode(self, image: LazyImage) -> EncodedImage:
        # Features that were computed for sampling also enter the update, which cannot use inference tensors.
        with torch.inference_mode(False), torch.no_grad():
            encoded = encode(self.model, self.processor, [image])[image]
            return encoded._replace(features=encoded.features.cpu())

    def has_same_weights(self, other: "Encoder") -> bool:
        ours = tower_parameters(self.model)
        theirs = tower_parameters(other.model)
        return len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))


def encode(model: nn.Module, processor: Processor, images: Sequence[LazyImage]) -> dict[LazyImage, EncodedImage]:
    """Encode all the images in one pass through the towers, so that sharded ranks stay in step.

    For the same reason, a rank without images encodes the processor's probe image.
    """
    images = images or [processor.probe_image]
    inputs = processor.inputs(images)
    text_inputs = text_model_inputs(with_onednn(model, towers(model).values()), inputs)
    ids = inputs["input_ids"][0]
    is_slot = ids == processor.slot_id
    features = _features_at_slots(text_inputs, is_slot)
    token_types = _token_type_names(inputs)

    encoded = {}
    for placed in processor.place(ids.tolist(), images):
        slots = is_slot[placed.start : placed.stop].nonzero()[:, 0]
        earlier_slots = int(is_slot[: placed.start].sum())
        encoded[placed.image] = EncodedImage(
            slots=slots,
            features=features[:, earlier_slots : earlier_slots + len(slots)],
            positions=_relative_positions(text_inputs.get("position_ids"), placed),
            token_types=token_types,
            bidirectional_in=_bidirectional_layers(text_inputs.get("attention_mask"), placed.start),
        )
    return encoded


def _features_at_slots(text_inputs: Mapping[str, Any], is_slot: Tensor) -> Tensor:
    """Return `EncodedImage.features` for all images of a text together."""
    all_embeddings = text_inputs["inputs_embeds"]
    embeddings = all_embeddings[0, is_slot.to(all_embeddings.device)]
    deep_features = [features.to(embeddings.dtype) for features in text_inputs.get(DEEP_FEATURES) or ()]
    return torch.stack([embeddings, *deep_features])


def _token_type_names(inputs: Mapping[str, Tensor]) -> tuple[str, ...]:
    """Return the names of the processor's outputs that have one value per token, other than the ids and the mask."""
    per_token = [name for name, value in inputs.items() if value.shape == inputs["input_ids"].shape]
    return tuple(name for name in per_token if name not in ("input_ids", "attention_mask"))


def _relative_positions(position_ids: Tensor | None, placed: PlacedImage) -> Tensor | None:
    """Return `EncodedImage.positions`, for a model whose `position_ids` have the shape (axes, batch, tokens)."""
    if position_ids is None or position_ids.ndim != 3:
        return None
    positions = position_ids[:, 0].cpu()
    before_image = positions[:, placed.start - 1, None]
    return positions[:, placed.start : placed.stop + 1] - before_image - 1


def _bidirectional_layers(mask: object, first_slot: int) -> frozenset[bool]:
    """Return `EncodedImage.bidirectional_in`, by looking up whether an image's first slot may see the next token.

    Gemma's multimodal model builds the masks. Other models leave that to their text model, which is causal.
    """
    masks: Mapping[str, Any] = mask if isinstance(mask, Mapping) else dict.fromkeys(_HAS_WINDOW, mask)
    layers = set()
    for layer_type, layer_mask in masks.items():
        if layer_mask is None or len(layer_mask.shape) != 4:
            continue
        require(isinstance(layer_mask, Tensor), "Images need the attention `sdpa` or `eager`.")
        # A boolean mask is True where a key is visible, and an additive mask is 0 there.
        visible = True if layer_mask.dtype == torch.bool else 0
        if layer_mask[0, 0, first_slot, first_slot + 1] == visible:
            layers.add(_HAS_WINDOW[layer_type])
    return frozenset(layers)


class _TextModelReached(Exception):
    """Ends a multimodal model's forward pass at the call of its text model, and carries that call's keywords."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        self.inputs = inputs


def text_model_inputs(model: nn.Module, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
    """Return the keywords with which a multimodal model calls its text model.

    Text tokens are embedded as zeros, so this reads no weight of the text model.
    """
    text = text_model(model)
    like = like_activations(model)
    changes: dict[nn.Module, dict[str, object]] = {text: {"__class__": subclass(text, __call__=_stop_at_text_model)}}
    for layer in text.modules():
        if isinstance(layer, nn.Embedding):
            changes[layer] = {"__class__": subclass(layer, __call__=_embed_as_zeros), "zero": like.new_zeros(())}

    on_device = {}
    for name, tensor in inputs.items():
        dtype = like.dtype if tensor.is_floating_point() else None
        on_device[name] = tensor.to(like.device, dtype)
    try:
        # Calling `forward` itself skips the model's hooks, which would never see it return.
        tower_holder(view(model, changes.get)).forward(**on_device, use_cache=False)
    except _TextModelReached as reached:
        return reached.inputs
    raise NotImplementedError("the multimodal model does not call its text model")


def _stop_at_text_model(text: nn.Module, **inputs: object) -> None:
    splice = vars(text).get(SPLICE)
    if splice is not None:
        inputs = splice.added_to(text, inputs)
    raise _TextModelReached(inputs)


def _embed_as_zeros(table: nn.Embedding, ids: Tensor) -> Tensor:
    return vars(table)["zero"].new_zeros(*ids.shape, table.embedding_dim)

"""The start-up checks: a few tokens go through each fast path, and through the model's standard forward pass.

A fast path is used only if the two agree on every rank. Each check returns the reason why it failed, or None if it
passed. A reason is a clause without a full stop, because it ends up inside a log line or an error.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import product
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor, nn
from transformers import PreTrainedModel

from lit_rlhf._patches.torch import Module
from lit_rlhf._patches.transformers import takes_attention_function, use_training_kernels
from lit_rlhf.core.errors import is_out_of_memory, require
from lit_rlhf.core.images import Placed
from lit_rlhf.core.text import encode
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.strategy import is_sharded
from lit_rlhf.experience import Experience
from lit_rlhf.models import varlen
from lit_rlhf.models.attention import fuse_layers_on, is_checkpointing
from lit_rlhf.models.encoding import Encoder, text_model_inputs
from lit_rlhf.models.experts import with_fixed_routing
from lit_rlhf.models.fused_check import fused_layer_mismatch
from lit_rlhf.models.fused_layers import fused_forward
from lit_rlhf.models.layers import Linear16Bit, working_dtypes
from lit_rlhf.models.network import Network
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.parts import LayerSettings, contains_recurrent_layers, routers, tower_parameters
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.processor import Processor, takes_images
from lit_rlhf.models.splicing import Splice, Stretch

log = logging.getLogger("lit_rlhf")

# The largest error that is allowed, as a fraction of the standard deviation of the numbers that are compared.
_TOLERANCES = {torch.bfloat16: 0.25, torch.float16: 0.05}
_FP32_TOLERANCE = 5e-3
# This one is a fraction of the largest number. bf16 rounds each number by up to 0.004 of its size.
_VARLEN_TOLERANCE = 0.03

# The entries of a config's `layer_types` that the fast path knows. Others, such as sparse attention, may agree on the
# few tokens of a check and differ on longer sequences.
_ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_RECURRENT_LAYER_TYPES = {"linear_attention", "conv", "mamba", "hybrid", "mlp", "moe"}

# The text around the image of a check. Its length differs from that of the text with which images are encoded.
_TEXT_AROUND_IMAGE = "a b\n"


@torch.no_grad()
def verify_fast_path(network: Network, name: str, batch: Experience, ranks: Ranks, *, try_fast: bool) -> None:
    """Set `network.fast`, and refuse a model that is not causal. Call this in the run's precision."""
    device = batch.ids.device
    network.fast = False
    may_fuse = batch.ids.is_cuda and isinstance(network.model, PreTrainedModel)
    if may_fuse:
        fuse_layers_on(None, network.model)
    use_training_kernels(network.model)  # the model may have moved to another device since it was loaded
    network.train()
    with torch.autocast(device.type, enabled=False):
        without_autocast = _probe_without_noise(network, name, batch, ranks)
        if network.must_be_causal:
            _require_causal(network, name, batch, without_autocast, ranks)
    if not try_fast:
        return

    def compare_paths(candidate: Network) -> str | None:
        packing = Packing(batch, device)
        if candidate is network and not torch.is_autocast_enabled(device.type):
            expected = without_autocast
        else:
            expected = candidate.probe(batch)
        actual = candidate.probe(batch, packing)
        return mismatch(actual, expected, candidate) or _window_mismatch(candidate, packing.windows)

    def check(candidate: Network) -> str | None:
        return fast_path_obstacle(candidate) or in_each_precision(partial(compare_paths, candidate), device)

    reason = check_despite_router_ties(check, network, ranks)
    network.fast = reason is None
    network.why_fallback = reason
    if reason:
        rank_zero_info(f"The {name} uses the fallback, which is slower: {reason}.")
    elif may_fuse and any(fused_forward(module) for module in network.model.modules()):
        _verify_fused_layers(network, name, check, device, ranks)


def _verify_fused_layers(
    network: Network, name: str, check: Callable[[Network], str | None], device: torch.device, ranks: Ranks
) -> None:
    """Allow fused layers if a small layer's gradients are right, and the network still passes its `check` with them."""
    reason = check_on_all_ranks(partial(fused_layer_mismatch, network.model, device), ranks)
    if reason is None:
        fuse_layers_on(device, network.model)
        reason = check_despite_router_ties(check, network, ranks)
    if reason:
        fuse_layers_on(None, network.model)
        rank_zero_info(f"The {name} runs without fused layers, which is slower: {reason}.")


def _probe_without_noise(network: Network, name: str, batch: Experience, ranks: Ranks) -> Tensor:
    """Return the standard forward pass's results. If two passes differ, keep the network in eval mode from now on."""
    first = network.probe(batch)
    is_noisy = not torch.allclose(first, network.probe(batch), rtol=0, atol=1e-6, equal_nan=True)
    if not ranks.max(is_noisy)[0]:
        return first
    network.needs_eval_mode = True
    network.train()
    in_eval_mode = network.probe(batch)
    rank_zero_info(f"The {name} has noise that is not a dropout module, so it stays in eval mode.")
    if is_checkpointing(network.model):
        rank_zero_warn(
            f"`gradient_checkpointing` does nothing in eval mode: set the {name}'s dropout to 0 in its config."
        )
    return in_eval_mode


def _require_causal(network: Network, name: str, batch: Experience, expected: Tensor, ranks: Ranks) -> None:
    """Refuse a model whose result for a completion's first token changes when the later tokens are cut off."""
    require(
        expected.isfinite().all(), f"The {name} gives NaN or infinity on ordinary tokens; check its weights and dtype."
    )
    rows = torch.arange(len(batch), device=batch.ids.device)
    starts = batch.lengths.cumsum(0) - batch.lengths
    first_tokens = batch.select(rows, starts).replace(lengths=torch.ones_like(batch.lengths))

    def check(candidate: Network) -> str | None:
        uncut = expected if candidate is network else candidate.probe(batch)
        cut = uncut.index_copy(0, starts, candidate.probe(first_tokens))
        return mismatch(cut, uncut, candidate)

    reason = check_despite_router_ties(check, network, ranks) if routers(network.model) else check(network)
    require(not reason, f"`{name}` must be a causal model, but this one sees later tokens.")


def fast_path_obstacle(network: Network) -> str | None:
    """Return why the model's structure rules the fast path out, if it does. This needs no weights."""
    model = network.model
    if not isinstance(model, PreTrainedModel):
        reason = "it is not a transformers model"
        if any(isinstance(module, PreTrainedModel) for module in model.modules()):
            reason += ", but wraps one; to compile a model and keep the fast path, call its own `compile()`"
        return reason
    if not (takes_attention_function(model) or contains_recurrent_layers(model)):
        return f"{type(model).__name__} does not take another attention function"

    unknown_types = set(_layer_types(model)) - _ATTENTION_LAYER_TYPES
    if contains_recurrent_layers(model):
        unknown_types -= _RECURRENT_LAYER_TYPES
    if unknown_types:
        return f"we cannot keep sequences apart in its layers of type {', '.join(sorted(unknown_types))}"
    if isinstance(network, Policy) and type(model.get_output_embeddings()) not in (nn.Linear, Linear16Bit):
        return "its output head is not a plain linear layer"
    return None


def _layer_types(model: PreTrainedModel) -> list[str]:
    return list(getattr(model.config.get_text_config(), "layer_types", None) or ())


def _window_mismatch(network: Network, windows: list[int | None]) -> str | None:
    """Check that the attention layers were given the `windows` that the config declares.

    A few tokens cannot show a long window, so comparing the results would not find one that is missing.
    """
    config = network.model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    chunk_size = getattr(config, "attention_chunk_size", None)
    if not (window or chunk_size):
        return None
    attending_types = {*_ATTENTION_LAYER_TYPES, "hybrid"}
    sizes = {"sliding_attention": window, "chunked_attention": chunk_size}
    declared = [sizes.get(layer_type) for layer_type in _layer_types(network.model) if layer_type in attending_types]
    if not declared:
        declared = [window] * len(windows)
    if windows != declared:
        return "it applies its sliding window only through the attention mask"
    return None


def probe_batch(vocabulary: list[int], with_image: tuple[list[int], Placed] | None = None) -> Experience:
    """Return the batch for the checks: two groups of completions with uneven lengths.

    Args:
        vocabulary: Tokens that the model is known to take.
        with_image: A prompt with an image from `probe_prompt`, for the second group.
    """
    tokens = (vocabulary[(7 * index * index + 3 * index) // 2 % len(vocabulary)] for index in range(64))

    def take(count: int) -> list[int]:
        return [next(tokens) for _ in range(count)]

    first_prompt = take(4)
    second_prompt = take(2)
    images: Placed = ()
    if with_image:
        second_prompt, images = with_image
    completions = [[take(3), take(5), take(1), take(4)], [take(4), take(2)]]
    return Experience.from_ids([first_prompt, second_prompt], completions, [()] * 4 + [images] * 2)


def mismatch(found: Tensor, expected: Tensor, model: nn.Module, *, spread: float | None = None) -> str | None:
    """Check that two results agree, within the tolerance of the coarsest dtype in which `model` computes.

    The tolerance is a fraction of `spread`, which by default is the standard deviation of `expected`.
    """
    tolerance = max(_TOLERANCES.get(dtype, _FP32_TOLERANCE) for dtype in working_dtypes(model))
    error = float((found - expected).abs().max())
    if error <= tolerance * (spread or float(expected.std())) + 1e-5:
        return None
    return f"the fast path differs from the standard forward pass by {error:.2g}"


def in_each_precision(attempt: Callable[[], str | None], device: torch.device) -> str | None:
    """Run a check without autocast, where small errors show, and then with autocast if the run uses it."""
    with torch.autocast(device.type, enabled=False):
        reason = attempt()
    if not torch.is_autocast_enabled(device.type):
        return reason
    mixed_reason = attempt()  # this runs even after a failure, because the check may be a collective
    if mixed_reason and not reason:
        return f"in mixed precision, {mixed_reason}"
    return reason


def check_on_all_ranks(attempt: Callable[[], str | None], ranks: Ranks) -> str | None:
    """Run a check, and return the same result on every rank. An exception counts as a failure."""
    try:
        own_reason = attempt()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        log.debug("A start-up check raised an exception.", exc_info=True)
        lines = str(error).splitlines() or [""]
        own_reason = f"{type(error).__name__}: {lines[0][:200]}"
    return next((reason for reason in ranks.gather(own_reason) if reason), None)


def check_despite_router_ties(attempt: Callable[[Module], str | None], root: Module, ranks: Ranks) -> str | None:
    """Run a check of a model or network on all ranks, and repeat it with fixed routing if a mixture of experts fails.

    Where two experts nearly tie, rounding alone may send a token to either. Fixed routing hides no real error, because
    no fast path changes a router.
    """
    reason = check_on_all_ranks(partial(attempt, root), ranks)
    model = root.model if isinstance(root, Network) else root
    if reason and routers(model):
        return check_on_all_ranks(partial(attempt, with_fixed_routing(root, model)), ranks)
    return reason


def verify_varlen_attention(device: torch.device, ranks: Ranks) -> None:
    """Allow variable-length attention on this device, if its results and gradients are those of the padded calls."""
    packing = Packing(probe_batch([0]), device)
    # In the sampler, a few tokens of a reply follow a context that spans several of the kernel's tiles.
    replies = Packing(Experience.from_ids([[0] * 300], [[[0] * 2, [0] * 3, [0] * 20]]), device)
    varlen.VERIFIED_DEVICES.discard(packing.ids.device)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        reason = check_on_all_ranks(lambda: _varlen_mismatch(packing) or _varlen_mismatch(replies), ranks)
    if reason:
        rank_zero_info(f"16-bit passes run without variable-length attention, which is slower: {reason}.")
    else:
        varlen.VERIFIED_DEVICES.add(packing.ids.device)


def _varlen_mismatch(packing: Packing) -> str | None:
    """Compare variable-length attention in 16 bits with the padded calls in fp32, with and without a window."""
    shape = (1, 4, packing.ids.shape[1], 64)  # (batch, heads, tokens, features)
    for dtype, window in product(varlen.DTYPES, (None, 3)):
        inputs = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0)).to(packing.ids.device, dtype)
        by_varlen = output_and_gradients(packing.by_varlen.attend, inputs, window)
        by_blocks = output_and_gradients(packing.by_blocks.attend, inputs.float(), window)
        for actual, expected in zip(by_varlen, by_blocks, strict=True):
            error = float((actual - expected).abs().max() / expected.abs().max())
            if not error <= _VARLEN_TOLERANCE:  # NaN fails too
                return f"it differs from the padded calls by {error:.0%}"
    return None


def output_and_gradients(attend: Callable[..., Tensor], inputs: Tensor, window: int | None) -> list[Tensor]:
    """Run attention forward and backward. `inputs` stacks a query, a key, a value and the output's gradient."""
    query, key, value, d_output = inputs
    key = key[:, :2]  # fewer heads than the query has, as in grouped-query attention
    value = value[:, :2]
    leaves = [tensor.clone().requires_grad_() for tensor in (query, key, value)]
    output = attend(*leaves, LayerSettings(scale=0.2, window=window, soft_cap=None))
    return [output.detach(), *torch.autograd.grad(output, leaves, d_output.transpose(1, 2))]


def verify_image_encoders(networks: Mapping[str, Network], processor: Processor, ranks: Ranks) -> str:
    """Give each network with a frozen vision tower its `encoder`. Return why images cannot be used, or "" if they can.

    A network whose tower equals the policy's shares the policy's encoder.
    """
    policy = networks["policy"]
    policy.encoder = None
    for name, network in networks.items():
        if not takes_images(network.model):
            return f"The {name} takes no images: use a vision-language model of the policy's family."
        encoder = Encoder(network.model, processor)
        if policy.encoder and policy.encoder.has_same_weights(encoder):
            network.encoder = policy.encoder
            _share_tower(network, policy)
            continue
        reason = check_on_all_ranks(partial(_image_mismatch, encoder), ranks)
        if reason:
            return f"The {name} cannot be given images: {reason.rstrip('.')}."
        if not network.trains_tower_with:
            network.encoder = encoder
    return ""


def _share_tower(network: Network, policy: Network) -> None:
    """Free the network's copy of the tower, which nothing reads, by pointing its weights at the policy's."""
    if is_sharded(network):
        return
    for weight, policy_weight in zip(tower_parameters(network.model), tower_parameters(policy.model), strict=True):
        if weight.dtype == policy_weight.dtype:
            weight.data = policy_weight.data


def probe_prompt(processor: Processor) -> tuple[list[int], Placed]:
    """Return the ids of a short prompt with one image, and where the image stands in them."""
    image = processor.probe_image
    ids = encode(processor.tokenizer, _TEXT_AROUND_IMAGE + processor.expansion(image).text + _TEXT_AROUND_IMAGE)
    return ids, processor.place(ids, [image])


def _image_mismatch(encoder: Encoder) -> str | None:
    """Check that the text model gets the same inputs from a `Splice` as from the multimodal model given the pixels.

    This compares embeddings, positions, masks and any other tensor. It reads no weight of the text model.
    """
    ids, images = probe_prompt(encoder.processor)
    with_pixels = encoder.processor.inputs([images[0].image], _TEXT_AROUND_IMAGE)
    input_ids = with_pixels["input_ids"]
    if input_ids[0].tolist() != ids:
        return "its processor writes other tokens for an image within a text than for the image alone"

    device = next(encoder.model.parameters()).device
    splice = Splice([Stretch(range(len(ids)), 0, images)], input_ids.shape, encoder, device)
    without_pixels = {"input_ids": input_ids, "attention_mask": with_pixels["attention_mask"], **splice.keywords()}
    spliced = dict(_named_tensors(text_model_inputs(splice.into(encoder.model), without_pixels)))
    for name, expected in _named_tensors(text_model_inputs(encoder.model, with_pixels)):
        if name not in spliced or not _is_same_input(spliced[name], expected, encoder.model):
            return f"its text model takes images through `{name}`, in a way that we do not support"
    return None


def _is_same_input(actual: Tensor, expected: Tensor, model: nn.Module) -> bool:
    """Return whether two inputs agree. Features may differ by rounding, but ids and masks must be equal."""
    if actual.shape != expected.shape:
        return False
    if torch.equal(actual, expected):
        return True
    holds_features = expected.is_floating_point() and expected.ndim < 4
    return holds_features and mismatch(actual.float(), expected.float(), model) is None


def _named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield each tensor within nested mappings, lists and tuples, with its dotted path."""
    if isinstance(value, Tensor):
        yield name, value
        return
    if isinstance(value, list | tuple):
        value = dict(enumerate(value))
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _named_tensors(item, f"{name}.{key}" if name else str(key))

"""The start-up checks: a few tokens go through each fast path, and through the model's standard forward pass."""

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
from lit_rlhf.distributed.sharding import is_sharded
from lit_rlhf.experience import Experience
from lit_rlhf.models import varlen
from lit_rlhf.models.attention import LayerSettings, is_checkpointing
from lit_rlhf.models.encoding import Encoder, handed_over
from lit_rlhf.models.experts import with_fixed_routing
from lit_rlhf.models.layers import NarrowLinear, working_dtypes
from lit_rlhf.models.network import Network
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.parts import has_mixers, routers, tower_parameters
from lit_rlhf.models.policy import Policy
from lit_rlhf.models.processor import Processor, can_see
from lit_rlhf.models.splicing import Splice, Stretch

# Largest error, as a share of the spread of the numbers compared.
_TOLERANCES = {torch.bfloat16: 0.25, torch.float16: 0.05}
_FP32_TOLERANCE = 5e-3
_VARLEN_TOLERANCE = 0.03  # of the largest number; bf16 rounds to 0.004 of each
# Of a config's `layer_types`. Others, such as sparse attention, may differ only beyond the few tokens of a proof.
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_RECURRENT = {"linear_attention", "conv", "mamba", "hybrid", "mlp", "moe"}


def probe_batch(vocabulary: list[int], with_image: tuple[list[int], Placed] | None = None) -> Experience:
    """Two groups of uneven completions, out of tokens that the model is known to take. The second may have an image."""
    tokens = iter(vocabulary[(7 * index * index + 3 * index) // 2 % len(vocabulary)] for index in range(64))

    def take(count: int) -> list[int]:
        return [next(tokens) for _ in range(count)]

    first, second = take(4), take(2)
    second, images = with_image or (second, ())
    completions = [[take(3), take(5), take(1), take(4)], [take(4), take(2)]]
    return Experience.from_ids([first, second], completions, [()] * 4 + [images] * 2)


def mismatch(found: Tensor, expected: Tensor, model: nn.Module, *, spread: float | None = None) -> str | None:
    tolerance = max(_TOLERANCES.get(dtype, _FP32_TOLERANCE) for dtype in working_dtypes(model))
    error = float((found - expected).abs().max())
    allowed = tolerance * (spread or float(expected.std())) + 1e-5
    return None if error <= allowed else f"it differs from the model's own forward by {error:.2g}"


def in_each_precision(attempt: Callable[[], str | None], device: torch.device) -> str | None:
    """Without autocast, where small errors show, and then with any that the run uses."""
    with torch.autocast(device.type, enabled=False):
        exact = attempt()
    mixed = attempt() if torch.is_autocast_enabled(device.type) else None  # whatever `exact` is: it may be a collective
    return exact or (mixed and f"in mixed precision, {mixed}")


def verdict(attempt: Callable[[], str | None], ranks: Ranks) -> str | None:
    """Why a path cannot be used, the same on every rank; None if it can."""
    try:
        reason = attempt()
    except Exception as error:
        if is_out_of_memory(error):
            raise
        reason = f"{type(error).__name__}: {(str(error).splitlines() or [''])[0][:200]}"
    return next((reason for reason in ranks.gather(reason) if reason), None)


def past_ties(attempt: Callable[[Module], str | None], root: Module, ranks: Ranks) -> str | None:
    """The `verdict` on a model or a network. Where two experts nearly tie, rounding alone may send a token to either.

    So a mixture of experts that fails is tried again with its routing fixed. No path changes a router.
    """
    reason, model = verdict(partial(attempt, root), ranks), root.model if isinstance(root, Network) else root
    return verdict(partial(attempt, with_fixed_routing(root, model)), ranks) if reason and routers(model) else reason


@torch.no_grad()
def choose_path(network: Network, name: str, batch: Experience, ranks: Ranks, *, try_fast: bool) -> None:
    """Sets `network.fast`, and refuses a model that is not causal. Call it in the run's precision."""
    network.fast = False
    use_training_kernels(network.model)  # of the device that it is on by now
    network.train()
    with torch.autocast(batch.ids.device.type, enabled=False):
        expected = network.probe(batch)
        if ranks.max(not torch.allclose(expected, network.probe(batch), rtol=0, atol=1e-6, equal_nan=True))[0]:
            network.needs_eval_mode = True
            network.train()
            expected = network.probe(batch)
            rank_zero_info(f"The {name} has noise that is not a dropout module, so it stays in eval mode.")
            if is_checkpointing(network.model):
                rank_zero_warn(
                    f"`gradient_checkpointing` does nothing in eval mode: set the {name}'s dropout to 0 in its config."
                )
        if network.must_be_causal:
            _require_causal(network, name, batch, expected, ranks)
    if not try_fast:
        return

    def attempt(tried: Network) -> str | None:
        packing, is_known = Packing(batch, batch.ids.device), tried is network
        own = expected if is_known and not torch.is_autocast_enabled(batch.ids.device.type) else tried.probe(batch)
        return mismatch(tried.probe(batch, packing), own, tried) or _unseen_window(tried, packing.windows)

    reason = past_ties(
        lambda tried: fast_path_obstacle(tried) or in_each_precision(partial(attempt, tried), batch.ids.device),
        network,
        ranks,
    )
    network.fast = reason is None
    if reason:
        rank_zero_info(f"The {name} takes the general path, which is slower: {reason}.")


def choose_attention(device: torch.device, ranks: Ranks) -> None:
    """Allows variable-length attention on this device if its results and gradients are those of the padded calls."""
    packing = Packing(probe_batch([0]), device)
    shape = (1, 4, packing.ids.shape[1], 64)

    def results(layout: Any, given: Tensor, window: int | None) -> list[Tensor]:
        inputs = [tensor.clone().requires_grad_() for tensor in (given[0], given[1, :, :2], given[2, :, :2])]
        output = layout.attend(inputs[0], inputs[1], inputs[2], LayerSettings(0.2, window, None))
        return [output.detach(), *torch.autograd.grad(output, inputs, given[3].transpose(1, 2))]

    def attempt() -> str | None:
        for dtype, window in product(varlen.DTYPES, (None, 3)):
            given = torch.randn(4, *shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
            found, expected = (
                results(packing.by_varlen, given, window),
                results(packing.by_blocks, given.float(), window),
            )
            for one, other in zip(found, expected, strict=True):
                if not (error := float((one - other).abs().max() / other.abs().max())) <= _VARLEN_TOLERANCE:
                    return f"it differs from the padded calls by {error:.0%}"
        return None

    varlen.PROVEN.discard(packing.ids.device)
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        reason = verdict(attempt, ranks)
    if reason:
        rank_zero_info(f"16-bit passes run without variable-length attention, which is slower: {reason}.")
    else:
        varlen.PROVEN.add(packing.ids.device)


def _require_causal(network: Network, name: str, batch: Experience, expected: Tensor, ranks: Ranks) -> None:
    rows, starts = torch.arange(len(batch), device=batch.ids.device), batch.lengths.cumsum(0) - batch.lengths
    first_tokens = batch.select(rows, starts).replace(lengths=torch.ones_like(batch.lengths))
    require(
        expected.isfinite().all(), f"The {name} gives NaN or infinity on ordinary tokens; check its weights and dtype."
    )

    def attempt(tried: Network) -> str | None:
        whole = expected if tried is network else tried.probe(batch)
        return mismatch(whole.index_copy(0, starts, tried.probe(first_tokens)), whole, tried)

    reason = past_ties(attempt, network, ranks) if routers(network.model) else attempt(network)
    require(not reason, f"`{name}` must be a causal model, but this one sees later tokens.")


def fast_path_obstacle(network: Network) -> str | None:
    """Return why the model's structure rules the fast path out, if it does. This needs no weights."""
    model = network.model
    if not isinstance(model, PreTrainedModel):
        wraps = any(isinstance(part, PreTrainedModel) for part in model.modules())
        advice = ", but wraps one; to compile a model and keep the fast path, call its own `compile()`"
        return "it is not a transformers model" + advice * wraps
    if not (takes_attention_function(model) or has_mixers(model)):
        return f"{type(model).__name__} does not take another attention function"
    if unknown := set(_layer_types(model)) - _ATTENTION - (_RECURRENT if has_mixers(model) else set()):
        return f"we cannot keep sequences apart in its layers of type {', '.join(sorted(unknown))}"
    if isinstance(network, Policy) and type(model.get_output_embeddings()) not in (nn.Linear, NarrowLinear):
        return "its output head is not a plain linear layer"
    return None


def _layer_types(model: PreTrainedModel) -> list[str]:
    return list(getattr(model.config.get_text_config(), "layer_types", None) or ())


def _unseen_window(network: Network, windows: list[int | None]) -> str | None:
    """A few tokens cannot show a long window, so the config's must be the one that attention was told of."""
    config = network.model.config.get_text_config()
    window, chunk = getattr(config, "sliding_window", None), getattr(config, "attention_chunk_size", None)
    kinds = [kind for kind in _layer_types(network.model) if kind in _ATTENTION or kind == "hybrid"]
    sizes = {"sliding_attention": window, "chunked_attention": chunk}
    declared = [sizes.get(kind) for kind in kinds] if kinds else [window] * len(windows)
    return "its sliding window lives in the mask alone" if (window or chunk) and windows != declared else None


_AROUND = "a b\n"  # of another length than when images are encoded


def choose_encoders(networks: Mapping[str, Network], processor: Processor, ranks: Ranks) -> str:
    """Gives each network with a frozen tower its `encoder`. Returns why images cannot be used, if they cannot."""
    policy = networks["policy"]
    policy.encoder = None
    for name, network in networks.items():
        if not can_see(network.model):
            return f"The {name} takes no images: use a vision-language model of the policy's family."
        encoder = Encoder(network.model, processor)
        if policy.encoder and policy.encoder.equals(encoder):
            network.encoder = policy.encoder
            _share_tower(network, policy)
        elif reason := verdict(partial(image_mismatch, encoder), ranks):
            return f"The {name} cannot be given images: {reason.rstrip('.')}."
        elif not network.trains_tower_with:
            network.encoder = encoder
    return ""


def _share_tower(network: Network, policy: Network) -> None:
    """Frees a copy that nothing reads."""
    if not is_sharded(network):
        for own, same in zip(tower_parameters(network.model), tower_parameters(policy.model), strict=True):
            own.data = same.data if own.dtype == same.dtype else own.data


def probe_prompt(processor: Processor) -> tuple[list[int], Placed]:
    image = processor.probe_image
    ids = encode(processor.tokenizer, _AROUND + processor.expansion(image).text + _AROUND)
    return ids, processor.place(ids, [image])


def image_mismatch(encoder: Encoder) -> str | None:
    """Embeddings, positions, masks and whatever else it is given. This reads no weight of the text model."""
    ids, images = probe_prompt(encoder.processor)
    stock = encoder.processor.inputs([images[0].image], _AROUND)
    if stock["input_ids"][0].tolist() != ids:
        return "its processor writes other tokens for an image within a text than for the image alone"
    device = next(encoder.model.parameters()).device
    splice = Splice([Stretch(range(len(ids)), 0, images)], stock["input_ids"].shape, encoder, device)
    ours = {"input_ids": stock["input_ids"], "attention_mask": stock["attention_mask"], **splice.keywords()}
    found = dict(_tensors(handed_over(splice.into(encoder.model), ours)))
    for name, expected in _tensors(handed_over(encoder.model, stock)):
        if name not in found or found[name].shape != expected.shape or _differs(found[name], expected, encoder):
            return f"its text model takes images through `{name}`, in a way that we do not follow"
    return None


def _differs(found: Tensor, expected: Tensor, encoder: Encoder) -> bool:
    if torch.equal(found, expected):
        return False
    is_features = expected.is_floating_point() and expected.ndim < 4  # a mask must be equal
    return not is_features or bool(mismatch(found.float(), expected.float(), encoder.model))


def _tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{name}.{key}" if name else str(key))

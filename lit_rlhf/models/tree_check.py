"""The start-up check of prefix trees, which a run with an agent makes after the other checks of its fast paths."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle, islice, product

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import Experience
from lit_rlhf.models.checks import check_despite_router_ties, check_on_all_ranks, in_each_precision, mismatch
from lit_rlhf.models.layers import working_dtypes
from lit_rlhf.models.network import Network
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.parts import LayerSettings
from lit_rlhf.types import Episode, Score, TokenSequence, Trajectory

# The largest error that is allowed in a layer, as a fraction of the largest number. A GPU's fp32 may be TF32.
_TOLERANCES = {torch.bfloat16: 0.03, torch.float16: 0.03}
_FP32_TOLERANCE = 5e-3
_SCALE = 0.2


@torch.no_grad()
def verify_prefix_trees(networks: Mapping[str, Network], probe: Experience, ranks: Ranks) -> None:
    """Send each network to the fallback that computes a tree wrongly. `probe` is the batch of the other checks."""
    device = probe.ids.device
    batch = _tree_batch(probe).to(device)

    def compare_paths(candidate: Network) -> str | None:
        return mismatch(candidate.probe(batch, Packing(batch, device)), candidate.probe(batch), candidate)

    def check(candidate: Network) -> str | None:
        return in_each_precision(partial(compare_paths, candidate), device)

    for name, network in networks.items():
        if not network.fast:
            continue
        network.fast = False
        dtypes = {torch.float32, *working_dtypes(network)}
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            reason = check_on_all_ranks(partial(_layer_mismatch, batch, dtypes), ranks)
        reason = reason or check_despite_router_ties(check, network, ranks)
        network.fast = reason is None
        if reason:
            network.why_fallback = f"on an episode with branches, {reason}"
            rank_zero_info(f"The {name} uses the fallback, which is slower: {network.why_fallback}.")


def _tree_batch(probe: Experience) -> Experience:
    """Return an episode whose branches have branches, after the probe's last prompt, which may have an image."""
    start = probe.prompts[-1]
    images = probe.images_of(len(probe) - 1)
    first, second, *others = dict.fromkeys(probe.ids.tolist())
    turn = [first, *others[:3]]
    sequences = [TokenSequence(prompt_ids=[second, *start[:1]], episode=Episode(ids=turn))]
    for depth in range(5):
        # Longer branches are laid out first, so each of these has a prefix in all the runs before it.
        prompt = start + [second, first] * depth
        ids = list(islice(cycle([*others, first, second]), 22 - 3 * depth))
        sequences.append(TokenSequence(prompt_ids=prompt, prompt_images=images, episode=Episode(ids=ids)))
        # With these retries, the prefixes hold so many tokens that a layer takes the runs in parts.
        for length in (len(ids) - 5, len(ids) - 4):
            retry = TokenSequence(prompt_ids=prompt + ids[:length], prompt_images=images, episode=Episode(ids=turn[:3]))
            sequences.append(retry)
    return Experience.from_trajectories([[Trajectory(sequences=tuple(sequences), score=Score())]])


def _layer_mismatch(batch: Experience, dtypes: set[torch.dtype]) -> str | None:
    """Compare the outputs and gradients of attention, and of a recurrent layer, with those of one dense mask."""
    device = batch.ids.device
    packing = Packing(batch, device)
    behind = packing.positions.T - packing.positions
    is_ancestor = _ancestors(packing).to(device)
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(4, 1, 4, packing.ids.shape[1], 64, generator=generator).to(device)

    def running_sum(*tensors: Tensor) -> Tensor:
        return packing.run_recurrent(lambda hidden, _: hidden.cumsum(1), tensors[0][:, 0])

    pairs: list[tuple[Callable[..., Tensor], Callable[..., Tensor], torch.dtype]] = [
        (running_sum, lambda query, *_: is_ancestor.float() @ query[:, 0], torch.float32)
    ]
    for dtype, window in product(sorted(dtypes, key=str), (None, 3)):
        visible = is_ancestor & (behind < (window or len(behind)))
        attend = partial(packing.attend, layer=LayerSettings(_SCALE, window, None))
        pairs.append((attend, partial(_dense_attention, visible), dtype))
    for fast, dense, dtype in pairs:
        rounded = inputs.to(dtype)
        for actual, expected in zip(_results(fast, rounded), _results(dense, rounded.float()), strict=True):
            error = float((actual - expected).abs().max() / expected.abs().max().clamp(min=1))
            if not error <= _TOLERANCES.get(dtype, _FP32_TOLERANCE):  # NaN fails too
                return f"a layer's output or gradient is off by {error:.0%}"
    return None


def _ancestors(packing: Packing) -> Tensor:
    """Return (S, S): whether the second token is the first one or comes before it in its sequence."""
    is_ancestor = torch.eye(packing.ids.shape[1], dtype=torch.bool)
    for run in packing.runs:
        own = slice(run.tokens.start, run.tokens.stop)
        is_ancestor[own, own] = torch.ones(len(run.tokens), len(run.tokens), dtype=torch.bool).tril()
        for part in run.prefix:
            is_ancestor[own, part.start : part.stop] = True
    return is_ancestor


def _dense_attention(visible: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = query @ key.repeat_interleave(2, dim=1).mT * _SCALE
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return (weights @ value.repeat_interleave(2, dim=1)).transpose(1, 2)


def _results(layer: Callable[..., Tensor], inputs: Tensor) -> list[Tensor]:
    """Run a layer forward and backward. `inputs` stacks a query, a key, a value and noise for the output's gradient."""
    query, key, value, noise = inputs
    leaves = [tensor.clone().requires_grad_() for tensor in (query, key[:, :2], value[:, :2])]
    output = layer(*leaves)
    d_output = noise.flatten()[: output.numel()].view(output.shape)
    return [output.detach(), *torch.autograd.grad(output, leaves, d_output, materialize_grads=True)]

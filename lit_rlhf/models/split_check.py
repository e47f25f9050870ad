"""The start-up check of context parallelism. There is no fallback, so a network that fails it is refused."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from lit_rlhf.core.errors import require
from lit_rlhf.distributed.context_parallel import join_parts, own_indices
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import Experience
from lit_rlhf.models.checks import (
    check_despite_router_ties,
    check_on_all_ranks,
    fast_path_obstacle,
    in_each_precision,
    mismatch,
    output_and_gradients,
)
from lit_rlhf.models.network import Network
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.parts import LayerSettings, contains_recurrent_layers
from lit_rlhf.models.scoring import ScoringNetwork
from lit_rlhf.models.split_packing import SplitPacking

_TOLERANCE = 5e-3  # as a fraction of the largest number. A GPU's fp32 may be TF32.


def require_splittable(networks: Networks) -> None:
    """Refuse a network whose structure rules context parallelism out. This needs no weights."""
    for name, network in networks.by_name().items():
        reason = fast_path_obstacle(network)
        if contains_recurrent_layers(network.model):
            reason = "its recurrent layers read a sequence's tokens one after another"
        if isinstance(network, ScoringNetwork) and not network.is_decoder:
            reason = "it is an encoder, which has no packed pass"
        _refuse(name, reason)
    require(networks.fast_path, "`context_parallel_size` splits the packed pass, which `fast_path=False` switches off.")


@torch.no_grad()
def verify_split_passes(networks: Mapping[str, Network], probe: Experience, group: Ranks, ranks: Ranks) -> None:
    """Refuse a network whose results change when the `group` splits its pass. `ranks` are all the ranks."""

    def compare_passes(candidate: Network) -> str | None:
        whole = candidate.probe(probe, Packing(probe, probe.ids.device))
        return mismatch(candidate.probe(probe, SplitPacking(probe, group)), whole, candidate)

    def check(candidate: Network) -> str | None:
        return in_each_precision(partial(compare_passes, candidate), probe.ids.device)

    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(probe.ids.device.type, enabled=False):
        _refuse("policy", check_on_all_ranks(partial(_attention_mismatch, probe, group), ranks))
    for name, network in networks.items():
        _refuse(name, network.why_fallback or check_despite_router_ties(check, network, ranks))


def _attention_mismatch(probe: Experience, group: Ranks) -> str | None:
    """Compare the output and the gradients of split attention with those of the whole row on one rank."""
    split = SplitPacking(probe, group)
    tokens = own_indices(split.length, group)

    def attend_in_parts(query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        output = split.attend(query[:, :, tokens], key[:, :, tokens], value[:, :, tokens], layer)
        return join_parts(output.squeeze(0), split.length, group).unsqueeze(0)

    inputs = torch.randn(4, 1, 4, split.length, 64, generator=torch.Generator().manual_seed(0)).to(group.device)
    in_parts = output_and_gradients(attend_in_parts, inputs, window=None)
    means = [group.sum(result) / group.size for result in in_parts]  # as a strategy averages the ranks' gradients
    whole = output_and_gradients(Packing(probe, probe.ids.device).attend, inputs, window=None)
    for actual, expected in zip(means, whole, strict=True):
        error = float((actual - expected.cpu()).abs().max() / expected.abs().max())
        if not error <= _TOLERANCE:  # NaN fails too
            return f"the output or gradient of split attention is off by {error:.0%}"
    return None


def _refuse(name: str, reason: str | None) -> None:
    require(not reason, f"`context_parallel_size` cannot split the {name}: {reason}. Set it to 1.")

"""How evenly a router spreads tokens over its experts."""

from torch import Tensor

from lit_rlhf.functional.sequences import owners


def balance_loss(probabilities: Tensor, chosen: Tensor, lengths: Tensor, mask: Tensor) -> Tensor:
    """(T,): each token's term of the auxiliary loss of Fedus et al. 2021, taken within its own completion.

    It is E * sum_e f_e * p_e, for the router's `probabilities` p (T, E) and the share f of the completion's tokens that
    have `chosen` (T, E) each expert. An even spread gives k, the experts per token. Shares over a whole micro-batch
    would make the loss depend on devices and accumulation.
    """
    rows, counted = owners(lengths, len(mask)), mask[:, None].to(chosen.dtype)
    counts = chosen.new_zeros(len(lengths), chosen.shape[1]).index_add_(0, rows, chosen * counted)
    tokens = chosen.new_zeros(len(lengths), 1).index_add_(0, rows, counted)
    return chosen.shape[1] * (probabilities * (counts / tokens.clamp(min=1))[rows]).sum(1)


def expert_load(counts: Tensor) -> dict[str, Tensor]:
    """From the (layers, E) tokens that each expert got. A load of 1 is an even share; each is a mean over layers."""
    load = counts / counts.mean(1, keepdim=True)
    return {"max_load": load.amax(1).mean(), "min_load": load.amin(1).mean(), "unused": (counts == 0).float().mean()}

"""Context parallelism as in Ulysses (Jacobs et al. 2023): each rank runs the model on one part of a packed row.

Only attention needs the other parts. Before it, an all-to-all gives each rank all the tokens of some of the heads, so
`Packing` computes it as it does on one device, with its shared prefixes and windows. A second all-to-all gives each
rank its own tokens back, with all the heads.
"""

import copy
import math

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from lit_rlhf.distributed.context_parallel import all_to_all, join_parts, own_indices
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import Experience
from lit_rlhf.models.attention import run_trunk
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.parts import LayerSettings


class SplitPacking(Packing):
    """A packed row whose tokens are split over `ranks`. Each of them must hold the same batch, and make the same pass.

    The attributes of `Packing` describe the whole row.
    """

    def __init__(self, batch: Experience, ranks: Ranks) -> None:
        super().__init__(batch, batch.ids.device)
        self.ranks = ranks
        self.length = self.ids.shape[1]

    def hidden_states(self, model: nn.Module) -> Tensor:
        """Run the trunk on this rank's tokens, and return the last hidden states (S, H) of the whole row."""
        tokens = own_indices(self.length, self.ranks)
        images = None
        if self.splice is not None:
            images = copy.copy(self.splice)  # Attention goes on using the whole row's images.
            images.keep_only(tokens)
        hidden = run_trunk(model, self.ids[:, tokens], self.positions[:, tokens], self, images)
        return join_parts(hidden.squeeze(0), self.length, self.ranks)

    @torch.compiler.disable
    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        """Return the attention output (1, tokens, heads, D) for this rank's inputs of shape (1, heads, tokens, D)."""
        _, num_heads, part_length, _ = query.shape
        query_heads, key_heads = deal_heads(num_heads, key.shape[1], self.ranks.size, query.device)
        if layer.sinks is not None:
            layer = layer._replace(sinks=layer.sinks[query_heads[self.ranks.rank]])
        output = super().attend(
            self._to_whole_row(query, query_heads),
            self._to_whole_row(key, key_heads),
            self._to_whole_row(value, key_heads),
            layer,
        )
        padding = self.ranks.size * part_length - self.length
        output = F.pad(output, (0, 0, 0, 0, 0, padding))
        by_rank = rearrange(output, "1 (rank token) head d -> rank token head d", rank=self.ranks.size)
        output = rearrange(all_to_all(by_rank, self.ranks), "rank token head d -> 1 token (rank head) d")
        return output[:, :, :num_heads].contiguous()

    def _to_whole_row(self, own_tokens: Tensor, heads: Tensor) -> Tensor:
        """Trade all the heads of this rank's tokens for this rank's `heads` of all the tokens."""
        by_rank = own_tokens.squeeze(0).index_select(0, heads.flatten()).unflatten(0, heads.shape)
        whole_row = rearrange(all_to_all(by_rank, self.ranks), "rank head token d -> 1 head (rank token) d")
        return whole_row[:, :, : self.length]


def deal_heads(query_heads: int, key_heads: int, ranks: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the query heads of each rank, and the KV heads that they read. Both tensors have a row for each rank.

    A KV head goes to every rank that reads it. If the ranks do not divide the query heads, the last head is repeated.
    """
    heads_per_rank = math.ceil(query_heads / ranks)
    queries = torch.arange(ranks * heads_per_rank, device=device).clamp(max=query_heads - 1).view(ranks, -1)
    queries_per_key = query_heads // key_heads
    # On every rank, each run of this many query heads reads one KV head, as grouped-query attention requires.
    run_length = math.gcd(heads_per_rank, queries_per_key)
    return queries, queries[:, ::run_length] // queries_per_key

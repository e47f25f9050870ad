"""Keys and values while sampling: a prompt's once for its group, and each completion's own."""

from collections.abc import Sequence
from itertools import count

import torch
from einops import rearrange
from torch import Tensor

from lit_rlhf.models.attention import LayerSettings
from lit_rlhf.models.packing import Packing

_BLOCK = 32  # tokens by which a store grows, at least


class Store:
    """For each layer, keys and values of shape (slots, heads, tokens, D). The slots in use are the first ones."""

    def __init__(self, slots: int, max_tokens: int) -> None:
        self.slots, self._max_tokens = slots, max_tokens
        self._tensors: list[Tensor] = []  # keys and values alternate

    def write(self, layer: int, slots: Tensor, places: Tensor, new: tuple[Tensor, Tensor], width: int) -> list[Tensor]:
        """Put (tokens, heads, D) keys and values in their places, all below `width`. Returns the layer's tensors."""
        for index, fresh in enumerate(new, 2 * layer):
            if index == len(self._tensors):
                self._tensors.append(fresh.new_zeros(self.slots, fresh.shape[1], 0, fresh.shape[2]))
            held = self._tensors[index]
            if held.shape[2] < width:
                wider = min(max(width, held.shape[2] * 5 // 4) + _BLOCK, self._max_tokens)
                held = self._tensors[index] = torch.nn.functional.pad(held, (0, 0, 0, wider - held.shape[2]))
            held[slots, :, places] = fresh
        return self.layer(layer)

    def layer(self, layer: int) -> list[Tensor]:
        return self._tensors[2 * layer : 2 * layer + 2]

    def keep(self, alive: Sequence[bool]) -> list[int]:
        """Close the gaps by moving the last slots into them. Returns the old number of each slot still in use."""
        order = list(range(sum(alive)))
        gaps = [slot for slot in order if not alive[slot]]
        movers = [slot for slot in range(len(order), len(alive)) if alive[slot]]
        for gap, mover in zip(gaps, movers, strict=True):
            order[gap] = mover
        if gaps and self._tensors:
            to, source = torch.tensor([gaps, movers], device=self._tensors[0].device)
            for held in self._tensors:
                held[to] = held[source]
        return order


class Prefill:
    """The layout of new prompts in one packed row, which leaves their keys and values in the store."""

    def __init__(self, packing: Packing, store: Store, first_slot: int, width: int) -> None:
        self._packing, self._store, self._width = packing, store, width
        self._places = packing.positions[0]
        self._slots = (self._places == 0).cumsum(0) + (first_slot - 1)
        self._layers = count()

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        new = (key[0].transpose(0, 1), value[0].transpose(0, 1))
        self._store.write(next(self._layers), self._slots, self._places, new, self._width)
        return self._packing.attend(query, key, value, layer)


class Decode:
    """The layout of one new token for each of R completions, which belong to G groups."""

    def __init__(
        self,
        prompts: Store,
        own: Store,
        groups: list[int],
        prompt_lengths: list[int],
        places: list[int],
        device: torch.device,
    ) -> None:
        self._prompts, self._own = prompts, own
        self._prompt_width, self._own_width = max(prompt_lengths), max(places) + 1
        members: list[list[int]] = [[] for _ in range(max(groups) + 1)]
        seats = []
        for row, group in enumerate(groups):
            seats.append(len(members[group]))
            members[group].append(row)
        size = max(map(len, members))
        self._members = torch.tensor(
            [rows + rows[:1] * (size - len(rows)) for rows in members], device=device
        )  # (G, n)
        by_row = torch.tensor([range(len(groups)), groups, seats, prompt_lengths, places], device=device)
        self._rows, self._groups, self._seats, self._prompt_lengths, self._places = by_row
        self._layers = count()
        self._biases: dict[int | None, Tensor] = {}

    @property
    def positions(self) -> Tensor:
        return (self._prompt_lengths + self._places)[:, None]  # (R, 1)

    def advance(self) -> None:
        """To the next token of the same completions."""
        self._places, self._own_width = self._places + 1, self._own_width + 1
        self._layers, self._biases = count(), {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerSettings) -> Tensor:
        index, width = next(self._layers), self._prompt_width
        own = self._own.write(index, self._rows, self._places, (key[:, :, 0], value[:, :, 0]), self._own_width)
        own_keys, own_values = (held[: len(query), :, : self._own_width] for held in own)
        keys, values = (held[: len(self._members), :, :width] for held in self._prompts.layer(index))

        query = rearrange(query * layer.scale, "r (h q) 1 d -> r h q d", h=key.shape[1])  # q queries share a key head
        scores = torch.cat([self._times_prompt(query, keys.mT), query @ own_keys.mT], -1).float()  # (R, h, q, keys)
        if layer.soft_cap:
            scores = scores.div_(layer.soft_cap).tanh_().mul_(layer.soft_cap)
        weights = scores.add_(self._bias(layer.window)).softmax(-1).to(value.dtype)
        output = self._times_prompt(weights[..., :width], values).add_(weights[..., width:] @ own_values)
        return rearrange(output, "r h q d -> r 1 (h q) d")

    def _times_prompt(self, rows: Tensor, shared: Tensor) -> Tensor:
        """(R, h, q, a) times each row's own group's (G, h, a, b), which is read once for the whole group."""
        product = rearrange(rows[self._members], "g n h q a -> g h (n q) a") @ shared
        return product.unflatten(2, (-1, rows.shape[2]))[self._groups, :, self._seats]

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            device, lengths = self._rows.device, self._prompt_lengths[:, None]
            in_prompt, in_own = (
                torch.arange(self._prompt_width, device=device),
                torch.arange(self._own_width, device=device),
            )
            # How far back each key lies; negative for a place that holds none of this row's.
            behind_prompt = (self.positions - in_prompt).masked_fill(in_prompt >= lengths, -1)
            behind = torch.cat([behind_prompt, self._places[:, None] - in_own], 1)
            hidden = (behind < 0) | (behind >= window) if window else behind < 0
            self._biases[window] = torch.zeros(hidden.shape, device=device).masked_fill_(hidden, -torch.inf)[
                :, None, None
            ]
        return self._biases[window]

"""Cuts the completions of an optimizer step into micro-batches that fit a token budget and cost about the same.

A wave is the micro-batches that run at the same time, one on each rank. Every rank holds the whole step, so each
computes the same waves without a collective.
"""

import heapq
import math
from dataclasses import dataclass
from itertools import groupby
from typing import Literal, NamedTuple

from torch import Tensor

from lit_rlhf.experience import Experience

# How a pass reads a group: its prompt once, its prompt before each completion, or as rows padded to one length.
Layout = Literal["shared", "repeated", "padded"]
Wave = list[list[int]]  # for each rank, the rows of its micro-batch

_BUSY_ENOUGH = 0.97  # once the ranks of a wave are busy for this share of its time, no further group is split


@dataclass(frozen=True)
class TokenBudget:
    """The size of a micro-batch, and what is needed to count its tokens and its cost.

    Attributes:
        tokens: The most tokens in a micro-batch. A longer sequence gets a micro-batch to itself.
        checkpointing_above: A step with a longer sequence than this uses gradient checkpointing.
        checkpointed_tokens: Replaces `tokens` in such a step.
        layout: How the models read a group.
        attention_span: The context at which a token's attention costs as much as the rest of its pass.
    """

    tokens: int
    checkpointing_above: float = math.inf
    checkpointed_tokens: int = 0
    layout: Layout = "shared"
    attention_span: float = math.inf


class _Item(NamedTuple):
    """Rows that must stay in one micro-batch: a completion, or a preference pair."""

    rows: list[int]
    group: int
    tokens: int
    cost: float
    prompt_tokens: int  # the items of a group that share a micro-batch pay for these once
    prompt_cost: float


class Arrangement(NamedTuple):
    waves: list[Wave]
    needs_checkpointing: bool


def arrange(
    step: Experience, rows: Tensor, budget: TokenBudget, *, ranks: int, fewest_waves: int = 1, together: int = 1
) -> Arrangement:
    """Return the waves that cover `rows`. Each run of `together` rows stays in one micro-batch.

    A group that fits the budget stays whole, unless a rank or one of the `fewest_waves` would lack work.
    """
    items = _items(step, rows.tolist(), budget, together)
    longest = max((_tokens([item]) for item in items), default=0)
    needs_checkpointing = longest > budget.checkpointing_above
    limit = budget.checkpointed_tokens if needs_checkpointing else budget.tokens

    pieces = []
    for _, group in groupby(items, key=lambda item: item.group):
        pieces += _cut_to_fit(list(group), limit)
    _split_largest(pieces, until=ranks * fewest_waves)
    micro_batches = _pack(pieces, list(map(_tokens, pieces)), limit, multiple=ranks, fewest=ranks * fewest_waves)

    micro_batches.sort(key=_cost, reverse=True)
    waves = []
    for start in range(0, len(micro_batches), ranks):
        wave = micro_batches[start : start + ranks]
        _even_out(wave, limit)
        waves.append([sorted(row for item in micro_batch for row in item.rows) for micro_batch in wave])
    return Arrangement(waves, needs_checkpointing)


def _items(step: Experience, rows: list[int], budget: TokenBudget, together: int) -> list[_Item]:
    groups = step.groups.tolist()
    lengths = step.lengths.tolist()
    prompt_lengths = [len(step.prompts[group]) for group in groups]
    padded_length = max((prompt_lengths[row] + lengths[row] for row in rows), default=0)

    def cost_of(tokens: int, context: int) -> float:
        return tokens * (1 + (context + tokens / 2) / budget.attention_span)

    items = []
    for start in range(0, len(rows), together):
        own_rows = rows[start : start + together]
        group = groups[own_rows[0]]
        shared_prompt = prompt_lengths[own_rows[0]] if budget.layout == "shared" else 0
        tokens = 0
        cost = 0.0
        for row in own_rows:
            whole_length = padded_length if budget.layout == "padded" else prompt_lengths[row] + lengths[row]
            context = shared_prompt if groups[row] == group else 0
            tokens += whole_length - context
            cost += cost_of(whole_length - context, context)
        items.append(_Item(own_rows, group, tokens, cost, shared_prompt, cost_of(shared_prompt, 0)))
    return items


def _tokens(items: list[_Item]) -> int:
    prompts = {item.group: item.prompt_tokens for item in items}
    return sum(prompts.values()) + sum(item.tokens for item in items)


def _cost(items: list[_Item]) -> float:
    prompts = {item.group: item.prompt_cost for item in items}
    return sum(prompts.values()) + sum(item.cost for item in items)


def _cut_to_fit(group: list[_Item], limit: int, fewest: int = 1) -> list[list[_Item]]:
    """Return a group as few pieces of about equal size, each of which fits `limit` with its copy of the prompt."""
    room = max(1, limit - group[0].prompt_tokens)
    return _pack([[item] for item in group], [item.tokens for item in group], room, fewest=fewest)


def _split_largest(pieces: list[list[_Item]], until: int) -> None:
    """Halve the largest piece, in place, until there are enough pieces or none can be split."""
    while len(pieces) < until:
        divisible = [piece for piece in pieces if len(piece) > 1]
        if not divisible:
            return
        largest = max(divisible, key=lambda piece: sum(item.cost for item in piece))
        index = pieces.index(largest)
        pieces[index : index + 1] = _cut_to_fit(largest, _tokens(largest), fewest=2)


def _pack(
    pieces: list[list[_Item]], sizes: list[int], limit: int, *, multiple: int = 1, fewest: int = 1
) -> list[list[_Item]]:
    """Deal pieces into a `multiple` of bins, and add bins until only a piece that is alone exceeds `limit`."""
    largest_first = sorted(range(len(pieces)), key=lambda index: -sizes[index])
    count = max(fewest, math.ceil(sum(min(size, limit) for size in sizes) / limit))
    while True:
        count = multiple * math.ceil(count / multiple)
        bins: list[list[_Item]] = [[] for _ in range(count)]
        loads = [(0, number) for number in range(count)]  # a heap, with the emptiest bin first
        for index in largest_first:
            load, number = loads[0]
            if load and load + sizes[index] > limit:
                break
            bins[number] += pieces[index]
            heapq.heapreplace(loads, (load + sizes[index], number))
        else:
            return bins
        count = min(len(pieces), count + 1 + count // 32)


def _even_out(wave: list[list[_Item]], limit: int) -> None:
    """Move items from the slowest micro-batch to the fastest, in place, while ranks wait and a move shortens that."""
    costs = list(map(_cost, wave))
    while sum(costs) < _BUSY_ENOUGH * len(wave) * max(costs):
        slowest = costs.index(max(costs))
        fastest = costs.index(min(costs))
        item = _best_move(wave[slowest], wave[fastest], limit)
        if item is None:
            return
        wave[slowest].remove(item)
        wave[fastest].append(item)
        costs[slowest] = _cost(wave[slowest])
        costs[fastest] = _cost(wave[fastest])


def _best_move(source: list[_Item], target: list[_Item], limit: int) -> _Item | None:
    """Return the item whose move best evens out two micro-batches. One whose prompt the target has is preferred."""
    source_cost = _cost(source)
    target_cost = _cost(target)
    room = limit - _tokens(target)
    groups_in_target = {item.group for item in target}
    moves = []
    for item in source:
        repeats_prompt = item.group not in groups_in_target
        added_tokens = item.tokens + repeats_prompt * item.prompt_tokens
        new_target_cost = target_cost + item.cost + repeats_prompt * item.prompt_cost
        if added_tokens <= room and new_target_cost < source_cost:
            moves.append((repeats_prompt, max(new_target_cost, source_cost - item.cost), item))
    return min(moves)[-1] if moves else None

"""Optimizer steps: what a data module says about its place in a run, and how a step becomes each rank's batches.

A step's completions are cut into micro-batches that fit a token budget and cost about the same. A slot holds the
micro-batches that run at the same time, one on each rank or context-parallel group of ranks. Every rank holds the whole
step, so each computes the same slots without a collective.
"""

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, groupby, pairwise
from typing import Any, Literal, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lit_rlhf.core.defaults import largest_episode, longest_branch
from lit_rlhf.core.errors import UsageError
from lit_rlhf.data.trees import cuts_between, segments_of
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.rollout.round import TrainerState

# A forward pass reads a group with its prompt once, with its prompt before each completion, or as padded rows.
Layout = Literal["shared", "repeated", "padded"]
Slot = list[list[int]]  # It holds, for each rank, the rows of that rank's micro-batch.

_BUSY_ENOUGH = 0.97  # Once the ranks of a slot are busy for this share of its time, no further group is split.


@dataclass(frozen=True)
class TokenBudget:
    """The size of a micro-batch, and what is needed to count its tokens and its cost.

    Attributes:
        tokens: The most tokens in a micro-batch. A longer sequence gets a micro-batch to itself.
        checkpointing_above: A step with a longer sequence than this uses gradient checkpointing, and MLPs in tiles.
        checkpointed_tokens: Replaces `tokens` in such a step.
        tile_tokens: The most tokens in such a tile.
        offloading_above: In such a step, a pass with more tokens than this on one rank keeps its layers' inputs on the
            host.
        layout: How the models read a group.
        attention_span: The context at which a token's attention costs as much as the rest of its pass.
        capacity: The most tokens that fit on the device, with gradient checkpointing and tiles if the models have them.
        context_parallel_size: The number of neighbouring ranks that get the same micro-batch, and split its tokens.
    """

    tokens: int
    checkpointing_above: float = math.inf
    checkpointed_tokens: int = 0
    tile_tokens: int | None = None
    offloading_above: float = math.inf
    layout: Layout = "shared"
    attention_span: float = math.inf
    capacity: float = math.inf
    context_parallel_size: int = 1

    def cost_of(self, tokens: int, context: int) -> float:
        """Return the time that so many tokens take after `context` others, in tokens without attention."""
        return tokens * (1 + (context + tokens / 2) / self.attention_span)


@dataclass(frozen=True, kw_only=True)
class AgentLimits:
    """What bounds the size of an agent's episodes.

    Attributes:
        is_divisible: Whether an episode's branches may go to different micro-batches.
        together: The pair size: so many episodes stay in one micro-batch, unless they are divisible.
    """

    max_new_tokens: int
    longest_prompt: int
    context_length: int | None
    is_divisible: bool
    together: int

    @property
    def largest_episode(self) -> int:
        return largest_episode(self.max_new_tokens, self.longest_prompt, self.context_length)

    @property
    def longest_sequence(self) -> int:
        """The most tokens that cannot be split."""
        if self.is_divisible:
            return longest_branch(self.max_new_tokens, self.longest_prompt, self.context_length)
        return self.together * self.largest_episode


@dataclass(frozen=True)
class Workload:
    """The tokens of a run.

    Attributes:
        typical_prompt: The median length of a prompt.
        longest_sequence: The most tokens that cannot be split: a prompt and its completion, or both sides of a pair.
        step_tokens: The most tokens in one optimizer step, over all devices.
        group_tokens: The most tokens in a group, with a prompt of the median length.
        sampled_sequences: The most completions that are sampled together. It is 0 for a module that samples nothing.
        sampled_tokens: The most tokens in those completions and their prompts.
        agent: The limits from which `longest_sequence` follows, if the run has an agent.
    """

    typical_prompt: int = 1
    longest_sequence: int = 1
    step_tokens: int = 1
    group_tokens: int = 1
    sampled_sequences: int = 0
    sampled_tokens: int = 0
    agent: AgentLimits | None = None


class SteppedData(ABC):
    """The base of both data modules. Their place in a run follows from its optimizer steps, so they resume exactly.

    A `state_dict` holds the key "stepped_data", and the `settings()` under "settings".
    """

    @abstractmethod
    def settings(self) -> dict[str, Any]:
        """Return what a resumed run reports if it has changed."""

    @abstractmethod
    def steps_per_epoch(self) -> int: ...

    @abstractmethod
    def steps_until(self, epoch: int) -> int:
        """Return how many optimizer steps the run has taken when this epoch begins."""

    @abstractmethod
    def position(self, global_step: int) -> tuple[int, int]:
        """Return the epochs that are over, and the optimizer steps that have been taken in the next."""

    @abstractmethod
    def has_validation(self) -> bool: ...

    def preview_state(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take from a checkpoint's plain values what `steps_until` needs."""

    def before_update(self) -> None:  # noqa: B027
        """Finish what must not outlast the present weights. It runs on every rank, before each optimizer step."""

    def stop_waiting(self) -> bool:
        """Have checkpoints wait for no rollout from now on. Return whether `finish_sampling` would give them more."""
        return False

    def finish_sampling(self) -> None:  # noqa: B027
        """After `stop_waiting`, wait for the sampling that is under way."""


def stepped_data(trainer: Trainer) -> SteppedData | None:
    """Return the Trainer's data module, if it is one of ours."""
    data = getattr(trainer, "datamodule", None)
    if isinstance(data, SteppedData):
        return data
    return None


class OtherData(UsageError):
    """The data is not that of the checkpoint's run."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause} Resume with the same data, or set the data module's `resume_with_new_data` to go on with this "
            "data and keep the weights and the optimizer's state."
        )


def warn_of_unchecked_data(setting: str) -> None:
    """Say that the data cannot be checked, since an earlier release read conversations in another way."""
    rank_zero_warn(
        f"The `{setting}` do not give the tokens that they gave the checkpoint's run. Either they have changed, or the "
        "lit_rlhf that saved it misread their tool calls, reasoning, dialogues or text. The run goes on from its step."
    )


def planned_steps(trainer: Trainer) -> int | None:
    """Return the optimizer steps in the whole run, or None if it has no end."""
    limits: list[float] = [trainer.max_steps]
    epochs = trainer.max_epochs or 0
    if trainer.state.fn == "fit" and epochs > 0:
        data = stepped_data(trainer)
        if data is None:
            limits.append(trainer.estimated_stepping_batches)
        else:
            limits.append(data.steps_until(epochs))
    return min((int(limit) for limit in limits if 0 < limit < float("inf")), default=None)


def trainer_state(trainer: Trainer | None) -> TrainerState:
    """Return how far the run is, as rewards are told."""
    if trainer is None:
        return TrainerState()
    return TrainerState(
        global_step=trainer.global_step,
        max_steps=planned_steps(trainer) or 0,
        epoch=trainer.current_epoch,
        is_world_process_zero=trainer.is_global_zero,
        is_local_process_zero=trainer.local_rank == 0,
    )


class Loader:
    """A loader with a length. From one without, Lightning would prefetch, and so sample before the last update."""

    def __init__(self, batches: Callable[[], Iterator[Any]], length: Callable[[], int]) -> None:
        self._batches = batches
        self._length = length

    def __len__(self) -> int:
        return self._length()

    def __iter__(self) -> Iterator[Any]:
        yield from self._batches()  # Nothing runs until the first `next`, since Lightning calls `iter` early and twice.

    # The data module keeps the place. Having these two methods tells Lightning that the loader resumes.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def step_batches(
    step: Experience,
    weights: Tensor,
    rows: Tensor,
    budget: TokenBudget,
    ranks: Ranks,
    count: int = 1,
    *,
    together: int = 1,
) -> Iterator[Batch]:
    """Yield this rank's part of `rows` as `count` batches, each of one or more micro-batches.

    Args:
        weights: Each token's share of the step's loss.
        together: The pair size: each run of this many rows stays in one micro-batch.
    """
    data_parallel_size = ranks.size // budget.context_parallel_size
    data_parallel_rank = ranks.rank // budget.context_parallel_size
    # Lightning averages over the batches of a step, and the strategy averages over the ranks.
    step = step.replace(weights=weights * data_parallel_size * count)
    if step.is_divisible and step.contexts:
        step, rows = _divide_large_episodes(step, rows, budget)
    slots, needs_checkpointing = arrange(
        step, rows, budget, ranks=data_parallel_size, fewest_slots=count, together=together
    )
    for index in range(count):
        micro_batches = [slot[data_parallel_rank] for slot in slots[index::count]]
        own_rows = [row for micro_batch in micro_batches for row in micro_batch]
        if own_rows:
            part = step.select(torch.tensor(own_rows))
        else:
            part = step.filler_row()
        batch = Batch(**vars(part), filler=not own_rows)
        batch.micro_batch_sizes = tuple(map(len, micro_batches))
        batch.needs_checkpointing = needs_checkpointing
        batch.context_parallel_size = budget.context_parallel_size
        yield batch


def _divide_large_episodes(step: Experience, rows: Tensor, budget: TokenBudget) -> tuple[Experience, Tensor]:
    """Give an episode that is too large several rows. Return the step, and what has become of `rows`."""
    is_padded = budget.layout == "padded"
    parts = []
    for contexts, branches in zip(step.contexts, step.branches(), strict=True):
        starts = cuts_between(branches, budget.tokens, budget.capacity, is_padded=is_padded)
        parts.append([contexts[start:stop] for start, stop in pairwise([*starts, len(contexts)])])
    old_rows = torch.repeat_interleave(torch.tensor([len(row) for row in parts]))
    if len(old_rows) == len(step):
        return step, rows
    return step.divided(parts), torch.isin(old_rows, rows).nonzero()[:, 0]


class Arrangement(NamedTuple):
    """The micro-batches of an optimizer step, and whether the step needs gradient checkpointing."""

    slots: list[Slot]
    needs_checkpointing: bool


@dataclass(eq=False, slots=True)
class _Shared:
    """Tokens that the items of one micro-batch pay for once: a group's prompt, or a segment of a prefix tree."""

    tokens: int
    cost: float


class _Item(NamedTuple):
    """Rows that must stay in one micro-batch: a completion, or a preference pair.

    `tokens` and `cost` leave out what is `shared`. Only items of one `group` share anything.
    """

    rows: list[int]
    group: int
    tokens: int
    cost: float
    shared: tuple[_Shared, ...]


def arrange(
    step: Experience, rows: Tensor, budget: TokenBudget, *, ranks: int, fewest_slots: int = 1, together: int = 1
) -> Arrangement:
    """Return the slots that cover `rows`. Each run of `together` rows stays in one micro-batch.

    A group that fits the budget stays whole, unless a rank or one of the `fewest_slots` would lack work.
    """
    has_trees = bool(step.contexts) and budget.layout != "padded"
    if has_trees:
        items = _tree_items(step, rows.tolist(), budget, together)
    else:
        items = _items(step, rows.tolist(), budget, together)
    longest = max((_tokens([item]) for item in items), default=0)
    needs_checkpointing = longest > budget.checkpointing_above
    limit = budget.checkpointed_tokens if needs_checkpointing else budget.tokens

    cut = _cut_between_branches if has_trees else _cut_to_fit
    pieces = []
    for _, group in groupby(items, key=lambda item: item.group):
        pieces += cut(list(group), limit)
    _split_largest(pieces, until=ranks * fewest_slots)
    micro_batches = _pack(pieces, list(map(_tokens, pieces)), limit, multiple=ranks, fewest=ranks * fewest_slots)

    micro_batches.sort(key=_cost, reverse=True)
    slots = []
    for start in range(0, len(micro_batches), ranks):
        slot = micro_batches[start : start + ranks]
        _even_out(slot, limit)
        slots.append([_sorted_rows(micro_batch) for micro_batch in slot])
    return Arrangement(slots, needs_checkpointing)


def _items(step: Experience, rows: list[int], budget: TokenBudget, rows_per_item: int) -> list[_Item]:
    """Return each run of `rows_per_item` rows with its tokens and its cost, as the budget's layout counts them."""
    groups = step.groups.tolist()
    prompt_lengths = [len(step.prompts[group]) for group in groups]
    lengths = [prompt + completion for prompt, completion in zip(prompt_lengths, step.lengths.tolist(), strict=True)]
    lengths_of_sequences = [[length] for length in lengths]
    for row, contexts in enumerate(step.contexts):
        lengths_of_sequences[row] = [len(context.prompt) + context.length for context in contexts]
    if budget.layout == "padded":
        padded_length = max((max(lengths_of_sequences[row]) for row in rows), default=0)
        lengths = [padded_length * len(sequences) for sequences in lengths_of_sequences]
    shared_lengths = [0] * len(groups)
    if budget.layout == "shared":
        shared_lengths = prompt_lengths

    items = []
    shared: dict[int, tuple[_Shared]] = {}
    for start in range(0, len(rows), rows_per_item):
        item_rows = rows[start : start + rows_per_item]
        group = groups[item_rows[0]]
        if group not in shared:
            prompt_tokens = shared_lengths[item_rows[0]]
            shared[group] = (_Shared(prompt_tokens, budget.cost_of(prompt_tokens, 0)),)
        tokens = 0
        cost = 0.0
        for row in item_rows:
            context = 0
            if groups[row] == group:  # The two sides of a pair may have different prompts.
                context = shared_lengths[row]
            tokens += lengths[row] - context
            cost += budget.cost_of(lengths[row] - context, context)
        items.append(_Item(item_rows, group, tokens, cost, shared[group]))
    return items


def _tree_items(step: Experience, rows: list[int], budget: TokenBudget, rows_per_item: int) -> list[_Item]:
    """Return the items of a step with `contexts`, in which the episodes of each prompt form a prefix tree."""
    assert step.origins is not None
    origins = step.origins.tolist()
    branches_of_rows = step.branches()
    rows_of_items = [rows[start : start + rows_per_item] for start in range(0, len(rows), rows_per_item)]
    items = []
    for origin, of_origin in groupby(rows_of_items, key=lambda item_rows: origins[item_rows[0]]):
        members = list(of_origin)
        branches = [[branch for row in item_rows for branch in branches_of_rows[row]] for item_rows in members]
        tokens = [len(each) for each in branches]  # As elsewhere, a sequence's last token counts too.
        costs = list(map(float, tokens))
        shared: list[list[_Shared]] = [[] for _ in members]
        for segment in segments_of(branches):
            part = _Shared(segment.tokens, budget.cost_of(segment.tokens, segment.position))
            for user in segment.users:
                if len(segment.users) == 1:
                    tokens[user] += part.tokens
                    costs[user] += part.cost
                else:
                    shared[user].append(part)
        for index, item_rows in enumerate(members):
            if budget.layout == "repeated":  # Recurrent layers read each branch from its start, a few at a time.
                costs[index] += sum(len(branch.ids) for branch in branches[index])
            items.append(_Item(item_rows, origin, tokens[index], costs[index], tuple(shared[index])))
    return items


def _sorted_rows(items: list[_Item]) -> list[int]:
    return sorted(chain.from_iterable(item.rows for item in items))


def _shared(items: list[_Item]) -> dict[_Shared, None]:
    """Return what these items share with any others, as an ordered set."""
    return {part: None for item in items for part in item.shared}


def _tokens(items: list[_Item]) -> int:
    """Return the tokens of a micro-batch with these items, in which what they share counts once."""
    return sum(part.tokens for part in _shared(items)) + sum(item.tokens for item in items)


def _cost(items: list[_Item]) -> float:
    """Return the cost of a micro-batch with these items, in which what they share counts once."""
    return sum(part.cost for part in _shared(items)) + sum(item.cost for item in items)


def _cut_to_fit(group: list[_Item], limit: int, fewest: int = 1) -> list[list[_Item]]:
    """Cut a group into few pieces of about equal size, each of which fits `limit` with its copy of the prompt."""
    sizes = [item.tokens for item in group]
    in_all = set(group[0].shared)
    if any(item.shared != group[0].shared for item in group):  # In a prefix tree, some share more than others.
        in_all.intersection_update(*(item.shared for item in group))
        sizes = [item.tokens + sum(part.tokens for part in item.shared if part not in in_all) for item in group]
    prompt_tokens = sum(part.tokens for part in in_all)
    return _pack([[item] for item in group], sizes, max(1, limit - prompt_tokens), fewest=fewest)


def _cut_between_branches(tree: list[_Item], limit: int) -> list[list[_Item]]:
    """Cut a prefix tree into pieces that fit `limit`. Each item joins the piece to which it adds the fewest tokens."""
    if _tokens(tree) <= limit:
        return [tree]
    pieces: list[list[_Item]] = []
    for item in sorted(tree, key=lambda item: -_tokens([item])):
        with_room = [piece for piece in pieces if _tokens([*piece, item]) <= limit]
        if with_room:
            min(with_room, key=lambda piece: _tokens([*piece, item]) - _tokens(piece)).append(item)
        else:
            pieces.append([item])
    return pieces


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
        loads = [(0, number) for number in range(count)]  # This heap has the emptiest bin first.
        for index in largest_first:
            load, number = loads[0]
            if load and load + sizes[index] > limit:
                break
            bins[number] += pieces[index]
            heapq.heapreplace(loads, (load + sizes[index], number))
        else:
            return bins
        count = min(len(pieces), count + 1 + count // 32)


def _even_out(slot: list[list[_Item]], limit: int) -> None:
    """Move items from the slowest micro-batch to the fastest, in place, while ranks wait and a move shortens that."""
    costs = list(map(_cost, slot))
    while sum(costs) < _BUSY_ENOUGH * len(slot) * max(costs):
        slowest = costs.index(max(costs))
        fastest = costs.index(min(costs))
        item = _best_move(slot[slowest], slot[fastest], limit)
        if item is None:
            return
        slot[slowest].remove(item)
        slot[fastest].append(item)
        costs[slowest] = _cost(slot[slowest])
        costs[fastest] = _cost(slot[fastest])


def _best_move(source: list[_Item], target: list[_Item], limit: int) -> _Item | None:
    """Return the item whose move best evens out two micro-batches. One whose prompt the target has is preferred."""
    source_cost = _cost(source)
    target_cost = _cost(target)
    room = limit - _tokens(target)
    in_target = _shared(target)
    moves = []
    for item in source:
        repeated = [part for part in item.shared if part not in in_target]
        added_tokens = item.tokens + sum(part.tokens for part in repeated)
        new_target_cost = target_cost + item.cost + sum(part.cost for part in repeated)
        if added_tokens <= room and new_target_cost < source_cost:
            moves.append((bool(repeated), max(new_target_cost, source_cost - item.cost), item))
    if not moves:
        return None
    _, _, best = min(moves)
    return best

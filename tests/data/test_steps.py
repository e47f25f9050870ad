"""How a step's completions are cut into micro-batches."""

import random

import numpy as np
import pytest
import torch

from lit_rlhf import Experience
from lit_rlhf.data.steps import TokenBudget, arrange, step_batches
from lit_rlhf.distributed.ranks import Ranks


def make_step(prompts, lengths):
    """Return a step with prompts and completions of these lengths. Its tokens are numbered."""
    flat = torch.tensor([length for group in lengths for length in group])
    groups = torch.tensor([index for index, group in enumerate(lengths) for _ in group])
    return Experience([[3] * size for size in prompts], groups=groups, lengths=flat, ids=torch.arange(int(flat.sum())))


def slots_of(step, budget, ranks=1, **options):
    return arrange(step, torch.arange(len(step)), budget, ranks=ranks, **options).slots


def groups_in(step, slots):
    return sorted("".join(map(str, step.groups[rows].tolist())) for slot in slots for rows in slot)


def packed_tokens(step, rows):
    return int(step.lengths[rows].sum()) + sum(len(step.prompts[group]) for group in set(step.groups[rows].tolist()))


@pytest.mark.parametrize(
    ("prompts", "tokens", "fewest", "expected"),
    [
        ((500, 800), 10_000, 1, ["0000000011111111"]),
        ((500, 800), 2000, 1, ["00000000", "11111111"]),
        ((500, 800), 1100, 1, ["00000000", "1111", "1111"]),
        ((500, 800), 10_000, 2, ["00000000", "11111111"]),
        ((500, 800), 10_000, 4, ["0000", "0000", "1111", "1111"]),
        ((5, 9), 10_000, 4, ["0000", "0000", "1111", "1111"]),
        ((800,), 10_000, 4, ["00", "00", "00", "00"]),
        ((800,), 100, 1, ["0"] * 8),
    ],
    ids=str,
)
def test_a_group_stays_whole_if_it_fits_and_is_otherwise_cut_evenly(prompts, tokens, fewest, expected):
    step = make_step(prompts, [[64] * 8] * len(prompts))
    assert groups_in(step, slots_of(step, TokenBudget(tokens), fewest_slots=fewest)) == expected


@pytest.mark.parametrize(("layout", "count"), [("shared", 1), ("repeated", 2), ("padded", 4)])
def test_tokens_are_counted_as_the_pass_reads_them(layout, count):
    step = make_step([40], [[10, 10, 10, 60]])
    assert len(slots_of(step, TokenBudget(150, layout=layout))) == count


def test_a_step_with_a_sequence_that_is_too_long_gets_checkpointing_and_its_larger_budget():
    budget = TokenBudget(100, checkpointing_above=100, checkpointed_tokens=1000)
    short, long = (arrange(make_step([10], [[50, last]]), torch.arange(2), budget, ranks=1) for last in (90, 91))
    assert (short.needs_checkpointing, len(short.slots)) == (False, 2)
    assert (long.needs_checkpointing, len(long.slots)) == (True, 1)


@pytest.mark.parametrize("seed", range(40))
def test_every_token_is_trained_once_at_its_weight_and_within_the_budget(seed):
    draw = random.Random(seed)
    together = draw.choice([1, 2])
    ranks = draw.randint(1, 4)
    count = draw.randint(1, 3)
    limit = draw.choice([1, 30, 100, 400])
    lengths = [[draw.randint(1, 40) for _ in range(2 * draw.randint(1, 3))] for _ in range(draw.randint(1, 6))]
    step = make_step([draw.randint(1, 30) for _ in lengths], lengths)
    weights = torch.rand(len(step.ids), generator=torch.Generator().manual_seed(seed))

    shares = torch.zeros(len(step.ids))
    passes = set()
    for rank in range(ranks):
        arguments = (step, weights, torch.arange(len(step)), TokenBudget(limit), Ranks(rank, ranks), count)
        batches = [batch.micro_batches() for batch in step_batches(*arguments, together=together)]
        passes.add(tuple(map(len, batches)))
        for micro_batches in batches:
            for part in micro_batches:
                shares.index_add_(0, part.ids, part.weights / (ranks * count * len(micro_batches)))
                assert part.filler or len(part) % together == 0
                assert len(part) <= together or packed_tokens(part, list(range(len(part)))) <= limit
    torch.testing.assert_close(shares, weights)
    assert len(passes) == 1 and len(passes.pop()) == count


def operations(step, rows, hidden_size):
    """Count the operations of a layer's forward pass: 24 H^2 for each token, and 4 H for each pair that attends."""
    prompts = [len(step.prompts[group]) for group in set(step.groups[rows].tolist())]
    pairs = sum(length * (length + 1) / 2 for length in prompts)
    for group, length in zip(step.groups[rows].tolist(), step.lengths[rows].tolist(), strict=True):
        pairs += length * len(step.prompts[group]) + length * (length + 1) / 2
    return 24 * hidden_size**2 * packed_tokens(step, rows) + 4 * hidden_size * pairs


@pytest.mark.parametrize(
    ("groups", "longest", "tokens"),
    [(16, 1024, 16_384), (9, 2000, 32_768), (64, 2000, 9000), (512, 2000, 17_000), (64, 32_000, 32_768)],
)
def test_eight_ranks_with_uneven_lengths_are_busy_95_percent_of_the_time(groups, longest, tokens):
    """A hard prompt makes its whole group long, so both the groups and their completions are uneven."""
    for seed in range(3):
        draw = np.random.default_rng(seed)
        lengths = draw.lognormal(0, 0.6, (groups, 1)) * draw.lognormal(0, 0.5, (groups, 8)) * longest / 4
        step = make_step(draw.integers(50, 400, groups).tolist(), lengths.clip(1, longest).astype(int).tolist())
        slots = slots_of(step, TokenBudget(tokens, attention_span=6 * 3584), ranks=8)
        work = np.array([[operations(step, rows, 3584) for rows in slot] for slot in slots])
        time = work.max(1).sum()
        assert work.sum() / (8 * time) >= 0.95
        assert operations(step, list(range(len(step))), 3584) / (8 * time) >= 0.9, "prompts are repeated too often"


def test_no_group_is_split_between_ranks_that_whole_groups_keep_busy():
    step = make_step([100, 100, 100, 100], [[50] * 8, [20] * 8, [30] * 8, [40] * 8])
    assert groups_in(step, slots_of(step, TokenBudget(10_000), ranks=2)) == ["0" * 8 + "1" * 8, "2" * 8 + "3" * 8]

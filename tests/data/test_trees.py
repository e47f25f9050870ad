"""The token budget counts what a pass computes for agents' episodes."""

import random
from dataclasses import replace
from itertools import chain

import pytest
import torch

from lit_rlhf.data.steps import TokenBudget, step_batches
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.padded import pad
from lit_rlhf.types import Episode, TokenSequence
from tests.branching import distinct_tokens, experience_of, long_episode, random_episodes, tokens

CPU = torch.device("cpu")


def micro_batches(step, budget, ranks=1):
    """Return each rank's micro-batches, in which `places` numbers the step's tokens."""
    step = step.replace(places=torch.arange(len(step.ids)))
    weights = torch.ones(len(step.ids))
    by_rank = []
    for rank in range(ranks):
        (batch,) = step_batches(step, weights, torch.arange(len(step)), budget, Ranks(rank=rank, size=ranks))
        by_rank.append([each for each in batch.micro_batches() if not each.filler])
    return by_rank


def computed(batch, layout="shared"):
    if layout == "padded":
        return pad(batch.by_sequence(), CPU).ids.numel()
    return Packing(batch, CPU).ids.numel()


def test_a_step_fits_a_budget_of_exactly_its_tree_and_each_sequences_last_token():
    step = experience_of(*(random_episodes(seed, roles=("", "judge")) for seed in range(3)))
    size = computed(step) + sum(map(len, step.contexts))
    assert [len(micro_batches(step, TokenBudget(budget))[0]) for budget in (size, size - 1)] == [1, 2]


@pytest.mark.parametrize("layout", ["shared", "repeated", "padded"])
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("budget", [60, 150])
def test_every_token_is_in_one_micro_batch_and_only_a_long_sequence_exceeds_the_budget(layout, ranks, budget):
    step = experience_of(*(random_episodes(seed, roles=("", "judge"), sequences=9) for seed in range(4)))
    step.is_divisible = True
    found = list(chain(*micro_batches(step, TokenBudget(budget, layout=layout, capacity=budget), ranks)))
    assert torch.cat([batch.places for batch in found]).sort().values.tolist() == list(range(len(step.ids)))
    longest = max(len(context.prompt) + context.length for context in chain(*step.contexts))
    assert max(computed(batch, layout) for batch in found) <= max(budget, longest)


def test_episodes_of_40_calls_train_on_at_most_their_distinct_tokens_and_keep_the_ranks_even():
    chance = random.Random(0)
    episodes = [long_episode(chance, calls=40, retries=retries) for retries in (0, 1, 3, 1) * 4]
    step = experience_of(*(episodes[start : start + 4] for start in range(0, 16, 4)))
    by_rank = [sum(map(computed, batches)) for batches in micro_batches(step, TokenBudget(4096), ranks=2)]
    assert sum(by_rank) <= distinct_tokens(episodes)
    assert max(by_rank) < 1.05 * min(by_rank)


def test_an_episode_that_fits_in_memory_is_divided_only_if_its_parts_share_little():
    chance = random.Random(0)
    summaries = [TokenSequence(prompt_ids=tokens(chance, 80, 80), episode=Episode(ids=[3] * 20)) for _ in range(20)]
    retries = long_episode(chance, calls=40, retries=3)
    step = experience_of([summaries], [retries])
    step.is_divisible = True
    (found,) = micro_batches(step, TokenBudget(500, capacity=5000))
    assert sorted(len(contexts) for batch in found for contexts in batch.contexts) == [5] * 4 + [len(retries)]


def test_roles_that_take_turns_in_one_context_share_a_micro_batch():
    chance = random.Random(0)
    episodes = []
    for _ in range(4):
        ids = [3] + [chance.randrange(1000) for _ in range(400)]
        turns = [TokenSequence(prompt_ids=ids[:at], episode=Episode(ids=ids[at : at + 5])) for at in range(1, 400, 10)]
        episodes.append([replace(turn, role="ab"[index % 2]) for index, turn in enumerate(turns)])
    (found,) = micro_batches(experience_of(episodes), TokenBudget(500))
    assert sum(map(computed, found)) <= distinct_tokens(episodes)

"""A collector by itself: there is no Trainer here, and no module."""

import copy
import itertools

import pytest
import torch

from lit_rlhf import Prompt, Sampling, UsageError
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.models.networks import Networks
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.rollout.collector import Collector
from lit_rlhf.rollout.queue import RoundRequest
from lit_rlhf.rollout.round import TrainerState
from tests.tiny import LETTERS, make_model, make_tokenizer

TOKENIZER = make_tokenizer(LETTERS)


def prompts(*texts):
    return [Prompt(ids=TOKENIZER.encode(text), text=text, content=text) for text in texts]


def id_sum(completion_ids):
    return [float(sum(ids)) for ids in completion_ids]


def make_collector(reward=id_sum, **options):
    networks = Networks(make_model(vocab_size=16), TOKENIZER)
    networks.load_policy()
    networks.policy.temperature = 0.8
    sampling = Sampling(max_new_tokens=6, temperature=0.8)
    return Collector(networks, Scorer(reward), sampling=sampling, group_size=3, **options)


def next_round(collector, available, *, size=None, seed=0, state=TrainerState()):  # noqa: B008
    """Return the next round of a run whose prompts are the `available` ones, again and again."""

    def take_prompts(cursor, count):
        return list(itertools.islice(itertools.cycle(available), cursor, cursor + count))

    request = RoundRequest(take_prompts=take_prompts, prompts_per_round=size or len(available), seed=seed, state=state)
    collected = collector.next_round(request)
    collector.advance()
    return collected


def ids_of(groups):
    return [[sample.episode.ids for sample in group] for group in groups]


def assert_sampled_by(model, groups):
    for sample in itertools.chain(*groups):
        ids = sample.episode.ids
        logits = model(torch.tensor([sample.prompt.ids + ids])).logits[0, -len(ids) - 1 : -1]
        expected = (logits / 0.8).log_softmax(-1)[range(len(ids)), ids]
        assert sample.episode.logprobs == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize("fast", [False, True])
def test_prompts_become_a_scored_round_of_the_policys_samples(fast):
    collector = make_collector()
    if fast:
        collector.networks.verify_fast_paths(Ranks())
        collector.backends.verify_fast_paths(Ranks())
    assert (collector.backends.sampler.loop is None) == fast
    groups = next_round(collector, prompts("ab", "cde")).groups
    assert [[sample.prompt.text for sample in group] for group in groups] == [["ab"] * 3, ["cde"] * 3]
    assert_sampled_by(collector.networks.policy.model, groups)
    for sample in itertools.chain(*groups):
        assert sample.score.total == sum(sample.episode.ids)
        assert sample.text == TOKENIZER.decode(sample.episode.ids, skip_special_tokens=True)


def test_a_round_has_the_version_of_the_weights_that_sampled_it():
    collector = make_collector()
    model = collector.networks.policy.model
    before = copy.deepcopy(model)
    first = next_round(collector, prompts("ab"))
    with torch.no_grad():
        model.lm_head.weight.mul_(3)
    second = next_round(collector, prompts("ab"), state=TrainerState(global_step=4))
    assert (first.version, second.version) == (0, 4)
    assert_sampled_by(before, first.groups)
    assert_sampled_by(model, second.groups)


def test_the_seed_and_the_rounds_number_decide_the_samples():
    def samples(seed, number):
        collector = make_collector()
        collector.restart(rounds=number)
        return ids_of(next_round(collector, prompts("ab", "ab"), seed=seed).groups)

    first = samples(0, 0)
    assert first == samples(0, 0) and first[0] != first[1]
    assert first not in (samples(1, 0), samples(0, 1))


def test_zero_variance_groups_are_replaced_by_the_next_prompts_and_no_more_are_taken():
    def ties_on_a(prompts, completion_ids):
        return [0.0 if prompt == "a" else score for prompt, score in zip(prompts, id_sum(completion_ids), strict=True)]

    collector = make_collector(ties_on_a, refill_tries=5)
    collected = next_round(collector, prompts("a", "b", "a", "c", "d"), size=2)
    assert [group[0].prompt.text for group in collected.groups] == ["b", "c"]
    assert [group[0].prompt.text for group in collected.sampled] == ["a", "b", "a", "c"]
    assert len(collected.reward_metrics["reward/ties_on_a/unscored"]) == 12
    assert (collector.rounds, collector.cursor) == (1, 4)


def test_a_round_without_prompts_is_refused():
    with pytest.raises(UsageError, match="no prompts"):
        next_round(make_collector(), [])


def test_the_reference_can_be_sampled_in_the_policys_place():
    other = make_model("gpt2", vocab_size=16, seed=3)
    collector = make_collector()
    collector.networks.load_reference(other)
    assert_sampled_by(other, collector.roll_out(prompts("ab", "c"), key=(0,), scored=False, from_reference=True).groups)

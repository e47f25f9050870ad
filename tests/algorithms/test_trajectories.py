"""An episode with several token sequences has one advantage, and each token is trained in its own context."""

import copy
from dataclasses import replace

import lightning as L
import pytest
import torch

from lit_rlhf import GRPO, PPO, Episode, RolloutCallback
from lit_rlhf.rollout.stored import dump_round, load_round
from lit_rlhf.types import TokenSequence
from tests.processes.jobs import SaveEachStep, largest_difference, train
from tests.runs import fit, make_data, make_module, sgd
from tests.tiny import make_model

EARLIER = [
    (),
    (TokenSequence(prompt_ids=[3, 4, 5], episode=Episode(ids=[6, 7, 0])),),
    (
        TokenSequence(
            prompt_ids=[9] * 20, episode=Episode(ids=[6, 8, 8, 4, 0], chosen=[True, False, False, True, True])
        ),
        TokenSequence(prompt_ids=[5], episode=Episode(ids=[0])),
    ),
]


class AddsSequences(RolloutCallback):
    """Stands in for an agent that has summarised its history: a group's episodes get 1, 2 and 3 sequences."""

    def collect(self, trainer, module, data):
        collected = super().collect(trainer, module, data)
        self.groups = [
            [replace(sample, earlier_sequences=earlier) for sample, earlier in zip(group, EARLIER, strict=True)]
            for group in collected.groups
        ]
        self.round = replace(collected, groups=self.groups, sampled=self.groups)
        return self.round


def per_action(sample, function):
    """Join a function's values for the tokens that the policy sampled, with each sequence read by itself."""
    values = []
    for sequence in sample.trajectory.sequences:
        ids = sequence.episode.ids
        of_sequence = function(torch.tensor([sequence.prompt_ids + ids]), slice(-len(ids) - 1, -1), ids)
        values.append(of_sequence[torch.tensor(sequence.episode.action_mask)])
    return torch.cat(values)


def logprobs_of(model, sample):
    return per_action(sample, lambda x, at, ids: model(x).logits[0, at].log_softmax(-1)[range(len(ids)), ids])


def gradient_of(loss, model):
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(loss, parameters)
    return {f"policy.model.{name}": gradient for name, gradient in zip(names, gradients, strict=True)}


@pytest.mark.parametrize("layout", [{}, {"fast_path": False}, {"micro_batch_tokens": 16}], ids=str)
@pytest.mark.parametrize("aggregation", ["token", "sequence", "constant"])
def test_grpo_weights_each_episode_once(aggregation, layout):
    model, reference = make_model(vocab_size=16), make_model(vocab_size=16, seed=1)
    plain, adds = copy.deepcopy(model), AddsSequences()
    options = {"group_size": 3, "aggregation": aggregation, "kl_coef": 0.1, "reference": copy.deepcopy(reference)}
    run = fit(make_module(GRPO, model, **options, **layout), make_data(prompts_per_round=2), callbacks=[adds])

    losses = []
    for group in adds.groups:
        scores = torch.tensor([sample.score.total for sample in group])
        for sample, advantage in zip(group, (scores - scores.mean()) / (scores.std() + 1e-6), strict=True):
            logprobs = logprobs_of(plain, sample)
            log_ratio = logprobs_of(reference, sample).detach() - logprobs
            losses.append(-advantage * logprobs + 0.1 * (log_ratio.exp() - log_ratio - 1))
    loss = {
        "token": torch.cat(losses).mean(),
        "sequence": torch.stack([each.mean() for each in losses]).mean(),
        "constant": torch.cat(losses).sum() / (6 * 8),
    }[aggregation]
    torch.testing.assert_close(run.gradients[0], gradient_of(loss, plain), rtol=1e-4, atol=1e-6)


def test_ppo_carries_the_return_back_through_the_earlier_sequences():
    model = make_model(vocab_size=16)
    adds, before = AddsSequences(), {}
    options = {"group_size": 3, "kl_coef": 0.0, "gamma": 0.9, "gae_lambda": 0.8, "value_init": "orthogonal"}
    keeps = L.pytorch.callbacks.LambdaCallback(
        on_train_start=lambda _, module: before.update(copy.deepcopy(dict(module.named_children())))
    )
    module = make_module(PPO, model, whiten_advantages=False, **options)
    experience = fit(module, make_data(prompts_per_round=2), callbacks=[adds, keeps]).rounds[0]

    trunk, head = before["policy"].model.model, before["critic"].head
    expected = []
    for sample in (sample for group in adds.groups for sample in group):
        values = per_action(sample, lambda x, at, ids: head(trunk(x).last_hidden_state[0, at])[:, 0]).tolist()
        advantages, advantage = [], 0.0
        for step in reversed(range(len(values))):
            future = sample.score.total if step == len(values) - 1 else 0.9 * values[step + 1]
            advantage = future - values[step] + 0.9 * 0.8 * advantage
            advantages.insert(0, advantage)
        expected += advantages
    assert experience.advantages[experience.mask].tolist() == pytest.approx(expected, abs=1e-5)


def test_a_round_with_several_sequences_resumes_exactly(base, tmp_path):
    def run(*callbacks, **options):
        return train(
            base, module={"group_size": 3, "optimizer": sgd}, callbacks=[AddsSequences(), *callbacks], **options
        )

    whole = run(SaveEachStep(tmp_path))
    assert largest_difference(run(ckpt_path=tmp_path / "step-1.ckpt", weights_only=True), whole) == 0


def test_a_stored_round_keeps_every_sequence():
    adds = AddsSequences()
    fit(make_module(group_size=3), callbacks=[adds])
    again = load_round(dump_round(adds.round), ["never_ties"])
    assert [sample.trajectory for sample in again.groups[0]] == [sample.trajectory for sample in adds.groups[0]]

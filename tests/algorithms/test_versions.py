"""The loss takes all that it needs from its batch, the age of the samples included."""

import copy

import lightning as L
import pytest
import torch

from lit_rlhf import GRPO, PPO, RolloutCallback
from tests.algorithms.common import completions_of
from tests.runs import fit, make_data, make_module, sgd


class Batches(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.seen.append((batch, copy.deepcopy(module.policy.model)))


class OneRoundAhead(RolloutCallback):
    """Trains on the round that the weights of the round before sampled."""

    def collect(self, trainer, module, data):
        fresh, cursor = super().collect(trainer, module, data)
        due, self.waiting = getattr(self, "waiting", fresh), fresh
        return due, cursor


def logprobs_under(model, batch):
    found = []
    for group, ids in zip(batch.groups, completions_of(batch), strict=True):
        logits = model(torch.tensor([batch.prompts[group] + ids])).logits[0, -len(ids) - 1 : -1]
        found.append(logits.log_softmax(-1)[range(len(ids)), ids])
    return torch.cat(found).detach()


def test_a_batch_knows_how_old_its_samples_are():
    fit(make_module(), make_data(updates_per_round=2), callbacks=[batches := Batches()], max_epochs=2)
    found = [(batch.policy_version, batch.policy_lag, batch.is_only_step) for batch, _ in batches.seen]
    assert found == [(0, 0, False), (0, 1, False), (2, 0, False), (2, 1, False)]


@pytest.mark.parametrize("options", [{}, {"kl_in": "reward", "kl_estimator": "full"}])
def test_the_ratio_of_older_samples_is_to_the_weights_that_sampled_them(options):
    module = make_module(optimizer=sgd, **options)
    run = fit(module, callbacks=[OneRoundAhead(), batches := Batches()], max_epochs=3)
    (_, sampler), (batch, learner) = batches.seen[1:]
    assert (batch.policy_version, batch.policy_lag) == (1, 1)
    ratio = (logprobs_under(learner, batch) - logprobs_under(sampler, batch)).exp()
    assert abs(float(ratio.mean()) - 1) > 1e-3
    assert run.metrics[2]["policy/ratio"] == pytest.approx(float(ratio.mean()), abs=1e-5)


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_the_loss_needs_no_trainer_and_no_data_module(algorithm):
    data = make_data(epochs_per_round=2)
    run = fit(make_module(algorithm), data, callbacks=[batches := Batches()], max_steps=1)
    alone = make_module(algorithm)
    alone.configure_model()
    assert float(alone.training_step(batches.seen[0][0], 0).detach()) == pytest.approx(
        run.metrics[0]["loss/total"], abs=1e-5
    )

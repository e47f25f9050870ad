"""The loss takes all that it needs from its batch, the age of the samples included."""

import copy

import lightning as L
import pytest
import torch

from lit_rlhf import GRPO, PPO, Sampling
from tests.algorithms.common import check_against_plain, logprobs_under
from tests.runs import fit, make_data, make_module, sgd


class Batches(L.Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.seen.append((batch, copy.deepcopy(module.policy.model)))


def test_a_batch_knows_how_old_its_samples_are():
    batches = Batches()
    fit(make_module(), make_data(updates_per_round=2), callbacks=[batches], max_epochs=2)
    found = [(batch.policy_version, batch.policy_lag, batch.is_only_step) for batch, _ in batches.seen]
    assert found == [(0, 0, False), (0, 1, False), (2, 0, False), (2, 1, False)]


def test_older_samples_are_weighted_by_the_learner_over_their_sampler_and_the_ratio_starts_at_1():
    batches = Batches()
    run = fit(make_module(optimizer=sgd), make_data(rounds_ahead=1), callbacks=[batches], max_epochs=3)
    (_, sampler), (batch, learner) = batches.seen[1:]
    assert (batch.policy_version, batch.policy_lag, batch.is_stale) == (1, 1, True)
    weights = (logprobs_under(learner, batch) - logprobs_under(sampler, batch)).exp().clamp(max=2)
    assert float((weights - 1).abs().mean()) > 0.01 and run.metrics[2]["policy/ratio"] == 1
    assert run.metrics[2]["importance/mean"] == pytest.approx(float(weights.mean()), abs=1e-5)
    assert run.metrics[2]["importance/spread"] == pytest.approx(float((weights - 1).abs().mean()), abs=1e-5)
    assert run.metrics[2]["importance/capped"] == pytest.approx(float((weights == 2).float().mean()))


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        (GRPO, {"epochs": 1, "lr": 0.5}),
        (GRPO, {"epochs": 1, "ahead": 2, "importance_cap": 1.1, "kl_coef": 0.5, "kl_target": 0.01, "kl_horizon": 24}),
        (GRPO, {"updates": 2, "clip": 0.05, "importance_cap": 1.1, "lr": 0.03}),
        (GRPO, {"objective": "gspo", "kl_in": "reward", "kl_estimator": "full", "kl_coef": 0.3}),
        (PPO, {"importance_cap": 1.1, "kl_coef": 0.3, "lr": 0.03}),
    ],
    ids=str,
)
@pytest.mark.lengthy
def test_rounds_ahead_give_the_plain_gradient(algorithm, settings):
    _, run, plain = check_against_plain(algorithm, **{"rounds": 3, "ahead": 1, **settings})
    assert plain.bites["importance_cap"]
    assert [metrics["kl/reference"] for metrics in run.metrics] == pytest.approx(plain.nats, abs=1e-4)


def test_a_policy_that_equals_its_reference_has_no_kl_however_old_the_samples():
    run = fit(make_module(reference_refresh=1, lr=0.1), make_data(rounds_ahead=1), max_epochs=3)
    assert run.metrics[2]["importance/spread"] > 0.1 and abs(run.metrics[2]["kl/reference"]) < 1e-4


def test_the_logged_kl_of_a_stale_round_is_the_learners_own():
    """With one token per completion, the true KL is a sum over the vocabulary."""
    module = make_module(sampling=Sampling(max_new_tokens=1), group_size=4000, lr=0.003)
    data = make_data(["ab"], prompts_per_round=1, rounds_ahead=1)
    batches = Batches()
    run = fit(module, data, callbacks=[batches], max_epochs=2)
    first, now = (model(torch.tensor([[3, 4]])).logits[0, -1].log_softmax(-1).detach() for _, model in batches.seen)
    true = float((now.exp() * (now - first)).sum())
    assert true > 0.05 and run.metrics[1]["kl/reference"] == pytest.approx(true, rel=0.2)


def test_a_subclass_finds_the_learners_old_logprobs_in_a_stale_round():
    class Reads(GRPO):
        def prepare(self, experience):
            assert torch.allclose(experience.old_logprobs, logprobs_under(self.policy.model, experience), atol=1e-5)
            return super().prepare(experience)

    assert fit(make_module(Reads), make_data(rounds_ahead=1), max_epochs=2).rounds[1].is_stale


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_the_loss_needs_no_trainer_and_no_data_module(algorithm):
    data = make_data(epochs_per_round=2)
    batches = Batches()
    run = fit(make_module(algorithm), data, callbacks=[batches], max_steps=1)
    alone = make_module(algorithm)
    alone.configure_model()
    assert float(alone.training_step(batches.seen[0][0], 0).detach()) == pytest.approx(
        run.metrics[0]["loss/total"], abs=1e-5
    )

"""Every sampler, with and without turns and lag, under each documented override, gives the plain gradient."""

import copy
from dataclasses import replace

import lightning as L
import pytest
import torch

from lit_rlhf import GRPO, OnPolicyModule, RolloutCallback, Sampling, UsageError
from lit_rlhf import functional as F
from lit_rlhf.callbacks import SampleObserver
from tests.environments.common import Echo
from tests.rollout.common import Plain, Remote, Served
from tests.runs import fit, make_data, make_module, never_ties

SAMPLERS = {"engine": lambda: None, "plain": Plain, "remote": Remote, "async": Served}


def look_up() -> str:
    """Answers at once."""
    return "No."


TURNS = {"single": {}, "tools": {"tools": [look_up], "max_turns": 2}, "dialogue": {"environment_factory": Echo}}


class OwnAlgorithm(OnPolicyModule):
    def prepare(self, experience):
        return experience.replace(
            advantages=experience.per_token(F.group_advantages(experience.scores, experience.groups))
        )

    def training_step(self, batch, batch_idx):
        output, old_logprobs = self.evaluate(batch)
        losses, _ = F.clipped_policy_loss(output.logprobs - old_logprobs, batch.advantages, clip=0.2)
        return batch.reduce(losses * self.sampler_weights(batch, old_logprobs))


class OwnStepAndState(GRPO):
    steps = 0

    def training_step(self, batch, batch_idx):
        self.steps += 1
        return super().training_step(batch, batch_idx)

    def run_state(self):
        return super().run_state() | {"steps": self.steps}


class DropsTheFirstGroup(RolloutCallback):
    def collect(self, trainer, module, data):
        collected = super().collect(trainer, module, data)
        return replace(collected, groups=collected.groups[1:])


class Keeps(SampleObserver):
    """Keeps the training samples, and the weights of every step."""

    def __init__(self):
        self.rounds = []
        self.models = {}

    def on_samples(self, trainer, module, stage, groups):
        self.rounds.append(groups)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.models[trainer.global_step] = copy.deepcopy(module.policy.model)


OVERRIDES = {
    "none": (GRPO, []),
    "prepare and training_step": (OwnAlgorithm, []),
    "training_step and run_state": (OwnStepAndState, []),
    "collect": (GRPO, [DropsTheFirstGroup]),
}


def logprobs_of(model, sample):
    ids = sample.episode.ids
    logits = model(torch.tensor([sample.prompt.ids + ids])).logits[0, -len(ids) - 1 : -1]
    return logits.log_softmax(-1)[range(len(ids)), ids][torch.tensor(sample.episode.action_mask)]


def plain_gradient(learner, sampler, groups):
    """Return the gradient of one step, with importance weights from the two models themselves."""
    losses = []
    for group in groups:
        scores = torch.tensor([sample.score.total for sample in group])
        for sample, advantage in zip(group, (scores - scores.mean()) / (scores.std() + 1e-6), strict=True):
            logprobs = logprobs_of(learner, sample)
            weights = (logprobs - logprobs_of(sampler, sample)).exp().clamp(max=2).detach()
            losses.append(-advantage * weights * logprobs)
    names, parameters = zip(*learner.named_parameters(), strict=True)
    gradients = torch.autograd.grad(torch.cat(losses).mean(), parameters)
    return {f"policy.model.{name}": gradient for name, gradient in zip(names, gradients, strict=True)}


@pytest.mark.lengthy
@pytest.mark.parametrize("override", OVERRIDES)
@pytest.mark.parametrize("rounds_ahead", [0, 1])
@pytest.mark.parametrize("turns", TURNS)
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_the_second_round_gives_the_plain_gradient(caller, sampler, turns, rounds_ahead, override):
    algorithm, callbacks = OVERRIDES[override]
    options = {"sampler": SAMPLERS[sampler](), "sampling": Sampling(max_new_tokens=60), **TURNS[turns]}
    module = make_module(algorithm, caller, never_ties, kl_coef=0.0, group_size=3, lr=0.003, **options)
    keeps = Keeps()
    data = make_data(prompts_per_round=2, rounds_ahead=rounds_ahead)
    run = fit(module, data, callbacks=[keeps, *(kind() for kind in callbacks)], max_epochs=2)

    groups = keeps.rounds[1][len(callbacks) :]
    assert run.rounds[1].policy_version == 1 - rounds_ahead and len(run.rounds[1]) == 3 * len(groups)
    assert ("importance/mean" in run.metrics[1]) == bool(rounds_ahead)
    expected = plain_gradient(keeps.models[1], keeps.models[1 - rounds_ahead], groups)
    assert any(gradient.abs().max() > 1e-3 for gradient in expected.values())
    torch.testing.assert_close(run.gradients[1], expected, rtol=1e-3, atol=1e-5)


def test_an_override_of_collect_that_drops_the_round_is_refused():
    class ReturnsAList(RolloutCallback):
        def collect(self, trainer, module, data):
            return super().collect(trainer, module, data).groups

    with pytest.raises(UsageError, match=r"replace\(round, groups="):
        fit(make_module(), make_data(rounds_ahead=1), callbacks=[ReturnsAList()])


def test_a_second_fit_goes_on_with_the_queue_and_the_cursor():
    def run(*epochs):
        module, data, keeps = make_module(), make_data(rounds_ahead=1), Keeps()
        trainer = L.Trainer(accelerator="cpu", barebones=True, callbacks=[keeps])
        for trainer.fit_loop.max_epochs in epochs:
            trainer.fit(module, datamodule=data)
        return [[sample.prompt.text for group in groups for sample in group] for groups in keeps.rounds], data.cursor

    assert run(2, 3) == run(3)

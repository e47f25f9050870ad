import warnings
from dataclasses import replace

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from lit_rlhf import GRPO, PPO, Episode, Sampling, UsageError
from lit_rlhf.callbacks import HealthCheck
from tests.runs import fit, letter_share, make_data, make_module


def health_warnings(module, data=None, *, max_epochs=7, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(module, data, max_epochs=max_epochs, **options)
    messages = [str(warning.message) for warning in caught]
    return [message for message in messages if message.startswith("Over the last")]


class Scripted:
    """A sampler that never stops. If it `reports` log-probs, it claims to have been sure of every token."""

    def __init__(self, *, reports):
        self.reports = reports

    def sample(self, policy, requests, sampling):
        logprobs = [0.0, 0.0] if self.reports else None
        seeds = []
        for request in requests:
            seeds += request.seeds
        return [Episode(ids=[3 + seed % 13, 4], truncated=True, logprobs=logprobs) for seed in seeds]


def constant(completions):
    return [1.0] * len(completions)


def test_a_healthy_run_is_quiet():
    assert health_warnings(make_module(lr=1e-3)) == []


def test_zero_variance_groups():
    (message,) = health_warnings(make_module(reward=constant))
    assert "100% of the groups" in message
    assert "zero-variance" in message
    assert "`group_size`" in message


def test_truncated_answers():
    data = make_data([{"question": "ab", "answer": "#### 1"}])
    (message,) = health_warnings(make_module(sampler=Scripted(reports=False), lr=0.0), data)
    assert "100% of the completions" in message
    assert "`sampling.max_new_tokens`" in message


@pytest.mark.parametrize("first_round_is_known", [True, False])
def test_a_policy_that_has_learnt_to_run_on_is_not_given_more_tokens(first_round_is_known):
    class EndsAtFirst(Scripted):
        def sample(self, policy, requests, sampling):
            episodes = super().sample(policy, requests, sampling)
            return [replace(episode, truncated=module.global_step > 0) for episode in episodes]

    class Upgraded(Callback):
        def on_train_epoch_start(self, trainer, module):
            if not first_round_is_known:
                health.load_state_dict({"first_entropy": None})

    module = make_module(sampler=EndsAtFirst(reports=False), lr=0.0)
    data = make_data([{"question": "ab", "answer": "#### 1"}])
    (message,) = health_warnings(module, data, callbacks=[health := HealthCheck(), Upgraded()])
    assert "up to round 6, 100% of the completions" in message and "paying for length" in message
    assert ("In the first round 0% did" in message) == first_round_is_known
    assert "max_new_tokens" not in message


@pytest.mark.parametrize(("algorithm", "group_size"), [(GRPO, 4), (PPO, 1)])
@pytest.mark.parametrize("pay_for_running_on", [1, -1])
def test_more_tokens_are_advised_only_if_running_out_of_them_does_not_pay(pay_for_running_on, algorithm, group_size):
    class SeldomEnds(Scripted):
        def sample(self, policy, requests, sampling):
            first, *others = super().sample(policy, requests, sampling)
            return [replace(first, truncated=False), *others]

    def reward(truncated):
        return [pay_for_running_on * each for each in truncated]

    module = make_module(algorithm, reward=reward, sampler=SeldomEnds(reports=False), lr=0.0, group_size=group_size)
    data = make_data([{"question": "ab", "answer": "#### 1"}], prompts_per_round=12 // group_size)
    (message,) = health_warnings(module, data)
    assert ("`sampling.max_new_tokens`" in message) == (pay_for_running_on < 0)
    assert ("tended to score higher" in message) == (pay_for_running_on > 0)


def test_a_warning_ends_with_the_command_that_inspects_its_run(tmp_path):
    root = tmp_path / "my run"
    (message,) = health_warnings(make_module(reward=constant), default_root_dir=root, logger=CSVLogger(root))
    assert message.endswith(f"run: lit-rlhf inspect '{root}'")


def test_plain_text_may_run_to_the_limit():
    assert health_warnings(make_module(sampler=Scripted(reports=False), lr=0.0)) == []


def test_runaway_kl_and_collapsed_entropy():
    module = make_module(reward=letter_share, kl_coef=1e-6, lr=0.03, sampling=Sampling(max_new_tokens=20), group_size=8)
    messages = health_warnings(module, max_epochs=20, callbacks=[HealthCheck(rounds=2, ignore=["tied"])])
    kl, entropy = sorted(messages)
    assert "ran away" in kl
    assert "`kl_coef`" in kl
    assert "entropy collapsed" in entropy
    assert "`entropy_coef`" in entropy


def test_sampler_and_learner_apart():
    (message,) = health_warnings(make_module(sampler=Scripted(reports=True), lr=0.0))
    assert "apart" in message
    assert "`importance_cap`" in message


def test_an_unknown_symptom_is_refused():
    with pytest.raises(UsageError, match="choose one of tied"):
        HealthCheck(ignore=["ties"])

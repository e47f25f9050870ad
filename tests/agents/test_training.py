"""Training with an agent: the same run whatever the timing, the ranks and the resumes."""

import pytest
import torch

from lit_rlhf import GRPO, PPO, Distillation, OnlineDPO
from tests.agents.episodes import RESEARCH, letters
from tests.environments.common import save_caller
from tests.runs import fit, make_data, sgd


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return save_caller(tmp_path_factory.mktemp("policy"))


def make_module(policy, algorithm=GRPO, **options):
    teacher = [policy] if algorithm is Distillation else []
    return algorithm(policy, *teacher, letters, **RESEARCH | {"optimizer": sgd} | options)


def data(**options):
    return make_data(["ab", "cd", "e"], **{"prompts_per_round": 2} | options)


def weights(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.policy.parameters()])


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_the_order_in_which_parallel_calls_arrive_changes_no_sample_and_no_weight(policy, algorithm):
    modules = [make_module(policy, algorithm) for _ in range(2)]
    first, second = (fit(module, data(), max_epochs=2) for module in modules)
    for one, other in zip(first.rounds, second.rounds, strict=True):
        assert torch.equal(one.ids, other.ids)
    assert torch.equal(*map(weights, modules))
    assert any(gradient.any() for gradient in first.gradients[0].values())
    assert first.metrics[0]["episode/turns"] == 10
    assert first.metrics[0]["episode/branches"] >= 6
    assert first.metrics[0]["policy/sampler_gap"] < 1e-5


@pytest.mark.parametrize("algorithm", [OnlineDPO, Distillation])
def test_the_other_on_policy_algorithms_train_an_agent(policy, algorithm):
    recorder = fit(make_module(policy, algorithm), data())
    assert any(gradient.any() for gradient in recorder.gradients[0].values())
    assert recorder.metrics[0]["policy/sampler_gap"] < 1e-5

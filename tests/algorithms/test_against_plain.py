"""Each step's gradient, against the algorithms as `plain.py` writes them out. Rounds have two steps, so clips bite."""

import copy
import math
from functools import partial

import pytest
import torch
import transformers

from lit_rlhf import GRPO, PPO, Episode, UsageError
from lit_rlhf.rewards import Reward
from tests.algorithms.common import Scripted, check_against_plain
from tests.algorithms.plain import PlainGRPO
from tests.runs import never_ties
from tests.tiny import EOS, make_model

ESTIMATORS = ["k1", "k2", "k3", "abs", "full"]


def another_model(**options):
    return make_model(vocab_size=16, seed=1, **options)


def test_one_step_of_grpo_with_its_defaults():
    check_against_plain(GRPO, epochs=1, temperature=1.0)


@pytest.mark.parametrize("fast_path", [True, False])
def test_grpo_with_clipping_kl_and_an_entropy_bonus(fast_path):
    settings = {"reference": another_model(), "kl_coef": 0.3, "entropy_coef": 0.2, "clip": 0.1}
    module, run, plain = check_against_plain(GRPO, extra={"fast_path": fast_path}, **settings)
    assert module.policy.fast is fast_path
    assert plain.bites["clip_low"] and plain.bites["clip_high"]
    assert len(set(run.rounds[0].lengths.tolist())) > 2
    clipped = plain.bites["clip_low"] + plain.bites["clip_high"]
    assert run.metrics[0]["policy/clip_fraction"] == pytest.approx(clipped / (2 * len(run.rounds[0].ids)))
    assert run.metrics[0]["kl/reference"] == pytest.approx(plain.nats[0], rel=1e-4)


def test_one_step_of_ppo_with_its_defaults():
    check_against_plain(PPO, epochs=1, temperature=1.0, extra={"value_init": "zero"})


@pytest.mark.parametrize("fast_path", [True, False])
@pytest.mark.parametrize("separate", [False, True], ids=["shared trunk", "separate critic"])
def test_ppo_with_both_clips_kl_and_an_entropy_bonus(separate, fast_path):
    critic = {}
    if separate:
        critic["critic"] = another_model(kind=transformers.AutoModel, hidden_size=16)
    settings = {"kl_coef": 0.3, "entropy_coef": 0.2, "clip": 0.05, "gamma": 0.9, "gae_lambda": 0.7, "value_coef": 0.3}
    extra = {"fast_path": fast_path}
    _, _, plain = check_against_plain(PPO, reference=another_model(), lr=0.03, extra=extra, **settings, **critic)
    assert plain.bites["clip_low"] and plain.bites["clip_high"] and plain.bites["value_clip"]


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
def test_several_updates_over_several_rounds(algorithm):
    check_against_plain(algorithm, rounds=2, updates=2, lr=0.02, kl_coef=0.5)


@pytest.mark.parametrize(
    "settings",
    [{"whiten_advantages": False, "value_clip": None}, {"pooled_value": True}, {"aggregation": "sequence"}],
    ids=str,
)
def test_ppo_variants(settings):
    check_against_plain(PPO, reference=another_model(), lr=0.03, **settings)


@pytest.mark.parametrize(
    ("settings", "must_bite"),
    [
        ({"advantage": "dr_grpo", "aggregation": "constant"}, []),
        ({"advantage": "rloo", "aggregation": "sequence"}, []),
        ({"advantage": "reinforce++"}, []),
        ({"advantage": "reinforce++", "kl_in": "reward", "kl_estimator": "k1", "kl_coef": 0.3}, []),
        ({"objective": "gspo", "aggregation": "sequence", "clip": 0.05}, ["clip_low", "clip_high"]),
        ({"objective": "cispo", "clip": 1.0, "clip_high": 0.1}, ["clip_high"]),
        ({"clip": 0.05, "clip_high": 0.2}, ["clip_low", "clip_high"]),
        ({"mask_truncated": True}, ["truncated"]),
        ({"dual_clip": 1.05}, ["dual_clip"]),
        ({"ratio_cap": 1.05}, ["ratio_cap"]),
        ({"advantage": "dr_grpo", "missing_eos_penalty": 0.7, "reward_clip": 1.0}, ["truncated"]),
        ({"kl_estimator": "k2", "kl_clamp": 0.2}, ["kl_clamp"]),
        ({"advantage": "batch_scaled"}, []),
        ({"objective": "sapo", "aggregation": "sequence", "sapo_tau_positive": 2.0, "sapo_tau_negative": 5.0}, []),
        ({"objective": "sapo"}, []),
        ({"top_entropy_quantile": 0.3, "mask_truncated": True}, ["entropy"]),
        ({"off_policy_threshold": 0.05, "updates": 2}, [("off_policy", True), ("off_policy", False), ("near", True)]),
    ],
    ids=str,
)
@pytest.mark.lengthy
def test_grpo_variants(settings, must_bite):
    _, _, plain = check_against_plain(GRPO, reference=another_model(), **settings)
    assert [name for name in must_bite if not plain.bites[name]] == []


@pytest.mark.parametrize(
    ("algorithm", "place", "estimator"),
    [
        *[(GRPO, "loss", estimator) for estimator in ESTIMATORS],
        *[(PPO, "reward", estimator) for estimator in ESTIMATORS],
        (GRPO, "reward", "k1"),
        (PPO, "loss", "k3"),
    ],
)
@pytest.mark.lengthy
def test_kl_to_the_reference(algorithm, place, estimator):
    settings = {"kl_coef": 0.5, "kl_estimator": estimator, "kl_in": place}
    check_against_plain(algorithm, reference=another_model(), epochs=1, **settings)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_kl_to_the_policy_that_sampled_the_round(estimator):
    rounds = 2 if estimator in ("k3", "full") else 1  # in a second round, that policy is no longer the first one
    check_against_plain(GRPO, rounds=rounds, kl_coef=0.5, kl_estimator=estimator, kl_to="sampler")


@pytest.mark.parametrize(("target", "direction"), [(0.01, 1), (100.0, -1)])
def test_adaptive_kl_answers_to_the_round_before(target, direction):
    settings = {"kl_coef": 0.5, "kl_target": target, "kl_horizon": 24}
    _, run, _ = check_against_plain(PPO, reference=another_model(), rounds=3, epochs=1, lr=0.01, **settings)
    expected = [0.5 * (1 + direction * 0.2 * 12 / 24) ** done for done in range(3)]
    assert [metrics["kl/coef"] for metrics in run.metrics] == pytest.approx(expected)


def test_a_refreshed_reference_is_the_policy_of_every_second_round():
    _, run, _ = check_against_plain(GRPO, rounds=4, epochs=1, kl_coef=0.5, reference_refresh=2)
    assert [abs(metrics["kl/reference"]) < 1e-4 for metrics in run.metrics] == [True, False, True, False]


class OtherWeights:
    """An outside sampler whose model is not the learner's."""

    def __init__(self):
        self.model = another_model()

    def sample(self, policy, requests, sampling):
        return [self.episode(request.prompt_ids, seed, sampling) for request in requests for seed in request.seeds]

    def episode(self, prompt, seed, sampling):
        generator = torch.Generator().manual_seed(seed)
        ids = []
        logprobs = []
        while len(ids) < 3 and EOS not in ids:
            probs = (self.model(torch.tensor([prompt + ids])).logits[0, -1] / sampling.temperature).softmax(-1)
            ids.append(int(torch.multinomial(probs, 1, generator=generator)))
            logprobs.append(math.log(probs[ids[-1]]))
        return Episode(ids=ids, logprobs=logprobs, truncated=EOS not in ids)


@pytest.mark.parametrize(("algorithm", "epochs"), [(GRPO, 1), (GRPO, 2), (PPO, 1)])
def test_importance_weights_correct_for_an_outside_sampler(algorithm, epochs):
    extra = {"sampler": OtherWeights()}
    _, run, plain = check_against_plain(algorithm, epochs=epochs, lr=0.03, importance_cap=1.2, extra=extra)
    assert plain.bites["importance_cap"]
    assert run.metrics[0]["policy/sampler_gap"] > 0.1


def test_an_outside_samplers_logprobs_never_stand_in_for_the_old_policys():
    check_against_plain(GRPO, extra={"sampler": OtherWeights()})


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(GRPO, {}), (GRPO, {"objective": "gspo"}), (GRPO, {"advantage": "reinforce++", "kl_in": "reward"}), (PPO, {})],
    ids=str,
)
def test_a_tools_tokens_are_read_but_not_trained_on(algorithm, settings):
    sampler = Scripted(
        Episode(ids=[3, 4, 5, 6, EOS], chosen=[True, False, False, True, True]),
        Episode(ids=[7, 8, 9], chosen=[True, True, False], truncated=True),
        [10, EOS],
    )
    check_against_plain(algorithm, reference=another_model(), lr=0.03, extra={"sampler": sampler}, **settings)


def by_token(completion_ids):
    return [[token / 10 for token in ids] for ids in completion_ids]


@pytest.mark.parametrize(("algorithm", "settings"), [(GRPO, {}), (GRPO, {"advantage": "reinforce++"}), (PPO, {})])
def test_per_token_rewards_fall_on_their_own_tokens(algorithm, settings):
    check_against_plain(algorithm, reward=[by_token, never_ties], epochs=1, **settings)


def some_unscored(completion_ids):
    return [None if index % 5 == 1 else score for index, score in enumerate(never_ties(completion_ids))]


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [(GRPO, {"advantage": "rloo"}), (GRPO, {"advantage": "reinforce++"}), (GRPO, {"objective": "gspo"}), (PPO, {})],
    ids=str,
)
def test_unscored_completions_count_for_nothing(algorithm, settings):
    check_against_plain(algorithm, reward=some_unscored, lr=0.03, **settings)


@pytest.mark.parametrize("as_folder", [False, True])
def test_a_critic_from_a_reward_model_starts_with_its_trunk_and_head(tmp_path, as_folder):
    scorer = another_model(kind=transformers.AutoModelForSequenceClassification, num_labels=1)
    scorer.save_pretrained(tmp_path)
    head = scorer.score.weight.detach().clone()
    extra = {"critic": str(tmp_path) if as_folder else scorer}
    module, *_ = check_against_plain(PPO, critic=copy.deepcopy(scorer.base_model), epochs=1, lr=0.0, extra=extra)
    assert torch.equal(module.critic.head.weight, head)
    assert not module.critic.head.bias.any()


def test_gdpo_standardises_each_reward_by_itself():
    def huge_and_partial(completion_ids):
        return [None if ids[0] % 4 == 0 else 100.0 * len(ids) for ids in completion_ids]

    rewards = [never_ties, Reward(huge_and_partial, weight=0.5), Reward(never_ties, "logged", weight=0.0)]
    plain_kind = partial(PlainGRPO, reward_weights=(1, 0.5, 0))
    _, run, _ = check_against_plain(GRPO, reward=rewards, advantage="gdpo", plain_kind=plain_kind)
    assert run.rounds[0].terms.isnan().any()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"advantage": "gdpo", "missing_eos_penalty": 1.0}, "nothing may change their total"),
        ({"objective": "sapo", "clip_high": 0.3}, "clips nothing"),
        ({"top_entropy_quantile": 0}, "top_entropy_quantile"),
        ({"off_policy_threshold": -1}, "off_policy_threshold"),
    ],
)
def test_an_option_of_grpo_that_cannot_hold_is_refused(options, named):
    with pytest.raises(UsageError, match=named):
        GRPO("model", never_ties, **options)

"""A tiny random model learns to write `a`."""

import lightning as L
import pytest

from lit_rlhf import GRPO, PPO, Sampling
from tests.runs import fit, letter_share, make_data, make_module
from tests.tiny import make_model


def a_alone(completions):
    """With `ENDS_ON_A`, a task whose best answer is not a truncated one."""
    return [float(text == "a") for text in completions]


ENDS_ON_A = Sampling(max_new_tokens=6, stop=["a"])
KL_IN_REWARD = {"kl_coef": 0.002, "kl_in": "reward", "kl_estimator": "k1"}
RECIPES = {
    "grpo": (GRPO, {"kl_coef": 0.01}),
    "dr_grpo": (GRPO, {"advantage": "dr_grpo", "aggregation": "constant"}),
    "rloo": (GRPO, {"advantage": "rloo", "aggregation": "constant", **KL_IN_REWARD}),
    "reinforce++": (GRPO, {"advantage": "reinforce++", **KL_IN_REWARD}),
    "gspo": (GRPO, {"objective": "gspo", "aggregation": "sequence"}),
    "cispo": (GRPO, {"objective": "cispo", "clip": 1.0, "clip_high": 1.0}),
    "dual clip": (GRPO, {"dual_clip": 3.0}),
    "dapo": (GRPO, {"clip_high": 0.28, "refill_tries": 1, "missing_eos_penalty": 0.01}),
    "refreshed reference": (GRPO, {"kl_coef": 0.1, "reference_refresh": 2}),
    "importance weights": (GRPO, {"importance_cap": 2.0}),
    "warm-up and decay": (GRPO, {"warmup_steps": 2, "lr_decay": "cosine", "lr": 2e-2}),
    "mask truncated": (GRPO, {"mask_truncated": True, "sampling": ENDS_ON_A, "reward": a_alone}),
    "ppo": (PPO, {"kl_coef": 0.002}),
    "ppo with a separate critic": (PPO, {}),
    "ppo with pooled values": (PPO, {"pooled_value": True}),
}


class StopWhenSolved(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.should_stop = bool(trainer.callback_metrics["reward/mean"] > 0.85)


@pytest.mark.filterwarnings("ignore:After 1 `refill_tries`")
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.lengthy
def test_solves_the_toy_task(recipe):
    algorithm, settings = RECIPES[recipe]
    policy = make_model(vocab_size=16, num_hidden_layers=1, initializer_range=0.02)
    settings = {"kl_coef": 0.0, **settings}
    if "separate" in recipe:
        settings["critic"] = policy
    settings = {"reward": letter_share, "sampling": Sampling(max_new_tokens=6), **settings}
    module = make_module(algorithm, policy, group_size=8, **settings)
    run = fit(module, make_data(prompts_per_round=4, epochs_per_round=2), callbacks=[StopWhenSolved()], max_epochs=16)
    rewards = [metrics["reward/mean"] for metrics in run.metrics]
    assert rewards[0] < 0.15 and rewards[-1] > 0.85, rewards

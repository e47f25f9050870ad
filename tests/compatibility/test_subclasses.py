"""Ways of extending a module or a model that worked at a71feed, and would fail silently if they were bypassed."""

import copy

import pytest
import torch
from torch import nn

from lit_rlhf import GRPO, PPO, ExperienceDataModule, LoRA, OnPolicyModule, RewardModeling
from tests.algorithms.common import OwnModel
from tests.runs import PROMPTS, fit, make_data, make_module
from tests.tiny import make_model


def test_a_hook_that_adds_noise_in_train_mode_stays_off_after_a_sanity_check():
    model = make_model(vocab_size=16)
    model.get_input_embeddings().register_forward_hook(lambda m, _, out: out + torch.randn_like(out) * m.training)
    run = fit(
        make_module(policy=model, kl_coef=0.0), make_data(val_prompts=["ab"]), num_sanity_val_steps=1, max_epochs=2
    )
    assert max(each["policy/sampler_gap"] for each in run.metrics) < 1e-5


def test_a_hook_sees_eval_mode_while_sampling():
    model, modes = make_model(vocab_size=16), []
    model.get_input_embeddings().register_forward_hook(lambda module, *_: modes.append(module.training))
    module = make_module(policy=model, kl_coef=0.0)
    module.verify_fast_paths()
    modes.clear()
    module.generate(["ab"])
    assert set(modes) == {False} and model.training


@pytest.mark.parametrize("lora", [None, LoRA(r=2)])
def test_an_auxiliary_loss_that_a_layer_stores_is_that_of_the_step(lora):
    model, seen = make_model(vocab_size=16), []
    layer = model.model.layers[0]

    class Storing(type(layer)):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            self.auxiliary = output.square().mean()
            return output

    class WithIt(GRPO):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            seen.append(layer.auxiliary)
            return loss + layer.auxiliary

    layer.__class__ = Storing
    module = make_module(WithIt, model, lora=lora, kl_coef=0.0)
    fit(module, max_epochs=2)
    assert module.policy.fast and all(each.requires_grad for each in seen) and seen[0] != seen[1]


def test_a_model_of_the_users_keeps_its_state_while_it_samples():
    calls = []

    class Counting(OwnModel):
        count = 0

        def forward(self, ids):
            self.count += 1
            calls.append(ids)
            return super().forward(ids)

    fit(make_module(policy=(model := Counting()), kl_coef=0.0))
    assert model.count == len(calls) > 8


def test_a_replaced_policy_is_the_one_that_samples():
    class Replacing(GRPO):
        def configure_model(self):
            super().configure_model()
            self.policy = copy.deepcopy(self.policy)

    assert fit(make_module(Replacing), max_epochs=2).metrics[1]["policy/sampler_gap"] < 1e-5


def test_a_subclass_may_add_networks_and_attributes_of_its_own():
    class WithHeads(GRPO):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.critic, self.limits, self.optimization = nn.Linear(2, 1), (0, 1), "mine"
            nn.init.ones_(self.critic.weight)

        def build_networks(self):
            super().build_networks()
            self.head = nn.Linear(self.policy.model.config.hidden_size, 1)

    first, second = make_module(WithHeads), make_module(WithHeads)
    fit(first)
    assert "critic.weight" in second.state_dict() and torch.equal(first.head.weight, second.head.weight)


def test_options_that_are_set_before_the_models_load_hold():
    def gradients(given, assigned):
        module = make_module(PPO, lora=LoRA(r=2), **given)
        for name, value in assigned.items():
            setattr(module, name, value)
        return fit(module, max_epochs=2).gradients

    options = {"reference_refresh": 1, "pooled_value": True, "value_init": "orthogonal"}
    torch.testing.assert_close(gradients({}, options), gradients(options, {}), rtol=0, atol=0)


def test_a_reward_models_options_that_are_set_before_it_loads_hold(base):
    module = RewardModeling(base)
    module.bin_values, module.template = [1, 3, 5], "{response}"
    module.configure_model()
    config = module.policy.model.config
    assert (config.num_labels, config.bin_values, config.reward_template) == (3, [1, 3, 5], "{response}")


def test_a_second_base_class_gets_its_options_and_keeps_its_defaults():
    class Exploring(OnPolicyModule):
        def __init__(self, *args, bonus=0, entropy_coef=0.5, **kwargs):
            super().__init__(*args, entropy_coef=entropy_coef, **kwargs)
            self.bonus = bonus

    class Both(GRPO, Exploring):
        pass

    module = make_module(Both, bonus=3, clip=0.1)
    assert (module.bonus, module.entropy_coef, module.kl_coef, module.clipping.clip) == (3, 0.5, 0.04, 0.1)


def test_a_data_module_may_choose_a_rounds_prompts_and_move_the_cursor():
    class Shortest(ExperienceDataModule):
        def take(self, count, *, cursor, seed):
            prompts, cursor = super().take(2 * count, cursor=cursor, seed=seed)
            return sorted(prompts, key=lambda prompt: len(prompt.ids))[:count], cursor

    data = Shortest(PROMPTS, prompts_per_round=2, shuffle=False)
    assert [len(prompt) for prompt in fit(make_module(), data).rounds[0].prompts] == [1, 2] and data.cursor == 4

"""What the docs of 71a96b9 tell users that they can do with a module, beside the examples in extensions.py."""

import lightning as L
import pytest
import torch

from lit_rlhf import DPO, GRPO, PPO, ExampleDataModule
from tests.runs import fit, make_data, make_module, make_trainer
from tests.tiny import make_model, make_tokenizer


def test_a_callback_may_set_the_entropy_coefficient():
    """docs/from-trl.md shows this."""

    class SetsEntropy(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            module.entropy_coef = 0.5

    assigned = fit(make_module(), callbacks=[SetsEntropy()]).gradients
    torch.testing.assert_close(assigned, fit(make_module(entropy_coef=0.5)).gradients, rtol=0, atol=0)
    without_bonus = fit(make_module()).gradients
    assert any(not torch.equal(assigned[0][name], gradient) for name, gradient in without_bonus[0].items())


def test_networks_can_be_read_after_configure_model_and_a_given_policy_before_it():
    """docs/embedding.md shows this."""
    model = make_model(vocab_size=16)
    module = make_module(PPO, model)
    assert module.policy.model is model
    for name in ("reference", "critic"):
        with pytest.raises(AttributeError, match=f"`{name}` is not loaded yet"):
            getattr(module, name)
    module.configure_model()
    assert module.policy.model is model
    assert module.reference is not None and module.critic is not None


def test_a_subclass_adds_its_own_run_state_and_need_not_call_the_parents_hooks(tmp_path):
    """docs/checkpoints.md and docs/architecture.md show this."""

    class Counting(GRPO):
        starts = 0

        def on_train_start(self):
            self.starts += 1

        def run_state(self):
            return super().run_state() | {"starts": self.starts}

        def load_run_state(self, state):
            super().load_run_state(state)
            self.starts = state["starts"]

    trainer = make_trainer()
    trainer.fit(make_module(Counting), datamodule=make_data())
    trainer.save_checkpoint(tmp_path / "one.ckpt")
    resumed = make_module(Counting)
    fit(resumed, ckpt_path=tmp_path / "one.ckpt", max_epochs=2)
    assert resumed.starts == 2


def test_a_subclass_of_dpo_replaces_the_preference_loss():
    """docs/from-trl.md shows this."""

    class LearnsNothing(DPO):
        def preference_loss(self, batch, rewards):
            return 0 * super().preference_loss(batch, rewards)

    module = LearnsNothing(make_model(), tokenizer=make_tokenizer(chat=False), lr=0.1)
    make_trainer().fit(module, datamodule=ExampleDataModule([{"prompt": "a", "chosen": "b", "rejected": "c"}]))
    torch.testing.assert_close(module.policy.model.state_dict(), make_model().state_dict(), rtol=0, atol=0)

"""What `PolicyModule` guarantees to subclasses, and what it refuses."""

import copy

import pytest
import torch
from torch import nn

from lit_rlhf import GRPO, PPO, UsageError
from lit_rlhf.modules import base
from tests.runs import fit, make_data, make_module, make_trainer


@pytest.mark.parametrize("name", ["policy", "reference", "critic"])
def test_a_network_that_is_replaced_after_loading_is_refused(name, tmp_path):
    module = make_module(PPO)
    module.configure_model()
    setattr(module, name, copy.deepcopy(getattr(module, name)))
    for use in (lambda: fit(module), lambda: module.generate(["ab"]), lambda: module.export(tmp_path)):
        with pytest.raises(UsageError, match=f"`{name}` was replaced after it was loaded"):
            use()


def test_a_subclass_may_add_networks_whose_new_weights_follow_the_seed():
    class WithHeads(GRPO):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.critic = nn.Linear(2, 1)

        def build_networks(self):
            super().build_networks()
            self.head = nn.Linear(self.policy.model.config.hidden_size, 1)

    trained = make_module(WithHeads)
    fit(trained)
    untrained = make_module(WithHeads)
    assert "critic.weight" in untrained.state_dict()
    assert torch.equal(trained.head.weight, untrained.head.weight)


def test_only_a_checkpoint_describes_the_policy(tmp_path, monkeypatch):
    trainer = make_trainer(max_epochs=2)
    with monkeypatch.context() as patched:
        patched.setattr(base, "describe_policy", lambda networks: pytest.fail("A round described the policy."))
        trainer.fit(make_module(), datamodule=make_data())
    trainer.save_checkpoint(tmp_path / "two.ckpt")
    state = torch.load(tmp_path / "two.ckpt", weights_only=True)["lit_rlhf"]["state"]
    assert " ".join(sorted(state)) == "date defaults kl optimizer optimizer_name policy prompt_format scores seed tools"

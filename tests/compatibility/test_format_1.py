"""A checkpoint of format 1, saved in the middle of a round, must always resume. Never write the fixture again.

It came from `train(max_steps=3)` and `trainer.save_checkpoint`, and EXPECTED from that run when it was not stopped.
"""

from pathlib import Path

import pytest
import torch
import transformers

from lit_rlhf import PPO, ExperienceDataModule, Sampling
from tests.runs import Recorder, make_trainer
from tests.tiny import LETTERS, make_tokenizer

FIXTURE = Path(__file__).parent / "a71feed" / "format_1.ckpt"
EXPECTED = {
    "reward/mean": 0.5,
    "kl/reference": 0.391039,
    "kl/coef": 0.03872,
    "loss/value": 0.1063,
    "optimizer/grad_norm": 1.50055,
}


def a_and_length(completions):
    return [text.count("a") + len(text) / 10 for text in completions]


def make_module():
    """The weights do not matter: the checkpoint holds the policy's and, since it is a module, the reference's."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=16, eos_token_id=0, initializer_range=0.3, **sizes)
    options = {"group_size": 2, "kl_target": 1.0, "kl_horizon": 10, "normalize_rewards": True, "lr": 0.01}
    policy = transformers.LlamaForCausalLM(config)
    tokenizer = make_tokenizer(LETTERS)
    return PPO(policy, a_and_length, tokenizer=tokenizer, sampling=Sampling(max_new_tokens=6), **options)


def train(ckpt_path=None, **limit):
    recorder = Recorder()
    trainer = make_trainer(callbacks=[recorder], **limit)
    data = ExperienceDataModule(["ab", "cde", "f", "ghij", "klm"], prompts_per_round=3, updates_per_round=2)
    trainer.fit(make_module(), datamodule=data, ckpt_path=ckpt_path)
    return trainer, recorder


def outcome(trainer, recorder):
    names = ("reward/mean", "kl/reference", "kl/coef", "loss/value", "optimizer/grad_norm")
    return {name: recorder.metrics[-1][name] for name in names}


def test_it_resumes_into_the_run_that_it_came_from():
    saved = torch.load(FIXTURE, weights_only=True)
    assert saved["lit_rlhf"]["format_version"] == 1 and saved["ExperienceDataModule"]["experience"]
    trainer, recorder = train(FIXTURE, max_epochs=3)
    assert (len(recorder.gradients), trainer.global_step) == (3, 6)
    assert outcome(trainer, recorder) == pytest.approx(EXPECTED, rel=1e-3)


def test_it_loads_as_a_module():
    like = make_module()
    module = PPO.load_from_checkpoint(FIXTURE, policy=like.policy.model, tokenizer=like.tokenizer, reward=a_and_length)
    torch.testing.assert_close(module.state_dict(), torch.load(FIXTURE, weights_only=True)["state_dict"])

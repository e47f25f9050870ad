"""Each stage's export is the next stage's input."""

import pytest
import torch
import transformers

from lit_rlhf import PPO, LoRA
from lit_rlhf.rewards import ClassifierReward, RewardModel
from lit_rlhf.tasks import Dates, new_model
from tests.algorithms.offline.common import (
    CLASSIFIER,
    PAIRS,
    WORDS,
    assert_same_weights,
    encoder,
    make_examples,
    make_stage,
    train,
)
from tests.cli.common import export
from tests.runs import fit, make_module
from tests.tiny import CHAT_TEMPLATE, make_tokenizer, save_model


def trained_logits(module, data):
    with torch.no_grad():
        return torch.cat([module.policy(batch) for batch in data.train_dataloader()])


def test_from_scratch_through_sft_dpo_and_a_reward_model_to_ppo(tmp_path):
    base, sft, dpo, reward = (str(tmp_path / name) for name in ("base", "sft", "dpo", "reward"))
    new_model(base, hidden_size=32)
    for name, source, target, wording in (
        ("sft", base, sft, {"chat_template": CHAT_TEMPLATE}),
        ("dpo", sft, dpo, {"chat": True}),
        ("pairs", sft, reward, {}),
    ):
        module = make_stage(name, source)
        train(module, make_examples(name, **wording))
        module.export(target)
        assert_same_weights(module.policy.model, type(module.policy.model).from_pretrained(target))
        assert transformers.AutoTokenizer.from_pretrained(target).chat_template == CHAT_TEMPLATE
    ppo = make_module(PPO, dpo, RewardModel(reward), critic=reward)
    ppo.configure_model()
    assert torch.equal(ppo.critic.head.weight, module.policy.model.score.weight)
    assert fit(ppo).metrics[0]["reward/std"] > 0


@pytest.mark.parametrize("lora", [None, LoRA(r=2)])
@pytest.mark.parametrize("template", ["auto", "Human: {prompt}\nAssistant: {response}"])
def test_a_reward_model_scores_as_it_trained(tmp_path, template, lora):
    module = make_stage("pairs", save_model(tmp_path / "base"), template=template, lora=lora)
    module.configure_model()
    head = module.policy.model.score.weight.clone()
    data = make_examples("pairs", shuffle=False)
    train(module, data).save_checkpoint(tmp_path / "last.ckpt")
    module.export(tmp_path / "direct")
    export(tmp_path / "last.ckpt", tmp_path / "later")
    prompts = [row["prompt"] for row in PAIRS for _ in range(2)]
    completions = [row[side] for row in PAIRS for side in ("chosen", "rejected")]
    for folder in (tmp_path / "direct", tmp_path / "later"):
        scores = RewardModel(str(folder))(prompts=prompts, completions=completions)
        assert scores == pytest.approx(trained_logits(module, data)[:, 0].tolist(), abs=1e-5)
        assert not torch.equal(CLASSIFIER.from_pretrained(folder).score.weight, head)
    assert_same_weights(module, type(module).load_from_checkpoint(tmp_path / "last.ckpt"))


@pytest.mark.parametrize("lora", [None, LoRA(r=2)])
def test_an_encoder_gets_a_new_head_and_serves_as_a_classifier(tmp_path, lora):
    encoder(2).save_pretrained(tmp_path / "base")
    make_tokenizer().save_pretrained(tmp_path / "base")
    module = make_stage("labels", str(tmp_path / "base"), template="[{response}]", lora=lora)
    data = make_examples("labels", shuffle=False)
    train(module, data).save_checkpoint(tmp_path / "last.ckpt")
    export(tmp_path / "last.ckpt", tmp_path / "export")
    reward = ClassifierReward(str(tmp_path / "export"), "long", output="logit")
    scores = reward(prompts=["unread"] * 7, completions=WORDS)
    assert scores == pytest.approx(trained_logits(module, data)[:, 2].tolist(), abs=1e-5)


def test_a_binned_head_brings_its_values(tmp_path):
    module = make_stage("bins")
    data = make_examples("bins", shuffle=False)
    train(module, data)
    module.export(tmp_path)
    expected = trained_logits(module, data).softmax(-1) @ torch.tensor([0.0, 1.0, 1.9])
    assert RewardModel(str(tmp_path))(prompts=["say"] * 7, completions=WORDS) == pytest.approx(
        expected.tolist(), abs=1e-5
    )


def test_a_new_rwkv_model_learns_from_demonstrations(tmp_path):
    new_model(str(tmp_path), family="rwkv", hidden_size=16, characters="é")
    module = make_stage("sft", str(tmp_path))
    rows = Dates(kind="demonstrations", size=3)
    text = rows[0]["prompt"] + "é"
    assert module.tokenizer.decode(module.tokenizer.encode(text)) == text
    metrics = train(module, make_examples("sft", examples=rows, val_examples=rows)).callback_metrics
    assert metrics["val/loss/mean"] < metrics["loss/mean"]

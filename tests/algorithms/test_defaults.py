"""The default learning rates, `kl_coef`, `beta` and `max_new_tokens`, and the precisions that are refused."""

import contextlib
import logging
from functools import partial

import pytest
import torch
import transformers

from lit_rlhf import DPO, GRPO, KTO, PPO, SFT, Distillation, LoRA, OnlineDPO, RewardModeling, Sampling, UsageError
from lit_rlhf.distributed.strategy import require_native_precision
from lit_rlhf.rewards import JudgeReward, LengthReward, MathReward, RepetitionReward, Reward, ThinkFormatReward
from tests.algorithms.common import Scripted, assert_same_tensors
from tests.algorithms.offline.common import CLASSIFIER, make_examples, make_stage
from tests.environments.common import add, make_agent
from tests.runs import fit, make_data, make_module, make_trainer, never_ties, sgd
from tests.tiny import EOS, make_model, save_model

EXAMPLES = {SFT: "sft", DPO: "dpo", KTO: "kto", RewardModeling: "pairs"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def trained(kind, folder, **options):
    """Return the module after one step, and by name each trained parameter's group in the optimizer."""
    if kind in EXAMPLES:
        module = kind(folder, **options)
        data = make_examples(EXAMPLES[kind])
    else:
        teacher = [folder] if kind is Distillation else []
        module = kind(folder, *teacher, never_ties, sampling=Sampling(max_new_tokens=4), **options)
        data = make_data()
    trainer = make_trainer(max_steps=1)
    trainer.fit(module, datamodule=data)
    group_of = {parameter: group for group in trainer.optimizers[0].param_groups for parameter in group["params"]}
    return module, {name: group_of[each] for name, each in module.named_parameters() if each.requires_grad}


def rates(groups, part=""):
    return sorted({group["lr"] for name, group in groups.items() if part in name})


@pytest.mark.parametrize(
    ("kind", "whole"),
    [
        (GRPO, 1e-6),
        (PPO, 1e-6),
        (OnlineDPO, 1e-6),
        (Distillation, 1e-6),
        (SFT, 2e-5),
        (DPO, 1e-6),
        (KTO, 1e-6),
        (RewardModeling, 1e-5),
    ],
)
def test_adapters_get_ten_times_the_rate_of_whole_weights(folder, kind, whole):
    module, groups = trained(kind, folder)
    assert rates(groups, "q_proj") == [whole] == [module.lr]
    module, groups = trained(kind, folder, lora=LoRA(r=2))
    assert rates(groups, "q_proj") == [pytest.approx(10 * whole)] == [module.lr]


def test_an_adapter_that_is_loaded_gets_that_rate_and_a_module_that_trains_whole_beside_it_does_not(folder, tmp_path):
    module, groups = trained(SFT, folder, lora=LoRA(r=2, modules_to_save=["norm"]))
    assert (rates(groups, "lora_"), rates(groups, "modules_to_save")) == ([pytest.approx(2e-4)], [2e-5])
    module.export(tmp_path, adapter=True)
    assert rates(trained(GRPO, str(tmp_path))[1], "lora_") == [pytest.approx(1e-5)]


@pytest.mark.parametrize(
    ("kind", "options", "head", "rest"),
    [
        (PPO, {}, 1e-3, 1e-6),
        (PPO, {"lr": 3e-6}, 1e-3, 3e-6),
        (PPO, {"lr": 0.01}, 0.01, 0.01),
        (PPO, {"critic_lr": 2e-6}, 2e-6, 1e-6),
        (RewardModeling, {}, 1e-3, 1e-5),
        (RewardModeling, {"lr": 3e-6}, 3e-6, 3e-6),
    ],
)
def test_a_new_head_has_a_rate_of_its_own(folder, kind, options, head, rest):
    _, groups = trained(kind, folder, **options)
    head_name = "critic.head" if kind is PPO else "score"
    assert rates(groups, head_name) == [head]
    assert rates(groups, "q_proj") == [rest]


@pytest.mark.parametrize("kind", [PPO, RewardModeling])
def test_the_head_of_a_wide_model_gets_a_lower_rate(tmp_path, kind):
    wide = save_model(tmp_path, hidden_size=2000, head_dim=4, num_hidden_layers=1)
    assert rates(trained(kind, wide)[1])[-1] == 5e-4


def test_a_head_that_was_trained_before_gets_the_rate_of_its_trunk(folder, tmp_path):
    scorer = save_model(tmp_path, kind=CLASSIFIER, num_labels=1)
    assert rates(trained(PPO, folder, critic=scorer)[1]) == [1e-6]
    assert rates(trained(RewardModeling, scorer)[1]) == [1e-5]


class PassesOn(torch.optim.AdamW):
    def __init__(self, params, **options):
        super().__init__(params, **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"optimizer": torch.optim.AdamW, "lr": 3e-6}, 3e-6),
        ({"optimizer": torch.optim.AdamW}, 1e-6),
        ({"optimizer": PassesOn}, 1e-6),
        ({"optimizer": lambda groups: torch.optim.AdamW(groups, eps=1e-6), "lr": 3e-6}, 3e-6),
        ({"optimizer": lambda groups: torch.optim.AdamW(groups, eps=1e-6)}, 1e-6),
        ({"optimizer": partial(torch.optim.AdamW, lr=1e-3)}, 1e-3),
        ({"optimizer": sgd}, 0.1),
        ({"optimizer": sgd, "lr": 0.1}, 0.1),
        ({"lora": LoRA(r=2), "lr": 3e-6}, 3e-6),
    ],
)
def test_a_rate_holds_wherever_it_is_given(folder, options, expected):
    assert rates(trained(GRPO, folder, **options)[1]) == [expected]


def test_the_weights_move_by_the_rate_that_was_given(folder):
    """Adam's first step moves every weight that has a gradient by its rate."""
    module, _ = trained(GRPO, folder, optimizer=torch.optim.Adam, lr=1e-5)
    start = transformers.AutoModelForCausalLM.from_pretrained(folder).model.layers[0].mlp.up_proj.weight
    moved = (module.policy.model.model.layers[0].mlp.up_proj.weight - start).abs()
    assert float(moved.detach().median()) == pytest.approx(1e-5, rel=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": sgd, "lr": 0.01},
        {"optimizer": partial(torch.optim.AdamW, lr=1e-3), "lr": 1e-6},
        {"optimizer": partial(torch.optim.AdamW, weight_decay=0.2), "weight_decay": 0.1},
    ],
)
def test_two_different_values_are_refused(folder, options):
    with pytest.raises(UsageError, match="`optimizer` sets its own.*one place only"):
        trained(GRPO, folder, **options)


def test_the_modules_weight_decay_reaches_another_optimizer(folder):
    _, groups = trained(GRPO, folder, optimizer=torch.optim.AdamW, weight_decay=0.3)
    assert {group["weight_decay"] for group in groups.values()} == {0.3}


@pytest.mark.parametrize(
    ("loss", "betas"), [("simpo", [2.0]), ("sigmoid", [0.1]), ("orpo", [0.1]), ({"sigmoid": 1, "simpo": 1}, [0.1, 2.0])]
)
def test_each_loss_has_its_papers_beta(loss, betas):
    def gradient(**options):
        return fit(make_stage("dpo", **options), make_examples("dpo"), max_steps=1).gradients[0]

    names = [loss] if isinstance(loss, str) else loss
    parts = [gradient(loss=name, beta=beta) for name, beta in zip(names, betas, strict=True)]
    assert_same_tensors(gradient(loss=loss, beta=None), {name: sum(part[name] for part in parts) for name in parts[0]})


@pytest.mark.parametrize(
    ("context", "alone", "with_tools"),
    [(256, 128, 128), (640, 512, 512), (1024, 512, 512), (2048, 512, 1024), (4096, 1024, 2048), (32768, 1024, 4096)],
)
def test_the_default_length_follows_the_context_and_the_tools(context, alone, with_tools):
    for tools, expected in ((None, alone), ([add], with_tools)):
        module = make_agent(context=context, tools=tools, sampling=None, val_sampling={"temperature": 0})
        module.configure_model()
        assert module.sampling.max_new_tokens == module.val_sampling.max_new_tokens == expected
        assert module.prompt_room() == context - expected


def test_a_sampler_is_given_the_length_and_other_settings_follow_that_of_training():
    class Asked(Scripted):
        def sample(self, policy, requests, sampling):
            limits.append(sampling.max_new_tokens)
            return super().sample(policy, requests, sampling)

    limits = []
    for sampling in (Sampling(top_k=5), Sampling(max_new_tokens=9)):
        policy = make_model(vocab_size=16, max_position_embeddings=8192)
        module = make_module(policy=policy, sampler=Asked([3, EOS]), sampling=sampling)
        fit(module)
        module.generate(["ab"], sampling=Sampling(temperature=0))
    assert limits == [1024, 1024, 9, 9]


@pytest.mark.parametrize("precision", ["bf16-true", "16-true"])
def test_training_on_16_bit_weights_is_refused_before_a_model_loads(precision):
    with pytest.raises(UsageError, match=f"{precision}.*most weights would never move.*bf16-mixed"):
        fit(make_module(policy="no/such-model"), precision=precision)


def test_validation_may_use_16_bit_weights():
    (metrics,) = make_trainer(precision="bf16-true").validate(make_module(), make_data(val_prompts=["ab"]))
    assert metrics["val/completion/length"] > 0


def test_bf16_is_refused_on_a_card_that_emulates_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    require_native_precision("16-mixed", torch.device("cuda", 0))
    require_native_precision("bf16-mixed", torch.device("cpu"))
    with pytest.raises(UsageError, match="only emulates bf16.*16-mixed"):
        require_native_precision("bf16-mixed", torch.device("cuda", 0))


class Generous(MathReward):
    def __call__(self, completions, **_):
        return [1.0] * len(completions)


@pytest.mark.parametrize(
    ("rewards", "options", "kl_coef"),
    [
        (lambda: MathReward(), {}, 0),
        (lambda: Reward(MathReward(), weight=2), {"tools": [add]}, 0),
        (lambda: [MathReward(), ThinkFormatReward(), LengthReward(8), RepetitionReward()], {}, 0),
        (lambda: [MathReward(), Reward(never_ties, weight=0)], {}, 0),
        (lambda: [MathReward(), never_ties], {}, 0.04),
        (lambda: [MathReward(), JudgeReward("a judge", rubric="Is it polite?", base_url="http://judge")], {}, 0.04),
        (lambda: Generous(), {}, 0.04),
        (lambda: MathReward(weight=0), {"agent": lambda base_url, api_key: 1.0}, 0.04),
        (lambda: MathReward(), {"kl_coef": 0.5}, 0.5),
        (lambda: never_ties, {"kl_coef": 0}, 0),
        (lambda: MathReward(), {"kl_target": 1.0}, 0.04),
        (lambda: MathReward(), {"kl_in": "reward"}, 0.04),
        (lambda: MathReward(), {"kl_to": "sampler"}, 0.04),
        (lambda: MathReward(), {"kl_estimator": "full"}, 0.04),
        (lambda: MathReward(), {"kl_clamp": 10.0}, 0.04),
        (lambda: MathReward(), {"reference": "another"}, 0.04),
        (lambda: MathReward(), {"reference_refresh": 5}, 0.04),
    ],
)
def test_grpo_leaves_out_the_kl_term_only_if_no_reward_can_be_a_model(folder, rewards, options, kl_coef):
    assert GRPO(folder, rewards(), **options).kl_coef == kl_coef


def test_a_rule_based_reward_trains_without_a_reference_as_with_a_kl_coef_of_0(folder, caplog):
    default, explicit = (make_module(policy=folder, reward=LengthReward(8), **kl) for kl in ({}, {"kl_coef": 0.0}))
    with caplog.at_level(logging.INFO):
        metrics = fit(default, max_epochs=2).metrics
        fit(explicit, max_epochs=2)
    assert caplog.text.count("`kl_coef` defaults to 0, because every reward is a built-in rule") == 1
    assert default.reference is None and "kl/reference" not in metrics[-1]
    assert_same_tensors(default.state_dict(), explicit.state_dict())

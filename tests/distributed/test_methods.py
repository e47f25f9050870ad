"""Distillation, online DPO, KTO and the options that look at a whole round: the same run anywhere, and on resuming."""

import functools
import itertools
import os

import pytest

from lit_rlhf import DPO, GRPO, KTO, Distillation, ExampleDataModule, OnlineDPO
from tests.processes.jobs import LORA, SaveEachStep, largest_difference, make_strategy
from tests.processes.launch import launch_shared
from tests.runs import PROMPTS, full_tensor, letter_share, make_data, make_module, make_trainer, never_ties, sgd
from tests.tiny import LETTERS, make_tokenizer, save_model

PAIRS = [
    {"prompt": prompt, "chosen": PROMPTS[index - 1], "rejected": PROMPTS[index - 2]}
    for index, prompt in enumerate(PROMPTS)
]
METHODS = {
    "distillation": (Distillation, {"divergence": "jsd"}),
    "distillation lora": (Distillation, {"lora": LORA, "reward": None}),
    "online dpo": (OnlineDPO, {"beta": 0.5, "reference_refresh": 1}),
    "online dpo lora": (OnlineDPO, {"beta": 0.5, "lora": LORA}),
    "kto": (KTO, {"beta": 0.5}),
    "kto lora": (KTO, {"beta": 0.5, "lora": LORA}),
    "orpo lora": (DPO, {"loss": "orpo", "lora": LORA}),
    "entropy": (GRPO, {"top_entropy_quantile": 0.4, "advantage": "gdpo", "reward": [never_ties, letter_share]}),
}


@pytest.fixture(scope="module")
def models(base, tmp_path_factory):
    teacher = tmp_path_factory.mktemp("teacher")
    return base, save_model(teacher, tokenizer=make_tokenizer(LETTERS), seed=1, hidden_size=48)


def run(models, method, strategy="single", *, accumulate=1, save_in=None, ckpt_path=None):
    policy, teacher = models
    algorithm, options = METHODS[method]
    if algorithm in (KTO, DPO):
        module = algorithm(policy, seed=0, optimizer=sgd, **options)
        data = ExampleDataModule(PAIRS, val_examples=PAIRS, examples_per_step=7 if algorithm is KTO else 4)
    else:
        if algorithm is Distillation:
            options = {**options, "teacher": teacher}
        module = make_module(algorithm, policy, optimizer=sgd, **options)
        data = make_data(updates_per_round=2, val_prompts=PROMPTS)
    trainer = make_trainer(
        max_epochs=2,
        strategy=make_strategy(strategy),
        devices=int(os.environ.get("WORLD_SIZE", 1)),
        accumulate_grad_batches=accumulate,
        callbacks=[SaveEachStep(save_in)] if save_in else [],
    )
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    weights = {name: full_tensor(p).float() for name, p in module.named_parameters() if p.requires_grad}
    return {
        "weights": weights,
        "val": {k: float(v) for k, v in trainer.callback_metrics.items() if k.startswith("val/")},
    }


alone = functools.cache(run)


@pytest.mark.parametrize("method", [name for name, (algorithm, _) in METHODS.items() if algorithm not in (KTO, DPO)])
@pytest.mark.lengthy
def test_accumulation_changes_nothing_and_resume_is_exact(models, method, tmp_path):
    unbroken = run(models, method, accumulate=3, save_in=tmp_path)
    assert largest_difference(unbroken, alone(models, method)) < 1e-5
    assert largest_difference(unbroken, run(models, method, accumulate=3, ckpt_path=tmp_path / "step-1.ckpt")) == 0
    halfway = run(models, method, accumulate=3, ckpt_path=tmp_path / "end-2.ckpt")
    assert largest_difference(unbroken, halfway) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "method"),
    [
        *itertools.product(("ddp", "zero2", "zero3"), ("distillation", "online dpo", "kto")),
        *itertools.product(("zero1", "fsdp2"), ("distillation lora", "online dpo lora", "kto lora")),
        ("zero3", "kto lora"),
        ("zero3", "orpo lora"),
        ("zero3", "entropy"),
        ("fsdp2", "distillation"),
    ],
)
def test_two_ranks_give_the_weights_of_one(models, strategy, method):
    found = launch_shared(run, models, method, strategy, accumulate=2)
    expected = alone(models, method)
    assert largest_difference(found, expected) < 1e-5
    assert found["val"] == pytest.approx(expected["val"], rel=1e-3, abs=1e-5)
    assert found["val"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["distillation", "kto"])
def test_sharded_ranks_resume_exactly(models, method, tmp_path):
    unbroken = launch_shared(run, models, method, "zero3", save_in=tmp_path)
    resumed = launch_shared(run, models, method, "zero3", ckpt_path=tmp_path / "step-1.ckpt")
    assert largest_difference(unbroken, resumed) == 0

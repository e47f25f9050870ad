import pytest
import torch

from lit_rlhf import LoRA, UsageError
from tests.algorithms.offline.common import PAIRS, assert_same_weights, make_examples, make_stage, saving, train

ADAM = {"optimizer": None, "lr": 1e-2, "warmup_steps": 2, "lr_decay": "cosine"}


@pytest.mark.parametrize(
    ("name", "options", "limit"),
    [
        ("sft", {}, {"max_epochs": 2}),
        ("dpo", {}, {"max_steps": 7}),
        ("dpo", {"lora": LoRA(r=2)}, {"max_epochs": 2}),
        ("dpo", {"loss": "orpo"}, {"max_steps": 7}),
        ("kto", {}, {"max_steps": 7}),
        ("kto", {"lora": LoRA(r=2)}, {"max_epochs": 2}),
        ("pairs", {"lora": LoRA(r=2)}, {"max_steps": 7}),
        ("labels", {}, {"max_epochs": 2}),
    ],
)
@pytest.mark.lengthy
def test_resume_is_exact_inside_and_between_epochs(tmp_path, name, options, limit):
    whole = make_stage(name, **ADAM, **options)
    steps = train(whole, make_examples(name), accumulate_grad_batches=2, **limit, **saving(tmp_path)).global_step
    for step in (2, 3, 4):  # an epoch has three
        path = tmp_path / f"step={step}.ckpt"
        assert torch.load(path, weights_only=True)["global_step"] == step
        resumed = make_stage(name, **ADAM, **options)
        assert train(resumed, make_examples(name), path, accumulate_grad_batches=2, **limit).global_step == steps
        assert_same_weights(whole, resumed)


@pytest.mark.parametrize("change", [{"examples": PAIRS[1:]}, {"examples_per_step": 2}])
def test_a_place_in_other_data_is_refused(tmp_path, change):
    train(make_stage("dpo"), make_examples("dpo"), **saving(tmp_path))
    with pytest.raises(UsageError, match=f"other `{next(iter(change))}`"):
        train(make_stage("dpo"), make_examples("dpo", **change), tmp_path / "step=2.ckpt")

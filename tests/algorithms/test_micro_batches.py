"""The token budget changes how a step is cut up, and nothing that it learns."""

import os
import signal

import lightning as L
import pytest
import torch

from lit_rlhf import GRPO, PPO, Distillation, OnlineDPO, UsageError
from tests.algorithms.common import (
    OwnModel,
    assert_same_tensors,
    check_against_plain,
    is_checkpointing,
    tokens_in,
    watch,
)
from tests.algorithms.offline.common import STAGES, make_examples, make_stage
from tests.compatibility.extensions import GRPOWithTexts
from tests.families import make_family
from tests.runs import fit, make_data, make_module, make_trainer, sgd
from tests.tiny import make_model


@pytest.mark.parametrize("algorithm", [GRPO, PPO])
@pytest.mark.parametrize("tokens", [1, 20])
def test_small_micro_batches_give_the_plain_gradient(algorithm, tokens):
    check_against_plain(algorithm, extra={"micro_batch_tokens": tokens})


def make_run(name, **options):
    if name in STAGES:
        return make_stage(name, **options), make_examples(name, val_examples=STAGES[name][3])
    algorithm, settings = {
        "online dpo": (OnlineDPO, {"reference": make_model(vocab_size=16, seed=1)}),
        "distillation": (Distillation, {"teacher": make_model(vocab_size=16, seed=1)}),
        "auxiliary loss": (GRPOWithTexts, {"texts": ["abcd"]}),
        "fallback": (GRPO, {"fast_path": False}),
        "hybrid": (GRPO, {"policy": make_family("qwen3_next")}),
    }[name]
    return make_module(algorithm, optimizer=sgd, **settings, **options), make_data(val_prompts=["ab"])


@pytest.mark.parametrize("name", [*STAGES, "online dpo", "distillation", "auxiliary loss", "fallback", "hybrid"])
def test_gradients_and_metrics_do_not_depend_on_the_budget(name):
    runs = []
    passes = []
    for tokens, accumulate in ((None, 1), (8, 2)):
        module, data = make_run(name, micro_batch_tokens=tokens)
        seen = watch(module)
        runs.append(fit(module, data, accumulate_grad_batches=accumulate))
        passes.append(len(seen))
    whole, cut = runs
    assert passes[1] > 2 * passes[0]
    for found, expected in zip(cut.gradients, whole.gradients, strict=True):
        assert_same_tensors(found, expected)
    expected = {key: value for key, value in whole.metrics[0].items() if not key.startswith(("time/", "speed/"))}
    assert {key: cut.metrics[0][key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)


def test_training_step_gets_micro_batches_within_the_budget_and_the_hooks_get_their_batch():
    class Hooks(L.Callback):
        def __init__(self):
            self.rows = []
            self.losses = []

        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            self.rows.append(len(batch))
            self.losses.append(float(outputs["loss"]))

    module = make_module(PPO, micro_batch_tokens=20)
    hooks = Hooks()
    seen = watch(module)
    run = fit(module, callbacks=[hooks])
    assert len(seen) >= 4 and all(tokens_in(batch) <= 20 for batch, _ in seen)
    assert hooks.rows == [12] == [sum(len(batch) for batch, _ in seen)]
    assert hooks.losses == [pytest.approx(run.metrics[0]["loss/total"])]


def test_accumulate_grad_batches_is_a_minimum():
    counts = []
    for accumulate in (1, 3, 5):
        module = make_module()
        seen = watch(module)
        fit(module, accumulate_grad_batches=accumulate)
        counts.append(sum(not batch.filler for batch, _ in seen))
    assert counts == [1, 3, 5]


@pytest.mark.parametrize(("tokens", "expected"), [(None, False), (15, False), (6, True)])
def test_checkpointing_is_on_only_while_a_sequence_exceeds_the_budget(tokens, expected):
    module = make_module(micro_batch_tokens=tokens)
    seen = watch(module)
    layer_calls = []
    module.policy.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: layer_calls.append(len(seen)))
    fit(module)
    assert {checkpointing for _, checkpointing in seen} == {expected}
    assert layer_calls.count(len(seen)) == 1 + expected  # backward runs the layer again
    assert not is_checkpointing(module.policy.model)


def test_a_model_that_cannot_checkpoint_trains_each_long_sequence_alone():
    module = make_module(policy=OwnModel(), micro_batch_tokens=1)
    seen = watch(module)
    fit(module)
    assert [len(batch) for batch, _ in seen] == [1] * 12


def test_a_signal_is_answered_between_micro_batches_and_the_resumed_run_is_the_same(tmp_path):
    class Interrupt(L.Callback):
        passes = 0

        def on_after_backward(self, trainer, module):
            if trainer.global_step == 1:
                self.passes += 1
                os.kill(os.getpid(), signal.SIGTERM)

    whole, stopped, resumed = (make_module(micro_batch_tokens=15) for _ in range(3))
    fit(whole, max_epochs=3)
    interrupt = Interrupt()
    saver = L.pytorch.callbacks.ModelCheckpoint(tmp_path, save_last=True)
    trainer = make_trainer(max_epochs=3, callbacks=[interrupt, saver], enable_checkpointing=True)
    with pytest.raises(SystemExit):
        trainer.fit(stopped, datamodule=make_data())
    assert interrupt.passes == 1
    fit(resumed, max_epochs=3, ckpt_path=tmp_path / "last.ckpt")
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [0, -1, 1.5, True])
def test_a_budget_that_is_no_count_is_refused(tokens):
    with pytest.raises(UsageError, match="`micro_batch_tokens` must be a whole number"):
        make_module(micro_batch_tokens=tokens)

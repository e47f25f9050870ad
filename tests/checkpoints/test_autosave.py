"""Work is saved by default: at the end, every half hour, and when an error stops the run."""

import os
import signal
import time

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lit_rlhf import GRPO, SFT, ExampleDataModule, UsageError
from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.store import locate
from lit_rlhf.distributed import failure
from tests.checkpoints.common import logits, messages, run, saved_states
from tests.processes.jobs import largest_difference, train
from tests.processes.launch import Job, launch, launch_shared
from tests.runs import make_trainer, never_ties

ADAM = {"optimizer": torch.optim.Adam, "lr": 0.01}


class FailAt(L.Callback):
    """Raises in one hook, once this many optimizer steps are done."""

    def __init__(self, hook, step, ranks=(0, 1)):
        self.step = step
        self.ranks = ranks
        setattr(self, hook, self.fail)

    def fail(self, trainer, *arguments):
        if trainer.global_step == self.step and trainer.global_rank in self.ranks:
            raise KeyError("the first error")


def saved_step(root):
    return files.read_metadata(locate(root)).step


HOOKS = [
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_batch_end",
    "on_train_epoch_end",
]


@pytest.mark.lengthy
@pytest.mark.parametrize("hook", HOOKS)
def test_an_error_anywhere_saves_the_last_completed_step_and_the_resume_is_exact(base, tmp_path, hook):
    options = {"module": ADAM, "data": {"updates_per_round": 2, "val_prompts": ["a"]}, "accumulate_grad_batches": 2}

    def rarely():
        return ModelCheckpoint(every_n_epochs=100)

    with pytest.raises(KeyError, match="the first error"):
        run(base, tmp_path, 3, callbacks=[rarely(), FailAt(hook, 4)], **options)
    assert saved_step(tmp_path) == 4
    resumed = run(base, tmp_path, 3, callbacks=[rarely()], ckpt_path="last", **options)
    assert [step for _, step in resumed.run_metadata.lineage] == [0, 4, 6]
    assert torch.equal(
        logits(resumed.policy.model), logits(run(base, tmp_path / "unbroken", 3, **options).policy.model)
    )


@pytest.mark.parametrize("score", [ZeroDivisionError, float("inf")], ids=["raises", "infinite"])
def test_a_reward_that_fails_costs_no_step(base, tmp_path, score):
    def reward(completion_ids, trainer_state):
        if trainer_state.global_step < 2:
            return never_ties(completion_ids)
        if score is ZeroDivisionError:
            raise ZeroDivisionError
        return [score] * len(completion_ids)

    with pytest.raises(Exception, match="The reward `reward`"):
        run(base, tmp_path, 3, callbacks=[ModelCheckpoint(every_n_epochs=100)], module={"reward": reward})
    assert saved_step(tmp_path) == 2


def fit_sft(base, root, *callbacks, kind=SFT, **options):
    rows = [{"prompt": "ab"[: 1 + index % 2], "completion": "cdefg"[index % 5]} for index in range(20)]
    trainer = make_trainer(default_root_dir=root, enable_checkpointing=True, callbacks=list(callbacks), **options)
    model = kind(base, seed=0)
    trainer.fit(model, datamodule=ExampleDataModule(rows, examples_per_step=1))
    return model


def test_running_out_of_memory_late_in_an_epoch_costs_no_step(base, tmp_path):
    class Hungry(SFT):
        def training_step(self, batch, batch_idx):
            if self.global_step == 19:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().training_step(batch, batch_idx)

    with pytest.raises(torch.OutOfMemoryError, match="micro_batch_tokens"):
        fit_sft(base, tmp_path, kind=Hungry)
    assert saved_step(tmp_path) == 19


def test_a_half_finished_update_is_kept_apart_from_the_last_whole_step(base, tmp_path):
    class Failing(torch.optim.SGD):
        steps = 0

        def step(self, closure):
            loss = super().step(closure)
            self.steps += 1
            if self.steps == 4:
                raise MemoryError
            return loss

    saver = ModelCheckpoint(filename="last", every_n_epochs=2)
    with pytest.raises(MemoryError):
        run(base, tmp_path, 5, callbacks=[saver], module={"optimizer": Failing})
    assert saved_step(tmp_path) == 2
    assert torch.load(tmp_path / "checkpoints/interrupted-update.ckpt")["global_step"] == 3


def test_a_save_that_fails_too_does_not_hide_the_first_error(base, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch, "save", lambda *arguments, **options: 1 / 0)
    with pytest.raises(KeyError, match="the first error"):
        saver = ModelCheckpoint(every_n_epochs=100, save_on_exception=True)
        run(base, tmp_path, 3, callbacks=[saver, FailAt("on_train_epoch_start", 2)])
    assert "Optimizer step 2 could not be saved: division by zero" in caplog.text


@pytest.mark.parametrize("off", [{"enable_checkpointing": False}, {"callbacks": [ModelCheckpoint(save_top_k=0)]}])
def test_nothing_is_saved_where_checkpointing_is_off(base, tmp_path, off):
    run(base, tmp_path, 1, **{"callbacks": [], **off})
    assert not saved_states(tmp_path)


@pytest.mark.parametrize(
    ("callbacks", "steps"),
    [
        ([], [2, 3]),
        ([ModelCheckpoint(monitor="val/reward/mean", save_last=True)], [2, 3]),
        ([ModelCheckpoint(save_weights_only=True, filename="last")], [2, 3]),
        ([ModelCheckpoint(save_on_train_epoch_end=True)], [3]),
    ],
)
def test_the_end_is_saved_once_whatever_the_callbacks_keep(base, tmp_path, callbacks, steps):
    model = run(base, tmp_path, 3, callbacks=callbacks, data={"val_prompts": ["a"]}, check_val_every_n_epoch=2)
    assert [step for _, step in saved_states(tmp_path)] == steps
    assert files.read_metadata(locate(tmp_path)).resumable
    assert torch.equal(logits(GRPO.load_from_checkpoint(tmp_path).policy.model), logits(model.policy.model))


def test_no_half_hour_goes_unsaved(base, tmp_path, monkeypatch):
    minutes = [0]
    saved = []
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 60 * minutes[0])

    class Slow(L.Callback):
        def on_train_batch_start(self, *arguments):
            minutes[0] += 7

        def on_save_checkpoint(self, trainer, module, checkpoint):
            saved.append(trainer.global_step)

    fit_sft(base, tmp_path, Slow(), max_steps=10)
    assert saved[:2] == [4, 8]
    assert saved_step(tmp_path) == 10
    assert torch.load(tmp_path / "checkpoints/last.ckpt")["global_step"] == 10  # The timed save is not left stale.


def test_a_short_run_has_metrics_and_a_resume_keeps_them(base, tmp_path):
    fit_sft(base, tmp_path / "sft", logger=CSVLogger(tmp_path, name="sft", version="mine"))
    assert "loss/mean" in (tmp_path / "sft/mine/metrics.csv").read_text()
    for steps in (2, 3):
        run(base, tmp_path, steps, logger=CSVLogger(tmp_path, version="mine"), ckpt_path="last")
    metrics = tmp_path / "lightning_logs/mine/metrics.csv"
    assert len(metrics.read_text().splitlines()) == 1 + 3
    assert not (metrics.parent / "earlier").exists()
    run(base, tmp_path, 1, logger=CSVLogger(tmp_path, version="mine"))
    assert len((metrics.parent / "earlier/unknown/metrics.csv").read_text().splitlines()) == 1 + 3


@pytest.mark.parametrize("hook", ["on_sanity_check_start", "on_validation_batch_end"])
def test_sigterm_during_the_sanity_check_ends_the_run_with_its_exit_code(base, tmp_path, hook):
    terminate = L.Callback()
    setattr(terminate, hook, lambda *arguments: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit) as stop, messages() as said:
        train(base, callbacks=[terminate], data={"val_prompts": ["a"]}, num_sanity_val_steps=1)
    assert stop.value.code == 143
    assert any("Stopped by SIGTERM at optimizer step 0" in line for line in said)


def test_an_error_is_reported_as_it_is_where_there_is_no_sigkill(base, monkeypatch):
    class Launched(FailAt):
        def on_train_start(self, trainer, module):
            monkeypatch.delattr(signal, "SIGKILL")
            trainer.strategy._launcher = type("Launcher", (), {"procs": [1], "kill": lambda self, number: None})()

    with pytest.raises(KeyError, match="the first error"):
        train(base, callbacks=[Launched("on_train_batch_start", 1)])


def failing(base, strategy, root, *callbacks, every=2, **options):
    failure.SECONDS_TO_MEET = 2
    saver = ModelCheckpoint(root, "last", every_n_train_steps=every, save_on_exception=True)
    return train(base, strategy, callbacks=[saver, *callbacks], enable_checkpointing=True, **options)


def fails_on_rank_one(completion_ids, trainer_state):
    if trainer_state.global_step == 2 and os.environ.get("FAILS") == os.environ["RANK"]:
        raise UsageError("the first error")
    return never_ties(completion_ids)


def with_a_failing_reward(*arguments):
    os.environ["FAILS"] = "1"
    failing(*arguments, every=100, module={"reward": fails_on_rank_one})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "ranks"), [("ddp", (1,)), ("ddp", (0,)), ("zero3", (0, 1)), ("zero2", "reward"), ("fsdp2", "reward")]
)
def test_an_error_among_several_ranks_saves_what_the_strategy_allows(base, tmp_path, strategy, ranks):
    if ranks == "reward":
        job = Job(with_a_failing_reward, 2, base, strategy, tmp_path)
    else:
        job = Job(failing, 2, base, strategy, tmp_path, FailAt("on_before_backward", 3, ranks))
    assert any("the first error" in text for _, text in job.outcomes())
    assert saved_step(tmp_path) == (2 if ranks == "reward" else 3)
    assert not (tmp_path / "earlier").exists()
    resumed = launch(failing, 2, base, strategy, tmp_path, ckpt_path="last")
    expected = launch_shared(train, base, strategy)
    assert largest_difference(resumed, expected) == 0
    assert resumed["metrics"][-1]["reward/mean"] == pytest.approx(expected["metrics"][-1]["reward/mean"])


@pytest.mark.slow
def test_one_rank_of_a_sharded_run_cannot_save_alone_and_does_not_hang(base, tmp_path):
    outcomes = Job(failing, 2, base, "fsdp2", tmp_path, FailAt("on_before_backward", 3, (1,))).outcomes()
    assert outcomes[1][0] == "KeyError"
    assert saved_step(tmp_path) == 2

"""The best checkpoint by a monitored metric, over restarts."""

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

from lit_rlhf import GRPO, UsageError
from lit_rlhf.callbacks import ExportCallback
from lit_rlhf.checkpoints.export import export_checkpoint
from tests.checkpoints.common import Scored, keeps_last, logits, messages, on_strategy, prepared, remove_metadata, run


@pytest.fixture(scope="module")
def at_step_2(base, tmp_path_factory):
    return logits(run(base, tmp_path_factory.mktemp("two"), 2).policy.model)


@pytest.mark.filterwarnings("ignore:The dirpath has changed", "ignore:Checkpoint directory")
@pytest.mark.parametrize(("mode", "logged", "first"), [("max", True, 3), ("min", False, 2), ("max", True, 1)])
def test_the_best_outlasts_a_restart_and_everything_can_ask_for_it(base, tmp_path, at_step_2, mode, logged, first):
    def options(*more):
        best = ModelCheckpoint(filename="best", monitor="score", mode=mode, enable_version_counter=False)
        callbacks = [Scored(1 if mode == "max" else -1), keeps_last(), best, *more]  # `last` is saved before `best`
        return {"callbacks": callbacks, "logger": logged and CSVLogger(tmp_path), "data": {"test_prompts": ["ab"]}}

    run(base, tmp_path, first, **options())
    model = run(base, tmp_path, 5, ckpt_path="last", **options(ExportCallback(best=True)))
    export_checkpoint(tmp_path, tmp_path / "from_folder", best=True)
    export_checkpoint(model.trainer.checkpoint_callback.best_model_path, tmp_path / "from_last", best=True)
    for name in ("export", "from_folder", "from_last"):
        assert torch.equal(logits(tmp_path / name), at_step_2)
    assert not torch.equal(logits(model.policy.model), at_step_2)  # the module keeps its last weights

    trainer, fresh, data = prepared(base, tmp_path, 5, **options())
    trainer.test(fresh, datamodule=data, ckpt_path="best", verbose=False)
    assert torch.equal(logits(fresh.policy.model), at_step_2)


def stopped_early(base, strategy, root):
    callbacks = [Scored(), keeps_last(), EarlyStopping("score", mode="max", patience=2), ExportCallback(best=True)]
    assert run(base, root, 5, strategy, callbacks=callbacks).global_step == 4


@pytest.mark.parametrize("strategy", ["single", *(pytest.param(s, marks=pytest.mark.slow) for s in ("zero3", "fsdp2"))])
def test_early_stopping_is_enough_to_export_the_best(base, tmp_path, at_step_2, strategy):
    on_strategy(strategy, stopped_early, base, tmp_path)
    torch.testing.assert_close(logits(tmp_path / "export"), at_step_2, atol=1e-4, rtol=0)


def test_without_a_monitor_there_is_no_best(base, tmp_path):
    with pytest.raises(UsageError, match="`best` needs a `ModelCheckpoint` with a `monitor`"):
        run(base, tmp_path, 1, callbacks=[keeps_last(), ExportCallback(best=True)])
    run(base, tmp_path, 1)
    trainer, model, data = prepared(base, tmp_path, 1)
    with pytest.raises(UsageError, match="There is no best checkpoint"):
        trainer.test(model, datamodule=data, ckpt_path="best")


@pytest.mark.filterwarnings("ignore:The dirpath has changed", "ignore:Checkpoint directory")
@pytest.mark.parametrize("case", ["named last", "a slash in the name", "no metadata", "two monitors"])
def test_the_best_is_found_however_it_was_saved(base, tmp_path, at_step_2, case):
    def launch(steps):
        name = {"named last": "last", "a slash in the name": "{step}-{reward/mean:.1f}"}.get(case)
        savers = [ModelCheckpoint(filename=name, monitor="score", mode="max", enable_version_counter=False)]
        if case == "two monitors":
            savers.append(ModelCheckpoint(filename="long", monitor="completion/length"))
        if name is None:
            savers.append(keeps_last())
        return run(base, tmp_path, steps, callbacks=[Scored(), *savers], logger=CSVLogger(tmp_path), ckpt_path="last")

    launch(3)
    if case == "no metadata":
        remove_metadata(tmp_path)
    assert launch(4).trainer.ckpt_path
    export_checkpoint(tmp_path, tmp_path / "out", best=True)
    assert torch.equal(logits(tmp_path / "out"), at_step_2)


def test_a_run_that_stopped_early_is_complete_until_its_patience_grows(base, tmp_path):
    def launch(patience):
        callbacks = [Scored(), keeps_last(), EarlyStopping("score", mode="max", patience=patience)]
        return run(base, tmp_path, 5, callbacks=callbacks, ckpt_path="last").global_step

    with messages() as said:
        assert [launch(1), launch(1), launch(3)] == [3, 3, 5]
    assert sum("is complete at optimizer step 3" in line and "`patience`" in line for line in said) == 1


def test_a_best_whose_name_another_run_took_is_still_the_best(base, tmp_path, at_step_2):
    def launch(steps, **options):
        best = ModelCheckpoint(filename="best", monitor="score", mode="max", enable_version_counter=False)
        return run(base, tmp_path, steps, callbacks=[Scored(), best, keeps_last()], **options)

    first = launch(3).run_metadata
    launch(1, module={"seed": 1})
    resumed = launch(4, ckpt_path=tmp_path / f"checkpoints/earlier/{first.run}-step3/last.ckpt")
    best = GRPO.load_from_checkpoint(resumed.trainer.checkpoint_callback.best_model_path)
    assert torch.equal(logits(best.policy.model), at_step_2)

"""No ordinary command loses a checkpoint."""

import errno
import os
import random
import resource
import shutil
import signal
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger

from lit_rlhf import GRPO, UsageError
from lit_rlhf.callbacks import ExportCallback
from lit_rlhf.checkpoints import files, storage, store
from lit_rlhf.checkpoints.export import export_checkpoint
from lit_rlhf.checkpoints.run_metadata import RunMetadata
from tests.checkpoints.common import (
    StopAt,
    contents,
    keeps_last,
    logits,
    messages,
    on_strategy,
    prepared,
    remove_metadata,
    run,
    saved_states,
)
from tests.processes.launch import launch_shared, shared_ranks

SHARDED = [pytest.param(name, marks=pytest.mark.slow) for name in ("ddp", "zero3", "fsdp2")]


def test_weights_continue_their_own_past_and_nothing_else():
    start = RunMetadata()
    at_5 = start.trained("a", 5)
    at_9 = start.trained("a", 9)
    branch = at_5.trained("b", 12)
    assert at_9.continues(at_5)
    assert at_9.continues(at_9)
    assert branch.continues(at_5)
    assert branch.continues(start)
    assert not at_5.continues(at_9)
    assert not branch.continues(at_9)
    assert not at_9.continues(branch)
    assert not RunMetadata().trained("c", 20).continues(at_5)
    assert at_5.trained("b", 5) == at_5


@pytest.mark.lengthy
@pytest.mark.parametrize("kind", ["csv", "tensorboard", "wandb"])
def test_experiments_that_share_a_logger_each_find_their_own(base, tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)

    def launch(root, steps):
        if kind == "wandb":
            logger = WandbLogger(project="shared", offline=True)
        else:
            logger = {"csv": CSVLogger, "tensorboard": TensorBoardLogger}[kind]("logs")
        try:
            return run(base, root, steps, logger=logger, ckpt_path="last").run_metadata
        finally:
            getattr(logger.experiment, "finish", list)()

    first = launch("a", 2)
    second = launch("b", 1)
    resumed = launch("a", 3)
    assert first.run == resumed.run != second.run
    assert [step for _, step in resumed.lineage] == [0, 2, 3]
    assert {(first.run, 3), (second.run, 1)} <= set(saved_states(tmp_path))
    assert [files.read_metadata(store.locate(Path(root))).step for root in "ab"] == [3, 1]


def rerun_and_resume_early(base, strategy, root):
    dirpath = root / "checkpoints"
    every = ModelCheckpoint(dirpath, "{step}", save_top_k=-1, every_n_train_steps=1, enable_version_counter=False)
    first = run(base, root, 2, strategy, callbacks=[keeps_last(dirpath), every]).run_metadata
    second = run(base, root, 1, strategy, callbacks=[keeps_last(dirpath)]).run_metadata
    resumed = run(base, root, 2, strategy, callbacks=[keeps_last(dirpath)], ckpt_path="last").run_metadata
    return first, second, resumed


@pytest.mark.parametrize("strategy", ["single", *SHARDED])
def test_another_runs_checkpoint_is_backed_up_and_the_runs_own_is_replaced(base, tmp_path, strategy):
    first, second, resumed = on_strategy(strategy, rerun_and_resume_early, base, tmp_path)
    assert resumed.continues(second)
    assert not resumed.continues(first)
    assert saved_states(tmp_path) == sorted([(first.run, 1), (first.run, 2), (first.run, 2), (second.run, 2)])
    assert (
        GRPO.load_from_checkpoint(tmp_path / f"checkpoints/earlier/{first.run}-step2/last.ckpt").run_metadata.step == 2
    )


def test_a_later_step_survives_a_resume_from_an_earlier_one(base, tmp_path):
    def saving():
        return [
            keeps_last(),
            ModelCheckpoint(filename="{step}", save_top_k=-1, every_n_train_steps=1, enable_version_counter=False),
        ]

    straight = run(base, tmp_path, 3, callbacks=saving())
    with messages() as said:
        branch = run(base, tmp_path, 2, callbacks=saving(), ckpt_path=tmp_path / "checkpoints/step=1.ckpt")
    backup = tmp_path / f"checkpoints/earlier/{straight.run_metadata.run}-step3/last.ckpt"
    assert torch.equal(logits(GRPO.load_from_checkpoint(backup).policy.model), logits(straight.policy.model))
    assert any(f"To continue that, pass ckpt_path={backup}" in line for line in said)
    assert files.read_metadata(store.locate(tmp_path)).lineage == branch.run_metadata.lineage


@pytest.mark.parametrize("logged", [False, True])
def test_ctrl_c_on_a_new_start_leaves_the_trained_run_as_the_last(base, tmp_path, logged):
    def options():
        return {"logger": logged and CSVLogger(tmp_path)}

    trained = run(base, tmp_path, 2, **options()).run_metadata
    with messages() as said:
        run(base, tmp_path, 2, callbacks=[keeps_last(), StopAt(0)], **options())
    (path,) = tmp_path.rglob("*.ckpt")
    assert any(
        f"at step 2, which is kept; to continue that one, stop now and pass ckpt_path={path}" in line for line in said
    )
    assert run(base, tmp_path, 3, ckpt_path="last", **options()).run_metadata.continues(trained)


def test_neither_a_link_nor_a_deletion_takes_another_runs_checkpoint(base, tmp_path):
    first = run(base, tmp_path, 1).run_metadata
    linking = ModelCheckpoint(filename="{step}", save_last="link", enable_version_counter=False)
    trainer, model, data = prepared(base, tmp_path, 2, callbacks=[linking])
    trainer.fit(model, datamodule=data)
    trainer.strategy.remove_checkpoint(tmp_path / f"checkpoints/earlier/{first.run}-step1/last.ckpt")
    assert saved_states(tmp_path) == sorted([(first.run, 1), (model.run_metadata.run, 2)])


def test_weights_alone_do_not_replace_a_checkpoint_that_can_be_resumed(base, tmp_path):
    model = run(base, tmp_path, 1)
    model.trainer.save_checkpoint(tmp_path / "checkpoints/last.ckpt", weights_only=True)
    assert sorted(files.read_metadata(path).resumable for path in tmp_path.rglob("*.ckpt")) == [False, True]


def test_fast_dev_run_writes_nothing(base, tmp_path):
    run(base, tmp_path, 2, callbacks=[keeps_last(), ExportCallback()])
    before = contents(tmp_path)
    for stop in ([], [StopAt(0)]):
        run(base, tmp_path, 2, callbacks=[keeps_last(), ExportCallback(), *stop], fast_dev_run=True)
    run(base, tmp_path, 2, callbacks=[ModelCheckpoint(save_last=True)], fast_dev_run=True)
    assert contents(tmp_path) == before


def test_a_finished_run_says_so(base, tmp_path):
    run(base, tmp_path, 1)
    with messages() as said:
        run(base, tmp_path, 1, ckpt_path="last", module={"lr": 0.5})
    (line,) = [line for line in said if "lr 0.1 -> 0.5" in line]
    assert "This run is complete at optimizer step 1" in line
    assert "To start another run" in line


class Poison(L.Callback):
    def on_train_batch_end(self, trainer, module, *rest):
        if trainer.global_step == 2 and trainer.global_rank == trainer.world_size - 1:
            weight = module.policy.model.model.norm.weight
            shard = getattr(weight, "ds_tensor", weight)
            if hasattr(weight, "to_local"):
                shard = weight.data.to_local()
            shard.data[0] = torch.nan


def poisoned(base, strategy, root):
    with pytest.raises(FloatingPointError, match="NaN or infinite at optimizer step 2"):
        run(base, root, 3, strategy, callbacks=[keeps_last(), Poison(), ExportCallback()])


@pytest.mark.parametrize("strategy", ["single", *SHARDED])
def test_a_nan_weight_stops_the_run_before_it_is_saved(base, tmp_path, strategy):
    on_strategy(strategy, poisoned, base, tmp_path)
    assert [step for _, step in saved_states(tmp_path)] == [1]
    assert not (tmp_path / "export").exists()
    assert logits(GRPO.load_from_checkpoint(tmp_path / "checkpoints/last.ckpt").policy.model).isfinite().all()


def test_a_nan_weight_is_not_exported(base, tmp_path):
    with pytest.raises(FloatingPointError, match="nothing was exported"):
        run(base, tmp_path, 2, callbacks=[Poison(), ExportCallback()], enable_checkpointing=False)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("has_metadata", [True, False], ids=["now", "without metadata"])
def test_last_goes_by_content(base, tmp_path, has_metadata):
    for version, steps in ((9, 1), (10, 2)):
        run(base, tmp_path, steps, logger=CSVLogger(tmp_path, version=version), ckpt_path="last")
    newer = tmp_path / "lightning_logs/version_10/checkpoints/last.ckpt"
    if not has_metadata:
        remove_metadata(tmp_path)
    os.utime(newer, (0, 0))
    assert run(base, tmp_path, 2, logger=CSVLogger(tmp_path), ckpt_path="last").trainer.ckpt_path == str(newer)
    newer.write_bytes(newer.read_bytes()[:1000])
    with pytest.raises(UsageError, match="version_10.*truncated"):
        run(base, tmp_path, 2, logger=CSVLogger(tmp_path), ckpt_path="last")


def trained_once(base, strategy, root):
    run(base, root, 1, strategy)


def resumed(base, strategy, root):
    with pytest.raises(UsageError, match="damaged"):
        run(base, root, 2, strategy, ckpt_path="last")


def zero_a_weight(file, weight):
    """Overwrite the start of a weight with zeros in a file, and return whether the file held that weight."""
    content = file.read_bytes()
    wanted = weight[:2].detach().numpy().tobytes()
    file.write_bytes(content.replace(wanted, bytes(len(wanted))))
    return wanted in content


@pytest.mark.parametrize("strategy", ["single", *SHARDED])
def test_zeros_inside_a_tensor_are_refused(base, tmp_path, strategy):
    on_strategy(strategy, trained_once, base, tmp_path)
    path = tmp_path / "checkpoints/last.ckpt"
    weight = GRPO.load_from_checkpoint(path).policy.model.model.layers[0].mlp.up_proj.weight
    assert any([zero_a_weight(file, weight) for file in (path, *path.rglob("*")) if file.is_file()])
    if path.is_dir():  # a tiny shard lies wholly within what its digest covers
        side = torch.load(path / files.SIDE_FILE)
        del side["lit_rlhf"]["digests"]
        torch.save(side, path / files.SIDE_FILE)
    on_strategy(strategy, resumed, base, tmp_path)
    with pytest.raises(UsageError, match="checksum"):
        export_checkpoint(path, tmp_path / "out")


def test_no_changed_byte_gives_other_values(base, tmp_path):
    run(base, tmp_path, 1)
    path = tmp_path / "checkpoints/last.ckpt"
    generator = random.Random(0)
    refused = 0
    intact = path.read_bytes()
    expected = torch.load(path)["state_dict"]
    for position in generator.sample(range(len(intact)), 100):
        damaged = bytearray(intact)
        damaged[position] ^= 0xFF
        path.write_bytes(damaged)
        try:
            torch.testing.assert_close(files.read(path)["state_dict"], expected, rtol=0, atol=0)
        except UsageError:
            refused += 1
    assert refused > 80  # the others fell between the archive's members


@pytest.mark.slow
def test_a_whole_shard_of_another_save_is_refused(base, tmp_path):
    for name in "ab":
        launch_shared(run_with_seed, base, "fsdp2", tmp_path / name, ord(name))
    shutil.copy(*(tmp_path / name / "checkpoints/last.ckpt/__1_0.distcp" for name in "ab"))
    with pytest.raises(UsageError, match="__1_0.distcp is truncated, damaged"):
        files.read(tmp_path / "b/checkpoints/last.ckpt")


def run_with_seed(base, strategy, root, seed):
    run(base, root, 1, strategy, module={"seed": seed})


@pytest.mark.parametrize("layout", ["no logger", "named version", "dirpath"])
def test_a_second_live_run_is_refused_and_a_later_one_is_not(base, tmp_path, layout):
    def launch(name, *callbacks):
        root = tmp_path
        dirpath = None
        if layout == "dirpath":
            root = tmp_path / name
            dirpath = tmp_path / "shared"
        logger = layout == "named version" and CSVLogger(root, version="mine")
        return run(base, root, 1, callbacks=[keeps_last(dirpath), *callbacks], logger=logger)

    class Intrude(L.Callback):
        def on_train_end(self, trainer, module):
            with pytest.raises(UsageError, match=r"Another run is training in .* delete .*\.lit_rlhf\.lock"):
                launch("b")

    first = launch("a", Intrude())
    third = launch("b")
    assert saved_states(tmp_path) == sorted([(first.run_metadata.run, 1), (third.run_metadata.run, 1)])


@pytest.mark.parametrize("logger", ["a name", "the next version", "a version outside the root"])
def test_live_runs_with_loggers_of_their_own_may_share_a_root(base, tmp_path, logger):
    def logger_of(trial):
        return {
            "a name": lambda: CSVLogger(tmp_path / "root", name=trial),
            "the next version": lambda: CSVLogger(tmp_path / "root"),
            "a version outside the root": lambda: CSVLogger(tmp_path / "logs", version=trial),
        }[logger]()

    class Another(L.Callback):
        def on_train_end(self, trainer, module):
            run(base, tmp_path / "root", 1, logger=logger_of("b"))

    run(base, tmp_path / "root", 1, callbacks=[keeps_last(), Another()], logger=logger_of("a"))
    assert len(saved_states(tmp_path)) == 2


def test_a_live_run_is_not_continued_by_a_second_start(base, tmp_path):
    class Intrude(L.Callback):
        def on_train_end(self, trainer, module):
            with pytest.raises(UsageError, match="Another run is training in"):
                run(base, tmp_path, 2, logger=CSVLogger(tmp_path), ckpt_path="last")

    run(base, tmp_path, 1, callbacks=[keeps_last(), Intrude()], logger=CSVLogger(tmp_path))


def test_a_file_system_without_locks_is_no_obstacle(base, tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    run(base, tmp_path, 1)
    assert run(base, tmp_path, 2, ckpt_path="last").run_metadata.lineage[1][1] == 1


class Score(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.log("score", float(trainer.global_step))


RESTARTED = {
    "last.ckpt": (lambda: [keeps_last()], 1),
    "the default": (list, 1),
    "a link": (lambda: [ModelCheckpoint(save_last="link")], 1),
    "the best two": (lambda: [Score(), keeps_last(), ModelCheckpoint(monitor="score", mode="max", save_top_k=2)], 3),
}


@pytest.mark.lengthy
@pytest.mark.filterwarnings("ignore:The dirpath has changed", "ignore:Checkpoint directory")
@pytest.mark.parametrize("logged", [False, True])
@pytest.mark.parametrize("kept", RESTARTED)
def test_restarts_take_no_more_disk_than_an_unbroken_run(base, tmp_path, kept, logged):
    callbacks, count = RESTARTED[kept]
    for steps in range(1, 6):
        model = run(
            base, tmp_path, steps, callbacks=callbacks(), logger=logged and CSVLogger(tmp_path), ckpt_path="last"
        )
        if steps < 5:  # A kill during a save leaves such a file.
            Path(model.trainer.checkpoint_callback.dirpath, ".step=9.ckpt.partial").write_bytes(b"half")
    states = saved_states(tmp_path)
    assert len(states) == count
    assert states[-1] == (model.run_metadata.run, 5)
    assert len(model.run_metadata.lineage) == 6
    assert not list(tmp_path.rglob("*.partial"))
    assert all(path.exists() for path in tmp_path.rglob("*.ckpt"))


def test_a_restart_deletes_neither_a_checkpoint_that_was_named_nor_one_that_was_to_be_kept(base, tmp_path):
    def launch(steps, ckpt_path):
        every = ModelCheckpoint(filename="{step}", save_top_k=-1, every_n_epochs=2)
        return run(
            base, tmp_path, steps, callbacks=[keeps_last(), every], logger=CSVLogger(tmp_path), ckpt_path=ckpt_path
        )

    launch(1, None)
    launch(3, tmp_path / "lightning_logs/version_0/checkpoints/last.ckpt")
    launch(5, "last")
    assert [step for _, step in saved_states(tmp_path)] == [1, 2, 4, 5]


@pytest.mark.filterwarnings("ignore:Checkpoint directory")
def test_a_restart_deletes_no_copy_that_the_user_made_and_no_best_of_another_mode(base, tmp_path):
    def launch(steps, mode):
        best = ModelCheckpoint(filename=mode, monitor="score", mode=mode)
        run(base, tmp_path, steps, callbacks=[Score(), keeps_last(), best], ckpt_path="last")

    launch(1, "max")
    for name in ("last", "max"):
        shutil.copy(tmp_path / f"checkpoints/{name}.ckpt", tmp_path / f"checkpoints/copy-of-{name}.ckpt")
    launch(3, "max")
    launch(4, "min")
    steps = {path.stem: files.read_metadata(path).step for path in tmp_path.rglob("*.ckpt")}
    assert steps.pop("last") == steps.pop("min") == 4
    assert steps.pop("copy-of-last") == steps.pop("copy-of-max") == 1
    assert 3 in steps.values()


def test_an_inherited_best_is_deleted_only_by_weights_that_continue_it(base, tmp_path):
    metadata = run(base, tmp_path, 2, callbacks=[Score(), ModelCheckpoint(monitor="score", mode="max")]).run_metadata
    checkpoints = store.CheckpointStore.of_folder(tmp_path)
    found = checkpoints.checkpoints()
    (best,) = found
    branch = RunMetadata([*metadata.lineage[:1], (metadata.launch, 1), ("other", 5)], is_rolling=True)
    for later, is_kept in ((branch, True), (replace(metadata.trained("next", 5), is_rolling=True), False)):
        checkpoints.inherit(found, later, ranked=[best])
        checkpoints.prune(later, tmp_path / "last.ckpt", keep=())
        assert best.exists() == is_kept


def test_a_start_that_trained_nothing_never_becomes_the_last(base, tmp_path):
    def launch(steps, ckpt_path):
        return run(
            base, tmp_path, steps, callbacks=[OnExceptionCheckpoint(tmp_path), keeps_last()], ckpt_path=ckpt_path
        )

    first = launch(2, "last").run_metadata
    with pytest.raises(UsageError, match="There is no checkpoint at"):
        launch(3, tmp_path / "mistyped.ckpt")
    assert saved_states(tmp_path) == [(first.run, 2)]
    assert launch(3, "last").run_metadata.continues(first)


def test_of_the_files_for_requeued_jobs_only_the_latest_is_kept(base, tmp_path):
    for steps in (1, 2):
        run(base, tmp_path, steps, ckpt_path="last").trainer.save_checkpoint(tmp_path / f"hpc_ckpt_{steps}.ckpt")
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["hpc_ckpt_2.ckpt"]


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)


def save_too_much(base, strategy, root):
    model = run(base, root, 1, strategy)
    path = root / "checkpoints/last.ckpt"
    with file_size_limit(4000), pytest.raises(UsageError) as failure:
        model.trainer.save_checkpoint(path)
    return str(failure.value)


@pytest.mark.parametrize("strategy", ["single", *SHARDED])
def test_a_failed_save_is_one_line_and_leaves_the_last(base, tmp_path, strategy):
    if strategy == "single":
        said = [save_too_much(base, strategy, tmp_path)]
    else:
        said = shared_ranks(strategy).run(save_too_much, base, strategy, tmp_path)
    path = tmp_path / "checkpoints/last.ckpt"
    assert said[0] == f"Cannot write {path}: File too large."
    assert said[-1].startswith(f"Cannot write {path}: ")
    assert list(path.parent.iterdir()) == [path]
    assert files.read(path)["global_step"] == 1


@pytest.mark.parametrize("first_rank_fails_first", [True, False])
def test_a_shared_write_leaves_nothing_whichever_rank_fails_last(tmp_path, first_rank_fails_first):
    staged = tmp_path / "staged"
    storage.begin_shared_write(staged)
    for is_first_rank in (first_rank_fails_first, not first_rank_fails_first):
        with pytest.raises(OSError, match="full"), storage.shared_write(staged, is_first_rank=is_first_rank):
            (staged / "shards").mkdir(parents=True, exist_ok=True)
            raise OSError("The disk is full.")
        assert staged.exists() == (not is_first_rank and not first_rank_fails_first)


def test_a_rank_that_finds_the_folder_already_removed_fails_in_one_line_too(tmp_path):
    target = tmp_path / "last.ckpt"
    staged = storage.staging_path(target)
    with pytest.raises(UsageError, match=f"Cannot write {target}: "), storage.writing(target, staged, cleans=False):
        torch.save({}, str(staged / "checkpoint/shard.pt"))


def test_a_failed_export_is_one_line_and_leaves_the_last(base, tmp_path):
    model = run(base, tmp_path / "run", 1)
    model.export(tmp_path / "out/old")
    before = contents(tmp_path / "out")
    for name in ("old", "new"):
        with file_size_limit(4000), pytest.raises(UsageError, match=f"^Cannot write .*out/{name}: File too large.$"):
            model.export(tmp_path / "out" / name)
    assert contents(tmp_path / "out") == before
    assert os.listdir(tmp_path / "out") == ["old"]


@pytest.mark.parametrize("column", ["tests", "weight"])
def test_an_edited_column_is_noticed(base, tmp_path, column):
    rows = [{"prompt": "ab", "tests": ["a", {"b": 1}], "weight": 1}, {"prompt": "cd", "tests": [], "weight": 2}]
    run(base, tmp_path, 1, data={"prompts": rows})
    edited = [{**rows[0], column: {"tests": ["a", {"b": 2}], "weight": 3}[column]}, rows[1]]
    with pytest.raises(UsageError, match=f"their column '{column}' has changed"):
        run(base, tmp_path, 2, data={"prompts": edited}, ckpt_path="last")
    annotated = [{**row, "note": object(), "weight": str(row["weight"])} for row in rows]  # A table gives texts.
    assert run(base, tmp_path, 2, data={"prompts": annotated}, ckpt_path="last").run_metadata.step == 2


def run_outside_root(base, root, steps, **options):
    """Train with the checkpoints outside `root`, in one folder for all its starts, as under W&B."""
    return run(base, root, steps, logger=CSVLogger(root.parent / "logs", version="id"), ckpt_path="last", **options)


def test_a_copy_of_a_runs_folder_leaves_the_original_its_checkpoint(base, tmp_path):
    run_outside_root(base, tmp_path / "project/a", 1)
    shutil.copytree(tmp_path / "project/a", tmp_path / "project/b")
    run_outside_root(base, tmp_path / "project/b", 3)
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    assert [files.read_metadata(store.locate(moved / name)).step for name in "ab"] == [1, 3]
    assert [step for _, step in run_outside_root(base, moved / "a", 2).run_metadata.lineage] == [0, 1, 2]


def test_a_checkpoint_without_metadata_in_a_shared_folder_is_never_taken_from_its_run(base, tmp_path):
    run_outside_root(base, tmp_path / "old", 2)
    shutil.rmtree(tmp_path / "old")
    remove_metadata(tmp_path)
    with pytest.warns(UserWarning, match="names no run and has other settings \\(lr 0.1 -> 0.3"):
        assert not run_outside_root(base, tmp_path / "other", 1, module={"lr": 0.3}).run_metadata.began_without_metadata
    for root in ("twin", "old"):
        assert [step for _, step in run_outside_root(base, tmp_path / root, 3).run_metadata.lineage] == [2, 3]


def test_a_numbered_version_is_a_run_of_its_own(base, tmp_path):
    runs = [
        run(base, tmp_path, 1, logger=CSVLogger(tmp_path, version=n), ckpt_path="last").run_metadata.run
        for n in (0, 1, 0)
    ]
    assert runs[0] == runs[2] != runs[1]

"""Tests each private part of Lightning on a module that has none of our other code."""

import signal

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_rlhf._patches import lightning as patches
from lit_rlhf.modules.loading import record_hyperparameters
from tests.runs import make_trainer


class Plain(L.LightningModule):
    def __init__(self, width: int = 1):
        super().__init__()
        record_hyperparameters(self)
        self.layer = torch.nn.Linear(1, width)
        self.seen = []

    def configure_callbacks(self):
        self.requested = patches.requested_checkpoint()

    def training_step(self, batch, batch_idx):
        self.seen.append((self.current_epoch, batch_idx, patches.is_accumulating(self.trainer)))
        return self.layer(batch).sum()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(4, 1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Child(Plain):
    def __init__(self, depth=2, **kwargs):
        super().__init__(**kwargs)


def fitted(module, ckpt_path=None, **options):
    trainer = make_trainer(accumulate_grad_batches=2, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def test_the_arguments_are_those_of_the_class_that_was_called():
    assert Child(width=3).hparams == Child(width=3).hparams_initial == {"depth": 2, "width": 3}


@pytest.mark.filterwarnings("ignore:LightningCLI's args parameter")
def test_the_arguments_under_a_cli_are_its_settings():
    cli = LightningCLI(Plain, args=["--model.width=2"], run=False, seed_everything_default=False)
    assert cli.model.hparams == {"width": 2, "_instantiator": "lightning.pytorch.cli.instantiate_module"}


def test_the_trainer_its_accumulation_and_its_last_save(tmp_path):
    module = Plain()
    saver = ModelCheckpoint(tmp_path)
    assert patches.trainer_of(module) is None
    trainer = fitted(module, callbacks=[saver], enable_checkpointing=True)
    assert patches.trainer_of(module) is trainer
    assert module.requested is None
    assert [accumulating for *_, accumulating in module.seen] == [True, False] * 2
    assert patches.dump_checkpoint(trainer).keys() == torch.load(saver.best_model_path).keys()


def test_a_module_is_made_from_a_checkpoint_in_memory(tmp_path):
    module = Plain(2)
    fitted(module).save_checkpoint(tmp_path / "a.ckpt")
    loaded = patches.instantiate(Child, torch.load(tmp_path / "a.ckpt"), None, {"depth": 5})
    assert loaded.hparams == {"depth": 5, "width": 2}
    assert torch.equal(loaded.layer.weight, module.layer.weight)


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.parametrize(("step", "expected"), [(1, [(0, 2), (0, 3), (1, 0), (1, 1)]), (2, [(1, 0), (1, 1)])])
def test_a_resumed_loop_goes_on_from_where_it_is_told(tmp_path, step, expected):
    class Resumed(Plain):
        def on_load_checkpoint(self, checkpoint):
            patches.set_loop_progress(checkpoint, epoch=step // 2, steps_into_epoch=step % 2, accumulation=2)

        def on_train_start(self):
            assert self.trainer.fit_loop.restarting
            if step % 2 == 0:
                patches.start_a_new_epoch(self.trainer)

    path = tmp_path / "a.ckpt"
    fitted(Plain(), max_steps=step).save_checkpoint(path)
    module = Resumed()
    fitted(module, path, max_steps=3)
    assert [seen[:2] for seen in module.seen] == expected
    assert module.requested == path


def test_the_signal_that_requeues_a_slurm_job():
    assert patches.requeue_signal(make_trainer()) is None
    slurm = SLURMEnvironment(requeue_signal=signal.SIGHUP)
    assert patches.requeue_signal(make_trainer(plugins=[slurm])) == signal.SIGHUP


def test_a_wandb_logger_starts_the_run_that_it_is_given(tmp_path, monkeypatch):
    def init(**options):
        raise LookupError(options["id"])

    monkeypatch.setattr("wandb.init", init)
    logger = WandbLogger(save_dir=tmp_path, offline=True)
    patches.set_wandb_id(logger, "earlier")
    assert logger.version == "earlier"
    with pytest.raises(LookupError, match="earlier"):
        _ = logger.experiment


def test_last_and_best_can_be_resolved_by_us(tmp_path):
    path = str(tmp_path / "a.ckpt")
    fitted(Plain(), max_steps=1).save_checkpoint(path)
    for name, expected in (("best", path), ("last", None), (path, path)):
        trainer = make_trainer(max_steps=2)
        module = Plain()
        with patches.resolving_checkpoint_names(trainer, {"best": path, "last": None, path: path}.__getitem__):
            assert patches.is_resolving_checkpoint_names(trainer)
            trainer.fit(module, ckpt_path=name)
        assert module.requested == expected
        assert not patches.is_resolving_checkpoint_names(trainer)


def test_a_link_is_announced_before_it_replaces_a_file(tmp_path):
    (tmp_path / "last.ckpt").write_text("earlier")
    saver = ModelCheckpoint(tmp_path, save_last="link", enable_version_counter=False)
    seen = []
    patches.before_linking(saver, lambda path: seen.append((tmp_path / path).read_text()))
    make_trainer(callbacks=[saver], enable_checkpointing=True).fit(Plain())
    assert seen == ["earlier"]
    assert (tmp_path / "last.ckpt").is_symlink()


@pytest.mark.parametrize("kind", [CSVLogger, TensorBoardLogger, WandbLogger])
def test_a_named_version_is_told_from_one_still_to_be_chosen(tmp_path, kind):
    assert patches.named_version(kind(save_dir=tmp_path)) is None
    assert patches.named_version(kind(save_dir=tmp_path, version="mine")) == "mine"


def test_the_logged_metrics_and_a_step_marked_as_saved():
    class Logging(Plain):
        def on_train_epoch_end(self):
            self.log("score", 0.5)

    trainer = fitted(Logging(), max_steps=1)
    saver = ModelCheckpoint()
    assert patches.logged_metrics(trainer) == {"score": 0.5}
    patches.mark_saved(saver, trainer, "last.ckpt")
    assert saver._should_skip_saving_checkpoint(trainer)
    assert saver._last_checkpoint_saved == "last.ckpt"


def test_the_checkpoint_that_a_module_is_loaded_from_shows_while_it_is_built(tmp_path):
    class Watching(Plain):
        def configure_model(self):
            self.incoming = patches.incoming_checkpoint()

    trainer = make_trainer()
    module = Watching()
    trainer.fit(module)
    trainer.save_checkpoint(tmp_path / "one.ckpt")
    assert module.incoming is None
    assert Watching.load_from_checkpoint(tmp_path / "one.ckpt").incoming["global_step"] == trainer.global_step


def test_a_csv_logger_shows_whether_it_has_opened_its_file(tmp_path):
    logger = CSVLogger(tmp_path)
    assert not patches.has_opened_its_file(logger)
    assert logger.experiment
    assert patches.has_opened_its_file(logger)


def test_patches_on_the_teardown_stack_are_undone_once_and_the_latest_first():
    trainer = make_trainer()
    undone = []
    for name in ("first", "second"):
        patches.teardown_stack(trainer).callback(undone.append, name)
    patches.undo_patches(trainer)
    patches.undo_patches(trainer)
    assert undone == ["second", "first"]


def test_arguments_that_a_subclass_passes_on_by_position_get_their_names():
    class Passing(Plain):
        def __init__(self, *args, depth=2):
            super().__init__(*args)

    assert Passing(3).hparams == {"width": 3, "depth": 2}


def test_the_sizes_of_a_model_parallel_strategy_can_be_read_and_set():
    assert patches.tensor_parallel_size(ModelParallelStrategy(tensor_parallel_size=4)) == 4
    strategy = make_trainer(strategy=ModelParallelStrategy(), devices=2, num_nodes=3).strategy
    assert patches.tensor_parallel_size(strategy) == "auto"
    attributes = set(vars(strategy))
    patches.use_only_data_parallelism(strategy)
    assert set(vars(strategy)) == attributes
    assert (strategy._data_parallel_size, strategy._tensor_parallel_size) == (6, 1)

"""Every callback, logger, plugin and profiler that Lightning ships works and resumes, or is refused at the start."""

import inspect
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks, loggers, plugins, profilers
from lightning.pytorch.tuner import Tuner

from lit_rlhf import GRPO, SFT, ExampleDataModule, LoRA, UsageError
from lit_rlhf.rewards import Reward
from tests.checkpoints.common import logits
from tests.cli.common import export
from tests.runs import fit, make_data, make_module, make_trainer, never_ties

ROWS = [{"prompt": "abc"[index], "completion": "defg"[index:]} for index in range(3)]
LORA = LoRA(r=2, lora_alpha=4, target_modules=["v_proj"])
MONITOR = "optimizer/lr"


class Writer(callbacks.BasePredictionWriter):
    def write_on_batch_end(self, *arguments):
        pass


class OwnIO(plugins.TorchCheckpointIO):
    """A plugin of the user's, which the store leaves to write the files."""


# By the name of Lightning's class: the Trainer's argument, a way to make one, and the reason if it is refused.
PARTS = {
    "BackboneFinetuning": ("callbacks", callbacks.BackboneFinetuning, "leaves out frozen weights"),
    "BaseFinetuning": ("callbacks", callbacks.BaseFinetuning, "leaves out frozen weights"),
    "BasePredictionWriter": ("callbacks", Writer, None),
    "BatchSizeFinder": ("callbacks", callbacks.BatchSizeFinder, "defines the experiment"),
    "DeviceStatsMonitor": ("callbacks", callbacks.DeviceStatsMonitor, None),
    "EarlyStopping": ("callbacks", lambda: callbacks.EarlyStopping(MONITOR, check_on_train_epoch_end=True), None),
    "EMAWeightAveraging": ("callbacks", lambda: callbacks.EMAWeightAveraging(decay=0.5), None),
    "GradientAccumulationScheduler": ("callbacks", lambda: callbacks.GradientAccumulationScheduler({1: 2}), "size"),
    "LambdaCallback": ("callbacks", lambda: callbacks.LambdaCallback(on_train_end=lambda *arguments: None), None),
    "LearningRateFinder": ("callbacks", callbacks.LearningRateFinder, "place in its data"),
    "LearningRateMonitor": ("callbacks", callbacks.LearningRateMonitor, None),
    "ModelCheckpoint": ("callbacks", lambda: callbacks.ModelCheckpoint(monitor=MONITOR, save_on_exception=True), None),
    "ModelPruning": ("callbacks", lambda: callbacks.ModelPruning("l1_unstructured"), "mask"),
    "ModelSummary": ("callbacks", callbacks.ModelSummary, None),
    "OnExceptionCheckpoint": ("callbacks", lambda: callbacks.OnExceptionCheckpoint("run"), None),
    "RichModelSummary": ("callbacks", callbacks.RichModelSummary, None),
    "RichProgressBar": ("callbacks", callbacks.RichProgressBar, None),
    "SpikeDetection": ("callbacks", callbacks.SpikeDetection, None),
    "StochasticWeightAveraging": ("callbacks", lambda: callbacks.StochasticWeightAveraging(0.1), "WeightAveraging`"),
    "ThroughputMonitor": ("callbacks", lambda: callbacks.ThroughputMonitor(len), None),
    "Timer": ("callbacks", lambda: callbacks.Timer("00:01:00:00"), None),
    "TQDMProgressBar": ("callbacks", callbacks.TQDMProgressBar, None),
    "WeightAveraging": ("callbacks", callbacks.WeightAveraging, None),
    "CometLogger": ("logger", lambda: loggers.CometLogger(online=False, offline_directory="comet"), None),
    "CSVLogger": ("logger", lambda: loggers.CSVLogger("run"), None),
    "MLFlowLogger": ("logger", lambda: loggers.MLFlowLogger(save_dir=Path("mlruns").resolve()), None),
    "TensorBoardLogger": ("logger", lambda: loggers.TensorBoardLogger("run"), None),
    "WandbLogger": ("logger", loggers.WandbLogger, None),
    "AsyncCheckpointIO": ("plugins", plugins.AsyncCheckpointIO, None),
    "CheckpointIO": ("plugins", OwnIO, None),
    "TorchCheckpointIO": ("plugins", plugins.TorchCheckpointIO, None),
    "DoublePrecision": ("plugins", plugins.DoublePrecision, None),
    "HalfPrecision": ("plugins", plugins.HalfPrecision, "bf16-mixed"),
    "MixedPrecision": ("plugins", lambda: plugins.MixedPrecision("bf16-mixed", "cpu"), None),
    "Precision": ("plugins", plugins.Precision, None),
    "TorchSyncBatchNorm": ("plugins", plugins.TorchSyncBatchNorm, None),
    "AdvancedProfiler": ("profiler", profilers.AdvancedProfiler, None),
    "PassThroughProfiler": ("profiler", profilers.PassThroughProfiler, None),
    "PyTorchProfiler": ("profiler", profilers.PyTorchProfiler, None),
    "SimpleProfiler": ("profiler", profilers.SimpleProfiler, None),
}
BASE_CLASSES = ("Callback", "Checkpoint", "ProgressBar", "Logger", "LayerSync", "Profiler")
OF_A_STRATEGY = ("DeepSpeedPrecision", "FSDPPrecision")
NEED_HARDWARE_OR_AN_ACCOUNT = (
    "LitLogger",
    "BitsandbytesPrecision",
    "TransformerEnginePrecision",
    "XLACheckpointIO",
    "XLAPrecision",
    "XLAProfiler",
)


def test_the_table_and_the_manual_have_every_part():
    packages = (callbacks, loggers, plugins, profilers)
    shipped = set()
    for package in packages:
        shipped |= {name for name in package.__all__ if inspect.isclass(getattr(package, name))}
    assert shipped == {*PARTS, *BASE_CLASSES, *OF_A_STRATEGY, *NEED_HARDWARE_OR_AN_ACCOUNT}
    page = (Path(__file__).parents[2] / "docs/embedding.md").read_text("utf-8")
    works, _, refused = page.partition("| Refused |")
    for name, (_, _, reason) in PARTS.items():
        assert f"`{name}`" in (refused if reason else works), name


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, offline_wandb):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("COMET_DISABLE_AUTO_LOGGING", "1")
    monkeypatch.setenv("COMET_ERROR_TRACKING_ENABLE", "false")


def train(base, algorithm, name, epochs, root="run", **module_options):
    argument, make, _ = PARTS[name]
    part = make()
    options = {"logger": loggers.CSVLogger(root)}
    if argument in ("logger", "profiler"):
        options[argument] = part
    else:
        options[argument] = [part]
    trainer = make_trainer(
        max_epochs=epochs,
        default_root_dir=root,
        enable_checkpointing=True,
        enable_progress_bar="ProgressBar" in name,
        enable_model_summary="Summary" in name,
        log_every_n_steps=1,
        **options,
    )
    if algorithm == "SFT":
        model = SFT(base, seed=0, lr=0.01, **module_options)
        data = ExampleDataModule(ROWS, val_examples=ROWS, examples_per_step=2)
    else:
        reward = Reward(lambda completion_ids: [None, *never_ties(completion_ids)[1:]], "some")
        model = make_module(GRPO, base, reward, kl_coef=0.1, val_group_size=2, **module_options)
        data = make_data(val_prompts=["a"])
    trainer.fit(model, datamodule=data, ckpt_path="last")
    if name == "WandbLogger":
        part.experiment.finish()
    if name == "CometLogger":
        part.experiment.end()
    return model


@pytest.mark.lengthy
@pytest.mark.parametrize("algorithm", ["GRPO", "SFT"])
@pytest.mark.parametrize("name", PARTS)
def test_a_part_works_or_is_refused_with_the_reason(base, name, algorithm):
    _, _, reason = PARTS[name]
    if reason:
        with pytest.raises(UsageError, match=reason):
            train(base, algorithm, name, 1)
        assert not list(Path().rglob("*.ckpt"))
        return
    train(base, algorithm, name, 1)
    resumed = train(base, algorithm, name, 2)
    assert len(resumed.run_metadata.lineage) == 3
    baseline = "LambdaCallback"
    if "Averaging" in name or "Precision" in name:  # Only these parts are meant to change the weights.
        baseline = name
    unbroken = train(base, algorithm, baseline, 2, "unbroken")
    assert torch.equal(logits(resumed.policy.model), logits(unbroken.policy.model))


def test_the_average_is_validated_and_exported_and_leaves_training_and_frozen_weights_alone(base):
    class Steps(L.Callback):
        def __init__(self):
            self.trained = []
            self.validated = []

        def on_train_batch_end(self, trainer, module, *rest):
            self.trained.append({name: p.detach().clone() for name, p in module.named_parameters()})

        def on_validation_batch_end(self, trainer, module, *rest):
            self.validated.append({name: p.detach().clone() for name, p in module.named_parameters()})

    def launch(root, epochs, *more):
        model = make_module(GRPO, base, lora=LORA, kl_coef=0.1)
        steps = Steps()
        options = {
            "default_root_dir": root,
            "enable_checkpointing": True,
            "precision": "bf16-mixed",
            "ckpt_path": "last",
        }
        fit(model, make_data(val_prompts=["a"]), callbacks=[steps, *more], max_epochs=epochs, **options)
        return model, steps

    _, plain = launch("plain", 3)
    launch("averaged", 2, callbacks.EMAWeightAveraging(decay=0.9))
    model, steps = launch("averaged", 3, callbacks.EMAWeightAveraging(decay=0.9))
    torch.testing.assert_close(steps.trained[-1], plain.trained[-1], rtol=0, atol=0)
    for name, weight in model.named_parameters():
        first, second, third = (weights[name] for weights in plain.trained)
        average = first
        tolerance = 0
        if weight.requires_grad:
            average = 0.9 * (0.9 * first + 0.1 * second) + 0.1 * third
            tolerance = 1e-7
        for found in (weight.detach(), steps.validated[-1][name]):
            torch.testing.assert_close(found, average, rtol=0, atol=tolerance)
    launch("averaged", 3, callbacks.EMAWeightAveraging(decay=0.9))[0].export("from_module")  # The run is complete.
    export("averaged", "from_checkpoint")
    torch.testing.assert_close(logits("from_module"), logits("from_checkpoint"))
    model.export("as_trained")
    torch.testing.assert_close(logits("from_module"), logits("as_trained"))


def test_an_error_in_validation_does_not_save_the_average_as_the_weights(base):
    def fail(trainer, *rest):
        if trainer.global_step == 2:
            raise KeyError

    def launch(root, *more):
        model = make_module(GRPO, base)
        options = {"default_root_dir": root, "enable_checkpointing": True}
        parts = [callbacks.WeightAveraging(), *more]
        fit(model, make_data(val_prompts=["a"]), callbacks=parts, max_epochs=3, ckpt_path="last", **options)
        return logits(model.policy.model)

    with pytest.raises(KeyError):
        launch("broken", callbacks.LambdaCallback(on_validation_batch_end=fail))
    assert torch.equal(launch("broken"), launch("unbroken"))


@pytest.mark.parametrize(("method", "reason"), [("lr_find", "place in its data"), ("scale_batch_size", "experiment")])
def test_the_tuner_is_refused_with_the_reason(method, reason):
    with pytest.raises(UsageError, match=reason):
        getattr(Tuner(make_trainer()), method)(make_module(), datamodule=make_data())


def test_loggers_get_the_hyperparameters(base):
    train(base, "GRPO", "CSVLogger", 1)
    assert "kl_coef: 0.1" in Path("run/lightning_logs/version_0/hparams.yaml").read_text()


@pytest.mark.filterwarnings("error:MLFlow only allows")
def test_mlflows_file_store_gets_every_metric_and_a_run_can_be_continued_with_another_rate(base):
    logger = train(base, "GRPO", "MLFlowLogger", 1).trainer.logger
    data = logger.experiment.get_run(logger.run_id).data
    assert {"reward/some", "reward/some.unscored", "val/reward/mean", "val/pass_at_1"} <= data.metrics.keys()
    fit(make_module(lr=0.5), logger=loggers.MLFlowLogger(save_dir=Path("mlruns").resolve(), run_id=logger.run_id))
    assert data.params["lr"] == "0.01"
    assert not {"log_metrics", "log_hyperparams"} & vars(logger).keys()  # The patches ended with the run.


def test_a_module_that_holds_ours_as_a_child_is_shown_how_to_embed_it(base):
    class Outer(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = make_module(GRPO, base)

        def training_step(self, batch, batch_idx):
            return self.inner.training_step(batch, batch_idx)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    with pytest.raises(UsageError, match=r"Outer holds a GRPO as a child.*class MyModule\(GRPO\)"):
        make_trainer().fit(Outer(), datamodule=make_data())

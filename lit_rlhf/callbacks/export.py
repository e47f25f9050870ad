"""Ends a run with a folder that transformers loads."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.checkpoints import files, hub, model_folder
from lit_rlhf.checkpoints.export import DType, Form
from lit_rlhf.checkpoints.storage import as_path
from lit_rlhf.core.errors import require
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.runtime.autosave import save_at_the_end
from lit_rlhf.runtime.averaging import use_average
from lit_rlhf.runtime.run_folder import RunFolder, savers


class ExportCallback(Callback):
    """Exports the policy when training ends, or when a finished run is started again and its export is missing.

    Args:
        folder: Where to write. By default, `export` in the Trainer's `default_root_dir`.
        adapter: For a LoRA run, write the adapter alone instead of merging it.
        best: Export the best checkpoint, by the metric that a `ModelCheckpoint` or `EarlyStopping` monitors.
        dtype: Of the weights. By default they stay as they were trained, which is mostly float32.
        push_to_hub: A repository on the Hugging Face Hub to upload the export to. A new one is private.
    """

    def __init__(
        self,
        folder: str | None = None,
        *,
        adapter: bool = False,
        best: bool = False,
        dtype: DType | None = None,
        push_to_hub: str | None = None,
    ) -> None:
        self.folder, self.adapter, self.best = folder, adapter, best
        self.dtype, self.push_to_hub = Form(adapter, dtype).dtype, push_to_hub
        self._is_due = True

    def destination(self, trainer: Trainer) -> Path:
        return as_path(self.folder) if self.folder else as_path(trainer.default_root_dir) / "export"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        is_kept = any(saver.monitor and saver.save_top_k for saver in savers(trainer))
        if stage == "fit" and self.best and not is_kept:
            _keep_the_best(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """What would make the export fail should not wait for the end of training."""
        self._is_due = not trainer.fast_dev_run  # type: ignore[attr-defined]
        if self._is_due:
            Form(self.adapter).require_fits(pl_module.policy.model)
            with Ranks.of(trainer).sharing_errors():
                if trainer.is_global_zero:
                    model_folder.require_writable(self.destination(trainer), pl_module.run_metadata)
                    if self.push_to_hub:
                        hub.open_repository(self.push_to_hub)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_due:
            save_at_the_end(trainer)  # first, so that a failed export can be made up
            self._export(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._is_due or not trainer.global_step:
            return
        use_average(trainer)
        metadata = pl_module.run_metadata
        if self.best:
            run = RunFolder.of(trainer)
            metadata = files.read_metadata(run.store.best(metadata, run.monitor))
        folder = self.destination(trainer)
        is_there = metadata and model_folder.holds(folder, metadata, vars(Form(self.adapter, self.dtype)))
        if not trainer.strategy.broadcast(is_there):
            self._export(trainer, pl_module)
        elif self.push_to_hub and trainer.is_global_zero:  # the hub takes no commit that changes nothing
            hub.push(folder, self.push_to_hub)

    def _export(self, trainer: Trainer, module: Any) -> None:
        self._is_due, folder = False, self.destination(trainer)
        options = {"best": self.best, "dtype": self.dtype, "push_to_hub": self.push_to_hub}
        # A subclass's own `export` may know none of these.
        module.export(str(folder), adapter=self.adapter, **{name: value for name, value in options.items() if value})
        trainer.strategy.barrier("export")  # the folder is whole on every rank from here on
        rank_zero_info(f"Exported the {'best ' if self.best else ''}model to {folder}")


def _keep_the_best(trainer: Trainer) -> None:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    stopper = next((each for each in callbacks if isinstance(each, EarlyStopping)), None)
    require(
        stopper and savers(trainer),
        "`best` needs a `ModelCheckpoint` with a `monitor`, or `EarlyStopping` and checkpointing turned on.",
    )
    assert stopper is not None
    callbacks.append(ModelCheckpoint(savers(trainer)[0].dirpath, "best", stopper.monitor, mode=stopper.mode))

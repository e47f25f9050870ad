"""A callback that ends a run with a folder that transformers loads."""

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.checkpoints import files, hub, model_folder
from lit_rlhf.checkpoints.export import DType, ExportOptions
from lit_rlhf.checkpoints.storage import as_path
from lit_rlhf.core.errors import UsageError
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.runtime.autosave import save_at_the_end
from lit_rlhf.runtime.averaging import use_average
from lit_rlhf.runtime.run_folder import RunFolder, keeps_the_best, savers


class ExportCallback(Callback):
    """Exports the policy when training ends, or when a finished run is started again and its export is missing.

    Args:
        folder: Where to write. By default it is `export` in the Trainer's `default_root_dir`.
        adapter: For a LoRA run, write the adapter alone instead of merging it.
        best: Export the best checkpoint, by the metric that a `ModelCheckpoint` or `EarlyStopping` monitors.
        dtype: The dtype of the weights. By default they stay as they were trained, which is mostly float32.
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
        self.folder = folder
        self.adapter = adapter
        self.best = best
        self.dtype = ExportOptions(adapter, dtype).dtype  # This refuses an unknown dtype.
        self.push_to_hub = push_to_hub
        self._is_due = True

    def destination(self, trainer: Trainer) -> Path:
        """Return the folder that the export is written to."""
        if self.folder:
            return as_path(self.folder)
        return as_path(trainer.default_root_dir) / "export"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit" and self.best and not any(map(keeps_the_best, savers(trainer))):
            _add_saver_of_the_best(trainer)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        """Check all that could make the export fail, so that the error does not wait for the end of training."""
        self._is_due = not trainer.fast_dev_run  # type: ignore[attr-defined]
        if not self._is_due:
            return
        ExportOptions(self.adapter).require_fits(pl_module.policy.model)
        with Ranks.of(trainer).sharing_errors():
            if trainer.is_global_zero:
                model_folder.require_writable(self.destination(trainer), pl_module.run_metadata)
                if self.push_to_hub:
                    hub.open_repository(self.push_to_hub)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._is_due:
            save_at_the_end(trainer)  # The checkpoint comes first, so that a failed export can be repeated from it.
            self._export(trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Export a resumed run that was already complete, unless its export is there."""
        if not self._is_due or not trainer.global_step:
            return
        use_average(trainer)
        metadata = pl_module.run_metadata
        if self.best:
            run_folder = RunFolder.of(trainer)
            metadata = files.read_metadata(run_folder.store.best(metadata, run_folder.monitor))
        folder = self.destination(trainer)
        is_exported = metadata and model_folder.holds(folder, metadata, vars(ExportOptions(self.adapter, self.dtype)))
        if not trainer.strategy.broadcast(is_exported):
            self._export(trainer, pl_module)
        elif self.push_to_hub and trainer.is_global_zero:
            hub.push(folder, self.push_to_hub)  # A second push is harmless: the Hub takes no commit without changes.

    def _export(self, trainer: Trainer, module: Any) -> None:
        self._is_due = False
        folder = self.destination(trainer)
        module.export(str(folder), adapter=self.adapter, best=self.best, dtype=self.dtype, push_to_hub=self.push_to_hub)
        trainer.strategy.barrier("export")  # From here on, every rank finds the folder complete.
        exported = "best model" if self.best else "model"
        rank_zero_info(f"Exported the {exported} to {folder}")


def _add_saver_of_the_best(trainer: Trainer) -> None:
    """Add a `ModelCheckpoint` for the metric that `EarlyStopping` monitors. It stays, for `ckpt_path="best"`."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    stoppers = [callback for callback in callbacks if isinstance(callback, EarlyStopping)]
    if not stoppers or not savers(trainer):
        raise UsageError(
            "`best` needs a `ModelCheckpoint` with a `monitor`, or `EarlyStopping` and checkpointing turned on."
        )
    stopper = stoppers[0]
    callbacks.append(ModelCheckpoint(savers(trainer)[0].dirpath, "best", stopper.monitor, mode=stopper.mode))

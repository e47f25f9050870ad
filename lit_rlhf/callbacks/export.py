"""Ends a run with a folder that transformers loads."""

import os

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info


class ExportCallback(Callback):
    """Exports the policy when training ends.

    Args:
        folder: Where to write. By default, `export` in the Trainer's `default_root_dir`.
        adapter: For a LoRA run, write the adapter alone instead of merging it.
    """

    def __init__(self, folder: str | None = None, *, adapter: bool = False) -> None:
        self.folder, self.adapter = folder, adapter

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = self.folder or os.path.join(trainer.default_root_dir, "export")
        pl_module.export(folder, adapter=self.adapter)  # type: ignore[operator]
        trainer.strategy.barrier("export")  # the folder is whole on every rank from here on
        rank_zero_info(f"Exported the model to {folder}")

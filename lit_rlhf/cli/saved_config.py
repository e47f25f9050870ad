"""Saves a run's config beside its logs."""

import filecmp
import tempfile
from pathlib import Path

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.checkpoints.safekeeping import place_aside


class SaveConfig(SaveConfigCallback):
    """Runs that share a folder share this file's name, so a config that differs is put aside, as a checkpoint is."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Not yet: a second live run is refused during the set-up."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.already_saved:
            return
        folder = str(trainer.log_dir)  # a collective
        target = Path(folder, self.config_filename)
        is_given = any(Path(str(each)).resolve() == target.resolve() for each in self.config.get("config") or ())
        if is_given:
            self.config_filename = f"{target.stem}.resolved{target.suffix}"
        elif trainer.is_global_zero and "://" not in folder and target.is_file():
            with tempfile.TemporaryDirectory() as scratch:
                self.parser.save(self.config, f"{scratch}/config.yaml", skip_none=False, multifile=False)
                if not filecmp.cmp(f"{scratch}/config.yaml", target, shallow=False):
                    rank_zero_info(
                        f"{target} held another config. It is now {target.rename(place_aside(target, None))}."
                    )
        super().setup(trainer, pl_module, str(trainer.state.fn))

    on_validation_start = on_test_start = on_predict_start = on_fit_start

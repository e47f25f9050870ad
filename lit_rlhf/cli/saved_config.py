"""Saves a run's config beside its logs."""

from pathlib import Path

import yaml
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.checkpoints import storage
from lit_rlhf.core.redaction import without_secrets


class SaveConfig(SaveConfigCallback):
    """Writes the config without its secrets. One of an earlier run that differs is backed up, as a checkpoint is."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Not yet: a second live run is refused during the set-up."""

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.already_saved:
            return
        self.already_saved = True
        target = storage.as_path(str(trainer.log_dir)) / self.config_filename  # asking for that folder is a collective
        if any(Path(str(each)).resolve() == target.resolve() for each in self.config.get("config") or ()):
            target = target.with_name(f"{target.stem}.resolved{target.suffix}")
        if not trainer.is_global_zero:
            return
        text = self._text()
        with storage.writing(target):
            if target.is_file() and target.read_text("utf-8") != text:
                rank_zero_info(f"{target} held another config. It is now {storage.back_up(target, None)}.")
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(text, "utf-8")

    on_validation_start = on_test_start = on_predict_start = on_fit_start

    def _text(self) -> str:
        text = self.parser.dump(self.config, skip_none=False)
        settings = yaml.safe_load(text)
        redacted = without_secrets(settings)
        return text if redacted == settings else yaml.safe_dump(redacted, sort_keys=False, allow_unicode=True)

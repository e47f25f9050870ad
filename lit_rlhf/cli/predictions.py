"""Writes the completions that `lit-rlhf predict` samples."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.callbacks.sample_logger import as_record, json_line
from lit_rlhf.checkpoints import storage
from lit_rlhf.core.errors import UsageError
from lit_rlhf.modules.sampling import SampleObserver
from lit_rlhf.types import Sample


class PredictionWriter(SampleObserver):
    """Writes one line of JSON for each prompt, in the order of the data.

    Args:
        path: The file to write. By default, it is predictions.jsonl in the log folder.
        min_reward: If given, a completion is left out if its reward is lower or it was truncated.
    """

    def __init__(self, path: str | None, min_reward: float | None = None) -> None:
        self._path = path or ""
        self._min_reward = min_reward
        self._num_written = 0
        self._num_left_out = 0

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Create the file now, so that a bad path is not reported after an hour of sampling."""
        if not self._path:
            self._path = str(storage.as_path(trainer.log_dir or ".") / "predictions.jsonl")
        if not trainer.is_global_zero:
            return
        path = storage.as_path(self._path)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file() and not storage.is_empty(path):
                backup = storage.back_up(path, None)
                rank_zero_info(f"{path} existed already. It is now {backup}.")
            path.write_bytes(b"")
        except OSError as error:
            raise UsageError(f"Cannot write predictions to {path}: {error.strerror or error}.") from error

    def on_samples(self, trainer: Trainer, module: object, stage: str, groups: list[list[Sample]]) -> None:
        if not trainer.is_global_zero:
            return
        kept = [group[0] for group in groups if self._is_kept(group[0])]
        with storage.as_path(self._path).open("a", encoding="utf-8") as file:
            file.writelines(json_line(as_record(sample)) for sample in kept)
        self._num_written += len(kept)
        self._num_left_out += len(groups) - len(kept)

    def _is_kept(self, sample: Sample) -> bool:
        if self._min_reward is None:
            return True
        if sample.episode.truncated:  # SFT on a truncated completion would teach the model to stop there.
            return False
        reward = sample.score.total
        return reward is not None and reward >= self._min_reward

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        weights = trainer.ckpt_path or "`policy` as it is, since no `ckpt_path` was given"
        message = f"Wrote {self._num_written:,} completions to {self._path}, from {weights}."
        if self._num_left_out:
            message += f" {self._num_left_out:,} more were below `min_reward`, or cut short."
        rank_zero_info(message)

"""Writes what `lit-rlhf predict` samples."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.callbacks.observer import SampleObserver
from lit_rlhf.callbacks.sample_logger import as_record, json_line
from lit_rlhf.checkpoints import storage
from lit_rlhf.core.errors import UsageError
from lit_rlhf.types import Sample


class PredictionWriter(SampleObserver):
    """One line of JSON per prompt, in the order of the data."""

    def __init__(self, path: str | None, min_reward: float | None = None) -> None:
        self._path, self._min_reward = path or "", min_reward
        self._count = self._left_out = 0

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._path = self._path or str(storage.as_path(trainer.log_dir or ".") / "predictions.jsonl")
        if not trainer.is_global_zero:
            return
        path = storage.as_path(self._path)
        try:  # now, and not after an hour of sampling
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file() and not storage.is_empty(path):
                rank_zero_info(f"{path} existed already. It is now {storage.back_up(path, None)}.")
            path.write_bytes(b"")
        except OSError as error:
            raise UsageError(f"Cannot write predictions to {path}: {error.strerror or error}.") from error

    def on_samples(self, trainer: Trainer, module: object, stage: str, groups: list[list[Sample]]) -> None:
        if trainer.is_global_zero:
            kept = [sample for sample, *_ in groups if self._is_kept(sample)]
            with storage.as_path(self._path).open("a", encoding="utf-8") as file:
                file.writelines(json_line(as_record(sample)) for sample in kept)
            self._count, self._left_out = self._count + len(kept), self._left_out + len(groups) - len(kept)

    def _is_kept(self, sample: Sample) -> bool:
        """SFT on one that was cut would teach the model to stop there."""
        reward = None if sample.episode.truncated else sample.score.total
        return self._min_reward is None or (reward is not None and reward >= self._min_reward)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        weights = trainer.ckpt_path or "`policy` as it is, since no `ckpt_path` was given"
        left_out = f" {self._left_out:,} more were below `min_reward`, or cut short." * bool(self._left_out)
        rank_zero_info(f"Wrote {self._count:,} completions to {self._path}, from {weights}.{left_out}")

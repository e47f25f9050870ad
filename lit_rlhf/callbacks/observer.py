"""Hooks for callbacks that want to see what the model writes."""

from lightning.pytorch import Callback, Trainer

from lit_rlhf.callbacks.protocols import OnPolicyAlgorithm
from lit_rlhf.types import Sample


class SampleObserver(Callback):
    def on_sampling_progress(self, trainer: Trainer, module: OnPolicyAlgorithm, finished: int, total: int) -> None:
        """About twice per second while this rank samples its `total` completions."""

    def on_samples(self, trainer: Trainer, module: OnPolicyAlgorithm, stage: str, groups: list[list[Sample]]) -> None:
        """On every rank, with all ranks' scored samples. `stage` is "train", "val", "test" or "predict"."""


def observers(trainer: Trainer) -> list[SampleObserver]:
    return [callback for callback in trainer.callbacks if isinstance(callback, SampleObserver)]  # type: ignore[attr-defined]

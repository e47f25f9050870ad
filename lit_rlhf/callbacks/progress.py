"""A bar for sampling, which can take minutes during which Lightning's own bar stands still."""

import sys
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import RichProgressBar, TQDMProgressBar
from tqdm.auto import tqdm

from lit_rlhf.callbacks.observer import SampleObserver
from lit_rlhf.callbacks.protocols import OnPolicyAlgorithm

_TITLE = "Sampling"


class SamplingProgress(SampleObserver):
    """Counts rank 0's finished completions, in the style of the Trainer's bar. Without one, it shows nothing."""

    def __init__(self) -> None:
        self._reports = 0
        self._tqdm: Any = None

    def on_sampling_progress(self, trainer: Trainer, module: OnPolicyAlgorithm, finished: int, total: int) -> None:
        bar: Any = trainer.progress_bar_callback
        self._reports += 1
        if self._reports == 1 or not trainer.is_global_zero:  # a round that samples in a moment would only flicker
            return
        if isinstance(bar, TQDMProgressBar) and bar.is_enabled:
            if self._tqdm is None:
                self._tqdm = tqdm(desc=_TITLE, total=total, leave=False, dynamic_ncols=True, file=sys.stdout)
            self._tqdm.n, self._tqdm.total = finished, total
            self._tqdm.refresh()
        elif (progress := _rich_progress(trainer)) is not None:
            task = next((task for task in progress.tasks if task.description == _TITLE), None)
            if task is None:
                progress.add_task(_TITLE, total=total, completed=finished)
            elif task.visible:
                progress.update(task.id, total=total, completed=finished)
            else:
                progress.reset(task.id, total=total, completed=finished, visible=True)
            bar.refresh()

    def _hide(self, trainer: Trainer, *args: object, **kwargs: object) -> None:
        self._reports = 0
        if self._tqdm is not None:
            self._tqdm.close()
            self._tqdm = None
        progress = _rich_progress(trainer)
        for task in progress.tasks if progress is not None else ():
            if task.description == _TITLE and task.visible:
                progress.update(task.id, visible=False)  # not removed: Lightning finds its tasks by position

    # Callbacks sample too, and no hook says when they have finished.
    on_samples = on_train_epoch_start = on_train_batch_start = on_train_end = on_exception = teardown = _hide


def _rich_progress(trainer: Trainer) -> Any:
    bar = trainer.progress_bar_callback
    return bar.progress if isinstance(bar, RichProgressBar) and bar.is_enabled else None

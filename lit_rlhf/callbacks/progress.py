"""Shows what a run is and how far it has got: as lines for a log, and as a bar while it samples."""

import math
import os
import sys
import time
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import RichProgressBar, Timer, TQDMProgressBar
from lightning.pytorch.utilities import rank_zero_info
from lightning.pytorch.utilities.types import STEP_OUTPUT
from rich.console import Console
from tqdm.auto import tqdm

from lit_rlhf.callbacks.export import ExportCallback
from lit_rlhf.callbacks.observer import SampleObserver
from lit_rlhf.callbacks.protocols import OnPolicyAlgorithm, on_policy
from lit_rlhf.core.errors import require_number
from lit_rlhf.data.steps import planned_steps, stepped_data
from lit_rlhf.distributed.sharding import full_shape
from lit_rlhf.memory.advice import gigabytes
from lit_rlhf.models.lora import has_adapter
from lit_rlhf.models.nf4 import parameter_shapes
from lit_rlhf.runtime.run_folder import RunFolder, savers

_PARAMETER_KINDS = {
    "weights": "the weights",
    "adapters": "the adapters",
    "new head": "the new head",
    "own rate": "the critic",
}
_OF_A_ROUND = {
    "reward/mean": ("reward", ".4g"),
    "kl/reference": ("KL", ".3g"),
    "completion/length": ("length", ".1f"),
    "speed/sampled_tokens": ("tokens/s", ",.0f"),
}
_OF_A_STEP = {"loss/mean": ("loss", ".4g")}
_OF_DISTILLATION = {"loss/divergence": ("divergence", ".4g")}
_OF_VALIDATION = {
    "val/reward/mean": ("val reward", ".4g"),
    "val/loss/mean": ("val loss", ".4g"),
    "val/loss/divergence": ("val divergence", ".4g"),
}


class RunProgress(Callback):
    """Opens a run with its model and folders, and puts the time left on the bar. The modules install one.

    Where output is not a terminal, it prints one plain line per round.

    Args:
        seconds: SFT, reward modelling, DPO and KTO have no rounds, and print a line after this long.
    """

    def __init__(self, *, seconds: float = 30.0) -> None:
        require_number("seconds", seconds)
        self.seconds = seconds
        self._started, self._first_step, self._printed_at = 0.0, 0, -math.inf
        self._printed_step, self._has_validated = -1, False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rank_zero_info(
            f"{_describe_model(trainer, pl_module)}\n{_describe_update(pl_module)}\n{_describe_files(trainer)}"
        )
        self._started, self._first_step, self._printed_at = time.monotonic(), trainer.global_step, -math.inf
        self._printed_step = trainer.global_step

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_validated = trainer.state.fn == "fit" and not trainer.sanity_checking

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: object, batch_idx: int
    ) -> None:
        if left := self._time_left(trainer):
            trainer.progress_bar_metrics["time_left"] = left  # type: ignore[assignment]

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        """By now the last step's metrics are logged, whatever the order of the callbacks."""
        is_due = pl_module.logs_each_step and time.monotonic() - self._printed_at >= self.seconds
        if is_due and trainer.global_step > self._printed_step:
            self._print(trainer, f"step {_out_of(trainer.global_step, planned_steps(trainer))}", _OF_A_STEP)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        planned, step, data = planned_steps(trainer), trainer.global_step, stepped_data(trainer)
        if not pl_module.logs_each_step and data:
            number = trainer.current_epoch + 1
            total = planned and number + math.ceil((planned - step) / data.steps_per_epoch())
            figures = _OF_A_ROUND
            if "teacher" in on_policy(pl_module).networks.by_name():  # so no reference, and perhaps no reward
                figures = _OF_DISTILLATION | {k: v for k, v in figures.items() if k in trainer.callback_metrics}
            self._print(trainer, f"round {_out_of(number, total)}", figures)
        elif step > self._printed_step or self._has_validated:
            self._print(trainer, f"step {_out_of(step, planned)}", _OF_A_STEP)

    def _print(self, trainer: Trainer, position: str, figures: dict[str, tuple[str, str]]) -> None:
        metrics = trainer.callback_metrics
        figures = figures | {
            name: each for name, each in _OF_VALIDATION.items() if self._has_validated and name in metrics
        }
        parts = [
            f"{label} {format(float(metrics[name]), style) if name in metrics else '-'}"
            for name, (label, style) in figures.items()
        ]
        line = " | ".join([position, *parts, f"time left {self._time_left(trainer) or '-'}"])
        self._printed_at, self._printed_step, self._has_validated = time.monotonic(), trainer.global_step, False
        if trainer.is_global_zero and not sys.stdout.isatty() and not Console().is_jupyter:
            if trainer.progress_bar_callback:
                print(line, flush=True)
            else:  # whoever turned the bar off may want the standard output for themselves
                rank_zero_info(line)

    def _time_left(self, trainer: Trainer) -> str | None:
        """At the pace of this `fit` so far, validation and saving included."""
        planned, taken = planned_steps(trainer), trainer.global_step - self._first_step
        timers = [each for each in trainer.callbacks if isinstance(each, Timer)]  # type: ignore[attr-defined]
        limits = [timer.time_remaining() for timer in timers]
        if planned and taken:
            limits.append((time.monotonic() - self._started) / taken * (planned - trainer.global_step))
        seconds = min((max(0, round(limit)) for limit in limits if limit is not None), default=None)
        return None if seconds is None else f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _out_of(done: int, total: int | None) -> str:
    return f"{done}/{total}" if total else str(done)


def _describe_model(trainer: Trainer, module: Any) -> str:
    networks, model = module.networks, module.policy.model
    packed = parameter_shapes(model)
    total = sum(math.prod(packed.get(parameter) or full_shape(parameter)) for parameter in model.parameters())
    trained = sum(math.prod(full_shape(parameter)) for parameter in model.parameters() if parameter.requires_grad)
    source = networks.source if isinstance(networks.source, str) else getattr(model, "name_or_path", None)
    paths = [f"{name} {'fast' if each.fast else 'general'}" for name, each in networks.by_name().items()]
    if sampler := getattr(module, "sampler", None):
        paths.append(f"sampler {getattr(sampler, 'path', type(sampler).__name__)}")
    return (
        f"Model: {f'{source}, a ' if source else 'a '}{type(model).__name__}; {trained:,} of {total:,} parameters train"
        f"{' with LoRA' if has_adapter(model) else ''}{' on an NF4 base' if packed else ''}; "
        f"precision {trainer.precision} on {trainer.world_size} x "
        f"{trainer.strategy.root_device.type}; paths proven: {', '.join(paths)}."
    )


def _describe_update(module: Any) -> str:
    rates = ", ".join(f"{rate:g} for {_PARAMETER_KINDS[kind]}" for kind, rate in module.rates_in_use.items())
    parts = [f"{module.optimizer_name} at a rate of {rates}"] if rates else []
    budget = module.token_budget
    parts.append(f"up to {budget.tokens:,} tokens per micro-batch")
    if plan := module.memory_plan:
        if plan.job.gradient_checkpointing:
            parts.append("gradient checkpointing")
        elif plan.expects_checkpointing:
            parts.append(f"gradient checkpointing for sequences of over {budget.checkpointing_above:,} tokens")
        parts.append(f"about {gigabytes(plan.peak.device or plan.peak.host)} of memory at the peak")
    return f"Update: {'; '.join(parts)}."


def _describe_files(trainer: Trainer) -> str:
    exports = [each for each in trainer.callbacks if isinstance(each, ExportCallback)]  # type: ignore[attr-defined]
    places: dict[str, list] = {
        "checkpoints": _checkpoint_folders(trainer),
        "logs": [logger.log_dir or logger.save_dir for logger in trainer.loggers],
        "export": [each.destination(trainer) for each in exports],
    }
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return "Files: none, under `fast_dev_run`."
    named = {kind: " and ".join(dict.fromkeys(map(str, filter(None, found)))) for kind, found in places.items()}
    return f"Files: {'; '.join(f'{kind} in {at}' if at else f'no {kind}' for kind, at in named.items())}."


def _checkpoint_folders(trainer: Trainer) -> list:
    folder = RunFolder.of(trainer)
    if not folder.saves:
        return []
    return [saver.dirpath for saver in savers(trainer)] or [os.path.dirname(folder.last_path())]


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

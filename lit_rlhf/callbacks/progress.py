"""Callbacks that show what a run is and how far it has got: as lines for a log, and as a bar while it samples."""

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
from lit_rlhf.core.errors import require_number
from lit_rlhf.data.steps import planned_steps, stepped_data
from lit_rlhf.distributed.strategy import full_shape, shards_weights, zero_stage
from lit_rlhf.generation.builtin import LocalSampler
from lit_rlhf.memory.advice import gigabytes
from lit_rlhf.models.nf4 import parameter_shapes
from lit_rlhf.models.parts import has_adapter
from lit_rlhf.modules.sampling import SampleObserver, SamplingModule, sampling_module
from lit_rlhf.runtime.run_folder import RunFolder, savers

Columns = dict[str, tuple[str, str]]  # For each metric in a line of the log, this holds its label and its format.

_TOTAL_REWARD_COLUMNS: Columns = {"reward/mean": ("reward", ".4g")}
_ROUND_COLUMNS: Columns = {
    "kl/reference": ("KL", ".3g"),
    "completion/length": ("length", ".1f"),
    "speed/sampled_tokens": ("tokens/s", ",.0f"),
}
_STEP_COLUMNS: Columns = {"loss/mean": ("loss", ".4g")}
_DISTILLATION_COLUMNS: Columns = {"loss/divergence": ("divergence", ".4g")}
_VALIDATION_COLUMNS: Columns = {
    "val/reward/mean": ("val reward", ".4g"),
    "val/loss/mean": ("val loss", ".4g"),
    "val/loss/divergence": ("val divergence", ".4g"),
}
_PARAMETER_KINDS = {
    "weights": "the weights",
    "adapters": "the adapters",
    "new head": "the new head",
    "own rate": "the critic",
}
_SAMPLING_TITLE = "Sampling"


class RunProgress(Callback):
    """Opens a run by describing its model and folders, and puts the time left on the bar. The modules install one.

    Where output is not a terminal, it prints one plain line per round.

    Args:
        seconds: SFT, reward modelling, DPO and KTO have no rounds, and print a line after this long.
    """

    def __init__(self, *, seconds: float = 30.0) -> None:
        require_number("seconds", seconds)
        self.seconds = seconds
        self._started_at = 0.0
        self._first_step = 0
        self._printed_at = -math.inf
        self._printed_step = -1
        self._has_validated = False  # It says whether a validation has ended since the last line.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        lines = [_describe_model(trainer, pl_module), _describe_update(pl_module), _describe_files(trainer)]
        rank_zero_info("\n".join(lines))
        self._started_at = time.monotonic()
        self._first_step = trainer.global_step
        self._printed_at = -math.inf
        self._printed_step = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        """Print the last step's line if one is due. Its metrics are logged by now, whatever the callbacks' order."""
        is_due = pl_module.logs_each_step and time.monotonic() - self._printed_at >= self.seconds
        if is_due and trainer.global_step > self._printed_step:
            self._print_step(trainer)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: STEP_OUTPUT, batch: object, batch_idx: int
    ) -> None:
        time_left = self._time_left(trainer)
        if time_left:
            trainer.progress_bar_metrics["time_left"] = time_left  # type: ignore[assignment]
        if not pl_module.logs_each_step:  # The bar's own "Epoch" counts from 0.
            trainer.progress_bar_metrics["round"] = str(trainer.current_epoch + 1)  # type: ignore[assignment]

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_validated = trainer.state.fn == "fit" and not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        data = stepped_data(trainer)
        if not pl_module.logs_each_step and data:
            self._print_round(trainer, sampling_module(pl_module), data.steps_per_epoch())
        elif trainer.global_step > self._printed_step or self._has_validated:
            self._print_step(trainer)

    def _print_step(self, trainer: Trainer) -> None:
        self._print(trainer, f"step {_out_of(trainer.global_step, planned_steps(trainer))}", _STEP_COLUMNS)

    def _print_round(self, trainer: Trainer, module: SamplingModule, steps_per_round: int) -> None:
        number = trainer.current_epoch + 1
        total_steps = planned_steps(trainer)
        total_rounds = None
        if total_steps:
            total_rounds = number + math.ceil((total_steps - trainer.global_step) / steps_per_round)
        each_reward = _columns_of_each_reward(module)
        for name in _logged_columns(trainer, each_reward):
            trainer.progress_bar_metrics[name] = float(trainer.callback_metrics[name])
        columns = _TOTAL_REWARD_COLUMNS | each_reward | _ROUND_COLUMNS
        if "teacher" in module.networks.by_name():  # Distillation has no reference, and perhaps no reward.
            columns = _DISTILLATION_COLUMNS | _logged_columns(trainer, columns)
        if trainer.callback_metrics.get("selection/skipped"):  # The mean then also stands for the skipped prompts.
            columns = columns | {
                "reward/mean": ("estimated reward", ".4g"),
                "selection/skipped": ("prompts skipped", ".0%"),
            }
        if trainer.callback_metrics.get("ended/fault"):
            columns = columns | {"ended/fault": ("failed", ".0%")}
        self._print(trainer, f"round {_out_of(number, total_rounds)}", columns)

    def _print(self, trainer: Trainer, position: str, columns: Columns) -> None:
        """Print a line of metrics, unless the output is a terminal or a notebook, where the bar shows them."""
        metrics = trainer.callback_metrics  # Reading it may be a collective, so every rank builds the line.
        if self._has_validated:
            columns = columns | _logged_columns(trainer, _VALIDATION_COLUMNS)
        cells = [position]
        for name, (label, number_format) in columns.items():
            value = "-"
            if name in metrics:
                value = format(float(metrics[name]), number_format)
            cells.append(f"{label} {value}")
        cells.append(f"time left {self._time_left(trainer) or '-'}")
        self._printed_at = time.monotonic()
        self._printed_step = trainer.global_step
        self._has_validated = False
        if not trainer.is_global_zero or sys.stdout.isatty() or Console().is_jupyter:
            return
        line = " | ".join(cells)
        if trainer.progress_bar_callback:
            print(line, flush=True)
        else:  # Whoever turned the bar off may want the standard output for themselves.
            rank_zero_info(line)

    def _time_left(self, trainer: Trainer) -> str | None:
        """Return the time left at the pace of this `fit` so far, which includes validation and saving."""
        estimates = []
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Timer):
                estimates.append(callback.time_remaining())
        total_steps = planned_steps(trainer)
        steps_taken = trainer.global_step - self._first_step
        if total_steps and steps_taken:
            seconds_per_step = (time.monotonic() - self._started_at) / steps_taken
            estimates.append(seconds_per_step * (total_steps - trainer.global_step))
        known = [estimate for estimate in estimates if estimate is not None]
        if not known:
            return None
        minutes, seconds = divmod(max(0, round(min(known))), 60)
        hours, minutes = divmod(minutes, 60)
        return f"{hours}:{minutes:02}:{seconds:02}"


class SamplingProgress(SampleObserver):
    """Counts rank 0's finished completions, in the style of the Trainer's bar. Without one, it shows nothing."""

    def __init__(self) -> None:
        self._reports = 0
        self._tqdm: Any = None

    def on_sampling_progress(self, trainer: Trainer, module: SamplingModule, finished: int, total: int) -> None:
        self._reports += 1
        if self._reports == 1 or not trainer.is_global_zero:  # A round that samples in a moment would only flicker.
            return
        bar: Any = trainer.progress_bar_callback
        rich_progress = _rich_progress(trainer)
        if isinstance(bar, TQDMProgressBar) and bar.is_enabled:
            self._show_with_tqdm(finished, total)
        elif rich_progress is not None:
            _show_with_rich(rich_progress, finished, total)
            bar.refresh()

    def _show_with_tqdm(self, finished: int, total: int) -> None:
        if self._tqdm is None:
            self._tqdm = tqdm(desc=_SAMPLING_TITLE, total=total, leave=False, dynamic_ncols=True, file=sys.stdout)
        self._tqdm.n = finished
        self._tqdm.total = total
        self._tqdm.refresh()

    def _hide(self, trainer: Trainer, *args: object, **kwargs: object) -> None:
        self._reports = 0
        if self._tqdm is not None:
            self._tqdm.close()
            self._tqdm = None
        progress = _rich_progress(trainer)
        if progress is None:
            return
        for task in progress.tasks:
            if task.description == _SAMPLING_TITLE and task.visible:
                progress.update(task.id, visible=False)  # It is not removed, since Lightning finds tasks by position.

    # Callbacks sample too, and no hook says when they have finished. So each of these hooks hides the bar.
    on_samples = on_train_epoch_start = on_train_batch_start = on_train_end = on_exception = teardown = _hide


def _rich_progress(trainer: Trainer) -> Any:
    """Return the `rich.progress.Progress` of the Trainer's bar, or None if it shows no such bar."""
    bar = trainer.progress_bar_callback
    if isinstance(bar, RichProgressBar) and bar.is_enabled:
        return bar.progress
    return None


def _show_with_rich(progress: Any, finished: int, total: int) -> None:
    task = next((task for task in progress.tasks if task.description == _SAMPLING_TITLE), None)
    if task is None:
        progress.add_task(_SAMPLING_TITLE, total=total, completed=finished)
    elif task.visible:
        progress.update(task.id, total=total, completed=finished)
    else:
        progress.reset(task.id, total=total, completed=finished, visible=True)


def _columns_of_each_reward(module: SamplingModule) -> Columns:
    """Return a column for each of several rewards, since a rising total can hide that one of them falls."""
    if len(module.scorer.names) < 2:
        return {}
    return {f"reward/{name}": (name, ".4g") for name in module.scorer.names}


def _logged_columns(trainer: Trainer, columns: Columns) -> Columns:
    """Return those of the columns whose metric has been logged."""
    metrics = trainer.callback_metrics
    return {name: column for name, column in columns.items() if name in metrics}


def _out_of(done: int, total: int | None) -> str:
    if total:
        return f"{done}/{total}"
    return str(done)


# The lines that open a run


def _describe_model(trainer: Trainer, module: Any) -> str:
    model = module.policy.model
    name = f"a {type(model).__name__}"
    source = module.networks.source
    if not isinstance(source, str):
        source = getattr(model, "name_or_path", None)
    if source:
        name = f"{source}, {name}"
    devices = f"{trainer.world_size} x {trainer.strategy.root_device.type}"
    if zero_stage(trainer):
        devices += f" with ZeRO-{zero_stage(trainer)}"
    elif shards_weights(trainer):
        devices += " with FSDP2"
    if module.context_parallel_size > 1:
        devices += f", context parallelism over {module.context_parallel_size}"
    return (
        f"Model: {name}; {_describe_parameters(model)}; precision {trainer.precision} on {devices}; "
        f"verified: {_describe_paths(module)}."
    )


def _describe_parameters(model: Any) -> str:
    nf4_shapes = parameter_shapes(model)
    total = sum(math.prod(nf4_shapes.get(parameter) or full_shape(parameter)) for parameter in model.parameters())
    trained = sum(math.prod(full_shape(parameter)) for parameter in model.parameters() if parameter.requires_grad)
    description = f"{trained:,} of {total:,} parameters train"
    if has_adapter(model):
        description += " with LoRA"
    if nf4_shapes:
        description += " on an NF4 base"
    return description


def _describe_paths(module: Any) -> str:
    """Say, for each network and for the sampler, whether the start-up check chose the fast path or the fallback."""
    sampler = getattr(module, "sampler", None)
    paths = []
    for name, network in module.networks.by_name().items():
        path = "fast" if network.fast else "fallback"
        if getattr(network, "routers", None) and isinstance(sampler, LocalSampler):  # Another may report no experts.
            path += " with routing replay"
        paths.append(f"{name} {path}")
    if isinstance(sampler, LocalSampler):
        paths.append(f"sampler {sampler.path}")
    elif sampler:
        return f"{', '.join(paths)}; sampled by {type(sampler).__name__}"
    return ", ".join(paths)


def _describe_update(module: Any) -> str:
    parts = []
    rates = [f"{rate:g} for {_PARAMETER_KINDS[kind]}" for kind, rate in module.rates_in_use.items()]
    if rates:
        parts.append(f"{module.optimizer_name} at a rate of {', '.join(rates)}")
    budget = module.token_budget
    parts.append(f"up to {budget.tokens:,} tokens per micro-batch")
    plan = module.memory_plan
    if plan:
        if plan.job.gradient_checkpointing:
            parts.append("gradient checkpointing")
        elif plan.expects_checkpointing:
            parts.append(f"gradient checkpointing for sequences of over {budget.checkpointing_above:,} tokens")
        parts.append(f"about {gigabytes(plan.peak.device or plan.peak.host)} of memory at the peak")
    return f"Update: {'; '.join(parts)}."


def _describe_files(trainer: Trainer) -> str:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    exporters = [callback for callback in callbacks if isinstance(callback, ExportCallback)]
    parts = [
        _describe_folders("checkpoints", _checkpoint_folders(trainer)),
        _describe_folders("logs", [logger.log_dir or logger.save_dir for logger in trainer.loggers]),
        _describe_folders("export", [exporter.destination(trainer) for exporter in exporters]),
    ]
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return "Files: none, under `fast_dev_run`."
    return f"Files: {'; '.join(parts)}."


def _describe_folders(contents: str, folders: list) -> str:
    distinct = dict.fromkeys(str(folder) for folder in folders if folder)
    if not distinct:
        return f"no {contents}"
    return f"{contents} in {' and '.join(distinct)}"


def _checkpoint_folders(trainer: Trainer) -> list:
    folder = RunFolder.of(trainer)
    if not folder.saves:
        return []
    return [saver.dirpath for saver in savers(trainer)] or [os.path.dirname(folder.last_path())]

"""The callbacks and the precision that the command gives a Trainer when its config sets none.

A `config` is the keyword arguments with which the Trainer is about to be built.
"""

import signal
import sys
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback, ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.plugins import Precision

from lit_rlhf._patches.console import without_trainer_messages
from lit_rlhf._patches.lightning import requeue_signal
from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.format import saved_defaults
from lit_rlhf.distributed.strategy import best_mixed_precision
from lit_rlhf.runtime.run_folder import RunFolder, saver_of_every_round


def with_default_callbacks(config: dict[str, Any]) -> list[Callback]:
    """Return the config's callbacks, with one that keeps the last checkpoint and with a progress bar fit for a log."""
    callbacks = _as_list(config["callbacks"])

    savers = [callback for callback in callbacks if isinstance(callback, Checkpoint)]
    keeps_only_the_best = all(getattr(saver, "monitor", None) for saver in savers)
    if config["enable_checkpointing"] is not False and keeps_only_the_best:
        monitors = [saver for saver in savers if isinstance(saver, ModelCheckpoint)]
        callbacks.append(saver_of_every_round(monitors))

    has_own_bar = any(isinstance(callback, ProgressBar) for callback in callbacks)
    if config["enable_progress_bar"] is not False and not has_own_bar and not sys.stdout.isatty():
        callbacks.append(TQDMProgressBar(refresh_rate=0))  # This bar is silent. A log gets the lines of `RunProgress`.
    return callbacks


def ignore_requeue_signal_after_fit(trainer: Trainer) -> None:
    """Keep SLURM's warning of the time limit from killing a finished run while it exports or closes its logs.

    Lightning removes its handler when training ends. Only the command may ignore the signal, since no `fit` follows.
    """
    number = requeue_signal(trainer)
    if number:
        ignoring = LambdaCallback(on_fit_end=lambda *_: signal.signal(number, signal.SIG_IGN))
        trainer.callbacks.insert(0, ignoring)  # type: ignore[attr-defined]


def default_precision(config: dict[str, Any], ckpt_path: object) -> Any:
    """Return the Trainer's `precision`: the config's own, or on a GPU the mixed precision that the card supports."""
    if config["precision"] is not None:
        return config["precision"]
    if _sets_precision_elsewhere(config) or not _runs_on_cuda(config["accelerator"]):
        return None
    checkpoint = files.outline_if_readable(_resolve_checkpoint(config, ckpt_path))
    if checkpoint and not saved_defaults(checkpoint)["mixed_precision"]:
        return None  # The run began when the default was fp32, and it keeps that default.
    return best_mixed_precision(torch.device("cuda", _first_gpu(config["devices"])))


def _sets_precision_elsewhere(config: dict[str, Any]) -> bool:
    """Return whether a plugin or DeepSpeed's own config chooses the precision."""
    if any(isinstance(plugin, Precision) for plugin in _as_list(config["plugins"])):
        return True
    deepspeed_config = getattr(config["strategy"], "config", None) or {}
    return "fp16" in deepspeed_config or "bf16" in deepspeed_config


def _runs_on_cuda(accelerator: object) -> bool:
    may_be_cuda = accelerator in ("auto", "gpu", "cuda") or isinstance(accelerator, CUDAAccelerator)
    return may_be_cuda and CUDAAccelerator.is_available()


def _first_gpu(devices: int | str | list[int]) -> int:
    """Return the index of the first GPU that the Trainer's `devices` selects."""
    indices = CUDAAccelerator.parse_devices(-1 if devices == "auto" else devices)
    if not indices:
        return 0
    return indices[0]


def _resolve_checkpoint(config: dict[str, Any], ckpt_path: object) -> str | None:
    """Return the path that `ckpt_path` stands for.

    The real Trainer cannot be built before its precision is known, so one that saves in the same places is asked.
    """
    if ckpt_path is None:
        return None
    if ckpt_path not in ("last", "best"):
        return str(ckpt_path)
    places = {name: config[name] for name in ("default_root_dir", "logger", "enable_checkpointing")}
    places["callbacks"] = list(config["callbacks"])  # A Trainer adds its own callbacks to the list that it is given.
    with without_trainer_messages():
        stand_in = Trainer(accelerator="cpu", devices=1, **places)
        return str(RunFolder.of(stand_in).resolve(ckpt_path))


def _as_list(setting: object) -> list:
    """Return a new list of the objects in a setting that may be None, one object or a list."""
    if setting is None:
        return []
    if isinstance(setting, list):
        return list(setting)
    return [setting]

"""The precision that the command uses when a config sets none."""

from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.plugins import Precision

from lit_rlhf._patches.console import without_trainer_messages
from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.format import saved_defaults
from lit_rlhf.distributed.strategy import best_mixed_precision
from lit_rlhf.runtime.run_folder import RunFolder


def default_precision(config: dict[str, Any], ckpt_path: object) -> Any:
    """Return the Trainer's `precision`: the config's own, or on a GPU the mixed precision that the card supports."""
    if config["precision"] is not None or _is_set_elsewhere(config) or not _runs_on_cuda(config["accelerator"]):
        return config["precision"]
    checkpoint = files.outline_if_readable(_resolve(config, ckpt_path))
    if checkpoint and not saved_defaults(checkpoint)["mixed_precision"]:
        return None
    return best_mixed_precision(torch.device("cuda", _first_gpu(config["devices"])))


def _is_set_elsewhere(config: dict[str, Any]) -> bool:
    """Whether a plugin or DeepSpeed's own config chooses the precision."""
    deepspeed_config = getattr(config["strategy"], "config", None) or {}
    plugins = config["plugins"] if isinstance(config["plugins"], list) else [config["plugins"]]
    return any(isinstance(plugin, Precision) for plugin in plugins) or bool({"fp16", "bf16"} & deepspeed_config.keys())


def _runs_on_cuda(accelerator: object) -> bool:
    may_be_cuda = accelerator in ("auto", "gpu", "cuda") or isinstance(accelerator, CUDAAccelerator)
    return may_be_cuda and CUDAAccelerator.is_available()


def _first_gpu(devices: int | str | list[int]) -> int:
    return (CUDAAccelerator.parse_devices(-1 if devices == "auto" else devices) or [0])[0]


def _resolve(config: dict[str, Any], ckpt_path: object) -> str | None:
    """Return the path that `ckpt_path` stands for. The real Trainer cannot be asked, since it needs the precision."""
    if ckpt_path not in ("last", "best"):
        return None if ckpt_path is None else str(ckpt_path)
    places = {name: config[name] for name in ("default_root_dir", "logger", "enable_checkpointing")}
    places["callbacks"] = list(config["callbacks"])  # a Trainer adds its own to the list
    with without_trainer_messages():
        return str(RunFolder.of(Trainer(accelerator="cpu", devices=1, **places)).resolve(ckpt_path))

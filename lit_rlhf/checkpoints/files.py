"""Checkpoints on disk: single files, and the folders of DeepSpeed and FSDP2."""

import contextlib
import ctypes
import io
import os
import pickle
import shutil
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_rlhf.checkpoints.format import own_part
from lit_rlhf.errors import UsageError, require
from lit_rlhf.runtime.patches.distributed_checkpoint import read_state_dict

SIDE_FILE = "lit_rlhf.pt"  # in a folder: all but the weights and optimizer state, written once
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def read(path: str | os.PathLike, weights_only: bool | None = None) -> dict[str, Any]:
    """A file's whole checkpoint, mapped and not yet read; or a folder's, without its weights and optimizer state."""
    path = Path(path)
    require(path.exists(), f"There is no checkpoint at {path}.")
    file = path / SIDE_FILE if path.is_dir() else path
    require(file.exists(), f"{path} is not a complete lit_rlhf checkpoint: it has no {SIDE_FILE}.")
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=weights_only is not False, mmap=True)
    except pickle.UnpicklingError as error:
        raise UsageError(
            f"{file} is damaged, or holds more than tensors and plain values. If you trust it, pass "
            f"`weights_only=False`. {error}"
        ) from error
    except (RuntimeError, OSError, EOFError, ValueError) as error:
        raise UsageError(f"{file} is truncated, damaged or no checkpoint; use an earlier one.") from error
    for name, size in own_part(checkpoint).get("files", {}).items():
        whole = (path / name).is_file() and (path / name).stat().st_size == size
        require(whole, f"{path / name} is truncated or missing; use an earlier checkpoint.")
    return checkpoint


def read_weights(path: str | os.PathLike, checkpoint: dict[str, Any]) -> dict[str, Tensor]:
    """The whole tensors of the state dict, however they were sharded."""
    if "state_dict" in checkpoint:
        return checkpoint["state_dict"]
    if own_part(checkpoint)["strategy"]["zero_stage"]:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            return dict(get_fp32_state_dict_from_zero_checkpoint(str(path), exclude_frozen_parameters=True))
    return read_state_dict(path)


def write_side_file(folder: Path, checkpoint: dict[str, Any]) -> None:
    sizes = {str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()}
    own_part(checkpoint)["files"] = {name: size for name, size in sizes.items() if not name.endswith(".py")}
    torch.save(checkpoint, folder / SIDE_FILE)


def staging_path(target: Path) -> Path:
    """Beside the target, so on its file system, under a name that `ckpt_path="last"` passes over."""
    return target.with_name(f".{target.name}.partial")


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def publish(staged: Path, target: Path) -> None:
    """At every moment there is a whole checkpoint that `ckpt_path="last"` finds."""
    previous = target.with_name(f"{target.stem}.previous{target.suffix}")
    if not os.path.lexists(target) or not (staged.is_dir() or target.is_dir()):
        os.replace(staged, target)
    elif _exchange(staged, target):
        remove(staged)
    else:  # a rename cannot replace a folder, and this file system cannot swap two
        remove(previous)
        os.replace(target, previous)
        os.replace(staged, target)
        os.replace(previous, staged)
        remove(staged)


def _exchange(first: Path, second: Path) -> bool:
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if os.name == "posix" else None
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0

"""Reading checkpoints: single files, and the folders of DeepSpeed and FSDP2."""

import contextlib
import io
import os
import pickle
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from lit_rlhf._patches.distributed_checkpoint import read_state_dict
from lit_rlhf._patches.pickles import loading_only_data, not_only_data, require_plain_metadata
from lit_rlhf.checkpoints.checksums import digest, first_damaged
from lit_rlhf.checkpoints.format import migrate, own_part
from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.checkpoints.storage import StorageError, as_path, downloaded, is_remote
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.distributed.ranks import Ranks

SIDE_FILE = "lit_rlhf.pt"  # in a folder: all but the weights and optimizer state, written once
_DAMAGED = "is truncated, damaged or no checkpoint; use an earlier one."


def read(path: str | os.PathLike, weights_only: bool | None = None, ranks: Ranks | None = None) -> dict[str, Any]:
    """Return a local file's whole checkpoint, or a folder's without weights and optimizer state. Damage is refused."""
    path = Path(path)
    saved = own_part(outline(path))
    for name, size in saved.get("files", {}).items():
        whole = (path / name).is_file() and (path / name).stat().st_size == size
        require(whole, f"{path / name} is truncated or missing; use an earlier checkpoint.")
    for name, expected in saved.get("digests", {}).items():
        require(digest(path / name) == expected, f"{path / name} {_DAMAGED}")
    if weights_only is not False:
        require_plain_metadata(path)
    damaged = first_damaged(path, ranks or Ranks())
    require(not damaged, f"{damaged} is damaged: its checksum does not match. Use an earlier checkpoint.")
    file = _main_file(path)
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=weights_only is not False, mmap=True)
    except pickle.UnpicklingError as error:
        raise not_only_data(file, error) from error
    except (RuntimeError, OSError, EOFError, ValueError) as error:
        raise UsageError(f"{file} {_DAMAGED}") from error
    own_part(checkpoint)["run"] = saved["run"]
    migrate(checkpoint)
    return checkpoint


def outline(path: str | os.PathLike) -> dict[str, Any]:
    """A checkpoint's plain values, with a placeholder for each tensor or other object. It is quick and runs no code."""
    path = as_path(path)
    file = _main_file(path)
    pickled = _pickle_in(file)
    try:
        checkpoint = _PlainValues(io.BytesIO(pickled)).load()
    except Exception as error:  # a damaged pickle may raise anything
        raise UsageError(f"{file} {_DAMAGED}") from error
    saved = own_part(checkpoint)
    if "run" not in saved:  # its content stands in for the id of its run
        parts = [path / name for name in saved.get("files", ()) if (path / name).is_file()]
        content = zlib.crc32(repr([digest(each) for each in (file, *parts)]).encode())
        saved["run"] = {"lineage": [(f"{content:08x}", checkpoint["global_step"])]}
    migrate(checkpoint)
    return checkpoint


def _pickle_in(file: Path) -> bytes:
    try:
        with file.open("rb") as opened, zipfile.ZipFile(opened) as archive:
            member = next(each for each in archive.infolist() if each.filename.endswith("/data.pkl"))
            if not member.CRC:  # torch can be told to write none
                del member.CRC
            return archive.read(member)
    except Exception as error:
        is_failed_read = isinstance(error.__context__, OSError)  # which zipfile calls "not a zip file"
        is_damage = isinstance(error, zipfile.BadZipFile | StopIteration | ValueError) and not is_failed_read
        if is_remote(file) and not is_damage:
            raise StorageError(f"Cannot read {file}: {error}") from error
        raise UsageError(f"{file} {_DAMAGED}") from error


def outline_if_readable(checkpoint: str | os.PathLike | Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Return the `outline` of a path, or a loaded checkpoint as it is. Damage is reported when the file loads."""
    try:
        saved = checkpoint if isinstance(checkpoint, Mapping | None) else outline(checkpoint)
        return saved if saved and own_part(saved) else None
    except (UsageError, OSError):
        return None


def read_metadata(path: Path) -> RunMetadata | None:
    """None for anything but a readable checkpoint of ours."""
    try:
        metadata = RunMetadata.of(outline(path))
    except StorageError:
        raise
    except UsageError:
        return None
    return metadata if metadata.started else replace(metadata, scores=_scores_in_callbacks(path))


def _scores_in_callbacks(path: Path) -> dict[str, tuple[float, str]]:
    """Of a checkpoint without run metadata: `ModelCheckpoint` saves the score of each file that it keeps."""
    try:
        with downloaded(_main_file(path)) as file:
            states = torch.load(file, map_location="cpu", weights_only=True, mmap=True).get("callbacks", {})
    except (pickle.UnpicklingError, RuntimeError, OSError):
        return {}
    return {
        state["monitor"]: (float(score), "max" if "'mode': 'max'" in key else "min")
        for key, state in states.items()
        for file, score in (state.get("best_k_models", {}) if isinstance(state, dict) else {}).items()
        if Path(file).name == path.name
    }


def _main_file(path: Path) -> Path:
    require(path.exists(), f"There is no checkpoint at {path}.")
    file = path / SIDE_FILE if path.is_dir() else path
    require(file.exists(), f"{path} is not a complete lit_rlhf checkpoint: it has no {SIDE_FILE}.")
    return file


class _Placeholder:
    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = __init__

    def __call__(self, *arguments: object) -> "_Placeholder":
        return self


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type:
        return _Placeholder

    def persistent_load(self, storage: object) -> None:
        return None


def read_weights(
    path: str | os.PathLike, checkpoint: dict[str, Any], weights_only: bool | None = None
) -> dict[str, Tensor]:
    """Return the whole tensors of a checkpoint that has been `read`, however they were sharded."""
    if "state_dict" in checkpoint:
        return checkpoint["state_dict"]
    if not own_part(checkpoint)["strategy"]["zero_stage"]:
        with reading_shards(Path(path), weights_only):
            return read_state_dict(path)
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    quiet = io.StringIO()
    with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet), reading_shards(Path(path), weights_only):
        return dict(get_fp32_state_dict_from_zero_checkpoint(str(path), exclude_frozen_parameters=True))


def reading_shards(path: Path, weights_only: bool | None) -> contextlib.AbstractContextManager:
    """Hold DeepSpeed and FSDP2 to `weights_only`, which they do not take."""
    return loading_only_data(path) if path.is_dir() and weights_only is not False else contextlib.nullcontext()


def write_side_file(folder: Path, checkpoint: dict[str, Any]) -> None:
    shards = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file() and f.suffix != ".py"}
    own_part(checkpoint)["files"] = {name: file.stat().st_size for name, file in shards.items()}
    own_part(checkpoint)["digests"] = {name: digest(file) for name, file in shards.items()}
    torch.save(checkpoint, folder / SIDE_FILE)

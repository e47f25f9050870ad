"""Reads checkpoints and finds damage in them. A checkpoint is one file, or a folder of DeepSpeed's or FSDP2's shards.

`torch.save` writes a zip archive with a CRC-32 of every tensor, and `torch.load` does not check them. We check them
when we read, so a save costs nothing more. DeepSpeed's shards are such archives too, and each of FSDP2's is a series of
them.
"""

import contextlib
import importlib
import io
import os
import pickle
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from lit_rlhf._patches.distributed_checkpoint import read_state_dict, stored_ranges
from lit_rlhf._patches.lazy_weights import Reader, fsdp_readers, zero_readers
from lit_rlhf._patches.pickles import loading_only_data, not_only_data, require_plain_metadata
from lit_rlhf.checkpoints.format import lit_rlhf_part, migrate
from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.checkpoints.storage import StorageError, as_path, downloaded, is_remote
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.distributed.ranks import Ranks

# In a sharded checkpoint, this file holds everything but the weights and the optimizer's state. One rank writes it.
SIDE_FILE = "lit_rlhf.pt"
_DAMAGED = "is truncated, damaged or no checkpoint; use an earlier one."
_ARCHIVE_SUFFIXES = (".pt", ".distcp")
_ARCHIVE_TAIL_BYTES = 2**16
_READ_BLOCK_BYTES = 2**22


# Reading a whole checkpoint


def read(path: str | os.PathLike, weights_only: bool | None = None, ranks: Ranks | None = None) -> dict[str, Any]:
    """Return a local checkpoint, and refuse one that is damaged.

    A sharded checkpoint comes without its weights and optimizer state: see `read_weights`.
    """
    path = Path(path)
    outlined = lit_rlhf_part(outline(path))
    _require_listed_shards(path, outlined)
    if weights_only is not False:
        require_plain_metadata(path)
    _require_valid_checksums(path, ranks or Ranks())
    file = _main_file(path)
    try:
        checkpoint = torch.load(file, map_location="cpu", weights_only=weights_only is not False, mmap=True)
    except pickle.UnpicklingError as error:
        raise not_only_data(file, error) from error
    except (RuntimeError, OSError, EOFError, ValueError) as error:
        raise UsageError(f"{file} {_DAMAGED}") from error
    lit_rlhf_part(checkpoint)["run"] = outlined["run"]
    migrate(checkpoint)
    return checkpoint


def read_weights(
    path: str | os.PathLike, checkpoint: dict[str, Any], weights_only: bool | None = None
) -> dict[str, Tensor]:
    """Return the unsharded weights of a checkpoint that `read` has returned."""
    if "state_dict" in checkpoint:
        return checkpoint["state_dict"]
    if not lit_rlhf_part(checkpoint)["strategy"]["zero_stage"]:
        with reading_shards(Path(path), weights_only):
            return read_state_dict(path)
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    with _silenced(), reading_shards(Path(path), weights_only):
        return dict(get_fp32_state_dict_from_zero_checkpoint(str(path), exclude_frozen_parameters=True))


def weight_readers(path: Path, checkpoint: dict[str, Any], weights_only: bool | None = None) -> dict[str, Reader]:
    """Return a function for each tensor of `read_weights`, which reads that one alone."""
    if "state_dict" in checkpoint:  # `read` has mapped the file.
        return {name: value.detach for name, value in checkpoint["state_dict"].items() if isinstance(value, Tensor)}
    if not lit_rlhf_part(checkpoint)["strategy"]["zero_stage"]:
        return fsdp_readers(path)
    importlib.import_module("deepspeed")  # `reading_shards` allows its records only if it has been imported.
    with _silenced(), reading_shards(path, weights_only):
        return zero_readers(path)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def reading_shards(path: Path, weights_only: bool | None) -> contextlib.AbstractContextManager:
    """Return a context that enforces `weights_only` on DeepSpeed and FSDP2, whose loaders have no such option."""
    if path.is_dir() and weights_only is not False:
        return loading_only_data(path)
    return contextlib.nullcontext()


def _main_file(path: Path) -> Path:
    """Return the file that holds a checkpoint's settings: the checkpoint itself, or a folder's side file."""
    require(path.exists(), f"There is no checkpoint at {path}.")
    if not path.is_dir():
        return path
    require((path / SIDE_FILE).exists(), f"{path} is not a complete lit_rlhf checkpoint: it has no {SIDE_FILE}.")
    return path / SIDE_FILE


# Reading a checkpoint without its tensors


def outline(path: str | os.PathLike) -> dict[str, Any]:
    """Return a checkpoint with a placeholder for each tensor or other object. This is quick, and runs no code."""
    path = as_path(path)
    file = _main_file(path)
    pickled = _read_pickle(file)
    try:
        checkpoint = _PlainValueUnpickler(io.BytesIO(pickled)).load()
    except Exception as error:  # A damaged pickle may raise anything.
        raise UsageError(f"{file} {_DAMAGED}") from error
    saved = lit_rlhf_part(checkpoint)
    if "run" not in saved:  # It has no run metadata, so a digest of its content serves as the id of its run.
        shards = [path / name for name in saved.get("files", ()) if (path / name).is_file()]
        digests = [_digest(part) for part in (file, *shards)]
        run_id = f"{zlib.crc32(repr(digests).encode()):08x}"
        saved["run"] = {"lineage": [(run_id, checkpoint["global_step"])]}
    migrate(checkpoint)
    return checkpoint


def outline_if_readable(checkpoint: str | os.PathLike | Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Return the `outline` of a path, or a loaded checkpoint as it is.

    Anything but a readable checkpoint of ours gives None. Damage is reported later, when the file is loaded.
    """
    if not checkpoint:
        return None
    try:
        if not isinstance(checkpoint, Mapping):
            return outline(checkpoint)
        lit_rlhf_part(checkpoint)  # This raises if another module saved it.
        return checkpoint
    except (UsageError, OSError):
        return None


def read_metadata(path: Path) -> RunMetadata | None:
    """Return a checkpoint's run metadata, or None if the path is not a readable checkpoint of ours."""
    try:
        metadata = RunMetadata.of(outline(path))
    except StorageError:
        raise
    except UsageError:
        return None
    if not metadata.started:
        return replace(metadata, scores=_scores_from_callbacks(path))
    return metadata


def _scores_from_callbacks(path: Path) -> dict[str, tuple[float, str]]:
    """Return the scores of a checkpoint without run metadata. `ModelCheckpoint` saves those of the files it keeps."""
    try:
        with downloaded(_main_file(path)) as file:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError):
        return {}
    scores = {}
    for state_key, state in checkpoint.get("callbacks", {}).items():
        if not isinstance(state, dict):
            continue
        mode = "max" if "'mode': 'max'" in state_key else "min"
        for kept_path, score in state.get("best_k_models", {}).items():
            if Path(kept_path).name == path.name:
                scores[state["monitor"]] = (float(score), mode)
    return scores


def _read_pickle(file: Path) -> bytes:
    """Return the pickle inside an archive that `torch.save` wrote, without reading the tensors beside it."""
    try:
        with file.open("rb") as opened, zipfile.ZipFile(opened) as archive:
            pickle_member = next(member for member in archive.infolist() if member.filename.endswith("/data.pkl"))
            if not pickle_member.CRC:  # torch can be told to write no checksums.
                del pickle_member.CRC
            return archive.read(pickle_member)
    except Exception as error:
        is_failed_read = isinstance(error.__context__, OSError)  # zipfile reports this as "not a zip file".
        is_damage = isinstance(error, zipfile.BadZipFile | StopIteration | ValueError) and not is_failed_read
        if is_remote(file) and not is_damage:
            raise StorageError(f"Cannot read {file}: {error}") from error
        raise UsageError(f"{file} {_DAMAGED}") from error


class _Placeholder:
    """Stands for any object in a pickle. It accepts and ignores every call with which pickle fills an object."""

    def __init__(self, *arguments: object, **options: object) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = __init__

    def __call__(self, *arguments: object) -> "_Placeholder":
        return self


class _PlainValueUnpickler(pickle.Unpickler):
    """Loads only Python's built-in values. It imports nothing, and reads no tensor."""

    def find_class(self, module: str, name: str) -> type:
        return _Placeholder

    def persistent_load(self, storage: object) -> None:
        return None


# Finding damage


def write_side_file(folder: Path, checkpoint: dict[str, Any]) -> None:
    """Complete a sharded checkpoint with its side file, which also lists the size and the digest of each shard."""
    sizes = {}
    digests = {}
    for file in folder.rglob("*"):
        if file.is_file() and file.suffix != ".py":
            name = str(file.relative_to(folder))
            sizes[name] = file.stat().st_size
            digests[name] = _digest(file)
    lit_rlhf_part(checkpoint).update(files=sizes, digests=digests)
    torch.save(checkpoint, folder / SIDE_FILE)


def _require_listed_shards(folder: Path, saved: Mapping[str, Any]) -> None:
    """Refuse a sharded checkpoint unless it holds the very shards that its side file lists."""
    for name, size in saved.get("files", {}).items():
        shard = folder / name
        is_complete = shard.is_file() and shard.stat().st_size == size
        require(is_complete, f"{shard} is truncated or missing; use an earlier checkpoint.")
    for name, digest in saved.get("digests", {}).items():
        require(_digest(folder / name) == digest, f"{folder / name} {_DAMAGED}")


def _digest(file: Path) -> int:
    """Return a number that tells one save's file from another's.

    Of an archive, only the end is read. It lists the checksums of all members.
    """
    with file.open("rb") as opened:
        start = 0
        if file.suffix in _ARCHIVE_SUFFIXES or zipfile.is_zipfile(opened):
            size = opened.seek(0, os.SEEK_END)
            start = max(0, size - _ARCHIVE_TAIL_BYTES)
        opened.seek(start)
        return zlib.crc32(opened.read())


def _require_valid_checksums(checkpoint: Path, ranks: Ranks) -> None:
    """Refuse a checkpoint in which a checksum does not match. Each rank reads a part, and all raise the same error."""
    damaged_here = None
    file = checkpoint
    try:
        for file, source in _archives_of_rank(checkpoint, ranks):  # noqa: B007 (the handler below reads `file`)
            with zipfile.ZipFile(source) as archive:
                members = [member for member in archive.infolist() if member.CRC]  # torch can be told to write none.
                if not checkpoint.is_dir():  # There is one archive, so the ranks divide its members.
                    members = members[ranks.rank :: ranks.size]
                for member in members:
                    _read_to_the_end(archive, member)
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError):
        damaged_here = file
    for damaged in ranks.gather(damaged_here):
        require(not damaged, f"{damaged} is damaged: its checksum does not match. Use an earlier checkpoint.")


def _read_to_the_end(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """Read a member and discard it. At its end, zipfile raises if the checksum does not match."""
    with archive.open(member) as opened:
        while opened.read(_READ_BLOCK_BYTES):
            pass


def _archives_of_rank(checkpoint: Path, ranks: Ranks) -> Iterator[tuple[Path, Path | IO[bytes]]]:
    """Yield each zip archive that this rank checks, after the file that holds it."""
    if not checkpoint.is_dir():
        yield checkpoint, checkpoint
        return
    for file in sorted(checkpoint.rglob("*.pt"))[ranks.rank :: ranks.size]:
        yield file, file
    for file, start, length in stored_ranges(checkpoint)[ranks.rank :: ranks.size]:
        with file.open("rb") as opened:
            opened.seek(start)
            yield file, io.BytesIO(opened.read(length))

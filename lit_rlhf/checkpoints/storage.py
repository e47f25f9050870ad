"""Files and folders, on a local disk or under an fsspec URL. A write is staged, so that it is whole or absent."""

import ctypes
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.redaction import without_secrets

BACKUPS = "earlier"  # the folder, beside a write's target, that takes what was in its way
_IN_PROGRESS = ".writing"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_FAILED_WRITE = re.compile(
    r"\[Errno \d+\] ([^:\n]+)|([\w ]+) \(os error \d+\)|inline_container"
    r"|^Parent directory .* does not exist|^File .* cannot be opened"  # as after another rank has cleaned up
)


class StorageError(UsageError):
    """A remote storage did not answer, which says nothing about the files on it."""


def as_path(name: str | os.PathLike) -> Path:
    """Return a path. That of a URL is a `UPath`, which has the same methods."""
    text = str(name).removeprefix("file://")
    if "://" not in text:
        return Path(text).expanduser()
    try:
        from upath import UPath

        path: Any = UPath(text)
        path.fs  # noqa: B018 (it imports the file system's package)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot open {without_secrets(text)}: {error}") from error
    return path


def is_remote(path: str | os.PathLike) -> bool:
    return not isinstance(as_path(path), Path)


def located(name: str | os.PathLike) -> Path:
    """Return one spelling for each file. A link is not followed."""
    path = as_path(name)
    return path.parent.resolve() / path.name


def is_inside(path: Path, folder: Path) -> bool:
    return f"{path.resolve().as_posix()}/".startswith(f"{folder.resolve().as_posix().rstrip('/')}/")


def relative(path: Path, folder: Path) -> str:
    """Return a name for `join`. On a local disk, it still holds after both have been moved together."""
    if is_remote(path) or is_remote(folder):
        return str(path.resolve())
    return os.path.relpath(path.resolve(), folder)


def join(folder: Path, name: str) -> Path:
    return as_path(name) if is_remote(name) or is_remote(folder) else folder / name


def search(folder: Path, pattern: str) -> list[Path]:
    """Return what is there now. A storage that cannot be reached is an error, and does not count as empty."""
    if not is_remote(folder):
        return list(folder.resolve().glob(pattern))
    files = folder.fs  # type: ignore[attr-defined]
    files.invalidate_cache()
    try:
        with suppress(FileNotFoundError):
            files.ls(folder.path)  # type: ignore[attr-defined]
            return list(folder.glob(pattern))
    except Exception as error:  # each file system has errors of its own
        raise StorageError(f"Cannot read {folder}: {error}") from error
    return []


def is_empty(path: Path) -> bool:
    return not (any(path.iterdir()) if path.is_dir() else path.stat().st_size)


def require_writable(folder: Path) -> None:
    """Create a folder, and raise an `OSError` unless files can be written there."""
    folder.mkdir(parents=True, exist_ok=True)
    probe = folder / f".probe-{os.urandom(4).hex()}"
    probe.write_bytes(b"")
    probe.unlink()


@contextmanager
def downloaded(path: Path) -> Iterator[Path]:
    """Give a local file or folder with this content. Messages about it name the original."""
    if not is_remote(path):
        yield path
        return
    require(path.exists(), f"There is no checkpoint at {path}.")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        local = Path(scratch, path.name)
        path.fs.get(path.path, str(local), recursive=path.is_dir())  # type: ignore[attr-defined]
        try:
            yield local
        except UsageError as error:
            raise UsageError(str(error).replace(str(local), str(path))) from error


def backup_path(target: Path, found: RunMetadata | None) -> Path:
    """Return a free path of the same name, in a folder that says whose work it holds."""
    label = re.sub(r"[^\w-]", "_", f"{found.run}-step{found.step}") if found else "unknown"
    labels = itertools.chain([label], (f"{label}-{number}" for number in itertools.count(2)))
    candidates = (target.parent / BACKUPS / each / target.name for each in labels)
    backup = next(path for path in candidates if not path.exists() and not path.is_symlink())
    backup.parent.mkdir(parents=True, exist_ok=True)
    return backup


def back_up(target: Path, found: RunMetadata | None) -> Path:
    """Move a file or a folder out of the way, and return where it is now."""
    backup = backup_path(target, found)
    target.rename(backup)
    return backup


def restore(backup: Path, target: Path) -> None:
    """Undo `back_up`."""
    move(backup, target)
    if not is_remote(backup):
        with suppress(OSError):  # it may hold other backups
            os.removedirs(backup.parent)


def staging_path(target: Path, rank: int = 0) -> Path:
    """Return a path beside the target, and so on its file system, that `ckpt_path="last"` passes over."""
    return target.with_name(f".{target.name}{f'.{rank}' if rank else ''}.partial")


@contextmanager
def writing(target: Path, staged: Path | None = None, *, cleans: bool = True) -> Iterator[None]:
    """A failure leaves nothing at `staged`. If it is the file system's, it becomes one line with the path and cause."""
    try:
        yield
    except (Exception, CheckpointException) as error:
        cause = _cause(error, staged or target)
        with suppress(Exception):  # the storage may be gone
            if staged and cleans:  # of several ranks, only one does
                remove(staged)
        if cause is None:
            raise
        raise UsageError(f"Cannot write {target}: {cause}.") from error


def begin_shared_write(staged: Path) -> None:
    """Create a folder that several ranks will write. It holds a marker until the first rank is done with it."""
    staged.mkdir()
    (staged / _IN_PROGRESS).touch()


@contextmanager
def shared_write(staged: Path, *, is_first_rank: bool) -> Iterator[None]:
    """Remove a failed write of ranks that cannot wait for one another.

    While the marker is there, the first rank has yet to clean up. A rank that fails later may have created the
    folder again, so it cleans up itself.
    """
    marker = staged / _IN_PROGRESS
    try:
        try:
            yield
        finally:
            if is_first_rank:
                marker.unlink(missing_ok=True)
    except Exception:
        if not marker.exists():
            shutil.rmtree(staged, ignore_errors=True)
        raise


def _cause(error: BaseException, staged: Path) -> str | None:
    """safetensors, tokenizers and FSDP2 quote the system's error. torch's writer drops it, so ask the system again."""
    if isinstance(error, OSError):
        return error.strerror or str(error)
    if is_remote(staged) and not isinstance(error, UsageError):  # each file system has errors of its own
        return str(error)
    if (found := _FAILED_WRITE.search(str(error))) is None:
        return None
    if quoted := found[1] or found[2]:
        return quoted.strip()
    try:
        is_ours_to_change = staged.name.endswith(".partial")
        for file in filter(Path.is_file, (staged, *staged.rglob("*")) if is_ours_to_change else ()):
            with file.open("ab") as opened:
                opened.write(bytes(2**20))
    except OSError as again:
        return again.strerror
    return "the write broke off; check the space on the disk"


def publish(staged: Path, target: Path) -> None:
    """At every moment there is a whole checkpoint that `ckpt_path="last"` finds."""
    previous = target.with_name(f"{target.stem}.previous{target.suffix}")
    if not (target.exists() or target.is_symlink()) or not (staged.is_dir() or target.is_dir()):
        move(staged, target)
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


def move(file: Path, target: Path) -> None:
    """Replace the target in one step. An object store does that by a copy on its server."""
    if is_remote(file):
        file.rename(target)
    else:
        file.replace(target)


def remove(path: Path) -> None:
    if not path.is_dir() or path.is_symlink():
        path.unlink(missing_ok=True)
    elif is_remote(path):
        path.fs.rm(path.path, recursive=True)  # type: ignore[attr-defined]
    else:
        shutil.rmtree(path)

"""Operations on files and folders, on a local disk or under an fsspec URL.

A write goes to a staging path and is then moved into place, so its target is either complete or absent.
"""

import ctypes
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

# The folder, beside a write's target, that receives the files that the write must not overwrite.
BACKUPS = "earlier"
_WRITING_MARKER = ".writing"
# These are arguments of Linux's `renameat2`.
_AT_FDCWD = -100
_RENAME_EXCHANGE = 2
# How libraries report a failed write without raising an `OSError`. The two groups capture the system's own message.
_FAILED_WRITE = re.compile(
    r"\[Errno \d+\] ([^:\n]+)|([\w ]+) \(os error \d+\)|inline_container"
    r"|^Parent directory .* does not exist|^File .* cannot be opened"  # Another rank may have cleaned up.
)


class StorageError(UsageError):
    """A remote storage did not answer, which says nothing about the files on it."""


# Paths


def as_path(name: str | os.PathLike) -> Path:
    """Return a `Path` for a local name, or for a URL a `UPath`, which has the same methods."""
    text = str(name).removeprefix("file://")
    if "://" not in text:
        return Path(text).expanduser()
    try:
        from upath import UPath

        path: Any = UPath(text)
        path.fs  # noqa: B018 (this imports the file system's package)
    except (ImportError, ValueError) as error:
        raise UsageError(f"Cannot open {without_secrets(text)}: {error}") from error
    return path


def is_remote(path: str | os.PathLike) -> bool:
    return not isinstance(as_path(path), Path)


def located(name: str | os.PathLike) -> Path:
    """Return a file's canonical path. If the file itself is a link, the link is not followed."""
    path = as_path(name)
    return path.parent.resolve() / path.name


def is_inside(path: Path, folder: Path) -> bool:
    """Return whether a path is the folder itself or lies below it."""
    prefix = folder.resolve().as_posix().rstrip("/") + "/"
    return f"{path.resolve().as_posix()}/".startswith(prefix)


def relative(path: Path, folder: Path) -> str:
    """Return a name that `join` turns back into the path. On a local disk, it survives moving both together."""
    if is_remote(path) or is_remote(folder):
        return str(path.resolve())
    return os.path.relpath(path.resolve(), folder)


def join(folder: Path, name: str) -> Path:
    """Return the path for which `relative` gave this name."""
    if is_remote(name) or is_remote(folder):
        return as_path(name)
    return folder / name


# Reading


def search(folder: Path, pattern: str) -> list[Path]:
    """Return the paths that match a glob pattern now. An unreachable storage raises, and never counts as empty."""
    if not is_remote(folder):
        return list(folder.resolve().glob(pattern))
    file_system = folder.fs  # type: ignore[attr-defined]
    file_system.invalidate_cache()
    try:
        file_system.ls(folder.path)  # type: ignore[attr-defined]
        return list(folder.glob(pattern))
    except FileNotFoundError:
        return []
    except Exception as error:  # Each file system has its own errors.
        raise StorageError(f"Cannot read {folder}: {error}") from error


def is_empty(path: Path) -> bool:
    """Return whether a folder has no entries, or a file has no bytes."""
    if path.is_dir():
        return not any(path.iterdir())
    return not path.stat().st_size


@contextmanager
def downloaded(path: Path) -> Iterator[Path]:
    """Yield a local copy of a remote file or folder, or a local path as it is. Errors name the original path."""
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


# Writing


def require_writable(folder: Path) -> None:
    """Create a folder, and raise an `OSError` unless files can be written there."""
    folder.mkdir(parents=True, exist_ok=True)
    probe = folder / f".probe-{os.urandom(4).hex()}"
    probe.write_bytes(b"")
    probe.unlink()


def staging_path(target: Path, rank: int = 0) -> Path:
    """Return a hidden path beside the target. It is on the same file system, and `ckpt_path="last"` ignores it."""
    if rank:
        return target.with_name(f".{target.name}.{rank}.partial")
    return target.with_name(f".{target.name}.partial")


@contextmanager
def writing(target: Path, staged: Path | None = None, *, cleans: bool = True) -> Iterator[None]:
    """Turn a failure of the file system into a one-line error that names the target and the cause.

    Args:
        target: The path that the user knows.
        staged: The path that is really written. Any failure removes it.
        cleans: Whether this rank removes `staged`. When several ranks write there, only one does.
    """
    try:
        yield
    except (Exception, CheckpointException) as error:
        cause = _file_system_cause(error, staged or target)
        if staged and cleans:
            with suppress(Exception):  # The storage may be gone.
                remove(staged)
        if cause is None:
            raise
        raise UsageError(f"Cannot write {target}: {cause}.") from error


def _file_system_cause(error: BaseException, staged: Path) -> str | None:
    """Return why a write failed, or None if the error does not come from the file system."""
    if isinstance(error, OSError):
        return error.strerror or str(error)
    if is_remote(staged) and not isinstance(error, UsageError):  # Each file system has its own errors.
        return str(error)
    match = _FAILED_WRITE.search(str(error))
    if match is None:
        return None
    quoted_cause = match[1] or match[2]  # safetensors, tokenizers and FSDP2 quote the system's error.
    if quoted_cause:
        return quoted_cause.strip()
    try:
        _repeat_failed_write(staged)  # torch's writer drops the system's error.
    except OSError as repeated_error:
        return repeated_error.strerror
    return "the write broke off; check the space on the disk"


def _repeat_failed_write(staged: Path) -> None:
    """Append a megabyte to each staged file, so that the system raises its error again."""
    if not staged.name.endswith(".partial"):  # Only a staging path may be changed.
        return
    for path in (staged, *staged.rglob("*")):
        if path.is_file():
            with path.open("ab") as file:
                file.write(bytes(2**20))


def begin_shared_write(staged: Path) -> None:
    """Create a folder that several ranks will write. It holds a marker until the first rank is done with it."""
    staged.mkdir()
    (staged / _WRITING_MARKER).touch()


@contextmanager
def shared_write(staged: Path, *, is_first_rank: bool) -> Iterator[None]:
    """Remove the folder if a write fails, on ranks that cannot wait for one another.

    While the marker is there, the first rank has yet to clean up. A rank that fails later may have created the
    folder again, so that rank removes it itself.
    """
    marker = staged / _WRITING_MARKER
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


def publish(staged: Path, target: Path) -> None:
    """Replace the target by a staged checkpoint. At every moment, `ckpt_path="last"` finds a complete checkpoint."""
    target_exists = target.exists() or target.is_symlink()
    replaces_folder = target_exists and (staged.is_dir() or target.is_dir())
    if not replaces_folder:
        move(staged, target)
        return
    if not _exchange(staged, target):
        # A rename cannot replace a folder, and this file system cannot swap two paths.
        previous = target.with_name(f"{target.stem}.previous{target.suffix}")
        remove(previous)
        os.replace(target, previous)
        os.replace(staged, target)
        os.replace(previous, staged)
    remove(staged)  # It now holds the old checkpoint.


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths atomically, and return whether the system could do that."""
    if os.name != "posix":
        return False
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    if renameat2 is None:
        return False
    return renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0


def move(file: Path, target: Path) -> None:
    """Replace the target in one step. An object store does that by a copy on its server."""
    if is_remote(file):
        file.rename(target)
    else:
        file.replace(target)


def remove(path: Path) -> None:
    """Delete a file, a link or a whole folder, if it exists."""
    if not path.is_dir() or path.is_symlink():
        path.unlink(missing_ok=True)
    elif is_remote(path):
        path.fs.rm(path.path, recursive=True)  # type: ignore[attr-defined]
    else:
        shutil.rmtree(path)


# Backups


def back_up(target: Path, metadata: RunMetadata | None) -> Path:
    """Move a file or a folder into the backups beside it, and return its new path."""
    backup = backup_path(target, metadata)
    target.rename(backup)
    return backup


def backup_path(target: Path, metadata: RunMetadata | None) -> Path:
    """Return a free path of the form `earlier/<run>-step<step>/<name>` beside the target, and create its folder."""
    label = "unknown"
    if metadata:
        label = re.sub(r"[^\w-]", "_", f"{metadata.run}-step{metadata.step}")
    backups = target.parent / BACKUPS
    backup = backups / label / target.name
    number = 1
    while backup.exists() or backup.is_symlink():
        number += 1
        backup = backups / f"{label}-{number}" / target.name
    backup.parent.mkdir(parents=True, exist_ok=True)
    return backup


def restore(backup: Path, target: Path) -> None:
    """Undo `back_up`."""
    move(backup, target)
    if not is_remote(backup):
        with suppress(OSError):  # The folder may hold other backups.
            os.removedirs(backup.parent)

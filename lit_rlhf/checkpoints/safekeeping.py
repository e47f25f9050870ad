"""The rule that keeps trained work. Every checkpoint and export is written through here.

A write replaces only a state that it continues. Anything else, be it another run's, a later step or unreadable, is put
aside first. A model that the run loads is never written over. A write is staged, so it is whole or absent.
"""

import ctypes
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning.pytorch.utilities import rank_zero_info
from torch.distributed.checkpoint import CheckpointException

from lit_rlhf.checkpoints import files
from lit_rlhf.checkpoints.stamp import Stamp
from lit_rlhf.errors import UsageError, require

ASIDE = "earlier"  # the folder, beside a write's target, that takes what was in its way
_IN_PROGRESS = ".writing"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_FAILED_WRITE = re.compile(r"\[Errno \d+\] ([^:\n]+)|([\w ]+) \(os error \d+\)|inline_container")


def supersedes(stamp: Stamp, checkpoint: Path) -> bool:
    """Whether nothing is lost when this path makes way for the weights that `stamp` describes."""
    if checkpoint.is_symlink() or not checkpoint.exists():
        return True
    if not (any(checkpoint.iterdir()) if checkpoint.is_dir() else checkpoint.stat().st_size):
        return True
    found = files.read_stamp(checkpoint)
    if found is None or found.home != stamp.home:  # a copy of a run's folder is another experiment
        return False
    return stamp.continues(found) and (stamp.resumable or not found.resumable)


def make_way(stamp: Stamp, checkpoint: Path) -> None:
    if not supersedes(stamp, checkpoint):
        aside = place_aside(checkpoint, files.read_stamp(checkpoint))
        os.rename(checkpoint, aside)
        rank_zero_info(f"{checkpoint} held other work, which was moved. To continue that, pass ckpt_path={aside}")


def place_aside(target: Path, found: Stamp | None) -> Path:
    """A free path of the same name, in a folder that says whose work it holds."""
    label = f"{found.run}-step{found.step}" if found else "unknown"
    labels = itertools.chain([label], (f"{label}-{number}" for number in itertools.count(2)))
    aside = next(path for each in labels if not os.path.lexists(path := target.parent / ASIDE / each / target.name))
    aside.parent.mkdir(parents=True, exist_ok=True)
    return aside


def require_no_source(folder: Path, sources: Iterable[str | os.PathLike | None]) -> None:
    for source in sources:
        require(
            not source or Path(source).resolve() != folder.resolve(),
            f"Cannot export to {folder}: the run loads that folder, and its checkpoints would no longer open. Export "
            "to another one.",
        )


def staging_path(target: Path) -> Path:
    """Beside the target, so on its file system, under a name that `ckpt_path="last"` passes over."""
    return target.with_name(f".{target.name}.partial")


@contextmanager
def writing(target: Path, staged: Path, *, cleans: bool = True) -> Iterator[None]:
    """A failure leaves nothing at `staged`. If it is the file system's, it becomes one line with the path and cause."""
    try:
        yield
    except (Exception, CheckpointException) as error:
        cause = _cause(error, staged)
        with suppress(OSError):
            if cleans:  # of several ranks, only one does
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
    if (found := _FAILED_WRITE.search(str(error))) is None:
        return None
    if quoted := found[1] or found[2]:
        return quoted.strip()
    try:
        for file in filter(Path.is_file, (staged, *staged.rglob("*"))):
            with file.open("ab") as opened:
                opened.write(bytes(2**20))
    except OSError as again:
        return again.strerror
    return "the write broke off; check the space on the disk"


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


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)

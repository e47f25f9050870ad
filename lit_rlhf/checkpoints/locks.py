"""Keeps two live runs from saving in one folder."""

import errno
from collections.abc import Iterable
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from lit_rlhf.checkpoints import storage
from lit_rlhf.core.errors import UsageError

_LOCK = ".lit_rlhf.lock"
_NO_LOCKS_HERE = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS)  # as on NFS without its lock daemon, and on Lustre


class FolderLocks:
    """A lock ends with its process. Where the storage has no locks, a run goes without: nothing is overwritten."""

    def __init__(self) -> None:
        self._held: dict[Path, BaseFileLock] = {}

    def claim(self, folders: Iterable[Path]) -> None:
        """Check that each folder can be written, and lock it."""
        for folder in folders:
            try:
                storage.require_writable(folder)
                is_free = self.try_to_lock(folder)
            except OSError as error:
                raise UsageError(f"Cannot write checkpoints in {folder}: {error.strerror or error}.") from error
            if not is_free:
                raise UsageError(
                    f"Another run is training in {folder}. Wait for it to end, or give this one a `default_root_dir`, "
                    "and any `dirpath`, of its own. If no run is alive, on this host or another, delete "
                    f"{folder / _LOCK}."
                )

    def try_to_lock(self, folder: Path) -> bool:
        """Return whether no other run holds this folder."""
        if folder in self._held or storage.is_remote(folder):
            return True
        lock = FileLock(folder / _LOCK, timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE:
                raise
        self._held[folder] = lock
        return True

    def release(self, folders: Iterable[Path] | None = None) -> None:
        for folder in list(self._held) if folders is None else folders:
            if lock := self._held.pop(folder, None):
                (folder / _LOCK).unlink(missing_ok=True)
                lock.release()

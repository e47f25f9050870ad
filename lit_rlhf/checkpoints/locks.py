"""Keeps two live runs from saving in one folder."""

import errno
from collections.abc import Iterable
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from lit_rlhf.checkpoints import storage
from lit_rlhf.core.errors import UsageError

_LOCK_FILE = ".lit_rlhf.lock"
# Lustre, and NFS without its lock daemon, answer with one of these.
_LOCKS_UNSUPPORTED = (errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOSYS)


class FolderLocks:
    """The locks that one run holds on its checkpoint folders. A lock ends with its process.

    On a storage without locks, a run goes on without one. The store's overwrite protection still holds there.
    """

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
                    f"{folder / _LOCK_FILE}."
                )

    def try_to_lock(self, folder: Path) -> bool:
        """Lock a folder, and return False if another run holds it."""
        if folder in self._held or storage.is_remote(folder):
            return True
        lock = FileLock(folder / _LOCK_FILE, timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            return False
        except OSError as error:
            if error.errno not in _LOCKS_UNSUPPORTED:
                raise
        self._held[folder] = lock
        return True

    def release(self, folders: Iterable[Path] | None = None) -> None:
        """Unlock these folders, or by default all of them."""
        if folders is None:
            folders = list(self._held)
        for folder in folders:
            lock = self._held.pop(folder, None)
            if lock:
                (folder / _LOCK_FILE).unlink(missing_ok=True)
                lock.release()

"""Settings of glibc's memory allocator, for training on a CPU.

By default glibc hands freed memory back to the system, and the next micro-batch then pays a page fault for every 4 KB
of it. These functions do nothing under another C library, or if the user has tuned the allocator.
"""

import ctypes
import os
import platform

# The parameters of `mallopt`, as in malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4

_KEEPING_SETTINGS = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
_USUAL_SETTINGS = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 65536}
_TUNING_VARIABLES = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "MALLOC_TOP_PAD_")


def keep_freed_memory() -> None:
    """Keep freed memory in the process, as torch does on a GPU, until `release_freed_memory` is called."""
    libc = _untuned_glibc()
    if libc is None:
        return
    for setting, value in _KEEPING_SETTINGS.items():
        libc.mallopt(setting, value)


def release_freed_memory() -> None:
    """Undo `keep_freed_memory`, and hand back the pages that are free.

    glibc cannot return to its adaptive thresholds. So this sets the values that those reach once large tensors have
    been freed.
    """
    libc = _untuned_glibc()
    if libc is None:
        return
    for setting, value in _USUAL_SETTINGS.items():
        libc.mallopt(setting, value)
    libc.malloc_trim(0)


def trim_freed_memory() -> None:
    """Hand back the pages that are free now, and go on keeping those that are freed later."""
    libc = _untuned_glibc()
    if libc is not None:
        libc.malloc_trim(0)


def _untuned_glibc() -> ctypes.CDLL | None:
    """Return the C library if it is glibc and no environment variable tunes its allocator."""
    if any(name in os.environ for name in _TUNING_VARIABLES):
        return None
    if "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", ""):
        return None
    if platform.libc_ver()[0] != "glibc":
        return None
    return ctypes.CDLL(None)

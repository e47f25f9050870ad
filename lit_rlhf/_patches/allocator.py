"""glibc hands freed memory back to the system, and the next micro-batch then pays a page fault for every 4 KB of it."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4  # as in malloc.h
_KEEPING = {_TRIM_THRESHOLD: -1, _MMAP_MAX: 0}
# glibc cannot return to its sliding thresholds. These are where they end up once large tensors have been freed.
_USUAL = {_TRIM_THRESHOLD: 2**26, _MMAP_THRESHOLD: 2**25, _MMAP_MAX: 65536}


def keep_freed_memory() -> None:
    """As torch does on a GPU. Nothing changes for someone who has tuned the allocator."""
    if libc := _untuned_glibc():
        for setting, value in _KEEPING.items():
            libc.mallopt(setting, value)


def release_freed_memory() -> None:
    if libc := _untuned_glibc():
        for setting, value in _USUAL.items():
            libc.mallopt(setting, value)
        libc.malloc_trim(0)


def trim_freed_memory() -> None:
    """Hand back the pages that are free now, and go on keeping those that are freed later."""
    if libc := _untuned_glibc():
        libc.malloc_trim(0)


def _untuned_glibc() -> ctypes.CDLL | None:
    settings = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "MALLOC_TOP_PAD_")
    tuned = any(name in os.environ for name in settings) or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    return None if tuned or platform.libc_ver()[0] != "glibc" else ctypes.CDLL(None)

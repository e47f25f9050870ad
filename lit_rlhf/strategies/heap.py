"""glibc hands freed memory back to the system, and the next micro-batch then pays a page fault for every 4 KB of it."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as in malloc.h
_LARGEST_KEPT_BLOCK = 2**25  # the most that glibc allows, and where its own threshold ends up
_NEVER = -1


def keep_freed_memory() -> None:
    """As torch does on a GPU. Nothing changes for someone who has tuned the allocator."""
    if libc := _untuned_glibc():
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST_KEPT_BLOCK)
        libc.mallopt(_TRIM_THRESHOLD, _NEVER)


def release_freed_memory() -> None:
    if libc := _untuned_glibc():
        libc.mallopt(_TRIM_THRESHOLD, 2 * _LARGEST_KEPT_BLOCK)
        libc.malloc_trim(0)


def _untuned_glibc() -> ctypes.CDLL | None:
    settings = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_MMAP_MAX_", "MALLOC_TOP_PAD_")
    tuned = any(name in os.environ for name in settings) or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    return None if tuned or platform.libc_ver()[0] != "glibc" else ctypes.CDLL(None)

import ctypes
import platform

import lightning as L
import psutil
import pytest

from lit_rlhf._patches import allocator
from tests.runs import fit, make_module

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
BLOCK = 2**24
BLOCKS = 32


class Allocates(L.Callback):
    """Fills and frees half a gigabyte after each round, and notes the size of the process at both moments."""

    def on_train_epoch_end(self, trainer, module):
        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        blocks = [ctypes.memset(libc.malloc(BLOCK), 1, BLOCK) for _ in range(BLOCKS)]
        self.full = resident()
        for block in blocks:
            libc.free(ctypes.c_void_p(block))
        self.freed = resident()


def resident():
    return psutil.Process().memory_info().rss


@needs_glibc
def test_freed_memory_is_kept_until_the_end():
    watch = Allocates()
    fit(make_module(), callbacks=[watch])
    assert watch.full - watch.freed < BLOCK
    assert watch.full - resident() > BLOCK * BLOCKS / 2


@needs_glibc
@pytest.mark.parametrize(("large_cache", "is_returned"), [(0, True), (2**40, False)])
def test_around_a_large_kv_cache_freed_memory_is_returned(monkeypatch, large_cache, is_returned):
    class Watch(Allocates):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.current_epoch:
                self.returned = self.freed - resident()

    monkeypatch.setattr("lit_rlhf.callbacks.runtime._LARGE_CACHE_BYTES", large_cache)
    watch = Watch()
    fit(make_module(), callbacks=[watch], max_epochs=2)
    assert (watch.returned > BLOCK * BLOCKS / 2) == is_returned


@pytest.mark.parametrize(("planned_process", "trims"), [(0, 1), (2**34, 0)])
def test_a_process_that_outgrows_its_plan_is_trimmed_every_eight_passes(monkeypatch, planned_process, trims):
    calls = []
    monkeypatch.setattr("lit_rlhf.callbacks.runtime.trim_freed_memory", lambda: calls.append(1))
    monkeypatch.setattr("lit_rlhf.memory.footprint.PROCESS_BYTES", planned_process)
    monkeypatch.setattr("lit_rlhf.distributed.hardware.total_host_bytes", lambda: 2**40)
    fit(make_module(micro_batch_tokens=1))  # Each of the 12 completions is a micro-batch.
    assert len(calls) == trims


@needs_glibc
def test_someone_elses_settings_are_left_alone(monkeypatch):
    assert allocator._untuned_glibc() is not None
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "131072")
    assert allocator._untuned_glibc() is None

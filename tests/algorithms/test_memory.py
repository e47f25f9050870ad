"""What a run holds in memory, and when it lets go."""

import ctypes
import gc
import platform
import weakref

import lightning as L
import psutil
import pytest

from lit_rlhf.generation import sampler
from lit_rlhf.runtime.patches import allocator as heap
from tests.runs import fit, make_data, make_module
from tests.tiny import make_model

needs_glibc = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
BLOCK, BLOCKS = 2**24, 32


class Allocates(L.Callback):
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
    fit(make_module(), callbacks=[watch := Allocates()])
    assert watch.full - watch.freed < BLOCK
    assert watch.full - resident() > BLOCK * BLOCKS / 2


@needs_glibc
def test_someone_elses_settings_are_left_alone(monkeypatch):
    assert heap._untuned_glibc() is not None
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "131072")
    assert heap._untuned_glibc() is None


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_step_begins_without_the_samplers_weights_or_the_last_gradients(family, monkeypatch, request):
    held, replicate, steps = [], sampler.for_decoding, []

    def watched(model):
        assert all(parameter.grad is None for parameter in model.parameters())
        replica = replicate(model)
        held.extend(weakref.ref(part) for part in (*replica.modules(), *replica.parameters()))
        return replica

    class Checks(L.Callback):
        def on_before_zero_grad(self, trainer, module, optimizer):  # after a step's first forward pass
            steps.append(any(ref() is not None for ref in held) or any(p.grad is not None for p in module.parameters()))

    monkeypatch.setattr(sampler, "for_decoding", watched)
    gc.disable()
    request.addfinalizer(gc.enable)
    module = make_module(policy=make_model(family, vocab_size=16))
    fit(module, make_data(epochs_per_round=2), callbacks=[Checks()], max_epochs=2, accumulate_grad_batches=2)
    assert held and steps == [False] * 4

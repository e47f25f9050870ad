"""Makes the simulated device pass for a GPU: CUDA's autocast, its graphs, Triton's launches and `torch.cuda`."""

import contextlib
import re
import weakref
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction

from tests.cuda.simulated.device import DEVICE, NAME, launch, library, overload, stall, state, twin

FREE_BYTES = 2**26
TOTAL_BYTES = 2**32
_others = torch.library.Library("_", "IMPL")


def _autocast(operation, rule, *arguments, **options):
    def is_cast(value):
        return torch.is_tensor(value) and not value.is_cpu and value.is_floating_point() and value.itemsize < 8

    widest = max(
        (each.dtype for each in tree_leaves(arguments) if is_cast(each)), key=lambda d: d.itemsize, default=None
    )
    dtype = {"LOWER_PRECISION_FP": torch.get_autocast_dtype(NAME), "PROMOTE": widest}.get(rule, torch.float32)
    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        arguments, options = tree_map(lambda each: each.to(dtype) if is_cast(each) else each, (arguments, options))
        return operation(*arguments, **options)


def _register_autocast():
    """CUDA's lists, which are not the CPU's, stand in a header that torch ships."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    _others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for rule, lines in re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)*.*)", header):
        if rule in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
            for entry in re.findall(r"_\(([\w, ]+)\)", lines):
                operation = overload(entry.replace(", ", "."))
                library.impl(operation, partial(_autocast, operation, rule), "AutocastPrivateUse1")


class Graph:
    """It repeats kernels at the addresses that they had, and keeps alive only the memory that it allocated."""

    def __init__(self):
        self._calls, self._borrowed = [], []

    def uses(self, storage):
        if storage.owner is not self:
            self._borrowed.append(weakref.ref(storage))

    def add(self, call, result):
        self._calls.append((call, tree_leaves(result)))

    def replay(self):
        assert all(storage() is not None for storage in self._borrowed), "the graph uses memory that has been freed"
        for call, results in self._calls:
            for result, again in zip(results, tree_leaves(call()), strict=True):
                if result is not again:
                    result.copy_(again)

    @contextlib.contextmanager
    def capturing(self, **options):
        stall("a capture")
        state.capture = self
        try:
            yield
        finally:
            state.capture = None


def _launch_triton(run):
    def on_twins(function, *arguments, **options):
        assert not any(each.is_cpu for each in arguments if torch.is_tensor(each)), "a kernel got a CPU tensor"
        launch(partial(run, function, *map(twin, arguments), **options))

    return on_twins


def install():
    _register_autocast()
    torch.Tensor.is_cuda = property(lambda tensor: tensor.device == DEVICE)
    InterpretedFunction.run = _launch_triton(InterpretedFunction.run)
    replaced = dict.fromkeys(("device", "device_of", "stream"), lambda _: contextlib.nullcontext())
    replaced |= {"CUDAGraph": Graph, "graph": Graph.capturing, "Stream": Mock(), "current_stream": Mock()}
    replaced |= dict.fromkeys(("memory_reserved", "memory_allocated"), lambda _: 0)
    vars(torch.cuda).update(replaced, mem_get_info=lambda _: (FREE_BYTES, TOTAL_BYTES))


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device == DEVICE


def on_device(precision="32-true"):
    """A Trainer's options."""
    options = {"accelerator": "auto", "strategy": SingleDeviceStrategy(DEVICE, _Accelerator())}
    if precision == "32-true":
        return options
    return options | {
        "plugins": MixedPrecision(precision, NAME, torch.amp.GradScaler(NAME) if precision[0] == "1" else None)
    }

"""Makes the simulated device pass for a GPU: CUDA's autocast, its graphs, Triton's launches and `torch.cuda`."""

import contextlib
import re
import weakref
from functools import cache, partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import torch
import triton.language as tl
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._pytree import tree_leaves, tree_map
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from tests.cuda.simulated.device import DEVICE, NAME, launch, library, overload, stall, state, twin

FREE_BYTES = 2**26
TOTAL_BYTES = 2**32
_fallbacks = torch.library.Library("_", "IMPL")


def _autocast(operation, rule, *arguments, **options):
    """Run an operation with its arguments cast as CUDA's autocast `rule` says."""

    def is_castable(value):
        return torch.is_tensor(value) and not value.is_cpu and value.is_floating_point() and value.itemsize < 8

    if rule == "LOWER_PRECISION_FP":
        dtype = torch.get_autocast_dtype(NAME)
    elif rule == "PROMOTE":
        dtypes = [value.dtype for value in tree_leaves(arguments) if is_castable(value)]
        dtype = max(dtypes, key=lambda dtype: dtype.itemsize, default=None)
    else:
        dtype = torch.float32

    def cast(value):
        if is_castable(value):
            return value.to(dtype)
        return value

    with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)):
        arguments, options = tree_map(cast, (arguments, options))
        return operation(*arguments, **options)


def _register_autocast():
    """Register CUDA's autocast rules, which differ from the CPU's. They are read from a header that torch ships."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    _fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for rule, lines in re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)*.*)", header):
        if rule in ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE"):
            for entry in re.findall(r"_\(([\w, ]+)\)", lines):
                operation = overload(entry.replace(", ", "."))
                library.impl(operation, partial(_autocast, operation, rule), "AutocastPrivateUse1")


class Graph:
    """A CUDA graph. It repeats kernels at their captured addresses, and keeps alive only the memory it allocated."""

    def __init__(self):
        self._calls = []
        self._outside_storages = []

    def uses(self, storage):
        if storage.owner is not self:
            self._outside_storages.append(weakref.ref(storage))

    def add(self, call, result):
        self._calls.append((call, tree_leaves(result)))

    def replay(self):
        assert all(storage() is not None for storage in self._outside_storages), (
            "the graph uses memory that has been freed"
        )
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


class Event:
    """A place in the stream. Waiting for it stalls the GPU only if no work has been launched since."""

    def __init__(self):
        self._launches = state.launches
        self._copies = state.copies_to_the_host
        state.copies_to_the_host = []

    def synchronize(self):
        if state.launches == self._launches:
            stall("a wait for the latest work")
        for copy in self._copies:
            copy()


def _pinned(tensor):
    copy = tensor.clone()
    copy.pinned = True
    return copy


def _launch_triton(run):
    def on_twins(function, *arguments, **options):
        assert not any(value.is_cpu for value in arguments if torch.is_tensor(value)), "a kernel got a CPU tensor"
        launch(partial(run, function, *map(twin, arguments), **options))

    return on_twins


def _widened(handle):
    """Return the fp32 values of the interpreter's bf16 tensor, which holds their upper 16 bits."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32), tl.float32)


def _teach_the_interpreter_bf16():
    """Make Triton's interpreter round to the nearest bf16 and multiply bf16 matrices, as a GPU does."""
    stock_cast = InterpreterBuilder.cast_impl
    stock_dot = InterpreterBuilder.create_dot

    def cast(builder, source, kind):
        source = _widened(source)
        if kind.scalar != tl.bfloat16:
            return stock_cast(builder, source, kind)
        bits = source.data.astype(np.float32).view(np.uint32)
        to_nearest_even = 0x7FFF + (bits >> 16 & 1)
        return TensorHandle(((bits + to_nearest_even) >> 16).astype(np.uint16), tl.bfloat16)

    def dot(builder, left, right, *others):
        return stock_dot(builder, _widened(left), _widened(right), *others)

    InterpreterBuilder.cast_impl = cast
    InterpreterBuilder.create_dot = dot


@cache
def install():
    """Patch torch and Triton for the rest of this process. A second call does nothing."""
    _register_autocast()
    _teach_the_interpreter_bf16()
    torch.Tensor.is_cuda = property(lambda tensor: tensor.device == DEVICE)
    torch.Tensor.pin_memory = _pinned
    InterpretedFunction.run = _launch_triton(InterpretedFunction.run)
    replaced = dict.fromkeys(("device", "device_of", "stream"), lambda _: contextlib.nullcontext())
    replaced |= {"CUDAGraph": Graph, "graph": Graph.capturing, "Stream": Mock()}
    replaced["current_stream"] = lambda _: Mock(record_event=Event)
    replaced["get_device_capability"] = lambda _=None: (9, 0)
    replaced |= dict.fromkeys(("memory_reserved", "memory_allocated"), lambda _: 0)
    vars(torch.cuda).update(replaced, mem_get_info=lambda _: (FREE_BYTES, TOTAL_BYTES))


class _Accelerator(CPUAccelerator):
    def setup_device(self, device):
        assert device == DEVICE


def on_device(precision="32-true"):
    """Return the Trainer's options for a run on the simulated device."""
    options = {"accelerator": "auto", "strategy": SingleDeviceStrategy(DEVICE, _Accelerator())}
    if precision == "32-true":
        return options
    scaler = None
    if precision == "16-mixed":
        scaler = torch.amp.GradScaler(NAME)
    return options | {"plugins": MixedPrecision(precision, NAME, scaler)}

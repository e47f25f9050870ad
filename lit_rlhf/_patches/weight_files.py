"""Has `from_pretrained` hand over a model's weights one at a time, in the dtype that the file stores them in.

transformers still finds the files, renames and converts the tensors, ties weights and initialises those that are
missing. But it would cast every tensor as it reads it, and it maps each file as a whole, so that every page which was
read stays in the process until the file's last tensor is freed.
"""

import ctypes
import json
import mmap
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any, Self
from unittest.mock import patch

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import core_model_loading, modeling_utils

OnLoaded = Callable[[nn.Module, nn.Module, str, torch.dtype], None]

_FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_HEADER_SIZE_BYTES = 8
_COPIED_AT_ONCE = 2**22  # in numbers
_MAP_FAILED = ctypes.c_void_p(-1).value
# The address and length of each live mapping, by the address of its tensor.
_MAPPINGS: dict[int, tuple[int, int]] = {}


@contextmanager
def reading_one_by_one(on_loaded: OnLoaded, *, keep_dtype: bool) -> Iterator[None]:
    """Within the block, call `on_loaded(model, layer, name, dtype)` for each float parameter, before the next is read.

    Args:
        on_loaded: It may replace the parameter. `dtype` is the one that the caller of `from_pretrained` asked for.
        keep_dtype: Whether parameters are left in their stored dtype. Buffers are cast and copied in any case.
    """
    materialize = getattr(core_model_loading, "_materialize_copy", None)
    set_parameter = getattr(core_model_loading, "set_param_for_module", None)
    if materialize is None or set_parameter is None:  # This version of transformers loads in another way.
        yield
        return
    skipped_cast: torch.dtype | None = None  # of the latest tensor
    thread = threading.current_thread()  # Another thread may load a model of its own meanwhile.

    def materialize_uncast(source: Tensor, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Any:
        nonlocal skipped_cast
        if threading.current_thread() is not thread:
            return materialize(source, device, dtype)
        tensor = materialize(source, device)
        skipped_cast = None
        if keep_dtype and {tensor.dtype, dtype} <= set(_FLOAT_DTYPES.values()):
            skipped_cast = dtype
            return tensor
        return tensor.to(dtype=dtype)

    def set_and_report(model: nn.Module, target: str, value: Tensor, *args: object, **kwargs: object) -> None:
        if threading.current_thread() is not thread:
            set_parameter(model, target, value, *args, **kwargs)
            return
        path, _, name = target.rpartition(".")
        layer = model.get_submodule(path)
        empty = layer._parameters.get(name)
        if empty is None:  # This is a buffer, which nothing else would copy out of the file.
            value = value.to(skipped_cast or value.dtype, copy=True)
        set_parameter(model, target, value, *args, **kwargs)
        loaded = layer._parameters.get(name)
        if empty is not None and loaded is not empty and type(loaded) is nn.Parameter and loaded.is_floating_point():
            on_loaded(model, layer, name, skipped_cast or empty.dtype)

    with ExitStack() as patches:
        patches.enter_context(patch.object(core_model_loading, "ThreadPoolExecutor", _no_threads))
        patches.enter_context(patch.object(core_model_loading, "_materialize_copy", materialize_uncast))
        patches.enter_context(patch.object(core_model_loading, "set_param_for_module", set_and_report))
        if os.name == "posix":
            patches.enter_context(patch.object(modeling_utils, "safe_open", _SeparatelyMappedFile))
        yield


def _no_threads(**options: object) -> None:
    """Stand in for the pool whose threads would read ahead. Without one, a tensor is read when it is needed."""


def release_pages(tensor: Tensor) -> None:
    """Take the pages of a tensor that has just been loaded out of the process. Its next use maps them again.

    This does nothing unless the tensor still is an unchanged part of its file.
    """
    mapping = _MAPPINGS.get(tensor.untyped_storage().data_ptr())
    if mapping and not tensor._version:
        _libc().madvise(*mapping, mmap.MADV_DONTNEED)


def copy_out_of_file(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy of a tensor that will not be used again. A mapped one gives up its pages as they are copied."""
    mapping = _MAPPINGS.get(tensor.untyped_storage().data_ptr())
    is_whole_mapping = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
    if not (mapping and is_whole_mapping):
        return tensor.to(dtype, copy=True)
    address, _ = mapping
    copy = torch.empty_like(tensor, dtype=dtype)
    sources = tensor.view(-1).split(_COPIED_AT_ONCE)
    targets = copy.view(-1).split(_COPIED_AT_ONCE)
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
        copied_pages = (source.data_ptr() + source.nbytes - address) // mmap.PAGESIZE
        _libc().madvise(address, copied_pages * mmap.PAGESIZE, mmap.MADV_DONTNEED)
    return copy


class _SeparatelyMappedFile:
    """Stands in for `safe_open`, and gives each float tensor a mapping of its own, which ends when it is freed."""

    def __init__(self, path: str, **options: Any) -> None:
        self._file: Any = safe_open(path, **options)  # It checks the header against the file.
        self._path = path
        with open(path, "rb") as file:
            header_size = int.from_bytes(file.read(_HEADER_SIZE_BYTES), "little")
            self._header = json.loads(file.read(header_size))
        self._data_start = _HEADER_SIZE_BYTES + header_size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.__exit__(*exception)

    def __getattr__(self, name: str) -> object:
        return getattr(self._file, name)

    def get_slice(self, name: str) -> object:
        stock_slice = self._file.get_slice(name)
        entry = self._header[name]
        dtype = _FLOAT_DTYPES.get(entry["dtype"])
        start, end = (self._data_start + offset for offset in entry["data_offsets"])
        if dtype is None or start == end or start % dtype.itemsize:
            return stock_slice
        return _MappedSlice(stock_slice, lambda: _map(self._path, start, end).view(dtype).view(entry["shape"]))


class _MappedSlice:
    """Stands in for a tensor of a safetensors file that has not been read. Indexing it maps the tensor."""

    def __init__(self, stock_slice: object, map_tensor: Callable[[], Tensor]) -> None:
        self._slice = stock_slice
        self._map_tensor = map_tensor

    def __getattr__(self, name: str) -> object:
        return getattr(self._slice, name)

    def __getitem__(self, index: slice) -> Tensor:
        return self._map_tensor()[index]


def _map(path: str, start: int, end: int) -> Tensor:
    """Return these bytes of a file as a tensor. A page is read when it is used, and a write never reaches the file.

    Python's `mmap` would keep a file descriptor open for each mapping, and a model has more tensors than that allows.
    """
    skew = start % mmap.PAGESIZE
    length = skew + end - start
    with open(path, "rb") as file:
        protection = mmap.PROT_READ | mmap.PROT_WRITE
        address = _libc().mmap(None, length, protection, mmap.MAP_PRIVATE, file.fileno(), start - skew)
    if address == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), path)
    buffer = (ctypes.c_char * (end - start)).from_address(address + skew)
    _MAPPINGS[address + skew] = (address, length)
    weakref.finalize(buffer, _unmap, address + skew).atexit = False  # Other exit handlers may still read the weights.
    return torch.frombuffer(buffer, dtype=torch.uint8)


def _unmap(tensor_address: int) -> None:
    _libc().munmap(*_MAPPINGS.pop(tensor_address))


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    memory = (ctypes.c_void_p, ctypes.c_size_t)
    libc.mmap.argtypes = (*memory, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = memory
    libc.madvise.argtypes = (*memory, ctypes.c_int)
    return libc

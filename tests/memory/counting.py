"""Counts the memory of the tensors that a block of code makes."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorBytes(TorchDispatchMode):
    """Follows every storage that an operation makes inside the block, on one type of device.

    Attributes:
        live: The bytes of those that still exist.
        peak: The most that `live` has been.
        largest: The bytes of the largest one.
    """

    def __init__(self, device_type="cpu"):
        super().__init__()
        self.live = self.peak = self.largest = 0
        self._device_type = device_type
        self._counted = weakref.WeakSet()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        inputs = {id(storage) for storage in self._storages((args, kwargs))}
        for storage in self._storages(result):
            if id(storage) not in inputs and storage not in self._counted:
                self._counted.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _storages(self, values):
        tensors = filter(torch.is_tensor, tree_leaves(values))
        return [tensor.untyped_storage() for tensor in tensors if tensor.device.type == self._device_type]

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)
        self.largest = max(self.largest, size)

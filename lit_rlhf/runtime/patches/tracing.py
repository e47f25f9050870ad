"""Traces torch's operations through its dispatcher, whose modes, schemas and pytrees are private."""

from collections.abc import Callable, Iterator, MutableSequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_TAKES_OUT = {"add", "cat", "mul", "neg", "sub"}  # torch's function of that name takes `out`
_READS_VALUES = {"tolist", "numpy", "__array__"}  # these bypass the dispatcher


@contextmanager
def trace(calls: MutableSequence[Callable[[], object]]) -> Iterator[None]:
    """Appends to `calls` what repeats the block's operations on the same memory.

    Raises a RuntimeError as soon as a tensor's values reach Python or decide a shape: no replay could follow them.
    """
    with _RefuseReads(), _Tape(calls):
        yield


def _refuse(operation: str) -> None:
    raise RuntimeError(f"the model's steps depend on its values, through {operation}")


class _RefuseReads(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if getattr(function, "__name__", None) in _READS_VALUES:
            _refuse(function.__name__)
        return function(*args, **kwargs or {})


class _Tape(TorchDispatchMode):
    """Views and empty tensors need no call: they stay, and later calls write into them."""

    def __init__(self, calls: MutableSequence[Callable[[], object]]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(
        self, operation: OpOverload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        with self:  # in inference mode, composite operations arrive whole, and would hide what they read
            if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = operation(*args, **kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        outputs = [leaf for leaf in tree_leaves(result) if leaf is not None]
        by_numbers = name == "index" and all(index.dtype != torch.bool for index in inputs[1:])
        sized_by_values = torch.Tag.dynamic_output_shape in operation.tags and not by_numbers
        if sized_by_values or any(isinstance(output, bool | int | float) for output in outputs):
            _refuse(name)
        if name == "lift_fresh" and not result.is_cpu:
            raise RuntimeError("the model copies a constant to the GPU at each step")
        given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        fresh = any(isinstance(out, Tensor) and out.untyped_storage().data_ptr() not in given for out in outputs)
        if operation._schema.is_mutable:
            self._calls.append(partial(operation, *args, **kwargs))
        elif name in _TAKES_OUT:
            self._calls.append(partial(getattr(torch, name), *args, **kwargs, out=result))
        elif fresh and "empty" not in name:
            self._calls.append(partial(_recompute, partial(operation, *args, **kwargs), outputs))
        return result


def _recompute(operation: Callable[[], object], outputs: list[Tensor]) -> None:
    result = operation()
    results = [result] if isinstance(result, Tensor) else [leaf for leaf in tree_leaves(result) if leaf is not None]
    for output, value in zip(outputs, results, strict=True):
        output.copy_(value)

"""The private parts of torch that we rely on."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence
from contextlib import contextmanager
from functools import lru_cache, partial, update_wrapper
from types import CellType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.distributed import distributed_c10d
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Module = TypeVar("Module", bound=nn.Module)
Changes = Callable[[nn.Module], Mapping[str, object] | None]

SKIP: Mapping[str, object] = {}  # from `changes`: share this module, and look no further into it

_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_BOUND = frozenset({MethodType, partial, FunctionType})
_LIBRARIES = ("torch.", "transformers.", "peft.")
_ORIGINAL = "_lit_rlhf_original"
_MOST_WRAPPERS = 8  # around one `forward`; the limit ends the search in a closure that refers to itself


@torch.compiler.disable  # it would trace a copy as the original, without its changes
def view(root: Module, changes: Changes) -> Module:
    """`root` with some attributes of some modules replaced. Those changes never reach `root`.

    `changes` gives a module's new attributes, `__class__` among them, or None. Modules that get a mapping, even an
    empty one, are copied, and so are those that contain them; all others are shared. A copy has the original's very
    parameters, also while a sharding strategy swaps them, and its hooks, which still get the original as `module`.
    What a user's own `forward` stores on its module, such as an auxiliary loss, is stored on the original too.

    A view does not follow later changes to the tree. It is cheap, so make one for each use.
    """
    return _visit(root, changes, {})


def replica(root: Module, weight: Callable[[nn.Parameter], nn.Parameter], *, keep_hooks: bool) -> Module:
    """A copy of every module, in eval mode, with other parameters. Tied ones stay tied."""
    weights = {parameter: weight(parameter) for parameter in root.parameters()}

    def changes(module: nn.Module) -> dict[str, object]:
        parameters = {name: p if p is None else weights[p] for name, p in module._parameters.items()}
        dropped = [] if keep_hooks else [n for n, v in vars(module).items() if "_hooks" in n and isinstance(v, dict)]
        apart = {"training": False, "_parameters": parameters, "_buffers": {**module._buffers}, _ORIGINAL: None}
        return apart | {name: OrderedDict() for name in dropped}

    return view(root, changes)


def with_parameters(module: Module, tensors: Mapping[str, Tensor]) -> Module:
    """A copy of one module, for one call to its `forward`, that has these tensors in place of its parameters."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _parameters={**module._parameters, **tensors})
    return copy


def subclass(like: nn.Module, **methods: object) -> type:
    """For a view's `__class__`. It keeps the name and module, by which transformers and `view` know a class."""
    kind: type = like.__class__
    return _subclass(kind, **methods)


@lru_cache(maxsize=256)
def _subclass(kind: type, **methods: object) -> type:
    return type(kind.__name__, (kind,), {"__module__": kind.__module__, **methods})


def is_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd)


def _visit(module: Module, changes: Changes, copies: dict[nn.Module, Any]) -> Module:
    if (changed := changes(module)) is SKIP:
        return module
    children = {}
    for name, child in module._modules.items():
        if child is not None and (twin := _visit(child, changes, copies)) is not child:
            children[name] = twin
    if changed is None and not children:
        return module
    if module in copies:  # it stands in two places
        return copies[module]
    attributes: dict[str, Any] = dict(changed or ())
    kind, state = attributes.pop("__class__", type(module)), dict(vars(module))
    is_users = "forward" in state or not type(module).__module__.startswith(_LIBRARIES)
    writes_through = is_users and _ORIGINAL not in attributes
    copy = copies[module] = object.__new__(_writing_through(kind) if writes_through else kind)
    state |= {_ORIGINAL: module} if writes_through else {"_buffers": {**state["_buffers"]}}
    object.__setattr__(copy, "__dict__", state)
    if not _BOUND.isdisjoint(map(type, state.values())):
        state.update({name: _rebound(value, copies) for name, value in state.items() if type(value) in _BOUND})
    state["_modules"] = {**state["_modules"], **children}
    for name in _CALL_HOOKS:
        hooks, state[name] = state[name], OrderedDict()
        if hooks:
            state[name].update((key, partial(_call_hook, module, hooks, key)) for key in tuple(hooks))
    if module._is_full_backward_hook is False:  # the graph holds such a hook, but its module only weakly
        for hook in state["_backward_hooks"].values():
            hook.keeps_alive = copy
    state.update(attributes)
    return copy


@lru_cache(maxsize=256)
def _writing_through(kind: type[nn.Module]) -> Any:
    def set_on_both(self: nn.Module, name: str, value: object) -> None:
        kind.__setattr__(self, name, value)  # type: ignore[arg-type]
        if name != "training" and (original := vars(self).get(_ORIGINAL)) is not None:
            setattr(original, name, value)

    return type(kind.__name__, (kind,), {"__setattr__": set_on_both, "__module__": kind.__module__})


def _call_hook(
    original: nn.Module, hooks: Mapping[int, Callable[..., object]], key: int, copy: nn.Module, *arguments: object
) -> object:
    """ZeRO-3 keeps counters on the module that its hooks get, and users look modules up by identity."""
    if key not in hooks:  # removed since
        return None
    shards = getattr(hooks[key], "__module__", "").startswith(("deepspeed.", "torch.distributed."))
    if copy.training != original.training and not shards:  # a user's hook may add noise in train mode
        return hooks[key](copy, *arguments)
    result = hooks[key](original, *arguments)
    # Pruning and `weight_norm` compute the weight in a hook, and leave it on the module.
    vars(copy).update({name: value for name, value in vars(original).items() if type(value) is Tensor})
    return result


def _rebound(value: object, copies: Mapping[nn.Module, nn.Module], depth: int = _MOST_WRAPPERS) -> Any:
    """A `forward` that was set on an instance holds that instance, and would lead a call back into the first tree."""
    if isinstance(value, nn.Module):
        return copies.get(value, value)
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module) and value.__self__ in copies:
        return MethodType(value.__func__, copies[value.__self__])
    if not depth or not isinstance(value, partial | FunctionType):
        return value
    if isinstance(value, partial):
        held = [value.func, *value.args]
    else:
        cells = [cell for cell in value.__closure__ or () if cell != CellType()]  # an empty one cannot be read
        held = [*(cell.cell_contents for cell in cells), *(value.__defaults__ or ())]
    new = {id(part): twin for part in held if (twin := _rebound(part, copies, depth - 1)) is not part}
    if not new:
        return value
    if isinstance(value, partial):
        called, *arguments = (new.get(id(part), part) for part in held)
        return update_wrapper(partial(called, *arguments, **value.keywords), value)
    new_cells = {id(cell): CellType(new[id(cell.cell_contents)]) for cell in cells if id(cell.cell_contents) in new}
    closure = tuple(new_cells.get(id(cell), cell) for cell in value.__closure__ or ())
    defaults = tuple(new.get(id(part), part) for part in value.__defaults__ or ())
    function = FunctionType(value.__code__, value.__globals__, None, defaults, closure)
    function.__kwdefaults__ = value.__kwdefaults__
    return update_wrapper(function, value)


COMPILED_PREFIX = "_orig_mod."  # of the names of a compiled module's weights


def uncompiled(module: nn.Module) -> Any:
    """Return the module inside what `torch.compile` returned, and any other module as it is."""
    return module._modules.get("_orig_mod", module)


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


def shared_store() -> dist.Store:
    """Return the ranks' key-value store, which works while a collective hangs."""
    return distributed_c10d._get_default_store()


def collectives_begun() -> list[int]:
    """Return how many collectives this rank has begun, in each process group that all ranks belong to."""
    groups = [group for group in distributed_c10d._world.pg_map if group.size() == dist.get_world_size()]
    return [group._get_sequence_number_for_group() for group in groups]  # type: ignore[attr-defined]


def count_of_writes(optimizers: Iterable[Optimizer]) -> int:
    """Return a number that grows whenever a weight or an optimizer's state is changed in place."""
    count = 0
    for optimizer in optimizers:
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        states = [value for state in optimizer.state.values() for value in state.values()]
        count += sum(tensor._version for tensor in (*weights, *states) if isinstance(tensor, Tensor))
    return count


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` without gradients. `weight` may be a transposed view, and is not copied."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

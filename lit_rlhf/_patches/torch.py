"""The private parts of torch that we rely on.

Most of this file serves two jobs. `view` copies a tree of modules with some attributes changed, so that the user's
model stays the stock one. `trace` records a block's operations, so that a decode step can be repeated cheaply.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableSequence
from contextlib import contextmanager
from contextvars import ContextVar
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

SKIP: Mapping[str, object] = {}  # A `Changes` function returns this to share a module without looking inside it.
COMPILED_PREFIX = "_orig_mod."  # The names of a compiled module's weights start with this.

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_CALLABLE_TYPES = frozenset({MethodType, partial, FunctionType})  # A value of these types may be bound to a module.
_LIBRARY_PREFIXES = ("torch.", "transformers.", "peft.")
_ORIGINAL = "_lit_rlhf_original"  # A copy that has a module under this name also sets its attributes on that one.
_MOST_DECORATORS = 8  # This limit, for one `forward`, ends the search in a closure that refers to itself.
# Within `temporary_copies`, this lists each copy's attributes, with the original's callables that were rebound there.
_REBOUND: ContextVar[list[tuple[dict, dict]] | None] = ContextVar("rebound", default=None)

_OPERATIONS_WITH_OUT = {"add", "cat", "mul", "neg", "sub"}  # torch's function of the same name takes `out`.
_METHODS_THAT_READ_VALUES = {"tolist", "numpy", "__array__"}  # These bypass the dispatcher.


# Copies of modules


@torch.compiler.disable  # The compiler would trace a copy as the original, without its changes.
def view(root: Module, changes: Changes) -> Module:
    """Return a copy of `root` with some attributes of some modules replaced. Those changes never reach `root`.

    `changes` returns a module's new attributes, which may include `__class__`, or None. Modules that get a mapping,
    even an empty one, are copied, and so are those that contain them. All others are shared.

    A copy has the original's very parameters, also while a sharding strategy swaps them. It has the original's hooks,
    which still get the original as `module`. What a user's own `forward` stores on its module, such as an auxiliary
    loss, is stored on the original too.

    A view does not follow later changes to the tree. It is cheap, so make one for each use.
    """
    return _visit(root, changes, {})


def replica(root: Module, weight: Callable[[nn.Parameter], nn.Parameter], *, keep_hooks: bool) -> Module:
    """Return a copy of every module, in eval mode, with `weight(parameter)` for each parameter. Tied ones stay tied."""
    new_parameters = {parameter: weight(parameter) for parameter in root.parameters()}

    def changes(module: nn.Module) -> dict[str, object]:
        # Under ZeRO-3, a lookup by name would gather the parameter for every later step. `items` makes none.
        parameters = dict(module._parameters.items())
        for name, parameter in parameters.items():
            if parameter is not None:
                parameters[name] = new_parameters[parameter]
        attributes = {"training": False, "_parameters": parameters, "_buffers": {**module._buffers}, _ORIGINAL: None}
        if not keep_hooks:
            for name, value in vars(module).items():
                if "_hooks" in name and isinstance(value, dict):
                    attributes[name] = OrderedDict()
        return attributes

    return view(root, changes)


@contextmanager
def temporary_copies() -> Iterator[None]:
    """Let the copies that the block makes be freed without the garbage collector. They must not be used after it.

    ZeRO-3, hub kernels and users set methods on modules, and the copy of such a module refers to itself. At the end of
    the block, it gets its original's methods back.
    """
    rebound: list[tuple[dict, dict]] = []
    token = _REBOUND.set(rebound)
    try:
        yield
    finally:
        _REBOUND.reset(token)
        for state, originals in rebound:
            state.update(originals)
        rebound.clear()  # A task that was started in the block still holds this list in its context.


def with_parameters(module: Module, tensors: Mapping[str, Tensor]) -> Module:
    """Return a copy of one module, for one call to its `forward`, that has these tensors as its parameters."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _parameters={**module._parameters, **tensors})
    return copy


def subclass(like: nn.Module, **methods: object) -> type:
    """Return a subclass of a module's class with these methods, to use as the `__class__` of a view.

    It keeps the class's name and module, by which transformers and `view` recognise a class.
    """
    parent: type = like.__class__
    return _cached_subclass(parent, **methods)


@lru_cache(maxsize=256)
def _cached_subclass(parent: type, **methods: object) -> type:
    return type(parent.__name__, (parent,), {"__module__": parent.__module__, **methods})


def _visit(module: Module, changes: Changes, copies: dict[nn.Module, Any]) -> Module:
    """Return the view of a module, which is the module itself if nothing in it changes."""
    changed = changes(module)
    if changed is SKIP:
        return module
    copied_children = {}
    for name, child in module._modules.items():
        if child is None:
            continue
        child_view = _visit(child, changes, copies)
        if child_view is not child:
            copied_children[name] = child_view
    if changed is None and not copied_children:
        return module
    if module in copies:  # The module stands in two places of the tree.
        return copies[module]
    return _copy_module(module, dict(changed or ()), copied_children, copies)


def _copy_module(
    module: Module, attributes: dict[str, Any], copied_children: dict[str, nn.Module], copies: dict[nn.Module, Any]
) -> Module:
    """Return a shallow copy of a module with these attributes and children, and add it to `copies`."""
    module_class = attributes.pop("__class__", type(module))
    state = dict(vars(module))
    has_user_forward = "forward" in state or not type(module).__module__.startswith(_LIBRARY_PREFIXES)
    if has_user_forward and _ORIGINAL not in attributes:
        module_class = _writing_through(module_class)
        state[_ORIGINAL] = module
    else:
        state["_buffers"] = {**state["_buffers"]}
    copy = object.__new__(module_class)
    copies[module] = copy
    object.__setattr__(copy, "__dict__", state)
    if not _CALLABLE_TYPES.isdisjoint(map(type, state.values())):
        _rebind_callables(state, copies)
    state["_modules"] = {**state["_modules"], **copied_children}
    for name in _HOOK_TABLES:
        hooks = state[name]
        state[name] = OrderedDict()
        if hooks:
            state[name].update((key, partial(_call_hook, module, hooks, key)) for key in tuple(hooks))
    if module._is_full_backward_hook is False:  # The autograd graph holds such a hook, but its module only weakly.
        for hook in state["_backward_hooks"].values():
            hook.keeps_alive = copy
    state.update(attributes)
    return copy


def _rebind_callables(state: dict[str, Any], copies: Mapping[nn.Module, nn.Module]) -> None:
    """Make the callables among a copy's attributes refer to the copies of modules."""
    originals = {name: value for name, value in state.items() if type(value) in _CALLABLE_TYPES}
    state.update({name: _rebound(value, copies) for name, value in originals.items()})
    replaced = {name: value for name, value in originals.items() if state[name] is not value}
    rebound = _REBOUND.get()
    if replaced and rebound is not None:
        rebound.append((state, replaced))


@lru_cache(maxsize=256)
def _writing_through(parent: type[nn.Module]) -> Any:
    """Return a subclass whose instances set each attribute, except their mode, on their original too."""

    def set_on_both(self: nn.Module, name: str, value: object) -> None:
        parent.__setattr__(self, name, value)  # type: ignore[arg-type]
        original = vars(self).get(_ORIGINAL)
        if original is not None and name != "training":
            setattr(original, name, value)

    return type(parent.__name__, (parent,), {"__setattr__": set_on_both, "__module__": parent.__module__})


def _call_hook(
    original: nn.Module, hooks: Mapping[int, Callable[..., object]], key: int, copy: nn.Module, *args: object
) -> object:
    """Call one of the original's hooks for a copy, and give it the original as its module.

    ZeRO-3 keeps counters on the module that its hooks get, and users look modules up by identity.
    """
    if key not in hooks:  # The hook has been removed since the copy was made.
        return None
    result = hooks[key](original, *args)
    # Pruning and `weight_norm` compute the weight in a hook, and leave it on the module.
    vars(copy).update({name: value for name, value in vars(original).items() if type(value) is Tensor})
    return result


def _rebound(value: object, copies: Mapping[nn.Module, nn.Module], depth: int = _MOST_DECORATORS) -> Any:
    """Return a callable that holds the copies of the modules that `value` holds, or `value` if it holds none.

    A `forward` that was set on an instance holds that instance, and would lead a call back into the original tree.
    """
    if isinstance(value, nn.Module):
        return copies.get(value, value)
    if isinstance(value, MethodType) and isinstance(value.__self__, nn.Module) and value.__self__ in copies:
        return MethodType(value.__func__, copies[value.__self__])
    if depth and isinstance(value, partial):
        return _rebound_partial(value, copies, depth - 1)
    if depth and isinstance(value, FunctionType):
        return _rebound_function(value, copies, depth - 1)
    return value


def _rebound_partial(value: partial, copies: Mapping[nn.Module, nn.Module], depth: int) -> Any:
    replacements = _replacements([value.func, *value.args], copies, depth)
    if not replacements:
        return value
    function = replacements.get(id(value.func), value.func)
    args = [replacements.get(id(argument), argument) for argument in value.args]
    return update_wrapper(partial(function, *args, **value.keywords), value)


def _rebound_function(value: FunctionType, copies: Mapping[nn.Module, nn.Module], depth: int) -> Any:
    """Rebind the modules in a function's closure and among its defaults."""
    cells = value.__closure__ or ()
    defaults = value.__defaults__ or ()
    filled_cells = [cell for cell in cells if cell != CellType()]  # An empty cell cannot be read.
    replacements = _replacements([*(cell.cell_contents for cell in filled_cells), *defaults], copies, depth)
    if not replacements:
        return value
    new_cells = {}
    for cell in filled_cells:
        if id(cell.cell_contents) in replacements:
            new_cells[id(cell)] = CellType(replacements[id(cell.cell_contents)])
    new_closure = tuple(new_cells.get(id(cell), cell) for cell in cells)
    new_defaults = tuple(replacements.get(id(default), default) for default in defaults)
    function = FunctionType(value.__code__, value.__globals__, None, new_defaults, new_closure)
    function.__kwdefaults__ = value.__kwdefaults__
    return update_wrapper(function, value)


def _replacements(values: list[object], copies: Mapping[nn.Module, nn.Module], depth: int) -> dict[int, Any]:
    """Return the rebound form of each value that has one, by the value's id."""
    replacements = {}
    for value in values:
        rebound = _rebound(value, copies, depth)
        if rebound is not value:
            replacements[id(value)] = rebound
    return replacements


# Kinds of modules


def is_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd)


def runs_only_its_class(module: nn.Module) -> bool:
    """Return whether calling a module runs its class's `forward` and nothing else, such as a hook.

    A kernel from the Hub counts as the class's `forward`, which it only reimplements. transformers binds those to
    norms and activations on a GPU by default.
    """
    attributes = vars(module)
    global_names = vars(nn.modules.module)
    has_own_forward = "forward" in attributes and "_kernel_repo" not in attributes
    has_hooks = any(attributes[name] or global_names[f"_global{name}"] for name in _HOOK_TABLES)
    return not (has_own_forward or has_hooks)


def uncompiled(module: nn.Module) -> Any:
    """Return the module inside what `torch.compile` returned, and any other module as it is."""
    return module._modules.get("_orig_mod", module)


# Tracing


@contextmanager
def trace(calls: MutableSequence[Callable[[], object]]) -> Iterator[None]:
    """Append to `calls` the functions that repeat the block's operations on the same memory.

    Raises:
        RuntimeError: As soon as a tensor's values reach Python or decide a shape. A trace cannot follow such values.
    """
    with _RefuseReads(), _Tracer(calls):
        yield


class _RefuseReads(TorchFunctionMode):
    """Refuses the methods that read a tensor's values without `_Tracer` seeing it."""

    def __torch_function__(
        self, function: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if getattr(function, "__name__", None) in _METHODS_THAT_READ_VALUES:
            raise _depends_on_values(function.__name__)
        return function(*args, **(kwargs or {}))


class _Tracer(TorchDispatchMode):
    """Runs each operation, and records a call that repeats it.

    Views and empty tensors need no call. They stay alive, and later calls write into them.
    """

    def __init__(self, calls: MutableSequence[Callable[[], object]]) -> None:
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(
        self, operation: OpOverload, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        kwargs = kwargs or {}
        with self:  # In inference mode, composite operations arrive whole, and would hide what they read.
            result = operation.decompose(*args, **kwargs)
        if result is not NotImplemented:
            return result
        result = operation(*args, **kwargs)
        name = operation.overloadpacket.__name__
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        outputs = [leaf for leaf in tree_leaves(result) if leaf is not None]
        _require_traceable(operation, inputs, outputs)
        has_new_memory = _has_new_memory(inputs, outputs)
        if operation._schema.is_mutable:
            self._calls.append(partial(operation, *args, **kwargs))
        elif name in _OPERATIONS_WITH_OUT:
            self._calls.append(partial(getattr(torch, name), *args, **kwargs, out=result))
        elif has_new_memory and "empty" not in name:
            self._calls.append(partial(_recompute, partial(operation, *args, **kwargs), outputs))
        return result


def _require_traceable(operation: OpOverload, inputs: list[Tensor], outputs: list[Any]) -> None:
    """Refuse an operation that a repeat with other values would get wrong."""
    name = operation.overloadpacket.__name__
    indexes_by_numbers = name == "index" and all(index.dtype != torch.bool for index in inputs[1:])
    is_shaped_by_values = torch.Tag.dynamic_output_shape in operation.tags and not indexes_by_numbers
    returns_a_number = any(isinstance(output, bool | int | float) for output in outputs)
    if is_shaped_by_values or returns_a_number:
        raise _depends_on_values(name)
    if name == "lift_fresh" and not outputs[0].is_cpu:
        raise RuntimeError("the model copies a constant to the GPU at each step")


def _depends_on_values(operation_name: str) -> RuntimeError:
    return RuntimeError(f"the model's steps depend on its values, through {operation_name}")


def _has_new_memory(inputs: list[Tensor], outputs: list[Any]) -> bool:
    """Return whether any output is a tensor that shares its storage with no input."""
    input_storages = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    output_storages = {output.untyped_storage().data_ptr() for output in outputs if isinstance(output, Tensor)}
    return not output_storages <= input_storages


def _recompute(operation: Callable[[], object], outputs: list[Tensor]) -> None:
    """Run an operation again, and copy its results into the tensors that it returned when it was traced."""
    result = operation()
    if isinstance(result, Tensor):  # This common case avoids the slow `tree_leaves`.
        outputs[0].copy_(result)
        return
    results = [leaf for leaf in tree_leaves(result) if leaf is not None]
    for output, value in zip(outputs, results, strict=True):
        output.copy_(value)


# Process groups, optimizers and kernels


def shared_store() -> dist.Store:
    """Return the ranks' key-value store, which works while a collective hangs."""
    return distributed_c10d._get_default_store()


def collectives_begun() -> list[int]:
    """Return how many collectives this rank has begun, in each process group that all ranks belong to."""
    groups = [group for group in distributed_c10d._world.pg_map if group.size() == dist.get_world_size()]
    return [group._get_sequence_number_for_group() for group in groups]  # type: ignore[attr-defined]


def count_of_writes(optimizers: Iterable[Optimizer]) -> int:
    """Return a number that grows whenever a weight or an optimizer's state is changed in place."""
    values = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            values.extend(group["params"])
        for state in optimizer.state.values():
            values.extend(state.values())
    return sum(value._version for value in values if isinstance(value, Tensor))


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `F.linear` with oneDNN, without gradients. `weight` may be a transposed view, and is not copied."""
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")

"""`sim:0`: ordinary tensors whose operations run the CPU's kernels on a twin that shares their memory.

It refuses what CUDA would (tensors of two devices in one operation), and notes what would stall CUDA. It knows
nothing of streams, collectives or time.
"""

import contextlib
import traceback
from dataclasses import dataclass, field
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME, aten = "sim", torch.ops.aten


@dataclass
class State:
    has_float64: bool = True
    capture: object = None  # the graph that is being recorded
    stalls: list = field(default_factory=list)  # (why, where) the host waited
    launches: int = 0


state = State()


class Backend(backend_registration._DummyBackendModule):
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    get_rng_state = staticmethod(lambda *_: torch.get_rng_state())
    set_rng_state = synchronize = staticmethod(lambda *_: None)
    device = staticmethod(lambda _: contextlib.nullcontext())


backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
torch.__future__.set_swap_module_params_on_conversion(True)  # as on CUDA, `to` then leaves tied weights tied
DEVICE, _ON_CPU = torch.device(NAME, 0), torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
library = torch.library.Library("aten", "IMPL")


def stall(why):
    assert state.capture is None, f"{why} while a graph is being captured"
    ours = (frame for frame, _ in traceback.walk_stack(None) if "/lit_rlhf/" in frame.f_code.co_filename)
    state.stalls.append((why, next((frame.f_code.co_qualname for frame in ours), "")))


def _point_at(tensor, storage, like):
    aten.set_.source_Storage_storage_offset.redispatch(
        _ON_CPU, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )
    return tensor


def twin(value):
    """What a CPU kernel gets in place of an argument."""
    if not torch.is_tensor(value) or value.is_cpu:
        return torch.device("cpu") if isinstance(value, torch.device) else value
    if state.capture is not None:
        state.capture.uses(value.untyped_storage())
    return _point_at(torch.empty(0, dtype=value.dtype, device="cpu"), value.untyped_storage().memory, value)


def _lifted(result, tensor=None):
    if result.dtype == torch.float64 and not state.has_float64:
        raise TypeError("this device has no float64")
    memory = result.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.memory, storage.owner = memory, state.capture
    return _point_at(
        torch._C._acc.create_empty_tensor((0,), result.dtype) if tensor is None else tensor, storage, result
    )


def launch(call):
    result = call()
    state.launches += 1
    if state.capture is not None:
        state.capture.add(call, result)
    return result


def _check(operation, arguments, options, tensors):
    name = operation.overloadpacket.__name__
    indices = [each for each in arguments[1] if each is not None] if name in ("index", "_index_put_impl_") else []
    for tensor in (each for each in tensors if each.is_cpu and each.ndim and each.shape != (0,)):
        if not any(tensor is each for each in indices):
            raise RuntimeError(f"{operation} got tensors on two devices, {DEVICE} and cpu")
        stall("indices from the host")
    has_unknown_size = torch.Tag.dynamic_output_shape in operation.tags and options.get("output_size") is None
    if any(each.dtype == torch.bool for each in indices) if indices else has_unknown_size:
        stall(f"the size of {name}")
    elif torch.Tag.data_dependent_output in operation.tags:
        stall(name)


def _run(operation, *arguments, **options):
    tensors = list(filter(torch.is_tensor, tree_leaves((arguments, options))))
    _check(operation, arguments, options, tensors)
    twins = {id(tensor): twin(tensor) for tensor in tensors}
    arguments, options = tree_map(
        lambda each: twins[id(each)] if id(each) in twins else twin(each), (arguments, options)
    )
    pairs = zip(operation._schema.arguments, arguments, strict=False)
    # A number in a tensor's place needs another overload.
    has_number = any(str(wanted.type) == "Tensor" and isinstance(given, int | float) for wanted, given in pairs)
    call, originals = (
        partial(operation.overloadpacket if has_number else operation, *arguments, **options),
        {id(twins[id(each)]): each for each in tensors},
    )

    def returned(result):
        if not torch.is_tensor(result):
            return result
        given = originals.get(id(result))  # an `out`, which the kernel may have resized
        return given if given is not None and given.shape == result.shape else _lifted(result, given)

    if "empty" not in operation.overloadpacket.__name__:
        return tree_map(returned, launch(call))
    unwritten = call()
    return returned(unwritten.fill_(torch.nan) if unwritten.is_floating_point() else unwritten)


def _histc(values, *limits):
    """CUDA's counts integers too."""
    return _run(aten.histc.default, values.float(), *limits).to(values.dtype)


def _copy(source, target, non_blocking=False):
    if target.is_cpu or (source.is_cpu and not non_blocking):
        stall("a copy to the host" if target.is_cpu else "a blocking copy to the device")
    launch(partial(twin(target).copy_, twin(source)))
    return target


def overload(name):
    packet, _, kind = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), kind or "default")


def _register():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has(name, "CPU") and not has(name, "CompositeImplicitAutograd"):
            operation = overload(name)
            moves_no_data = operation.is_view or operation.overloadpacket.__name__ in ("set_", "is_set_to")
            kernel = partial(operation.redispatch, _ON_CPU) if moves_no_data else partial(_run, operation)
            library.impl(operation, _histc if operation is aten.histc.default else kernel, "PrivateUse1")
    for operation in (aten.convolution.default, aten.convolution_backward.default):  # they pick a backend by device
        library.impl(operation, partial(_run, operation), "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")


_register()

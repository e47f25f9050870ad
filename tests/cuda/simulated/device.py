"""The device `sim:0`. An operation on its tensors runs the CPU's kernel on twins: CPU tensors on the same memory.

It refuses what CUDA would (tensors of two devices in one operation), and notes what would stall CUDA. It knows
nothing of streams, collectives or time.
"""

import contextlib
import traceback
from dataclasses import dataclass, field
from functools import partial

import torch
from torch._decomp import decomposition_table
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "sim"
aten = torch.ops.aten


@dataclass
class State:
    has_float64: bool = True
    capture: object = None  # This is the graph that is being captured, if there is one.
    stalls: list = field(default_factory=list)  # Each entry says why and where the host waited.
    launches: int = 0
    copies_to_the_host: list = field(default_factory=list)  # These have begun since the last event.


state = State()


class Backend(backend_registration._DummyBackendModule):
    get_amp_supported_dtype = staticmethod(lambda: [torch.bfloat16, torch.float16])
    get_rng_state = staticmethod(lambda *_: torch.get_rng_state())
    set_rng_state = synchronize = staticmethod(lambda *_: None)
    device = staticmethod(lambda _: contextlib.nullcontext())


backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
torch.__future__.set_swap_module_params_on_conversion(True)  # As on CUDA, `to` then keeps tied weights tied.
DEVICE = torch.device(NAME, 0)
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
library = torch.library.Library("aten", "IMPL")


def stall(why):
    """Note that the host would wait for a GPU here, and in which function of the package."""
    assert state.capture is None, f"{why} while a graph is being captured"
    ours = (frame for frame, _ in traceback.walk_stack(None) if "/lit_rlhf/" in frame.f_code.co_filename)
    state.stalls.append((why, next((frame.f_code.co_qualname for frame in ours), "")))


def _point_at(tensor, storage, like):
    aten.set_.source_Storage_storage_offset.redispatch(
        _ON_CPU, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )
    return tensor


def twin(value):
    """Return what a CPU kernel gets in place of this argument."""
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not torch.is_tensor(value) or value.is_cpu:
        return value
    if state.capture is not None:
        state.capture.uses(value.untyped_storage())
    return _point_at(torch.empty(0, dtype=value.dtype, device="cpu"), value.untyped_storage().memory, value)


def _lifted(result, tensor=None):
    """Return a tensor of the device on the memory of a CPU kernel's result. Reuse `tensor`, if it is given."""
    if result.dtype == torch.float64 and not state.has_float64:
        raise TypeError("this device has no float64")
    memory = result.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), DEVICE, memory.nbytes())
    storage.memory = memory
    storage.owner = state.capture
    if tensor is None:
        tensor = torch._C._acc.create_empty_tensor((0,), result.dtype)
    return _point_at(tensor, storage, result)


def launch(call):
    """Run a kernel, count it, and add it to any graph that is being captured."""
    result = call()
    state.launches += 1
    if state.capture is not None:
        state.capture.add(call, result)
    return result


def _check(operation, arguments, options, tensors):
    """Refuse an operation that CUDA would refuse, and note whether it would make the host wait."""
    name = operation.overloadpacket.__name__
    indices = []
    if name in ("index", "_index_put_impl_"):
        indices = [index for index in arguments[1] if index is not None]
    host_tensors = [tensor for tensor in tensors if tensor.is_cpu and tensor.ndim and tensor.shape != (0,)]
    for tensor in host_tensors:
        if not any(tensor is index for index in indices):
            raise RuntimeError(f"{operation} got tensors on two devices, {DEVICE} and cpu")
        stall("indices from the host")

    if indices:
        has_unknown_size = any(index.dtype == torch.bool for index in indices)
    else:
        has_unknown_size = torch.Tag.dynamic_output_shape in operation.tags and options.get("output_size") is None
    if has_unknown_size:
        stall(f"the size of {name}")
    elif torch.Tag.data_dependent_output in operation.tags:
        stall(name)


def _run(operation, *arguments, **options):
    """Run an operation of the device with the CPU's kernel. Memory that it leaves unwritten is filled with NaN."""
    tensors = list(filter(torch.is_tensor, tree_leaves((arguments, options))))
    _check(operation, arguments, options, tensors)
    twins = {id(tensor): twin(tensor) for tensor in tensors}
    originals = {id(twins[id(tensor)]): tensor for tensor in tensors}

    def to_cpu(value):
        if id(value) in twins:
            return twins[id(value)]
        return twin(value)

    def to_device(result):
        if not torch.is_tensor(result):
            return result
        original = originals.get(id(result))  # The result may be an `out` argument, which the kernel may have resized.
        if original is not None and original.shape == result.shape:
            return original
        return _lifted(result, original)

    arguments, options = tree_map(to_cpu, (arguments, options))
    pairs = zip(operation._schema.arguments, arguments, strict=False)
    # A number in a tensor's place needs another overload.
    has_number = any(str(wanted.type) == "Tensor" and isinstance(given, int | float) for wanted, given in pairs)
    call = partial(operation.overloadpacket if has_number else operation, *arguments, **options)
    if "empty" not in operation.overloadpacket.__name__:
        return tree_map(to_device, launch(call))
    unwritten = call()
    if unwritten.is_floating_point():
        unwritten.fill_(torch.nan)
    return to_device(unwritten)


def _histc(values, *limits):
    """Count integers too, as CUDA's `histc` does."""
    return _run(aten.histc.default, values.float(), *limits).to(values.dtype)


def _mm_with_dtype(left, right, out_dtype):
    """Multiply 16-bit matrices into an fp32 result, as only CUDA's `mm` can."""
    assert left.dtype == right.dtype and out_dtype in (left.dtype, torch.float32)
    left, right = twin(left), twin(right)
    return _lifted(launch(lambda: (left.float() @ right.float()).to(out_dtype)))


def _copy(source, target, non_blocking=False):
    if target.is_cpu and non_blocking and getattr(target, "pinned", False):
        # The values arrive only once the host has waited for a later event.
        state.copies_to_the_host.append(partial(target.copy_, twin(source).clone()))
        return target.fill_(-1)
    if target.is_cpu:
        stall("a copy to the host")
    elif source.is_cpu and not non_blocking:
        stall("a blocking copy to the device")
    launch(partial(twin(target).copy_, twin(source)))
    return target


def overload(name):
    packet, _, kind = name.removeprefix("aten::").partition(".")
    return getattr(getattr(aten, packet), kind or "default")


def _kernel_for(operation):
    if operation is aten.histc.default:
        return _histc
    moves_no_data = operation.is_view or operation.overloadpacket.__name__ in ("set_", "is_set_to")
    if moves_no_data:
        return partial(operation.redispatch, _ON_CPU)
    return partial(_run, operation)


def _register():
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::") and has(name, "CPU") and not has(name, "CompositeImplicitAutograd"):
            operation = overload(name)
            library.impl(operation, _kernel_for(operation), "PrivateUse1")
    for operation in (aten.convolution.default, aten.convolution_backward.default):  # They pick a backend by device.
        library.impl(operation, partial(_run, operation), "PrivateUse1")
    library.impl(aten.mm.dtype, _mm_with_dtype, "PrivateUse1")
    # CUDA has a kernel for this and the CPU has none, so it is made of simpler operations.
    library.impl("_fused_rms_norm_backward", decomposition_table[aten._fused_rms_norm_backward.default], "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")


_register()

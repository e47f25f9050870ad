"""Writes a model, or its adapter alone, in the format that transformers and peft read, one weight at a time.

An outline is a copy of the model on the meta device, where it takes no memory. transformers and peft tell us from the
outline which tensors they would store, and under which names. Then each weight in turn is gathered, merged with its
adapter, cast and written. The model itself is never changed.

    with stored_tensors(model, dtype="bfloat16") as tensors:  # on every rank
        if rank == 0:
            write_folder(tensors, folder)  # or: for name, tensor in tensors
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from lit_rlhf._patches.allocator import trim_freed_memory
from lit_rlhf._patches.saving import as_stored, converted_together, saved_state
from lit_rlhf._patches.torch import replica, temporary_copies, uncompiled
from lit_rlhf._patches.transformers import forget_adapters
from lit_rlhf.core.errors import require
from lit_rlhf.distributed.strategy import full_shape, full_tensor, has_finite_weights, is_sharded, replicate
from lit_rlhf.models import lora, nf4
from lit_rlhf.models.adapter import ModuleAdapter
from lit_rlhf.models.parts import has_adapter
from lit_rlhf.models.tensor_files import write_tensors

NamedTensors = Iterable[tuple[str, Tensor]]
Revision = Callable[[Tensor], Tensor]

# glibc often fails to reuse a freed weight's memory for the next one, and the process would grow by the whole model.
_BYTES_BETWEEN_TRIMS = 2**25


class _Part(NamedTuple):
    """What is gathered at once: one weight, or a layer that has an adapter or is quantised."""

    inputs: list[Tensor]  # These are weights of the unmerged outline.
    outputs: dict[str, Tensor]  # These are weights of the final outline, by their names in the merged layer.
    layer: nn.Module | None = None


@contextmanager
def stored_tensors(
    model: nn.Module, *, adapter: bool = False, dtype: str | None = None, with_embeddings: bool = False
) -> Iterator["StoredTensors"]:
    """Yield the tensors that `save_pretrained` would store, to iterate over once within the block.

    If the model is sharded, every rank must enter the block, and make no other collective in it. A rank need not read
    the tensors, and may fail halfway: as it leaves, it takes part in the gathers that remain.

    Args:
        model: The model, which may be sharded.
        adapter: Store only the adapter. Otherwise any adapter is merged in fp32, before the weights are rounded.
        dtype: The dtype to round the weights to. By default they keep theirs, or are all fp32 if a model's differ.
        with_embeddings: Store the embeddings with an adapter.
    """
    tensors = StoredTensors(uncompiled(model), adapter=adapter, dtype=dtype, with_embeddings=with_embeddings)
    try:
        yield tensors
    except Exception:
        tensors.skip_the_rest()
        raise
    tensors.skip_the_rest()


class StoredTensors:
    """Yields each stored tensor's name and its value on the host, which may share memory with the model's weight.

    It raises `FloatingPointError` at a weight that is not finite.

    Attributes:
        is_adapter: Whether the tensors are those of an adapter alone.
        outline: The model as it is stored, on the meta device.
        layout: A tensor on the meta device for each one that will be yielded, in their order.
        revisions: For any of the model's parameters and buffers, a function from its value to the one to use instead.
    """

    def __init__(self, model: nn.Module, *, adapter: bool, dtype: str | None, with_embeddings: bool) -> None:
        self.is_adapter = adapter
        self.revisions: dict[Tensor, Revision] = {}
        self._appended: dict[str, Tensor] = {}
        self._bytes_since_trim = 0
        self._is_sharded = is_sharded(model)
        unmerged = replicate(model, lambda zero: zero.to("meta"), besides=set(model.parameters()))
        self._sources: dict[Tensor, Tensor] = dict(zip(unmerged.parameters(), model.parameters(), strict=True))
        self.outline: Any = replica(unmerged, lambda weight: weight, keep_hooks=True)
        layers = []
        if not adapter and has_adapter(model):
            layers = _merge_outline(self.outline, unmerged)
        buffers = dict(self.outline.named_buffers(remove_duplicate=False))
        if dtype:
            _cast_outline(self.outline, getattr(torch, dtype))
        elif not adapter and len({weight.dtype for weight in self.outline.parameters()}) > 1:
            self.outline.float()  # Rounding merged weights to a bf16 base's dtype would lose most of a small update.
        self._sources |= {self.outline.get_buffer(name): buffer for name, buffer in buffers.items()}

        self._state = _state_to_store(self.outline, adapter=adapter, with_embeddings=with_embeddings)
        self._names: dict[Tensor, list[str]] = {}
        for name, tensor in self._state.items():
            self._names.setdefault(tensor, []).append(name)
        self._pending = deque(_parts_in_order(self._names, layers))
        self._new_names, self._groups = self._plan_conversions()
        outlined = [tensor for part in self._pending for tensor in part.outputs.values()]
        named = [(name, _meta(tensor)) for tensor in outlined for name in self._names.get(tensor, ())]
        self.layout = dict(self._converted(named))

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        yield from self._converted(self._weights(set(self._state)))
        for name, tensor in self._appended.items():
            yield name, tensor.to(self.layout[name].dtype)

    def only(self, names: set[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors with these names in `layout`. The other weights are neither copied nor merged."""
        needed = {name for name in self._state if not names.isdisjoint(self._stored_names(name))}
        return (named for named in self._converted(self._weights(needed)) if named[0] in names)

    def append(self, name: str, tensor: Tensor, dtype: str | None) -> None:
        """Store one more tensor, which the model does not have. It is rounded to `dtype` only when its turn comes."""
        self._appended[name] = tensor
        self.layout[name] = _meta(tensor)
        if dtype and tensor.is_floating_point():
            self.layout[name] = _meta(tensor).to(getattr(torch, dtype))

    def skip_the_rest(self) -> None:
        """Take part in gathering the weights that this rank has not read, and keep none."""
        while self._is_sharded and self._pending:
            self._gather(self._pending.popleft())

    def _gather(self, part: _Part) -> dict[Tensor, Tensor]:
        """Return the value of each of a part's inputs. No error of this rank alone can fall between the collectives."""
        if self._bytes_since_trim > _BYTES_BETWEEN_TRIMS:
            trim_freed_memory()
            self._bytes_since_trim = 0
        self._bytes_since_trim += sum(weight.nbytes for weight in part.inputs)
        return {weight: full_tensor(self._sources[weight]) for weight in part.inputs}

    def _stored_names(self, name: str) -> Iterable[str]:
        """Return the names of the stored tensors that this weight goes into, or is converted together with."""
        if name not in self._groups:
            return [self._new_names[name]]
        return as_stored(self.outline, {member: _meta(self._state[member]) for member in self._groups[name]})

    def _weights(self, needed: set[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the needed weights, merged and rounded, under the names that they have in memory."""
        while self._pending:
            part = self._pending.popleft()
            values = self._gather(part)
            if needed.isdisjoint(name for like in part.outputs.values() for name in self._names.get(like, ())):
                del values
                continue
            values = {weight: self._revised(weight, value) for weight, value in values.items()}
            results = _results(part, values)
            del values
            for key, like in part.outputs.items():
                result = _rounded(results.pop(key), like)
                for name in self._names.get(like, ()):
                    yield name, result
                del result

    def _revised(self, weight: Tensor, value: Tensor) -> Tensor:
        revise = self.revisions.get(self._sources[weight])
        if revise is None:
            return value
        return revise(value)

    def _plan_conversions(self) -> tuple[dict[str, str], dict[str, list[str]]]:
        """Return the stored name of each weight that is at most renamed, and the group of each that is converted."""
        if self.is_adapter or not isinstance(self.outline, PreTrainedModel):
            return {name: name for name in self._state}, {}
        groups = {name: group for group in converted_together(self.outline, list(self._state)) for name in group}
        # How a weight is renamed may depend on the others' names, so transformers gets all of them at once.
        markers = {name: _meta(tensor) for name, tensor in self._state.items()}
        stored_names = {marker: name for name, marker in as_stored(self.outline, markers).items()}
        return {name: stored_names[marker] for name, marker in markers.items() if name not in groups}, groups

    def _converted(self, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights as they are stored. One that is converted with others is held until they have come."""
        held = {}
        for name, weight in weights:
            held[name] = weight
            del weight
            group = self._groups.get(name)
            if group is None:
                yield self._new_names[name], held.pop(name)
            elif all(member in held for member in group):
                yield from as_stored(self.outline, {member: held.pop(member) for member in group}).items()


# Planning on the outline


def _meta(like: Tensor) -> Tensor:
    return torch.empty(full_shape(like), dtype=like.dtype, device="meta")


def _merge_outline(outline: nn.Module, unmerged: nn.Module) -> list[_Part]:
    """Give the outline the modules and weights that `merge_any_adapter` would. Return the layers that change."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    packed_shapes = nf4.parameter_shapes(unmerged)
    changed = {}
    layer: Any
    for name, layer in reversed(list(outline.named_modules())):  # Inner layers come first.
        if isinstance(layer, ModulesToSaveWrapper):
            outline.set_submodule(name, layer.modules_to_save[lora.TRAINED])
            continue
        new_weights = list(vars(layer).get("unpack", ()))
        if isinstance(layer, BaseTunerLayer):
            new_weights = [getattr(layer, "parameter_name", "weight")]
            layer = layer.get_base_layer()
            outline.set_submodule(name, layer)
        for weight_name in new_weights:  # A merged weight is no longer tied to another.
            weight = getattr(layer, weight_name)
            shape = packed_shapes.get(weight, weight.shape)
            if weight in packed_shapes and layer.stock_class is Conv1D:
                shape = shape[::-1]
            merged = torch.empty(shape, dtype=torch.float32, device="meta")
            setattr(layer, weight_name, nn.Parameter(merged, requires_grad=False))
            changed[name] = layer
    forget_adapters(outline)

    parts = []
    for name, layer in changed.items():  # Inner layers come first, so the outermost one gives their weights.
        original = unmerged.get_submodule(name)
        parts.append(_Part(list(original.parameters()), dict(layer.named_parameters()), original))
    return parts


def _cast_outline(outline: nn.Module, dtype: torch.dtype) -> None:
    """Cast the weights, but not the buffers: rotary frequencies, for example, need their precision."""
    for weight in outline.parameters():
        if weight.is_floating_point():
            weight.data = weight.data.to(dtype)


def _state_to_store(outline: Any, *, adapter: bool, with_embeddings: bool) -> dict[str, Tensor]:
    """Return the outline's very parameters and buffers that are stored, by name."""
    if adapter:
        from peft import get_peft_model_state_dict

        state = outline.state_dict(keep_vars=True)
        weights = get_peft_model_state_dict(outline, state, lora.TRAINED, save_embedding_layers=with_embeddings)
        return {f"base_model.model.{name}": weight for name, weight in weights.items()}
    if isinstance(outline, PreTrainedModel):
        return saved_state(outline)
    return dict([*outline.named_parameters(), *outline.named_buffers(remove_duplicate=False)])


def _parts_in_order(stored: Iterable[Tensor], layers: list[_Part]) -> list[_Part]:
    """Return the parts that give the stored tensors. Buffers come first, as they do in a file of 16-bit weights."""
    layer_of = {weight: layer for layer in layers for weight in layer.outputs.values()}
    parts = []
    covered: set[Tensor] = set()
    for tensor in sorted(stored, key=lambda tensor: isinstance(tensor, nn.Parameter)):
        if tensor not in covered:
            parts.append(layer_of.get(tensor) or _Part([tensor], {"": tensor}))
            covered.update(parts[-1].outputs.values())
    return parts


# Computing the weights


def merge_any_adapter(replica: nn.Module) -> None:
    """Merge the replica's adapter into its weights, if it has one. A 4-bit base is dequantised first."""
    if has_adapter(replica):
        nf4.dequantize(replica)
        lora.merge_adapter(replica)


def _results(part: _Part, values: dict[Tensor, Tensor]) -> dict[str, Tensor]:
    """Return a part's outputs on the host, given the values of its inputs."""
    if part.layer is None:
        return {"": values.popitem()[1].cpu()}

    def on_host(weight: Tensor) -> nn.Parameter:
        value = values.pop(weight).cpu()
        if value.is_floating_point():
            value = value.to(torch.float32, copy=value.ndim == 1)  # A merge may change a bias in place.
        return nn.Parameter(value, requires_grad=False)

    with temporary_copies(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        holder = nn.Sequential(replica(part.layer, on_host, keep_hooks=False))
        nf4.dequantize(holder)
        lora.merge_adapter(holder)
        return {name: weight.detach() for name, weight in holder[0].named_parameters()}


def _rounded(value: Tensor, like: Tensor) -> Tensor:
    """Return a value in the dtype of its outline. Refuse a weight that is not finite, or would not be."""
    rounded = value.to(like.dtype)
    if isinstance(like, nn.Parameter) and like.is_floating_point() and not has_finite_weights([rounded]):
        dtype = str(like.dtype).removeprefix("torch.")
        require(not has_finite_weights([value]), f"Some weights are too large for {dtype}; use bfloat16.")
        raise FloatingPointError("Some weights are NaN or infinite.")
    return rounded


# Writing the folder


def write_folder(
    tensors: StoredTensors, folder: Path, config: PreTrainedConfig | None = None, base: lora.Base | None = None
) -> None:
    """Write the tensors and their config into a folder that exists.

    Args:
        tensors: What `stored_tensors` yields.
        folder: Where to write.
        config: The config to write with a full model, in place of the model's own.
        base: The base that an adapter's config should name.
    """
    if tensors.is_adapter:
        write_tensors(tensors, tensors.layout, folder / "adapter_model.safetensors")
        _write_adapter_config(tensors.outline, folder, base)
    elif isinstance(tensors.outline, PreTrainedModel):
        _write_model_config(tensors.outline, folder, config)  # This deletes any shards, so it comes first.
        write_tensors(tensors, tensors.layout, folder / "model.safetensors")
    else:
        _write_own_module(tensors, folder / "weights.pt")


def _write_own_module(tensors: StoredTensors, file: Path) -> None:
    """Save the state dict of a module that is not from transformers. `torch.save` needs all of it at once."""
    weights = dict(tensors)
    values = {like: nn.Parameter(weights[name], False) for name, like in tensors.outline.named_parameters()}
    module = replica(tensors.outline, values.__getitem__, keep_hooks=True)
    for name in weights.keys() - dict(module.named_parameters()):
        owner, _, buffer_name = name.rpartition(".")
        setattr(module.get_submodule(owner), buffer_name, weights[name])
    if isinstance(module, ModuleAdapter):
        module = module.module
    torch.save(module.state_dict(), file)


def _write_model_config(outline: PreTrainedModel, folder: Path, config: PreTrainedConfig | None) -> None:
    """Write all that `save_pretrained` writes, except the weights."""
    outline.config = copy.deepcopy(config or outline.config)
    for name in outline.config.sub_configs:
        sub_config = getattr(outline.config, name, None)
        if sub_config:
            sub_config.dtype = outline.dtype  # `save_pretrained` sets only that of the outer config
    head = outline.get_output_embeddings()
    if getattr(outline.config, "tie_word_embeddings", False) and head is not None:
        # LoRA on the head or the embeddings makes them diverge. A loader that believed the config would drop the head.
        outline.config.tie_word_embeddings = head.weight is outline.get_input_embeddings().get_parameter("weight")
    with _unvalidated_generation_config(outline, folder):
        outline.save_pretrained(folder, state_dict={})


@contextmanager
def _unvalidated_generation_config(outline: Any, folder: Path) -> Iterator[None]:
    """Hide the generation config from `save_pretrained` within the block, and write it as it is afterwards.

    transformers loads configs that it refuses to save, such as one with a `temperature` but without `do_sample`.
    """
    generation_config = getattr(outline, "generation_config", None)
    if generation_config is None:
        yield
        return
    outline.generation_config = GenerationConfig()
    yield
    generation_config.to_json_file(folder / "generation_config.json")


def _write_adapter_config(outline: Any, folder: Path, base: lora.Base | None) -> None:
    config = lora.portable_config(outline)
    config.inference_mode = True
    config.base_model_name_or_path = outline.name_or_path or None
    if base is not None:
        config.revision = base.model_kwargs.get("revision") or config.revision
        subfolder = base.model_kwargs.get("subfolder")
        if subfolder and Path(base.source).is_dir():
            config.base_model_name_or_path = str(Path(base.source, subfolder))
    if not config.task_type:
        config.task_type = "CAUSAL_LM" if outline.can_generate() else "SEQ_CLS"
    config.save_pretrained(folder)

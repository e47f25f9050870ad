"""Writes safetensors files one tensor at a time.

The safetensors library needs all of a file's tensors in memory at once. A file is a header that gives each tensor's
place, followed by their bytes. So we write the header from a layout, and then put each tensor in its place.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors import TensorSpec
from torch import Tensor

MAX_FILE_SIZE = "50GB"  # This is `save_pretrained`'s.


def write_tensors(tensors: Iterable[tuple[str, Tensor]], layout: Mapping[str, Tensor], file: Path) -> None:
    """Write tensors to a file such as model.safetensors or, if they are too many for it, to shards and their index.

    Args:
        tensors: The names and values, on the host and in any order. Each is released before the next is asked for.
        layout: For each name, a tensor with its shape and dtype, which may be on the meta device.
        file: Where to write. After an error, neither it nor any shard is left.
    """
    layout = {name: torch.empty(like.shape, dtype=like.dtype, device="meta") for name, like in layout.items()}
    pattern = f"{file.stem}{{suffix}}{file.suffix}"
    split = split_torch_state_dict_into_shards(layout, filename_pattern=pattern, max_shard_size=MAX_FILE_SIZE)
    shards = {file.with_name(shard): names for shard, names in split.filename_to_tensors.items()}
    try:
        _write_shards(tensors, layout, shards)
    except BaseException:
        for shard in shards:
            shard.unlink(missing_ok=True)
        raise
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        file.with_name(f"{file.name}.index.json").write_text(json.dumps(index, indent=2) + "\n", "utf-8")


def _write_shards(
    tensors: Iterable[tuple[str, Tensor]], layout: Mapping[str, Tensor], shards: Mapping[Path, list[str]]
) -> None:
    with ExitStack() as files:
        places = {}
        for shard, names in shards.items():
            shard.unlink(missing_ok=True)  # A loaded model may still map the old file, so it must not be rewritten.
            opened = files.enter_context(shard.open("wb"))
            for name, offset in _write_header(opened, {name: layout[name] for name in names}).items():
                places[name] = (opened, offset)

        for name, tensor in tensors:
            if name not in places or (tensor.shape, tensor.dtype) != (layout[name].shape, layout[name].dtype):
                raise RuntimeError(f"The file has no place for {name}, a {tensor.dtype} of shape {list(tensor.shape)}.")
            opened, offset = places.pop(name)
            opened.seek(offset)
            opened.write(_bytes_of(tensor))
            del tensor
        if places:
            raise RuntimeError(f"Some tensors were never written, such as {next(iter(places))}.")


def _bytes_of(tensor: Tensor) -> memoryview:
    # A tensor with fewer than two elements is contiguous at any stride, but only a stride of 1 can be viewed as bytes.
    flat = tensor.contiguous().as_strided([tensor.numel()], [1])
    return flat.view(torch.uint8).numpy().data


def _write_header(file: IO[bytes], layout: Mapping[str, Tensor]) -> dict[str, int]:
    """Write a file's header, and return the offset at which each tensor belongs."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts = {}
    end = 0
    for name in sorted(layout, key=lambda name: -layout[name].itemsize):  # In this order, every tensor is aligned.
        like = layout[name]
        starts[name] = end
        end += like.nbytes
        spec = TensorSpec(dtype=str(like.dtype).removeprefix("torch."), shape=like.shape, data_ptr=0, data_len=0)
        header[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [starts[name], end]}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    file.write(len(encoded).to_bytes(8, "little") + encoded)
    return {name: file.tell() + start for name, start in starts.items()}

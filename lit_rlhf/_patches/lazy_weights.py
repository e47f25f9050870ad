"""Reads weights from the files of DeepSpeed and FSDP2 without holding all of them in memory.

The files are mapped, so they stay readable after they are deleted, and the system may drop the pages that were read.
"""

import io
import mmap
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.utils.serialization import config as serialization_config

Reader = Callable[[], Tensor]  # It returns one whole weight.


# ZeRO


def zero_readers(folder: Path) -> dict[str, Reader]:
    """Return a reader for each fp32 weight and each buffer in a ZeRO checkpoint."""
    from deepspeed.utils import zero_to_fp32

    with (
        serialization_config.patch("load.mmap", True),  # type: ignore[attr-defined]
        patch.object(zero_to_fp32, "_zero2_merge_trainable_params", _locate_zero2_weights),
    ):
        weights = zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(
            str(folder), exclude_frozen_parameters=True, lazy_mode=True
        )
    return {name: getattr(weight, "contiguous", weight) for name, weight in weights.items()}


def _locate_zero2_weights(
    weights: dict[str, Any],
    size: int,
    groups_of_ranks: list[list[Tensor]],
    model_states: list[Any],
    paddings: Any = None,
) -> None:
    """Add a reader for each weight. Below stage 3, DeepSpeed would join the ranks' partitions even in its lazy mode."""
    for group, shapes in enumerate(model_states[0].param_shapes):
        partitions = [groups[group] for groups in groups_of_ranks]
        start = 0
        for index, (name, shape) in enumerate(shapes.items()):
            weights[name] = partial(_read_across, partitions, start, torch.Size(shape))
            start += torch.Size(shape).numel()
            if paddings is not None:
                start += paddings[group][index]


def _read_across(partitions: list[Tensor], start: int, shape: torch.Size) -> Tensor:
    """Return the weight that begins at `start` in the partitions, if they were laid end to end."""
    pieces = []
    for partition in partitions:
        pieces.append(partition[max(start, 0) : max(start + shape.numel(), 0)])
        start -= len(partition)
    return torch.cat(pieces).view(shape)


# FSDP2


def fsdp_readers(folder: Path) -> dict[str, Reader]:
    """Return a reader for each tensor in the state dict of an FSDP2 checkpoint.

    torch's own loader needs the folder again for each read, and goes through its whole index each time.
    """
    from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata

    metadata = FileSystemReader(folder).read_metadata()
    files = {}
    for name in {stored.relative_path for stored in metadata.storage_data.values()}:
        with (folder / name).open("rb") as file:
            files[name] = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    pieces = defaultdict(list)
    for index, stored in metadata.storage_data.items():
        archive = files[stored.relative_path][stored.offset : stored.offset + stored.length]
        pieces[index.fqn].append((index.offset, archive))

    readers: dict[str, Reader] = {}
    for name, entry in metadata.state_dict_metadata.items():
        if name.startswith("state_dict.") and isinstance(entry, TensorStorageMetadata):
            readers[name.removeprefix("state_dict.")] = partial(
                _assemble, entry.size, entry.properties.dtype, pieces[name]
            )
    return readers


def _assemble(shape: torch.Size, dtype: torch.dtype, pieces: list[tuple[torch.Size, memoryview]]) -> Tensor:
    """Return a whole tensor, given the corner of each piece and the archive that `torch.save` wrote of it."""
    whole = torch.empty(shape, dtype=dtype)
    for corner, archive in pieces:
        piece = torch.load(io.BytesIO(archive), map_location="cpu", weights_only=True)
        place = tuple(slice(start, start + length) for start, length in zip(corner, piece.shape, strict=True))
        whole[place] = piece.detach()
    return whole

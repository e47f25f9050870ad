"""The private parts of the folders that FSDP2 saves."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor


def read_state_dict(folder: str | os.PathLike) -> dict[str, Tensor]:
    """The whole weights, by no collective. torch's converter reads the optimizer's state too, and writes a file."""
    from torch.distributed.checkpoint import FileSystemReader
    from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    reader = FileSystemReader(folder)
    names = {name for name in reader.read_metadata().state_dict_metadata if name.startswith("state_dict.")}
    loaded: dict[str, Any] = {}
    _load_state_dict(loaded, reader, planner=_EmptyStateDictLoadPlanner(keys=names), no_dist=True)
    return loaded["state_dict"]


def stored_ranges(folder: Path) -> list[tuple[Path, int, int]]:
    """The file, start and length of each piece, which `torch.save` wrote. A folder of another kind has none."""
    if not (folder / ".metadata").exists():
        return []
    from torch.distributed.checkpoint import FileSystemReader

    pieces = FileSystemReader(folder).read_metadata().storage_data.values()
    return sorted((folder / piece.relative_path, piece.offset, piece.length) for piece in pieces)

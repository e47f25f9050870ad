"""The private parts of `torch.distributed.checkpoint` that we need to read the folders that FSDP2 saves."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor


def read_state_dict(folder: str | os.PathLike) -> dict[str, Tensor]:
    """Return the unsharded weights, without any collective.

    torch's own converter also reads the optimizer's state, and writes a file.
    """
    from torch.distributed.checkpoint import FileSystemReader
    from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    reader = FileSystemReader(folder)
    names = {name for name in reader.read_metadata().state_dict_metadata if name.startswith("state_dict.")}
    loaded: dict[str, Any] = {}
    _load_state_dict(loaded, reader, planner=_EmptyStateDictLoadPlanner(keys=names), no_dist=True)
    return loaded["state_dict"]


def stored_ranges(folder: Path) -> list[tuple[Path, int, int]]:
    """Return the file, offset and length of each piece that `torch.save` wrote. Only an FSDP2 folder has any."""
    if not (folder / ".metadata").exists():
        return []
    from torch.distributed.checkpoint import FileSystemReader

    pieces = FileSystemReader(folder).read_metadata().storage_data.values()
    return sorted((folder / piece.relative_path, piece.offset, piece.length) for piece in pieces)

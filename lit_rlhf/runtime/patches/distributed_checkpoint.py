"""torch's public converter for FSDP2's folders reads the optimizer's state too, and writes a second file."""

import os
from typing import Any

from torch import Tensor


def read_state_dict(folder: str | os.PathLike) -> dict[str, Tensor]:
    """The whole weights. It is no collective, so one rank may ask."""
    from torch.distributed.checkpoint import FileSystemReader
    from torch.distributed.checkpoint.default_planner import _EmptyStateDictLoadPlanner
    from torch.distributed.checkpoint.state_dict_loader import _load_state_dict

    reader = FileSystemReader(folder)
    names = {name for name in reader.read_metadata().state_dict_metadata if name.startswith("state_dict.")}
    loaded: dict[str, Any] = {}
    _load_state_dict(loaded, reader, planner=_EmptyStateDictLoadPlanner(keys=names), no_dist=True)
    return loaded["state_dict"]

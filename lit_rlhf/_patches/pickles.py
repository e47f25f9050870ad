"""DeepSpeed and FSDP2 read their folders as unrestricted pickles. This makes them read data alone."""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from lit_rlhf.core.errors import UsageError

_FORCE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"  # it overrides a library's own `weights_only=False`
_OF_DEEPSPEED = {
    "deepspeed.runtime.fp16.loss_scaler": ("LossScaler", "DynamicLossScaler", "LossScaleConfig", "LossScaleProfile"),
    "deepspeed.runtime.zero.config": ("ZeroStageEnum",),
    "deepspeed.utils.tensor_fragment": ("fragment_address",),
}
_IN_METADATA = {
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, member in vars(torch).items() if isinstance(member, torch.dtype))),
    "pathlib": ("PosixPath", "WindowsPath"),
    "pathlib._local": ("PosixPath", "WindowsPath"),
}


class _MetadataReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if name not in _IN_METADATA.get(module, ()):
            raise pickle.UnpicklingError(f"It names {module}.{name}.")
        return super().find_class(module, name)


def not_only_data(path: object, error: Exception) -> UsageError:
    return UsageError(
        f"{path} is damaged, or holds more than tensors and plain values. If you trust it, pass `weights_only=False`. "
        f"{error}"
    )


def require_plain_metadata(folder: Path) -> None:
    """FSDP2's index of its shards is a pickle that torch reads without any restriction."""
    metadata = folder / ".metadata"
    if not metadata.is_file():
        return
    try:
        with metadata.open("rb") as file:
            _MetadataReader(file).load()
    except Exception as error:  # a damaged pickle may raise anything
        raise not_only_data(metadata, error) from error


@contextmanager
def loading_only_data(folder: Path) -> Iterator[None]:
    """Restrict every `torch.load` inside to tensors, plain values and DeepSpeed's own records."""
    from torch.distributed.checkpoint import CheckpointException

    modules = {sys.modules[name]: classes for name, classes in _OF_DEEPSPEED.items() if name in sys.modules}
    records = [getattr(module, name) for module, classes in modules.items() for name in classes if name in vars(module)]
    before = os.environ.get(_FORCE)
    os.environ[_FORCE] = "1"
    try:
        with torch.serialization.safe_globals(records):
            yield
    except (pickle.UnpicklingError, CheckpointException) as error:
        raise not_only_data(folder, error) from error  # type: ignore[arg-type]
    finally:
        del os.environ[_FORCE]
        if before is not None:
            os.environ[_FORCE] = before

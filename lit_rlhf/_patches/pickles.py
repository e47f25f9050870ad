"""Makes DeepSpeed and FSDP2 read only data from their folders, which they would load as unrestricted pickles."""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from lit_rlhf.core.errors import UsageError

_FORCE_VARIABLE = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"  # It overrides a library's own `weights_only=False`.

# These are the classes that DeepSpeed saves beside its tensors, by module.
_DEEPSPEED_CLASSES = {
    "deepspeed.runtime.fp16.loss_scaler": ("LossScaler", "DynamicLossScaler", "LossScaleConfig", "LossScaleProfile"),
    "deepspeed.runtime.zero.config": ("ZeroStageEnum",),
    "deepspeed.utils.tensor_fragment": ("fragment_address",),
}

# These are the names that FSDP2's index of its shards may hold, by module.
_DTYPE_NAMES = [name for name, member in vars(torch).items() if isinstance(member, torch.dtype)]
_METADATA_NAMES = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
        "TensorStorageMetadata",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *_DTYPE_NAMES),
    "pathlib": ("PosixPath", "WindowsPath"),
    "pathlib._local": ("PosixPath", "WindowsPath"),
}


@contextmanager
def loading_only_data(folder: Path) -> Iterator[None]:
    """Restrict every `torch.load` inside to tensors, plain values and DeepSpeed's own records."""
    from torch.distributed.checkpoint import CheckpointException

    earlier_value = os.environ.get(_FORCE_VARIABLE)
    os.environ[_FORCE_VARIABLE] = "1"
    try:
        with torch.serialization.safe_globals(_imported_deepspeed_classes()):
            yield
    except (pickle.UnpicklingError, CheckpointException) as error:
        raise not_only_data(folder, error) from error  # type: ignore[arg-type]
    finally:
        del os.environ[_FORCE_VARIABLE]
        if earlier_value is not None:
            os.environ[_FORCE_VARIABLE] = earlier_value


def require_plain_metadata(folder: Path) -> None:
    """Refuse an FSDP2 folder whose index holds more than data. torch reads that pickle without any restriction."""
    metadata = folder / ".metadata"
    if not metadata.is_file():
        return
    try:
        with metadata.open("rb") as file:
            _MetadataReader(file).load()
    except Exception as error:  # A damaged pickle may raise anything.
        raise not_only_data(metadata, error) from error


def not_only_data(path: object, error: Exception) -> UsageError:
    """Return the error for a checkpoint that a restricted load has refused."""
    return UsageError(
        f"{path} is damaged, or holds more than tensors and plain values. If you trust it, pass `weights_only=False`. "
        f"{error}"
    )


class _MetadataReader(pickle.Unpickler):
    """An unpickler that refuses every name outside `_METADATA_NAMES`."""

    def find_class(self, module: str, name: str) -> object:
        if name not in _METADATA_NAMES.get(module, ()):
            raise pickle.UnpicklingError(f"It names {module}.{name}.")
        return super().find_class(module, name)


def _imported_deepspeed_classes() -> list[Any]:
    """Return those of `_DEEPSPEED_CLASSES` that exist, without importing DeepSpeed."""
    classes = []
    for module_name, class_names in _DEEPSPEED_CLASSES.items():
        if module_name in sys.modules:
            members = vars(sys.modules[module_name])
            classes += [members[name] for name in class_names if name in members]
    return classes

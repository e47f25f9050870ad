"""Sends a server only the elements that have changed, through vLLM's `sparse_disk` backend.

Such a server keeps a copy of the weights on its host, and applies numbered patch files to it in order. It reads that
copy from the folder that it last loaded. So a server that is new, has restarted or has missed a version loads the whole
weights, which are written for every version, and takes patches from there on.
"""

import json
import logging
import shutil
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from lit_rlhf.core.concurrency import in_thread
from lit_rlhf.generation.vllm.folder import WeightFolder, cannot_write, write_file
from lit_rlhf.generation.vllm.server import Server, ServerError, ServerSetup
from lit_rlhf.generation.vllm.transfer import FolderTransfer, WeightVersion
from lit_rlhf.generation.weight_sync import Weights

log = logging.getLogger(__name__)
_TAKES_PATCHES = "+patches"  # A label ends with this if the server's copy on the host holds that version too.
_PART_SUFFIX = ".changes"
_SAME_SIZE_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class SparseTransfer(FolderTransfer):
    """Writes the whole weights, and a patch from the version before."""

    def __init__(self, folder: WeightFolder, weights: Weights) -> None:
        super().__init__(folder)
        # A server's patch numbers only ever rise, so it cannot follow a second run. With a base version that differs
        # from run to run, it says so before any weight is touched.
        self._base_version = weights.heartbeat.ranks.gather(time.time_ns() // 10**6)[0]
        self._previous: str | None = None
        self._newest_patch = 1
        self._warned_of: set[str] = set()

    def publish(self, weights: Weights, setup: ServerSetup) -> WeightVersion:
        version = self._publish(weights, setup, partial(_write_with_changes, self._previous))
        version = replace(version, patched_from=self._previous)
        self._previous = version.name
        return version

    async def commit(self, version: WeightVersion) -> None:
        await in_thread(partial(self._write_patch, version))
        await super().commit(version)

    def _write_patch(self, version: WeightVersion) -> None:
        """Join the changes of all files in one patch, and empty the earlier patches.

        A server that has just loaded this version whole replays every patch of the run. The earlier ones must then do
        nothing, and this one sets elements to the values that they have.
        """
        # A listing of the folder might be cached, and lack the files of another machine.
        parts = [Path(version.name, name).with_suffix(_PART_SUFFIX) for name in version.files]
        patches: dict[int, list[_Group]] = {number: [] for number in range(self._newest_patch, version.number)}
        patches[version.number] = [group for part in parts for group in _load_patch(part)]
        for number, groups in patches.items():
            file = self._folder.path / f"patch-{self._base_version + number:012d}.safetensors"
            _save_patch(groups, file)
            shutil.copymode(Path(version.name, version.files[0]), file)  # safetensors lets only the owner read it.
        self._newest_patch = version.number

    async def _update(self, server: Server, setup: ServerSetup, version: WeightVersion, label: str) -> str:
        if label in (version.name, version.name + _TAKES_PATCHES):
            return label
        # A server follows only one run's patches, so a `validate` or `generate` with one version must not begin any.
        if not setup.takes_patches or version.patched_from is None:
            return await super()._update(server, setup, version, label)
        if label == f"{version.patched_from}{_TAKES_PATCHES}":
            try:
                return await self._apply_patches(server, version)
            except ServerError as error:
                log.warning("The vLLM server at %s did not take a patch, and loads all weights: %s", server.url, error)
                with suppress(ServerError):  # It refuses any further update while one is open.
                    await server.post("/finish_weight_update")

        await server.reload_weights(version.name)
        try:
            init_info = {"patch_dir": str(self._folder.path), "base_version": self._base_version}
            await server.post("/init_weight_transfer_engine", init_info=init_info)
        except ServerError as error:
            self._warn_of_refusal(server, error)
            await server.relabel(version.name)
            return version.name
        try:
            return await self._apply_patches(server, version)  # It reads its copy now, while these files are there.
        except ServerError as error:
            self._warn_of_refusal(server, error)
            with suppress(ServerError):
                await server.post("/finish_weight_update")
            return await super()._update(server, setup, version, label)

    async def _apply_patches(self, server: Server, version: WeightVersion) -> str:
        await server.post("/start_weight_update")
        await server.post("/update_weights", update_info={"version": self._base_version + version.number})
        await server.post("/finish_weight_update")
        await server.relabel(version.name + _TAKES_PATCHES)
        return version.name + _TAKES_PATCHES

    def _warn_of_refusal(self, server: Server, error: ServerError) -> None:
        if server.url not in self._warned_of:
            self._warned_of.add(server.url)
            log.warning(
                "The vLLM server at %s takes no patches, so it loads all weights at each sync. If an earlier run has "
                "used it, restart it. Do not give it --enable-lora. The cause: %s",
                server.url,
                error,
            )


@dataclass(frozen=True)
class _Group:
    """The changes of some tensors of one dtype, end to end. Each entry has a tensor's name, shape and count."""

    entries: list[dict]
    indices: Tensor
    values: Tensor


def _write_with_changes(previous: str | None, tensors: dict[str, Tensor], file: Path) -> None:
    """Write a file of weights, and beside it what has changed since the same file of the previous version."""
    write_file(tensors, file)
    groups = []
    if previous is not None and Path(previous, file.name).exists():  # Otherwise no server holds that version.
        old = load_file(Path(previous, file.name))
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors.values()):
            groups.append(_changes({name: tensor for name, tensor in tensors.items() if tensor.dtype == dtype}, old))
    _save_patch(groups, file.with_suffix(_PART_SUFFIX))


def _changes(new: Mapping[str, Tensor], old: Mapping[str, Tensor]) -> _Group:
    entries = []
    indices = []
    values = []
    for name, tensor in new.items():
        bits = _SAME_SIZE_INTEGERS[tensor.itemsize]
        changed = (tensor.flatten().view(bits) != old[name].flatten().view(bits)).nonzero().flatten()
        entries.append({"name": name, "shape": list(tensor.shape), "count": len(changed)})
        values.append(tensor.flatten()[changed])
        indices.append(changed.int() if tensor.numel() <= 2**31 else changed)
    return _Group(entries, torch.cat(indices), torch.cat(values))


def _save_patch(groups: list[_Group], file: Path) -> None:
    tensors = {}
    entries = []
    for number, group in enumerate(groups):
        tensors[f"{number}.indices"] = group.indices
        tensors[f"{number}.values"] = group.values
        entries += [entry | {"group": number} for entry in group.entries]
    try:
        save_file(tensors, file, {"format": "sparse_disk/1", "patches": json.dumps(entries)})
    except SafetensorError as error:  # It reports a full disk in this way too.
        raise cannot_write(error) from error


def _load_patch(file: Path) -> list[_Group]:
    """Return the groups of a patch. Their tensors are mapped from the file, and take no memory of their own."""
    with safe_open(file, framework="pt") as opened:
        entries = json.loads(opened.metadata()["patches"])
        groups = []
        for number in sorted({entry["group"] for entry in entries}):
            members = [entry for entry in entries if entry["group"] == number]
            groups.append(
                _Group(members, opened.get_tensor(f"{number}.indices"), opened.get_tensor(f"{number}.values"))
            )
    return groups

"""The folder in which a run writes weights for its servers, and the writing that goes on there beside training.

The optimizer changes the weights in place, so whatever is written later must have been copied first. The files of a
model are dealt to the ranks. Each rank copies the tensors of its own files to its host, and a thread writes them.
"""

import json
import shutil
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from filelock import AsyncFileLock, FileLock
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor

from lit_rlhf.core.concurrency import PoolThread
from lit_rlhf.core.errors import UsageError
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.distributed.ranks import Heartbeat
from lit_rlhf.generation.weight_sync import Weights
from lit_rlhf.models.tensor_files import write_tensors
from lit_rlhf.models.writing import StoredTensors

WriteFile = Callable[[dict[str, Tensor], Path], None]

MOST_HELD_BYTES = 4 * 2**30  # A rank holds at most this much in copies that have not been written yet.
LEAST_FILE_BYTES = 16 * 2**20
_FILES_HELD = 8
_SECONDS_BETWEEN_CHECKS = 0.25
_RUNNING_LOCK = "running.lock"  # A run holds this lock in its folder for as long as it lives.


def write_file(tensors: dict[str, Tensor], file: Path) -> None:
    write_tensors(tensors.items(), tensors, file)


class WeightFolder:
    """Has a subfolder for each version of the weights. Every rank has one of these, with the same `path`."""

    def __init__(self, parent: Path, heartbeat: Heartbeat) -> None:
        proposed_path = parent.absolute() / f"vllm-weights-{uuid.uuid4().hex[:8]}"
        self.path = heartbeat.ranks.gather(proposed_path)[0]
        self._heartbeat = heartbeat
        self._is_owner = heartbeat.ranks.rank == 0
        self._running_lock = FileLock(self.path / _RUNNING_LOCK, thread_local=False)
        self._version_count = 0
        self._writing_ranks: list[int] = []
        self._thread = PoolThread.take()
        self._unwritten: deque[tuple[Future, int]] = deque()  # Each write that may hold copies, and their bytes.
        self._is_closed = False

    def new_version(self, step: int) -> tuple[int, Path]:
        """Return the number and the empty subfolder of a new version. It is a collective."""
        self._version_count += 1
        path = self.path / f"{self._version_count}-step-{step}"
        with self._heartbeat.join():
            if self._is_owner:
                try:
                    path.mkdir(parents=True)
                    self._running_lock.acquire()
                except OSError as error:
                    raise cannot_write(error) from error
        if not self._writing_ranks:  # The servers must see the folder, but a rank on another machine need not.
            sees_it = self._heartbeat.ranks.gather(path.is_dir())
            self._writing_ranks = [rank for rank, sees in enumerate(sees_it) if sees]
        return self._version_count, path

    def start_writing(
        self, weights: Weights, path: Path, dtype: str, write: WriteFile
    ) -> tuple[list[str], list[Future]]:
        """Copy this rank's part of the weights. Return all ranks' files, and this one's writes. It is a collective."""
        writes = []
        with weights.tensors(dtype=dtype) as tensors:
            # An expert's tensor is a view of its layer's, and would be counted with the size of that.
            layout = {name: like.new_empty(like.shape) for name, like in tensors.layout.items()}
            bytes_in_16_bits = 2 * sum(like.numel() for like in layout.values())
            room = min(MOST_HELD_BYTES, bytes_in_16_bits)
            file_bytes = max(LEAST_FILE_BYTES, room // _FILES_HELD)
            split = split_torch_state_dict_into_shards(layout, max_shard_size=file_bytes)
            if self._is_owner:
                texts = {"config.json": tensors.outline.config.to_json_string()}
                if split.is_sharded:  # With an index, a server notices a missing file.
                    index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
                    texts["model.safetensors.index.json"] = json.dumps(index)
                for name, text in texts.items():
                    writes.append(self._submit(partial((path / name).write_text, text, "utf-8")))
            own_files = self._own_files(split.filename_to_tensors)
            for name, copies in self._copied_files(tensors, own_files, room):
                size = sum(copy.nbytes for copy in copies.values())
                writes.append(self._submit(partial(_write_and_free, write, copies, path / name)))
                self._unwritten.append((writes[-1], size))
        return list(split.filename_to_tensors), writes

    def _own_files(self, files: Mapping[str, list[str]]) -> dict[str, list[str]]:
        writers = self._writing_ranks
        rank = self._heartbeat.ranks.rank
        return {name: files[name] for place, name in enumerate(files) if writers[place % len(writers)] == rank}

    def _copied_files(
        self, tensors: StoredTensors, files: Mapping[str, list[str]], room: int
    ) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Yield the name and the tensors of each file, as soon as they have all been copied."""
        file_of = {name: file for file, names in files.items() for name in names}
        unfinished: dict[str, dict[str, Tensor]] = {}
        unfinished_bytes = 0
        for name, tensor in tensors.only(set(file_of)):
            self._wait_until_at_most(room - unfinished_bytes - tensor.nbytes)
            if self._heartbeat.must_stop:  # All ranks raise `Interrupted` as they leave `weights.tensors`.
                return
            file = file_of[name]
            copies = unfinished.setdefault(file, {})
            copies[name] = tensor.clone(memory_format=torch.contiguous_format)
            unfinished_bytes += tensor.nbytes
            if len(copies) == len(files[file]):
                unfinished_bytes -= sum(copy.nbytes for copy in copies.values())
                yield file, unfinished.pop(file)

    def _wait_until_at_most(self, held_bytes: int) -> None:
        """Wait until the files that are still to be written hold no more than this, or until a signal comes."""
        while self._unwritten and not self._heartbeat.must_stop:
            oldest, _ = self._unwritten[0]
            if oldest.done():
                self._unwritten.popleft()
            elif sum(size for _, size in self._unwritten) <= held_bytes:
                return
            else:
                wait([oldest], timeout=_SECONDS_BETWEEN_CHECKS)

    def _submit(self, write: Callable[[], object]) -> Future:
        def unless_closed() -> None:
            try:
                if not self._is_closed:
                    write()
            except OSError as error:
                raise cannot_write(error) from error

        return self._thread.submit(unless_closed)

    def delete_versions_before(self, number: int) -> None:
        for path in self.path.glob("*-step-*"):
            if int(path.name.partition("-")[0]) < number:
                shutil.rmtree(path, ignore_errors=True)  # Over NFS, a file that a server still maps stays for a while.

    def lock_for(self, url: str) -> AsyncFileLock:
        """Return the lock that a rank holds while it has this server load weights."""
        return AsyncFileLock(self.path / f"{derive_seed(url):x}.lock")

    def holds(self, name: str) -> bool:
        """Return whether a server's label, or the name of an adapter, is that of weights in this folder."""
        return Path(name).parent == self.path

    def close(self) -> None:
        """Delete the folder. This does not wait for a write that is under way, and no other is begun."""
        self._is_closed = True
        self._thread.give_back()
        if self._is_owner:
            self._running_lock.release(force=True)
            doomed = self.path
            with suppress(OSError):  # Under a new name, no rank can add a file to it any more.
                doomed = self.path.rename(self.path.with_suffix(".deleted"))
            shutil.rmtree(doomed, ignore_errors=True)


def is_in_use(name: str) -> bool:
    """Return whether the run that wrote these weights is still going. However a run ends, its lock ends with it."""
    lock_path = Path(name).parent / _RUNNING_LOCK
    try:
        if not Path(name).is_absolute() or not lock_path.exists():
            return False
        with FileLock(lock_path, timeout=0):
            return False
    except OSError:  # The lock is held, or the folder belongs to another user.
        return True


def _write_and_free(write: WriteFile, copies: dict[str, Tensor], file: Path) -> None:
    try:
        write(copies, file)
    finally:
        copies.clear()


def cannot_write(error: Exception) -> UsageError:
    return UsageError(f"`VLLMSampler` cannot write weights to its `folder`: {error}")

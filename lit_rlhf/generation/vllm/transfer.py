"""Sends weights to vLLM servers through a folder that both sides see.

A transfer over NCCL would offer the same methods as `FolderTransfer`.
"""

import shutil
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import AsyncFileLock, FileLock

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.generation.vllm.server import AS_STARTED, LoadedWeights, Server, ServerError, ServerSetup, Unavailable
from lit_rlhf.generation.weight_sync import Weights
from lit_rlhf.models import lora
from lit_rlhf.models.networks import Networks

_RUNNING_LOCK = "running.lock"  # A run holds this lock in its folder for as long as it lives.


@dataclass(frozen=True)
class WeightVersion:
    """One published version of the weights.

    Attributes:
        name: The path of its files. No name is used twice, because vLLM keys an adapter's cached prefixes by its name
            and path.
        adapter_rank: The LoRA rank of an adapter, or 0 for full weights.
    """

    name: str
    adapter_rank: int


class FolderTransfer:
    """Writes weights to a folder, and has servers load them. The last version stays there, in case one restarts."""

    def __init__(self, parent: Path, weights: Weights, *, merge_lora: bool) -> None:
        ranks = weights.heartbeat.ranks
        proposed_folder = parent.absolute() / f"vllm-weights-{uuid.uuid4().hex[:8]}"
        self._folder = ranks.gather(proposed_folder)[0]  # All ranks use the folder that rank 0 proposed.
        self._owns_folder = ranks.rank == 0
        self._merge_lora = merge_lora
        self._version_count = 0
        self._running_lock = FileLock(self._folder / _RUNNING_LOCK, thread_local=False)

    def publish(self, weights: Weights, setup: ServerSetup) -> WeightVersion:
        """Write the adapter, or else the full weights in the server's dtype. Every rank must call this."""
        adapter_rank = 0
        if not self._merge_lora:
            adapter_rank = _servable_adapter_rank(weights.networks)
        if not adapter_rank:
            _require_tied_weights_untrained(weights.networks.policy.model)

        self._version_count += 1
        path = str(self._folder / f"{self._version_count}-step-{weights.version}")
        with weights.heartbeat.join():
            if self._owns_folder:
                self._prepare_folder()
        if adapter_rank:
            weights.save(path, adapter=True, dtype=None)
        else:
            weights.save(path, adapter=False, dtype=setup.dtype)
        return WeightVersion(path, adapter_rank)

    async def load(self, server: Server, setup: ServerSetup, version: WeightVersion) -> LoadedWeights:
        """Have a server load a version, unless it holds that version already."""
        # Every rank may notice the same restart. The lock lets one of them load, and the others find it done.
        async with AsyncFileLock(self._folder / f"{derive_seed(server.url):x}.lock"):
            label = await server.label()
            await self._require_no_other_run(server, version, label)
            try:
                if version.adapter_rank:
                    await self._load_adapter(server, setup, version, label)
                    return LoadedWeights(setup=setup, model=version.name, label=label)
                if label != version.name:
                    await _load_full_weights(server, version.name, label=version.name)
                return LoadedWeights(setup=setup, model=setup.model, label=version.name)
            except ServerError as error:
                await server.label()  # If the server has died, this raises `Unavailable`, since it may come back.
                if not version.adapter_rank:
                    # A failed load leaves the server without weights, and the next request would kill it.
                    with suppress(Unavailable):
                        await _load_full_weights(server, setup.source, label=AS_STARTED)
                raise UsageError(
                    f"The vLLM server at {server.url} could not load {version.name}: {error} It must "
                    "serve the policy's model, and see `folder` at the same path. A load that fails may need a restart."
                ) from error

    async def unload(self, server: Server) -> None:
        """Remove this run's adapters from a server."""
        for name in await server.adapters():
            if self._is_ours(name):
                await server.post("/v1/unload_lora_adapter", lora_name=name)

    def close(self) -> None:
        """Delete the folder."""
        if self._owns_folder:
            self._running_lock.release(force=True)
            shutil.rmtree(self._folder, ignore_errors=True)

    def _prepare_folder(self) -> None:
        """Create and lock the folder, and delete the earlier versions in it."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._running_lock.acquire()
        except OSError as error:
            raise UsageError(f"`VLLMSampler` cannot write weights to its `folder`: {error}") from error
        for path in self._folder.iterdir():
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)  # Over NFS, a file that a server still maps stays for a while.

    async def _require_no_other_run(self, server: Server, version: WeightVersion, label: str) -> None:
        """Refuse a server on which loading this version would disturb another live run."""
        names = [label]
        if not version.adapter_rank:  # Full weights would also replace the base of another run's adapter.
            names += await server.adapters()
        for name in names:
            require(
                self._is_ours(name) or not _is_in_use(name),
                f"Another run is using the vLLM server at {server.url}, with the weights {name}. Give this one "
                "another server, or `sampler=None`.",
            )

    async def _load_adapter(self, server: Server, setup: ServerSetup, version: WeightVersion, label: str) -> None:
        require(
            label == AS_STARTED,
            f"An earlier run has replaced the base that the adapter needs on {server.url}, by {label}. Restart the "
            "server, or set `merge_lora`.",
        )
        require(
            setup.max_lora_rank >= version.adapter_rank,
            f"The vLLM server at {server.url} cannot take an adapter of rank {version.adapter_rank}. Start it with "
            "--enable-lora and a --max-lora-rank of at least that, or set `merge_lora`.",
        )
        if version.name not in await server.adapters():
            await self.unload(server)
            await server.post("/v1/load_lora_adapter", lora_name=version.name, lora_path=version.name)
            # The old adapter's cache blocks can match nothing any more, and only take up room.
            await server.post("/reset_prefix_cache")

    def _is_ours(self, name: str) -> bool:
        return Path(name).parent == self._folder


def _is_in_use(name: str) -> bool:
    """Return whether the run that wrote these weights is still going. However a run ends, its lock ends with it."""
    lock_path = Path(name).parent / _RUNNING_LOCK
    try:
        if not Path(name).is_absolute() or not lock_path.exists():
            return False
        with FileLock(lock_path, timeout=0):
            return False
    except OSError:  # The lock is held, or the folder belongs to another user.
        return True


async def _load_full_weights(server: Server, path: str, *, label: str) -> None:
    """Replace a server's weights. The label is set last, so no token from old weights or their cache can carry it."""
    await server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": path})
    reset = await server.post("/reset_prefix_cache?reset_running_requests=true")
    if not reset["success"]:
        raise Unavailable("it could not reset its prefix cache")
    await server.post("/update_weight_version", new_version=label)


def _servable_adapter_rank(networks: Networks) -> int:
    """Return the adapter's highest rank if the policy is the server's own base plus a plain adapter, and else 0."""
    model = networks.policy.model
    if not lora.has_adapter(model) or networks.quantization or networks.is_resized:
        return 0
    config = model.peft_config[lora.TRAINED]
    if config.lora_bias or config.target_parameters:
        return 0
    if config.init_lora_weights not in (True, False, "gaussian"):  # Other initialisations may change the base.
        return 0
    trained_names = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    if not all(".lora_A." in name or ".lora_B." in name for name in trained_names):
        return 0
    return max([config.r, *config.rank_pattern.values()])


def _require_tied_weights_untrained(model: Any) -> None:
    """Refuse an adapter that trains the embeddings or the head of a model that ties the two."""
    if not lora.has_adapter(model) or not getattr(model.config, "tie_word_embeddings", False):
        return
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        require(
            not any(parameter.requires_grad for parameter in layer.parameters()),
            "`lora` trains the embeddings or the head, so the two diverge, but a vLLM server keeps them tied. Leave "
            "both out of `target_modules` and `modules_to_save`.",
        )

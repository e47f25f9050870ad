"""How a version of the weights gets from the learner to a server: `Transfer`, and the two that most runs use."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from lit_rlhf.core.concurrency import in_thread
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.generation.vllm.folder import WeightFolder, WriteFile, is_in_use, write_file
from lit_rlhf.generation.vllm.server import AS_STARTED, LoadedWeights, Server, ServerError, ServerSetup, Unavailable
from lit_rlhf.generation.weight_sync import Weights
from lit_rlhf.models import lora
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.parts import has_adapter

_MAX_LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # vLLM's --max-lora-rank takes only these.


@dataclass(frozen=True, kw_only=True)
class WeightVersion:
    """One published version of the weights.

    Attributes:
        number: It counts the versions that a run has published.
        name: The path of its files. No name is used twice, because vLLM keys an adapter's cached prefixes by its name
            and path.
        files: The files of whole weights, which all ranks write between them.
        writes: This rank's writes, which may still be under way.
        adapter_rank: The LoRA rank of an adapter, or 0 for whole weights.
        patched_from: The name of the version that a patch turns into this one, if there is a patch.
    """

    number: int
    name: str
    files: Sequence[str] = ()
    writes: Sequence[Future] = ()
    adapter_rank: int = 0
    patched_from: str | None = None


class Transfer(ABC):
    """A way to send weights. Its methods are called in this order, and training waits only for the first."""

    @abstractmethod
    def publish(self, weights: Weights, setup: ServerSetup) -> WeightVersion:
        """Copy all that the servers will need, on every rank's Trainer thread. After this, the weights may change."""

    @abstractmethod
    async def commit(self, version: WeightVersion) -> None:
        """Let this version replace the earlier ones. The first rank calls it, once all ranks' `writes` have ended."""

    @abstractmethod
    async def load(self, server: Server, setup: ServerSetup, version: WeightVersion) -> LoadedWeights:
        """Have a server load a version, unless it holds it already. After a restart, any rank may call this again."""

    @abstractmethod
    async def unload(self, server: Server) -> None:
        """Take from a server what it should not keep after the run."""


class FolderTransfer(Transfer):
    """Writes whole weights in the server's dtype. The last version stays in the folder, in case a server restarts."""

    def __init__(self, folder: WeightFolder) -> None:
        self._folder = folder

    def publish(self, weights: Weights, setup: ServerSetup) -> WeightVersion:
        return self._publish(weights, setup, write_file)

    async def commit(self, version: WeightVersion) -> None:
        await in_thread(partial(self._folder.delete_versions_before, version.number))

    async def load(self, server: Server, setup: ServerSetup, version: WeightVersion) -> LoadedWeights:
        async with _loading(self._folder, server, version) as label:
            try:
                label = await self._update(server, setup, version, label)
            except ServerError:
                # A failed load leaves the server without weights, and the next request would kill it.
                with suppress(Unavailable):
                    await server.reload_weights(setup.source)
                    await server.relabel(AS_STARTED)
                raise
        return LoadedWeights(setup=setup, model=setup.model, label=label)

    async def unload(self, server: Server) -> None:
        """The server keeps whole weights."""

    def _publish(self, weights: Weights, setup: ServerSetup, write: WriteFile) -> WeightVersion:
        _require_tied_weights_untrained(weights.networks.policy.model)
        number, path = self._folder.new_version(weights.version)
        files, writes = self._folder.start_writing(weights, path, setup.dtype, write)
        return WeightVersion(number=number, name=str(path), files=files, writes=writes)

    async def _update(self, server: Server, setup: ServerSetup, version: WeightVersion, label: str) -> str:
        """Bring a server that has this label to the version, and return its new label."""
        if label != version.name:
            await server.reload_weights(version.name)
            await server.relabel(version.name)
        return version.name


class AdapterTransfer(Transfer):
    """Sends a LoRA adapter alone, for the server's own base. It is small, so the first rank writes it at once."""

    def __init__(self, folder: WeightFolder) -> None:
        self._folder = folder

    def publish(self, weights: Weights, setup: ServerSetup) -> WeightVersion:
        number, path = self._folder.new_version(weights.version)
        weights.save(path, adapter=True)
        return WeightVersion(number=number, name=str(path), adapter_rank=servable_adapter_rank(weights.networks))

    async def commit(self, version: WeightVersion) -> None:
        await in_thread(partial(self._folder.delete_versions_before, version.number))

    async def load(self, server: Server, setup: ServerSetup, version: WeightVersion) -> LoadedWeights:
        async with _loading(self._folder, server, version) as label:
            require(
                label == AS_STARTED,
                f"An earlier run has replaced the base that the adapter needs on {server.url}, by {label}. Restart "
                "the server, or set `merge_lora`.",
            )
            _require_room_for_rank(server, setup, version.adapter_rank)
            if version.name not in await server.adapters():
                await self.unload(server)
                await server.post("/v1/load_lora_adapter", lora_name=version.name, lora_path=version.name)
                # The old adapter's cache blocks can match nothing any more, and only take up room.
                await server.post("/reset_prefix_cache")
        return LoadedWeights(setup=setup, model=version.name, label=label)

    async def unload(self, server: Server) -> None:
        for name in await server.adapters():
            if self._folder.holds(name):
                await server.post("/v1/unload_lora_adapter", lora_name=name)


@asynccontextmanager
async def _loading(folder: WeightFolder, server: Server, version: WeightVersion) -> AsyncIterator[str]:
    """Surround a load, and yield the server's present label. Refuse a server that another live run is using."""
    # Every rank may notice the same restart. The lock lets one of them load, and the others find it done.
    async with folder.lock_for(server.url):
        label = await server.label()
        names = [label]
        if not version.adapter_rank:  # Whole weights would also replace the base of another run's adapter.
            names += await server.adapters()
        for name in names:
            require(
                folder.holds(name) or not is_in_use(name),
                f"Another run is using the vLLM server at {server.url}, with the weights {name}. Give this one "
                "another server, or `sampler=None`.",
            )
        try:
            yield label
        except ServerError as error:
            await server.label()  # If the server has died, this raises `Unavailable`, since it may come back.
            raise UsageError(
                f"The vLLM server at {server.url} could not load {version.name}: {error} It must "
                "serve the policy's model, and see `folder` at the same path. A load that fails may need a restart."
            ) from error


def _require_room_for_rank(server: Server, setup: ServerSetup, rank: int) -> None:
    enough = [each for each in _MAX_LORA_RANKS if each >= rank]
    advice = f"vLLM takes none above {_MAX_LORA_RANKS[-1]}, so set `merge_lora`."
    if enough:
        advice = f"Start it with --enable-lora --max-lora-rank {enough[0]}, or set `merge_lora`."
    require(
        setup.max_lora_rank >= rank, f"The vLLM server at {server.url} cannot take an adapter of rank {rank}. {advice}"
    )


def servable_adapter_rank(networks: Networks) -> int:
    """Return the adapter's highest rank if the policy is the server's own base plus a plain adapter, and else 0."""
    model = networks.policy.model
    if not has_adapter(model) or networks.quantization or networks.is_resized:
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
    if not has_adapter(model) or not getattr(model.config, "tie_word_embeddings", False):
        return
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        require(
            not any(parameter.requires_grad for parameter in layer.parameters()),
            "`lora` trains the embeddings or the head, so the two diverge, but a vLLM server keeps them tied. Leave "
            "both out of `target_modules` and `modules_to_save`.",
        )

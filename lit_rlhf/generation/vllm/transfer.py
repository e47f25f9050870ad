"""How weights reach a server: through a folder that both see. One over NCCL would offer the same methods."""

import shutil
import uuid
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import AsyncFileLock, FileLock

from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.core.seeds import derive_seed
from lit_rlhf.generation.sending import Weights
from lit_rlhf.generation.vllm.server import AS_STARTED, Failed, Ready, Server, Setup, Unavailable
from lit_rlhf.models import lora
from lit_rlhf.models.networks import Networks

_RUNNING = "running.lock"


@dataclass(frozen=True)
class Version:
    """No name is used twice, because vLLM keeps an adapter's cached prefixes by its name and path."""

    name: str  # the path of its files
    adapter_rank: int  # 0 for whole weights


class FolderTransfer:
    """Holds one version at a time, for any server that restarts."""

    def __init__(self, parent: Path, weights: Weights, *, merge_lora: bool) -> None:
        ranks = weights.heartbeat.ranks
        self._folder = ranks.gather(parent.absolute() / f"vllm-weights-{uuid.uuid4().hex[:8]}")[0]
        self._owns, self._count, self._merge_lora = ranks.rank == 0, 0, merge_lora
        self._running = FileLock(self._folder / _RUNNING, thread_local=False)

    def publish(self, weights: Weights, setup: Setup) -> Version:
        """A collective. Whole weights are written in the server's dtype."""
        rank = 0 if self._merge_lora else _servable_rank(weights.networks)
        if not rank:
            _require_same_ties(weights.networks.policy.model)
        self._count += 1
        version = Version(str(self._folder / f"{self._count}-step-{weights.version}"), rank)
        with weights.heartbeat.join():
            if self._owns:
                self._clear()
        weights.save(version.name, adapter=bool(rank), dtype=None if rank else setup.dtype)
        return version

    def _clear(self) -> None:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._running.acquire()
        except OSError as error:
            raise UsageError(f"`VLLMSampler` cannot write weights to its `folder`: {error}") from error
        for old in filter(Path.is_dir, self._folder.iterdir()):
            shutil.rmtree(old, ignore_errors=True)  # over NFS, a file that a server still maps stays for a while

    async def load(self, server: Server, setup: Setup, version: Version) -> Ready:
        """Every rank may notice the same restart. The lock lets one load, and the others find it done."""
        async with AsyncFileLock(self._folder / f"{derive_seed(server.url):x}.lock"):
            label = await server.label()
            for name in [label] if version.adapter_rank else [label, *await server.adapters()]:
                require(
                    self._is_ours(name) or not _is_in_use(name),
                    f"Another run is using the vLLM server at {server.url}, with the weights {name}. Give this one "
                    "another server, or `sampler=None`.",
                )
            try:
                if version.adapter_rank:
                    await self._load_adapter(server, setup, version, label)
                    return Ready(setup=setup, model=version.name, label=label)
                if label != version.name:
                    await _load_whole(server, version.name, version.name)
                return Ready(setup=setup, model=setup.model, label=version.name)
            except Failed as error:
                await server.label()  # if it has died, it may come back
                if not version.adapter_rank:  # a load that fails leaves it without weights, and a request would kill it
                    with suppress(Unavailable):
                        await _load_whole(server, setup.source, AS_STARTED)
                raise UsageError(
                    f"The vLLM server at {server.url} could not load {version.name}: {error} It must "
                    "serve the policy's model, and see `folder` at the same path. A load that fails may need a restart."
                ) from error

    async def _load_adapter(self, server: Server, setup: Setup, version: Version, label: str) -> None:
        require(
            label == AS_STARTED,
            f"An earlier run has replaced the base that the adapter needs on {server.url}, by {label}. Restart the "
            "server, or set `merge_lora`.",
        )
        require(
            setup.max_lora_rank >= version.adapter_rank,
            f"The vLLM server at {server.url} cannot take an adapter of rank {version.adapter_rank}. Start it with "
            f"--enable-lora and a --max-lora-rank of at least that, or set `merge_lora`.",
        )
        if version.name not in await server.adapters():
            await self.unload(server)
            await server.post("/v1/load_lora_adapter", lora_name=version.name, lora_path=version.name)
            await server.post("/reset_prefix_cache")  # the old adapter's blocks can match nothing, and only take room

    async def unload(self, server: Server) -> None:
        """This run's adapters."""
        for name in await server.adapters():
            if self._is_ours(name):
                await server.post("/v1/unload_lora_adapter", lora_name=name)

    def _is_ours(self, name: str) -> bool:
        return Path(name).parent == self._folder

    def close(self) -> None:
        if self._owns:
            self._running.release(force=True)
            shutil.rmtree(self._folder, ignore_errors=True)


def _is_in_use(name: str) -> bool:
    """Whether the run that wrote these weights is still going. However that ends, its lock ends with it."""
    path = Path(name).parent / _RUNNING
    try:
        with FileLock(path, timeout=0) if Path(name).is_absolute() and path.exists() else nullcontext():
            return False
    except OSError:  # a timeout, or the folder of another user
        return True


async def _load_whole(server: Server, path: str, label: str) -> None:
    """The label comes last, so no token can carry it and yet come from old weights or their cache."""
    await server.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": path})
    if not (await server.post("/reset_prefix_cache?reset_running_requests=true"))["success"]:
        raise Unavailable("it could not reset its prefix cache")
    await server.post("/update_weight_version", new_version=label)


def _servable_rank(networks: Networks) -> int:
    """0 unless the server's own base plus a plain adapter is the policy."""
    model = networks.policy.model
    if not lora.has_adapter(model) or networks.quantization or networks.is_resized:
        return 0
    config = model.peft_config[lora.TRAINED]
    trained = (name for name, parameter in model.named_parameters() if parameter.requires_grad)
    is_plain = all(".lora_A." in name or ".lora_B." in name for name in trained) and not config.lora_bias
    is_plain = is_plain and not config.target_parameters and config.init_lora_weights in (True, False, "gaussian")
    return max([config.r, *config.rank_pattern.values()]) if is_plain else 0


def _require_same_ties(model: Any) -> None:
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    is_adapted = lora.has_adapter(model) and any(p.requires_grad for end in ends for p in end.parameters())
    require(
        not (is_adapted and getattr(model.config, "tie_word_embeddings", False)),
        "`lora` trains the embeddings or the head, which parts them, but a vLLM server keeps them tied. Leave both out "
        "of `target_modules` and `modules_to_save`.",
    )

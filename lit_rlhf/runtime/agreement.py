"""Checks that all ranks see the same files. Each rank reads them by itself, and a host may have a disk of its own.

Every function here is a collective.
"""

import secrets
from pathlib import Path

from lightning.pytorch import Trainer

from lit_rlhf._patches.lightning import requested_checkpoint
from lit_rlhf.checkpoints import files, storage
from lit_rlhf.core.errors import require
from lit_rlhf.data.steps import SteppedData
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.runtime.guarded_io import GuardedIO
from lit_rlhf.runtime.run_folder import RunFolder

_DATA_SETTINGS = ("prompts", "val_prompts", "examples", "val_examples")


def require_same_data(trainer: Trainer, data: SteppedData) -> None:
    """Refuse data that differs between ranks. They exchange only row numbers, so they would mix up their rows."""
    if trainer.world_size == 1:
        return
    settings = data.settings()
    by_rank = Ranks.of(trainer).gather({name: settings[name] for name in _DATA_SETTINGS if name in settings})
    for rank, descriptions in enumerate(by_rank):
        for name, description in descriptions.items():
            require(
                description == by_rank[0][name],
                f"`{name}` differ between the ranks: rank 0 has {by_rank[0][name]}, and rank {rank} has {description}. "
                "Give every rank all of the data, in the same order. The run divides it among them.",
            )


def require_same_checkpoint(trainer: Trainer) -> None:
    """Refuse to start if `ckpt_path` does not stand for the same step of the same run on every host."""
    if trainer.num_nodes == 1:
        return
    ranks = Ranks.of(trainer)
    path = requested_checkpoint()
    metadata = None
    with ranks.sharing_errors():
        if path:
            metadata = files.read_metadata(storage.as_path(path))
    description = "no checkpoint"
    if metadata:
        description = f"step {metadata.step} of run {metadata.run}"
    descriptions = ranks.gather(description)
    for rank, description in enumerate(descriptions):
        require(
            description == descriptions[0],
            f"For `ckpt_path`, rank 0 finds {descriptions[0]}, and rank {rank} finds {description}. Keep the run's "
            "checkpoints on a disk that all nodes share.",
        )


def require_shared_folders(trainer: Trainer) -> None:
    """Refuse to train if each host would write its shards to a disk of its own, where no checkpoint is complete."""
    run_folder = RunFolder.of(trainer)
    if trainer.num_nodes == 1 or not run_folder.saves or GuardedIO.of(trainer).writes_one_file:
        return
    ranks = Ranks.of(trainer)
    own_probes = [folder / f".probe-{secrets.token_hex(4)}" for folder in _checkpoint_folders(trainer)]
    for probe in ranks.gather(own_probes)[0]:
        with ranks.sharing_errors(), storage.writing(probe.parent):
            if trainer.is_global_zero:
                probe.parent.mkdir(parents=True, exist_ok=True)
                probe.touch()
        is_seen = ranks.gather(_is_on_this_disk(probe))
        if trainer.is_global_zero:
            probe.unlink()
        for rank, has_seen in enumerate(is_seen):
            require(
                has_seen,
                f"Rank {rank} does not see the files that rank 0 writes in {probe.parent}. DeepSpeed and FSDP2 save a "
                "shard from every rank, so set `default_root_dir`, and any `dirpath`, to a disk that all nodes share "
                "and have mounted at the same path.",
            )


def _checkpoint_folders(trainer: Trainer) -> list[Path]:
    """Return each folder by its real path, which a resume sends to all ranks, and as it was named, which a save sends.

    A relative path or a link may lead to another place on each host.
    """
    named = [place.folder for place in RunFolder.of(trainer).store.places]
    real = [folder.resolve() for folder in named]
    default = storage.as_path(trainer.default_root_dir) / "checkpoints"  # The store knows only its real path.
    if default.resolve() in real:
        named.append(default)
    return list(dict.fromkeys(real + named))


def _is_on_this_disk(probe: Path) -> bool:
    """Return whether a file exists, by trying to create it. NFS may answer a plain look-up from an outdated cache."""
    try:
        probe.parent.mkdir(parents=True, exist_ok=True)
        probe.touch(exist_ok=False)
    except FileExistsError:
        return True
    except OSError:
        return False
    probe.unlink()
    return False

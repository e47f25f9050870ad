"""The callback that writes the round log. `checkpoints/log_file.py` has the format."""

import hashlib
import itertools
import math
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar

from lit_rlhf import functional as F
from lit_rlhf.callbacks.sample_logger import log_folder, real_logger
from lit_rlhf.checkpoints.log_file import (
    FOLDER,
    STATE_KEY,
    Conditions,
    FitRecord,
    LogWriter,
    RoundRecord,
    pack_state,
)
from lit_rlhf.checkpoints.settings import plain, storable
from lit_rlhf.checkpoints.storage import as_path, is_inside
from lit_rlhf.core.redaction import without_secrets
from lit_rlhf.data.steps import planned_steps
from lit_rlhf.datamodules.experience import ExperienceDataModule, experience_data
from lit_rlhf.experience import Experience
from lit_rlhf.modules.sampling import SamplingModule, sampling_module
from lit_rlhf.rollout.queue import QueuedRound
from lit_rlhf.rollout.round import Group, Round
from lit_rlhf.runtime.averaging import describe_averaging
from lit_rlhf.runtime.guarded_io import describe_strategy
from lit_rlhf.runtime.resume import describe_trainer
from lit_rlhf.runtime.run_folder import RunFolder

# `rewind` compares these with what it computes itself.
METRICS_OF_THE_UPDATE = ("loss/total", "optimizer/grad_norm", "optimizer/lr", "policy/entropy", "kl/reference")
LENGTH_CORRELATION = "length_correlation"
COEFFICIENTS = ("kl_coef", "entropy_coef")
MAX_REWARD_STATE_BYTES = 2**17  # A state that grows with the run would make the log grow with its square.

_SHOWN_METRICS = re.compile(r"(val/)?(reward/[^/]+|completion/(length|truncated|tied)|loss/divergence|ended/fault)")


class RoundLog(Callback):
    """Logs each round's samples and scores, for `lit-rlhf inspect`, `rescore` and `rewind`. The modules install one.

    It needs a logger, or else checkpoints and a `default_root_dir`, and otherwise does nothing.

    Args:
        enabled: Whether to write the log.

    Attributes:
        run_folder: On rank 0, the name under which those commands find the run. It is empty if no log is written.
    """

    def __init__(self, *, enabled: bool = True) -> None:
        self.enabled = enabled
        self.run_folder = ""
        self._fit_id = ""  # The latest `fit` of these weights, if it has a log.
        self._is_logging = False
        self._writer: LogWriter | None = None  # Only rank 0 has one.
        self._logs_reward_states = True
        self._has_validated = False
        self._own_metrics: dict[str, float] = {}

    @property
    def state_key(self) -> str:
        return STATE_KEY

    def state_dict(self) -> dict[str, Any]:
        if not self._fit_id:
            return {}
        return {"fit": self._fit_id}

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._fit_id = checkpoint.get("callbacks", {}).get(STATE_KEY, {}).get("fit", "")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = sampling_module(pl_module)
        data = experience_data(trainer)
        parent = self._fit_id if data.rounds else ""
        folder = None
        if self.enabled and trainer.is_global_zero:
            folder = _folder_of_the_run(trainer)
        self._is_logging = module.heartbeat.ranks.gather(folder is not None)[0]
        self._fit_id = ""
        self._writer = None
        self.run_folder = ""
        self._logs_reward_states = True
        if not self._is_logging:
            return
        reward_state = module.collector.reward_state() if module.scorer.has_state else {}
        conditions = self._conditions(module, data, range(data.cursor, data.cursor), reward_state)
        if folder is not None:
            # On a GPU no replay is exact, so the experts would not be worth their size.
            is_on_cpu = trainer.strategy.root_device.type == "cpu"
            fit = _describe_fit(trainer, module, data, parent, conditions, folder)
            self._writer = LogWriter(folder / FOLDER, fit, keeps_experts=is_on_cpu)
            has_root = RunFolder.of(trainer).has_root
            self.run_folder = without_secrets(str(trainer.default_root_dir if has_root else folder))
        self._fit_id = module.fit_id

    def add_round(self, trainer: Trainer, collected: Round, experience: Experience) -> None:
        """Log the round that is due, before any update on it. `RolloutCallback` calls this on every rank."""
        if not self._is_logging:
            return
        module = sampling_module(trainer.lightning_module)
        data = experience_data(trainer)
        due = module.collector.due_round
        episodes = sum(map(len, collected.groups))
        record = self._record(module, data, collected, due, data.cursor, _advantages(experience, episodes))
        if self._writer:
            self._writer.add_round(data.rounds + 1, trainer.global_step, collected, record)
            self._own_metrics = {LENGTH_CORRELATION: length_correlation(collected.sampled)}

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._has_validated = trainer.state.fn == "fit" and not trainer.sanity_checking

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = trainer.callback_metrics  # Reading it may be a collective.
        metrics = {}
        for name, value in logged.items():
            is_outdated = name.startswith("val/") and not self._has_validated
            if (name in METRICS_OF_THE_UPDATE or _SHOWN_METRICS.fullmatch(name)) and not is_outdated:
                metrics[name] = float(value)
        if self._writer:
            self._writer.add_metrics(experience_data(trainer).rounds, trainer.global_step, metrics | self._own_metrics)
        self._has_validated = False
        self._own_metrics = {}

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Log the rounds that were sampled in advance, since the checkpoints of the last few rounds hold them."""
        if not self._is_logging:
            return
        module = sampling_module(pl_module)
        data = experience_data(trainer)
        module.collector.finish_rounds()
        cursor = data.cursor
        for queued in module.collector.scored_rounds():
            assert queued.result is not None
            record = self._record(module, data, queued.result, queued, cursor, advantages=[])
            if self._writer:
                self._writer.add_round(queued.number + 1, trainer.global_step, queued.result, record, is_queued=True)
            cursor = queued.cursor

    def _record(
        self,
        module: SamplingModule,
        data: ExperienceDataModule,
        round_: Round,
        queued: QueuedRound | None,
        cursor: int,
        advantages: list[list[float | None]],
    ) -> RoundRecord:
        """Describe a round whose prompts begin at `cursor`. One that an override of `collect` made was never queued."""
        positions = range(cursor, cursor)
        reward_state: dict[str, Any] = {}
        if queued is not None:
            positions = range(cursor, queued.cursor)
            reward_state = queued.reward_state or {}
        # A round from the checkpoint of an earlier release has no choices yet. It skipped no prompt.
        data.selector.choose(data, positions.stop - data.selector.cursor, seed=module.seed, adaptive=False)
        conditions = self._conditions(module, data, positions, reward_state)
        return RoundRecord(
            conditions=conditions,
            rows=[data.location_of(key) for key in chosen_keys(conditions)],
            solved=[module.is_solved(sample.score) for group in round_.sampled for sample in group],
            advantages=advantages,
        )

    def _conditions(
        self, module: SamplingModule, data: ExperienceDataModule, positions: range, reward_state: dict[str, Any]
    ) -> Conditions:
        """Return the conditions of the round that takes the prompts at these positions. It is a collective."""
        choices = data.selector.describe_choices(positions.start, positions.stop)
        stream_position = positions.stop + dict(choices["skipped_by_lane"]).get(0, 0)
        return Conditions(
            cursor=positions.stop,
            choices=choices,
            stream=pack_state(data.stream_state(stream_position)),
            reward_states=self._packed_reward_states(module, reward_state),
            token_budget=asdict(module.token_budget),
            coefficients={name: float(getattr(module, name)) for name in COEFFICIENTS},
            agent_reports=module.collector.agent_reports if module.agent is not None else None,
        )

    def _packed_reward_states(self, module: SamplingModule, own_state: dict[str, Any]) -> str | None:
        if not module.scorer.has_state:
            return ""
        if self._logs_reward_states:
            packed = pack_state(module.heartbeat.ranks.gather(own_state))
            self._logs_reward_states = len(packed) <= MAX_REWARD_STATE_BYTES
            if self._logs_reward_states:
                return packed
        return None


def round_logs(trainer: Trainer) -> list[RoundLog]:
    return [callback for callback in trainer.callbacks if isinstance(callback, RoundLog)]  # type: ignore[attr-defined]


def _folder_of_the_run(trainer: Trainer) -> Path | None:
    """Return the logger's folder, or else the `default_root_dir`, or None if the Trainer stores nothing in either.

    The log is never outside a `default_root_dir` that the user gave, which is the name by which the commands find it.
    """
    run_folder = RunFolder.of(trainer)
    root = as_path(trainer.default_root_dir)
    logger = real_logger(trainer)
    if logger is not None:
        folder = as_path(log_folder(trainer, logger))
        if run_folder.has_root and not is_inside(folder, root):
            return root
        return folder
    if run_folder.saves and (run_folder.has_root or is_inside(as_path(run_folder.last_path()), root)):
        return root
    return None


def chosen_keys(conditions: Conditions) -> list[int]:
    """Return the key of each prompt that was chosen for a round."""
    return [choice["prompts"][0][0] for choice in conditions["choices"]["chosen"]]


# The first record


def _describe_fit(
    trainer: Trainer,
    module: SamplingModule,
    data: ExperienceDataModule,
    parent: str,
    conditions: Conditions,
    folder: Path,
) -> FitRecord:
    metadata = module.run_metadata
    rounds_over, _ = data.position(trainer.global_step)
    return FitRecord(
        id=module.fit_id,
        run={name: getattr(metadata, name) for name in ("lineage", "branch", "algorithm", "sources")},
        started=RunFolder.of(trainer).started,
        start=(trainer.global_step, data.rounds),
        parent=parent,
        checkpoint=without_secrets(str(trainer.ckpt_path or "")),
        working_folder=str(Path.cwd()),
        is_in_a_version=folder != as_path(trainer.default_root_dir),
        round_began=data.first_step if rounds_over < data.rounds else None,
        module=_describe_module(module),
        data=_describe_data(module, data),
        trainer=_describe_trainer(trainer),
        conditions=conditions,
    )


def _describe_module(module: SamplingModule) -> dict[str, Any]:
    """Return what builds the module again, and what its stand-ins need to know of its rewards, tools and sampler."""
    set_up = module.describe_set_up()
    return {
        "class": plain(type(module)),
        "settings": storable(module.hparams),
        "config_has_defaults": module.config_has_defaults,
        "defaults": set_up["defaults"],
        "fingerprints": digests_of(module.networks.fingerprints),
        "seed": module.seed,
        "date": module.date,
        "prompt_format": plain(module.prompt_format),
        "rewards": module.scorer.describe(),
        "is_rule_based": module.scorer.is_rule_based,
        "tools": set_up["tools"],
        "has_builtin_sampler": module.collector.backends.builtin is not None,
    }


def digests_of(fingerprints: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Return a short text for each network's fingerprint."""
    return {name: hashlib.sha256(values.numpy().tobytes()).hexdigest()[:16] for name, values in fingerprints.items()}


def _describe_data(module: SamplingModule, data: ExperienceDataModule) -> dict[str, Any]:
    assert module.memory_plan is not None
    return {
        "class": type(data).__qualname__,
        "state": data.describe_data(),
        "workload": asdict(module.memory_plan.job.workload),
        "has_history": len(data.selector.history) > 0,
        "criteria": data.selector.criteria,
        "first_counted": data.selector.first_counted,
    }


def _describe_trainer(trainer: Trainer) -> dict[str, Any]:
    """Return all of the Trainer's settings that change the weights, if only by their rounding."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    strategy = describe_strategy(trainer)
    return {
        "arguments": describe_trainer(trainer)
        | {
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
            "max_epochs": trainer.max_epochs,
            "max_steps": trainer.max_steps,
        },
        "planned_steps": planned_steps(trainer) or 0,
        "strategy": strategy,
        "deepspeed": storable(trainer.strategy.config) if strategy["zero_stage"] else None,  # type: ignore[attr-defined]
        "device": trainer.strategy.root_device.type,
        "threads": torch.get_num_threads(),
        "matmul_precision": torch.get_float32_matmul_precision(),
        "averaging": describe_averaging(callbacks),
        "callbacks_with_state": [type(callback).__name__ for callback in callbacks if _has_own_state(callback)],
    }


def _has_own_state(callback: Callback) -> bool:
    """Return whether a callback that is not one of ours keeps a state in checkpoints, other than its files' names."""
    defining_module = type(callback).state_dict.__module__
    is_stateless = type(callback).state_dict is Callback.state_dict
    return not (
        is_stateless or defining_module.startswith("lit_rlhf.") or isinstance(callback, Checkpoint | ProgressBar)
    )


# What `inspect` shows


def _advantages(experience: Experience, episodes: int) -> list[list[float | None]]:
    """Return for each episode the mean advantage of each of its roles that is in the loss.

    An algorithm without advantages has None in their place.
    """
    advantages: list[list[float | None]] = [[] for _ in range(episodes)]
    if experience.episodes is None:
        return advantages
    lengths = experience.lengths
    counts = F.sequence_sum(experience.mask.long(), lengths)
    values = vars(experience).get("advantages")
    means = torch.full((len(experience),), torch.nan)
    if isinstance(values, torch.Tensor) and values.shape == experience.mask.shape:
        means = F.sequence_sum(values.where(experience.mask, 0), lengths) / counts
    elif isinstance(values, torch.Tensor) and values.shape == lengths.shape:  # A subclass may keep one per completion.
        means = values
    for episode, count, mean in zip(experience.episodes.tolist(), counts.tolist(), means.tolist(), strict=True):
        if count and episode < episodes:
            advantages[episode].append(None if math.isnan(mean) else float(f"{mean:.3g}"))
    return advantages


def length_correlation(groups: list[Group]) -> float:
    """Return the correlation of the score with the length, within groups. It is NaN if either never varies.

    Only differences within a group make a gradient. Groups of one completion are taken as one large group.
    """
    if all(len(group) == 1 for group in groups):
        groups = [list(itertools.chain.from_iterable(groups))]
    rows = []
    for place, group in enumerate(groups):
        for sample in group:
            if sample.score.total is not None and math.isfinite(sample.score.total):
                rows.append((place, sample.score.total, sample.trajectory.num_chosen))
    if not rows:
        return math.nan
    places, scores, lengths = np.array(rows).T
    places = places.astype(int)
    sizes = np.bincount(places)[places]
    scores = scores - np.bincount(places, scores)[places] / sizes
    lengths = lengths - np.bincount(places, lengths)[places] / sizes
    if np.allclose(scores, 0, atol=1e-9) or not lengths.any():
        return math.nan
    return float(scores @ lengths / math.sqrt((scores @ scores) * (lengths @ lengths)))

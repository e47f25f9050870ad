"""Repeats the updates of one `fit` on its logged samples and scores, and saves the checkpoint that it had by then.

The module, the Trainer and the strategy are the real ones. `_LoggedData` stands in for the data module, and
`_LoggedRollouts` hands it the log's rounds in place of the collector's.
"""

import math
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, get_args
from unittest.mock import patch

import numpy as np
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, Strategy
from tqdm.auto import tqdm

from lit_rlhf._patches.console import quiet_console, without_trainer_messages
from lit_rlhf._patches.lightning import dump_checkpoint
from lit_rlhf.callbacks.health import HealthCheck, Symptom
from lit_rlhf.callbacks.rollout import RolloutCallback
from lit_rlhf.callbacks.round_log import METRICS_OF_THE_UPDATE, digests_of
from lit_rlhf.callbacks.runtime import Runtime
from lit_rlhf.checkpoints.format import lit_rlhf_part
from lit_rlhf.checkpoints.log_file import STATE_KEY, Conditions, FitRecord, LogReader, Position, unpack_state
from lit_rlhf.core.errors import UsageError, require
from lit_rlhf.data.selection import PromptHistory, PromptSelector
from lit_rlhf.data.steps import AgentLimits, TokenBudget, Workload
from lit_rlhf.datamodules.experience import ExperienceDataModule
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.history.stand_ins import Supplies, build_module
from lit_rlhf.metrics import Groups, Values
from lit_rlhf.modules.sampling import SamplingModule, sampling_module
from lit_rlhf.rollout.round import Round
from lit_rlhf.rollout.stored import dump_round
from lit_rlhf.runtime.run_folder import RunFolder
from lit_rlhf.strategies import DeepSpeedStrategy

# Rounding alone leaves the first metric that differs within this much of the logged one. Later ones may drift further.
_ROUNDING_IN_FP32_ON_A_CPU = 1e-3
_ROUNDING_ELSEWHERE = 0.25
# Lightning and DeepSpeed have written these into the logged config, and refuse them in a new one.
_DERIVED_DEEPSPEED_KEYS = ("gradient_accumulation_steps", "train_batch_size")


class Comparison(NamedTuple):
    """One metric of one round, as it was logged and as the replay computed it."""

    round: int
    name: str
    logged: float
    repeated: float

    @property
    def difference(self) -> float:
        if self.logged == self.repeated:  # Both may be infinite.
            return 0.0
        return abs(self.repeated - self.logged)


@dataclass(frozen=True, kw_only=True)
class Replay:
    """What is to be repeated of one `fit`.

    Attributes:
        checkpoint: The checkpoint to start from, or None for the run's start.
        is_from_start: Whether that is where the `fit` began. Otherwise the `fit` itself saved it.
        stop: Where to save `output` and end.
        queue: The rounds that had been sampled in advance by then, each with the log that holds it.
        branch: What `output` gets as the `branch` of its run metadata.
        has_drifted: Whether an earlier replay's metrics have already differed from the log's.
    """

    log: LogReader
    checkpoint: Path | None
    is_from_start: bool
    stop: Position
    output: Path
    queue: Sequence[tuple[LogReader, int]] = ()
    branch: str = ""
    has_drifted: bool = False
    supplies: Supplies

    def run(self) -> list[Comparison]:
        """Do the replay, in as many processes as the `fit` had, and return how its metrics compare with the log's."""
        strategy = self.log.fit.trainer["strategy"]
        if strategy["world_size"] == 1 and not strategy["zero_stage"] and not strategy["fsdp"]:
            return _fit(self)
        devices = count_devices(self.log.fit)
        try:
            pickled = pickle.dumps(self)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise UsageError(
                f"The run had several ranks, so all that `rewind` is given goes to other processes. Define it at the "
                f"top level of a file: {error}."
            ) from error
        with tempfile.TemporaryDirectory() as folder:
            outcome = Path(folder, "outcome")
            arguments = (pickled, devices, find_free_network_port(), outcome)
            try:
                torch.multiprocessing.start_processes(_fit_as_rank, arguments, devices, start_method="spawn")
            except torch.multiprocessing.ProcessRaisedException:
                if outcome.with_suffix(".error").exists():
                    raise UsageError(outcome.with_suffix(".error").read_text("utf-8")) from None
                raise
            return pickle.loads(outcome.read_bytes())


def count_devices(fit: FitRecord) -> int:
    """Return the number of processes for a replay. With too few GPUs, it takes those that there are."""
    strategy = fit.trainer["strategy"]
    if _accelerator(fit) == "cpu" and fit.trainer["device"] == "cpu":
        return strategy["world_size"]
    devices = min(strategy["world_size"], max(1, torch.cuda.device_count()))
    require(
        devices == strategy["world_size"] or not strategy["zero_stage"],
        f"The run had {strategy['world_size']} GPUs under DeepSpeed, whose checkpoints load only on as many. `rewind` "
        f"works on one machine, and this one has {torch.cuda.device_count()}.",
    )
    return devices


def _accelerator(fit: FitRecord) -> str:
    if fit.trainer["device"] != "cpu" and torch.cuda.is_available():
        return "cuda"
    return "cpu"


def _fit_as_rank(rank: int, pickled: bytes, devices: int, port: int, outcome: Path) -> None:
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NODE_RANK="0", WORLD_SIZE=str(devices))
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank))
    try:
        with quiet_console():
            comparisons = _fit(pickle.loads(pickled))
    except UsageError as error:
        outcome.with_suffix(".error").write_text(str(error), "utf-8")
        raise
    if rank == 0:
        outcome.write_bytes(pickle.dumps(comparisons))


def _fit(replay: Replay) -> list[Comparison]:
    fit = replay.log.fit
    with ExitStack() as contexts:
        contexts.enter_context(without_trainer_messages())  # They would describe the stand-ins.
        contexts.callback(torch.set_num_threads, torch.get_num_threads())
        contexts.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision(fit.trainer["matmul_precision"])
        if fit.trainer["device"] == "cpu":  # The order of a sum depends on the number of threads.
            torch.set_num_threads(fit.trainer["threads"])

        module = build_module(fit, replay.supplies)
        contexts.enter_context(patch.object(module, "default_callbacks", lambda: [Runtime]))
        data = _LoggedData(replay)
        finisher = _Finisher(replay, data)
        health_check = HealthCheck(ignore=list(get_args(Symptom)))  # It runs for the sake of its state.
        trainer = Trainer(
            accelerator=_accelerator(fit),
            devices=count_devices(fit),
            strategy=_strategy(fit),
            plugins=[LightningEnvironment()],
            callbacks=[*replay.supplies.callbacks, _LoggedRollouts(data), health_check, finisher],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            **fit.trainer["arguments"],
        )
        checkpoint = replay.checkpoint and str(replay.checkpoint)
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint, weights_only=replay.supplies.weights_only)
    require(data.is_finished, f"The replay ended at optimizer step {trainer.global_step}, before {replay.stop.step}.")
    return finisher.comparisons


def _strategy(fit: FitRecord) -> Strategy | str:
    strategy = fit.trainer["strategy"]
    if strategy["zero_stage"]:
        config = {key: value for key, value in fit.trainer["deepspeed"].items() if key not in _DERIVED_DEEPSPEED_KEYS}
        return DeepSpeedStrategy(config=config)
    if strategy["fsdp"]:
        return ModelParallelStrategy()
    if strategy["world_size"] > 1:
        return DDPStrategy()
    return "auto"


class _LoggedData(ExperienceDataModule):
    """A data module that reads no data. What a checkpoint says of the prompts comes from the log.

    Attributes:
        conditions: Those of the latest round, or of the `fit`'s start.
        is_finished: Whether the checkpoint has been saved, so that no further round is needed.
    """

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._fit = replay.log.fit
        settings = self.settings()
        super().__init__(
            prompts_per_round=settings["prompts_per_round"],
            updates_per_round=settings["updates_per_round"],
            epochs_per_round=settings["epochs_per_round"],
        )
        self.conditions = self._fit.conditions
        self.is_finished = False
        self._solved: Sequence[bool | None] = ()
        self._sampled: Groups = ()

    # What the log says in place of the data

    def settings(self) -> dict[str, Any]:
        return self._fit.data["state"]["settings"]

    def describe_data(self) -> dict[str, Any]:
        return self._fit.data["state"]

    def format_settings(self) -> dict[str, Any]:
        return self._fit.module["prompt_format"]

    def workload(self, module: SamplingModule) -> Workload:
        workload = self._fit.data["workload"]
        return Workload(**workload | {"agent": workload["agent"] and AgentLimits(**workload["agent"])})

    @property
    def stream(self) -> None:
        return None

    def stream_state(self, position: int) -> dict[str, Any] | None:
        return unpack_state(self.conditions["stream"], self._replay.supplies.weights_only)

    def selection_metrics(self, groups: Groups) -> dict[str, Values]:
        return {}

    # Starting

    def attach(self, module: SamplingModule) -> None:
        self.selector = PromptSelector(list(self._fit.reward_weights))
        self._begin_as_the_fit_did()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.selector = PromptSelector(list(self._fit.reward_weights), state_dict["cursor"])
        if state_dict["selection"]:
            self.selector.load_state_dict(state_dict["selection"])
        self._module.collector.restart(rounds=state_dict["rounds"], cursor=state_dict["cursor"])
        self._load_round(state_dict)
        if self._replay.is_from_start:
            self._begin_as_the_fit_did()
        elif self.rounds in self._replay.log.first_steps:
            self.conditions = self._replay.log.round(self.rounds, with_tokens=False).record.conditions

    def _begin_as_the_fit_did(self) -> None:
        """Repeat what the `fit` made of its checkpoint. It may have had other prompts or rewards than that."""
        fit = self._fit
        selector = self.selector
        selector.count_under(fit.data["criteria"])
        selector.first_counted = fit.data["first_counted"]
        selector.cursor = fit.conditions["cursor"]
        if not fit.data["has_history"]:
            selector.history = PromptHistory(list(fit.reward_weights))
        if fit.round_began is None:
            self.experience = None
        self._module.collector.restart(rounds=Position(*fit.start).rounds, cursor=selector.cursor)
        self._follow(self._module.collector)

    # Training

    def _rest_of_round(self) -> Iterator[Batch]:
        if not self.is_finished:
            self._apply_conditions()
            yield from super()._rest_of_round()

    def next_round(self) -> Round:
        """Return the round that is due, and put the module into the conditions that it had then."""
        logged = self._replay.log.round(self.rounds + 1)
        round_ = logged.samples.round()
        self.conditions = logged.record.conditions
        self._solved = logged.record.solved
        self._sampled = round_.sampled
        processor = self._module.networks.processor
        for sample in chain.from_iterable(round_.groups):
            for placed in sample.images:
                assert processor is not None
                processor.admit(placed.image)
        self._module.verify_fast_paths()  # They are checked again after the first image.
        self._apply_conditions()
        return round_

    def _apply_conditions(self) -> None:
        module: Any = self._module
        conditions = self.conditions
        module.memory_plan = replace(module.memory_plan, budget=TokenBudget(**conditions["token_budget"]))
        module.entropy_coef = conditions["coefficients"]["entropy_coef"]
        if module.kl.target is None:  # Otherwise the controller works the coefficient out again.
            module.kl_coef = conditions["coefficients"]["kl_coef"]
        if conditions["agent_reports"] is not None:
            module.collector.agent_reports = conditions["agent_reports"]

    def fill(self, experience: Experience, sampled: Groups) -> None:
        """Begin a round. The collector has sampled nothing, so the history gets the log's groups and verdicts."""
        choices = self.conditions["choices"]
        self.selector.adopt_choices(choices)
        if choices["chosen"]:
            scores = [id(sample.score) for sample in chain.from_iterable(self._sampled)]
            solved = dict(zip(scores, self._solved, strict=True))
            self.selector.record(self._sampled, self._module.tie_reward, lambda score: solved[id(score)])
        self._module.collector.cursor = self.conditions["cursor"]
        super().fill(experience, sampled)


class _LoggedRollouts(RolloutCallback):
    """Refills the data module from the log."""

    def __init__(self, data: _LoggedData) -> None:
        self._data = data

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Print no plan, and begin no round."""

    def collect(self, trainer: Trainer, module: SamplingModule, data: ExperienceDataModule) -> Round:
        collected = self._data.next_round()
        self._report(trainer, module, data, collected)
        return collected


class _Finisher(Callback):
    """Checks each round's metrics against the log's, and saves the checkpoint when the replay is at its stop."""

    def __init__(self, replay: Replay, data: _LoggedData) -> None:
        self._replay = replay
        self._data = data
        self._logged = {Position(each.step, each.number): each.values for each in replay.log.metrics}
        self.comparisons: list[Comparison] = []
        self._has_drifted = replay.has_drifted
        self._bar: tqdm | None = None

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._replay.is_from_start and not self._replay.log.fit.checkpoint:
            # It was a second `fit` of the same Trainer, for which Lightning makes a new optimizer.
            checkpoint["optimizer_states"] = []
            checkpoint["lr_schedulers"] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        logged = self._replay.log.fit.module["fingerprints"]
        for name, digest in digests_of(sampling_module(pl_module).networks.fingerprints).items():
            require(
                logged.get(name, digest) == digest,
                f"`{name}` does not have the weights that the run started from. Put that model back in its place. If "
                "it was an export which has been replaced, it is now in `earlier` beside it.",
            )
        is_shown = trainer.is_global_zero and sys.stderr.isatty()
        self._bar = tqdm(total=self._replay.stop.step - trainer.global_step, unit="step", disable=not is_shown)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._save_if_at_stop(trainer)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int) -> None:
        self._save_if_at_stop(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._data.is_finished:
            return
        assert self._bar is not None
        self._bar.update(min(self._data.steps_per_epoch(), self._bar.total - self._bar.n))
        self._compare(trainer)
        self._save_if_at_stop(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._bar is not None
        self._bar.close()

    def _position(self, trainer: Trainer) -> Position:
        return Position(trainer.global_step, self._data.rounds)

    # Checking

    def _compare(self, trainer: Trainer) -> None:
        logged = self._logged.get(self._position(trainer), {})
        repeated = trainer.callback_metrics
        comparisons = []
        for name in METRICS_OF_THE_UPDATE:
            if name in logged and name in repeated:
                values = [float(np.float32(value)) for value in (logged[name], float(repeated[name]))]
                comparisons.append(Comparison(self._data.rounds, name, *values))
        for comparison in comparisons:
            if not self._may_be_rounding(trainer, comparison):
                raise UsageError(_explain_mismatch(comparison))
        self._has_drifted = self._has_drifted or any(comparison.difference for comparison in comparisons)
        self.comparisons += comparisons

    def _may_be_rounding(self, trainer: Trainer, comparison: Comparison) -> bool:
        """Return whether rounding can explain a difference. Such a one starts small, and then may grow."""
        if comparison.name == "optimizer/lr":
            return math.isclose(comparison.logged, comparison.repeated, rel_tol=1e-5)
        if self._has_drifted:
            return True
        tolerance = _ROUNDING_ELSEWHERE
        if self._replay.log.fit.trainer["device"] == "cpu" and trainer.precision in ("32-true", "64-true"):
            tolerance = _ROUNDING_IN_FP32_ON_A_CPU
        return math.isclose(comparison.logged, comparison.repeated, rel_tol=tolerance, abs_tol=tolerance)

    # Saving

    def _save_if_at_stop(self, trainer: Trainer) -> None:
        if self._data.is_finished or self._position(trainer) != self._replay.stop:
            return
        self._data.is_finished = True
        trainer.should_stop = True
        RunFolder.of(trainer).started = self._replay.log.fit.started
        trainer.strategy.save_checkpoint(self._checkpoint(trainer), self._replay.output)
        trainer.strategy.barrier("rewind")

    def _checkpoint(self, trainer: Trainer) -> dict[str, Any]:
        """Return the Trainer's checkpoint, with the log's account in place of all that describes the stand-ins."""
        replay = self._replay
        fit = replay.log.fit
        queue = [log.round(number) for log, number in replay.queue]
        conditions = [self._data.conditions, *(queued.record.conditions for queued in queue)]
        pending = [choice for each in conditions[1:] for choice in each["choices"]["chosen"]]
        self._data.selector.adopt_choices(conditions[-1]["choices"] | {"chosen": pending})

        checkpoint = dump_checkpoint(trainer)
        data_state = checkpoint.pop(type(self._data).__qualname__)
        data_state["ahead"] = [(dump_round(each.samples.round()), each.record.conditions["cursor"]) for each in queue]
        checkpoint[fit.data["class"]] = data_state
        checkpoint["callbacks"][STATE_KEY] = {"fit": fit.id}
        saved = lit_rlhf_part(checkpoint)
        saved["state"]["tools"] = fit.module["tools"]
        saved["rewards"] = {"code": fit.module["rewards"], "states": self._reward_states(trainer, conditions[-1])}
        metrics: Mapping[str, float] = self._logged.get(replay.stop, {})
        metadata = replace(fit.metadata.trained(fit.id, replay.stop.step), branch=replay.branch, metrics=dict(metrics))
        saved["run"] = dict(vars(metadata))
        return checkpoint

    def _reward_states(self, trainer: Trainer, conditions: Conditions) -> list[dict[str, Any]]:
        states = unpack_state(conditions["reward_states"] or "", self._replay.supplies.weights_only)
        return states or [{} for _ in range(trainer.world_size)]


def _explain_mismatch(comparison: Comparison) -> str:
    return (
        f"Round {comparison.round} cannot be repeated: its `{comparison.name}` was {comparison.logged:.6g}, and is now "
        f"{comparison.repeated:.6g}. Nothing was saved. If a callback changed the run's weights or settings, give it "
        "again as `callbacks`. Other causes are a module whose code has changed, and weights that were edited or "
        "loaded by hand before `fit`."
    )

"""On-policy generation: the callback that refills the experience data module."""

import copy
import math
import time
from collections.abc import Mapping
from functools import partial

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.callbacks.round_log import round_logs
from lit_rlhf.core.errors import memory_advice, require
from lit_rlhf.data.steps import planned_steps, trainer_state
from lit_rlhf.datamodules.experience import ExperienceDataModule, experience_data
from lit_rlhf.metrics import Values, by_source, sample_metrics
from lit_rlhf.modules.sampling import SamplingModule, observers, sampling_module
from lit_rlhf.rollout.queue import RoundRequest
from lit_rlhf.rollout.round import Round
from lit_rlhf.types import Prompt


class RolloutCallback(Callback):
    """Refills the data module when it runs empty: it gets a round from the module's collector, and has it prepared."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(
            isinstance(getattr(trainer, "datamodule", None), ExperienceDataModule),
            f"{type(pl_module).__name__} makes its own batches: pass `datamodule=ExperienceDataModule(prompts, ...)`.",
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = sampling_module(pl_module)
        data = experience_data(trainer)
        rank_zero_info(_describe_plan(trainer, module, data))
        # A validation may come before the next refill, and it must find the rewards' state as an unbroken run would.
        request = _request(trainer, module, data)
        module.collector.score_recorded_rounds(request)
        if data.position(trainer.global_step) == (data.rounds - 1, 0):  # The run stopped before a round's first update.
            module.collector.begin_lost_rounds(request)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        sampling_module(pl_module).collector.finish_rounds()  # A later save, or another `fit`, needs them.

    def refill(self, trainer: Trainer, module: SamplingModule, data: ExperienceDataModule) -> None:
        """Collect a round, have the module turn it into experience, and give that to the data module."""
        state_before = copy.deepcopy(module.run_state())
        try:
            collected = self.collect(trainer, module, data)
            require(
                isinstance(collected, Round),
                "`collect` must return the round that its parent returns, which says what weights sampled it. To train "
                "on other groups, return `dataclasses.replace(round, groups=...)`.",
            )
            started = time.perf_counter()
            with memory_advice("while preparing the round: set a lower `micro_batch_tokens` or `head_bytes`."):
                experience = module.make_experience(collected, number=data.rounds, steps=data.steps_per_epoch())
            module.track("time/prepare", time.perf_counter() - started)
            for log in round_logs(trainer):
                log.add_round(trainer, collected, experience)
        except BaseException:  # A checkpoint that is taken now must not have seen half a round.
            module.collector.roll_back()
            module.load_run_state(state_before)
            raise
        sampled = module.collector.advance()
        data.fill(experience, sampled)

    def collect(self, trainer: Trainer, module: SamplingModule, data: ExperienceDataModule) -> Round:
        """Return the round that is due, after logging it.

        An override may train on other groups, by returning `dataclasses.replace(round, groups=...)`.
        """
        collected = module.collector.next_round(_request(trainer, module, data))
        self._report(trainer, module, data, collected)
        return collected

    def _report(self, trainer: Trainer, module: SamplingModule, data: ExperienceDataModule, collected: Round) -> None:
        """Track the round's metrics, and show its samples to the observers."""
        metrics = _metrics_of(collected, module) | data.selection_metrics(collected.sampled)
        metrics["round"] = data.rounds + 1  # Lightning's `epoch` counts from 0.
        if data.rounds_ahead or collected.version != trainer.global_step:
            metrics["policy/lag"] = trainer.global_step - collected.version
        for tracked in (collected.reward_metrics, metrics, module.collector.take_metrics()):
            _track(module, tracked)
        for observer in observers(trainer):
            observer.on_samples(trainer, module, "train", collected.sampled)


def _request(trainer: Trainer, module: SamplingModule, data: ExperienceDataModule) -> RoundRequest:
    """Return what the collector must know of the run to begin its next rounds."""

    def take_prompts(cursor: int, count: int) -> list[Prompt]:
        prompts = data.take_prompts(cursor, count)
        module.verify_fast_paths()  # They are checked again if a stream has just brought its first image.
        return prompts

    return RoundRequest(
        take_prompts=take_prompts,
        prompts_per_round=data.prompts_per_round,
        seed=module.seed,
        rounds_ahead=data.rounds_ahead,
        state=trainer_state(trainer),
    )


def _track(module: SamplingModule, metrics: Mapping[str, Values]) -> None:
    for name, values in metrics.items():
        module.track(name, values)


def _metrics_of(collected: Round, module: SamplingModule) -> dict[str, Values]:
    """Return the metrics of all the groups that were sampled, those that were replaced included."""
    measure = partial(sample_metrics, tie_reward=module.tie_reward, has_rewards=bool(module.scorer.names))
    metrics = measure(collected.sampled)
    for task, groups in by_source(collected.sampled).items():
        metrics |= {f"train/{task}/{name}": values for name, values in measure(groups).items()}
    metrics |= {f"time/{phase}": seconds for phase, seconds in collected.seconds.items()}
    tokens = sum(sample.trajectory.num_chosen for group in collected.sampled for sample in group)
    metrics["speed/sampled_tokens"] = tokens / collected.seconds["sample"]
    return metrics


def _describe_plan(trainer: Trainer, module: SamplingModule, data: ExperienceDataModule) -> str:
    rounds = math.ceil((planned_steps(trainer) or 0) / data.steps_per_epoch())
    passes = (rounds or 1) * data.prompts_per_round / data.num_prompts
    span = f"{rounds} rounds"
    origin = f"enough for {passes:.3g} passes over the {data.num_prompts:,} prompts"
    if not rounds:
        span = "open-ended rounds"
        origin += " each"
    if data.prompts is None and module.tasks.agent is not None:
        origin = "from the agent"
    elif data.prompts is None:
        origin = "from the environment"
    elif data.stream:
        origin = "from a stream"
    if data.selection == "adaptive":
        origin += ", with `prompt_selection: adaptive`, which skips those that are likely to get equal scores"
    if data.rounds_ahead:
        origin += f", with a lag of {data.rounds_ahead} round(s)"
    completions = math.ceil(data.prompts_per_round * module.group_size / data.updates_per_round)
    return (
        f"Plan: {span} of {data.prompts_per_round} prompts x {module.group_size}, {origin}; "
        f"{data.steps_per_epoch()} optimizer step(s) per round, of {completions} completions; "
        f"up to {module.sampling.token_limit:,} new tokens; seed {module.seed}."
    )

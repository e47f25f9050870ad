"""On-policy generation: what refills the experience data module."""

import copy
import time
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rlhf.callbacks.observer import observers
from lit_rlhf.data.experience import ExperienceDataModule
from lit_rlhf.data.steps import planned_steps
from lit_rlhf.errors import require
from lit_rlhf.experience import Experience
from lit_rlhf.functional import tied
from lit_rlhf.metrics import sample_metrics
from lit_rlhf.types import Sample

_PROMPTS_IN_ESTIMATE = 256


class RolloutCallback(Callback):
    """Samples, scores and prepares a round when the data module asks for one, with the weights of that moment."""

    _warned_of_ties = False

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        require(
            isinstance(getattr(trainer, "datamodule", None), ExperienceDataModule),
            f"{type(pl_module).__name__} makes its own batches: pass `datamodule=ExperienceDataModule(prompts, ...)`.",
        )

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        rank_zero_info(_plan(trainer, pl_module, trainer.datamodule))  # type: ignore[attr-defined]

    def refill(self, trainer: Trainer, module: Any, data: ExperienceDataModule) -> None:
        before = copy.deepcopy(module.run_state())
        try:
            groups, cursor = self.collect(trainer, module, data)
            started = time.perf_counter()
            experience = module.make_experience(groups, data)
            module.track("time/prepare", time.perf_counter() - started)
        except BaseException:
            module.load_run_state(before)  # a checkpoint taken now must not have seen half a round
            raise
        data.fill(experience, cursor)

    def collect(self, trainer: Trainer, module: Any, data: ExperienceDataModule) -> tuple[list[list[Sample]], int]:
        """The round's groups, and the prompt cursor after them. Tied groups are replaced up to `refill_tries` times."""
        groups: list[list[Sample]] = []
        varied: list[bool] = []
        cursor, seconds = data.cursor, {"sample": 0.0, "reward": 0.0}
        for retry in range(1 + module.refill_tries):
            prompts, cursor = data.take(data.prompts_per_round - sum(varied), cursor=cursor, seed=module.seed)
            rollout = module.roll_out(prompts, key=("round", data.rounds, retry))
            groups += rollout.groups
            varied += [not _is_tied(group) for group in rollout.groups]
            seconds = {phase: spent + rollout.seconds[phase] for phase, spent in seconds.items()}
            for name, values in rollout.reward_metrics.items():
                module.track(name, values)
            if sum(varied) == data.prompts_per_round:
                break

        tokens = sum(len(sample.episode.ids) for group in groups for sample in group)
        timings = {f"time/{phase}": spent for phase, spent in seconds.items()}
        for name, value in {
            **sample_metrics(groups),
            **timings,
            "speed/sampled_tokens": tokens / seconds["sample"],
        }.items():
            module.track(name, value)  # of every group, dropped ones too
        for observer in observers(trainer):
            observer.on_samples(trainer, module, "train", groups)
        if not module.refill_tries:
            return groups, cursor
        if sum(varied) < data.prompts_per_round and not self._warned_of_ties:
            self._warned_of_ties = True
            rank_zero_warn(
                f"After {module.refill_tries} `refill_tries`, only {sum(varied)} of {data.prompts_per_round} groups "
                "have scores that differ; tied ones fill the round. Check the reward, or raise `group_size` or "
                "`refill_tries`."
            )
        best_first = sorted(range(len(groups)), key=lambda index: not varied[index])
        return [groups[index] for index in best_first[: data.prompts_per_round]], cursor


def _is_tied(group: list[Sample]) -> bool:
    return bool(tied(Experience.from_samples([group]).scores, torch.zeros(len(group), dtype=torch.long))[0])


def _plan(trainer: Trainer, module: Any, data: ExperienceDataModule) -> str:
    rounds = -(-(planned_steps(trainer) or 0) // data.steps_per_epoch())
    span = f"{rounds} rounds" if rounds else "open-ended rounds"
    share = (rounds or 1) * data.prompts_per_round / data.num_prompts
    completions = -(-data.prompts_per_round * module.group_size // data.updates_per_round)
    rows = -(-completions // (trainer.world_size * trainer.accumulate_grad_batches))
    prompts, _ = data.take(min(data.num_prompts, _PROMPTS_IN_ESTIMATE), cursor=0, seed=module.seed)
    copies = min(rows, data.prompts_per_round, -(-(rows - 1) // module.group_size) + 1) if module.policy.fast else rows
    tokens = copies * max(len(prompt.ids) for prompt in prompts) + rows * module.sampling.max_new_tokens
    return (
        f"Plan: {span} of {data.prompts_per_round} prompts x {module.group_size}, covering {share:.0%} of the "
        f"{data.num_prompts:,} prompts{'' if rounds else ' each'}; {data.steps_per_epoch()} optimizer step(s) a "
        f"round, of {completions} completions; up to about {tokens:,} tokens a micro-batch; seed {module.seed}."
    )

"""On-policy generation: what refills the experience data module."""

import copy
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info

from lit_rlhf.callbacks.observer import observers
from lit_rlhf.callbacks.protocols import OnPolicyAlgorithm, experience_data, on_policy
from lit_rlhf.core.errors import memory_advice, require
from lit_rlhf.data.experience import ExperienceDataModule
from lit_rlhf.data.steps import planned_steps, trainer_state
from lit_rlhf.metrics import by_source, sample_metrics
from lit_rlhf.rollout.round import Group
from lit_rlhf.types import Prompt

T = TypeVar("T")
_MEMORY_ADVICE = "while preparing the round: set a lower `micro_batch_tokens` or `head_bytes`."


class RolloutCallback(Callback):
    """When the data module runs empty, takes its prompts to the module's collector, and the round to `prepare`."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(
            isinstance(getattr(trainer, "datamodule", None), ExperienceDataModule),
            f"{type(pl_module).__name__} makes its own batches: pass `datamodule=ExperienceDataModule(prompts, ...)`.",
        )
        module = on_policy(pl_module)
        corrects = experience_data(trainer).rounds_ahead or module.importance_cap
        module.collector.needs_logprobs = stage == "fit" and bool(corrects)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        rank_zero_info(_plan(trainer, on_policy(pl_module), experience_data(trainer)))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        experience_data(trainer).finish_rounds_ahead()  # for a later save, or another `fit`

    def refill(self, trainer: Trainer, module: OnPolicyAlgorithm, data: ExperienceDataModule) -> None:
        """Collects a round, has the module prepare it, and gives it to the data module."""
        before = copy.deepcopy(module.run_state())
        # Rounds that are ahead keep their scores after a failure, so the rewards keep their state too.
        scorer = None if data.rounds_ahead else module.collector.scorer
        rewards_before = scorer.state_dict() if scorer else {}
        try:
            groups, cursor = self.collect(trainer, module, data)
            started = time.perf_counter()
            with memory_advice(_MEMORY_ADVICE):
                experience = module.make_experience(groups, data)
            module.track("time/prepare", time.perf_counter() - started)
        except BaseException:
            module.load_run_state(before)  # a checkpoint taken now must not have seen half a round
            if scorer:
                scorer.load_state_dict(rewards_before)
            raise
        data.fill(experience, cursor)

    def collect(
        self, trainer: Trainer, module: OnPolicyAlgorithm, data: ExperienceDataModule
    ) -> tuple[list[Group], int]:
        """The round, which is a list of its groups, and the prompt cursor after it."""
        if data.rounds and len(data.ahead) < data.rounds_ahead:
            rank_zero_info(
                f"{len(data.ahead)} round(s) had been sampled ahead, and `rounds_ahead` is {data.rounds_ahead}. The "
                "others are sampled by the weights as they are now, and so have less lag."
            )
        while data.rounds_ahead and len(data.ahead) <= data.rounds_ahead:
            data.ahead.append(*_next_round(module.collector.begin, trainer, module, data))
        if data.ahead:
            rollout, cursor = data.ahead.due()
        else:
            rollout, cursor_now = _next_round(module.collector.collect, trainer, module, data)
            cursor = cursor_now()
        tokens = sum(sample.episode.num_chosen for group in rollout.sampled for sample in group)
        timings = {f"time/{phase}": spent for phase, spent in rollout.seconds.items()}
        timings["speed/sampled_tokens"] = tokens / rollout.seconds["sample"]
        scorer, tie_reward = module.collector.scorer, module.collector.tie_reward
        measure = partial(sample_metrics, tie_reward=tie_reward, has_rewards=bool(scorer and scorer.names))
        sampled = measure(rollout.sampled)  # of replaced groups too
        if data.ahead:
            sampled["policy/lag"] = trainer.global_step - rollout.version
        for task, groups in by_source(rollout.sampled).items():
            sampled |= {f"train/{task}/{n}": v for n, v in measure(groups).items()}
        for metrics in (rollout.reward_metrics, sampled, timings, module.collector.take_metrics()):
            for name, values in metrics.items():
                module.track(name, values)
        for observer in observers(trainer):
            observer.on_samples(trainer, module, "train", rollout.sampled)
        return rollout, cursor


def _next_round(
    start: Callable[..., T], trainer: Trainer, module: OnPolicyAlgorithm, data: ExperienceDataModule
) -> tuple[T, Callable[[], int]]:
    """The one after all that have been begun, and what tells the cursor after the prompts that it has taken."""
    cursor = data.ahead.last_cursor() if data.ahead else data.cursor

    def take(count: int) -> list[Prompt]:
        nonlocal cursor
        prompts, cursor = data.take(count, cursor=cursor, seed=module.seed)
        module.verify_fast_paths()  # again, if a stream has just brought its first image
        return prompts

    prompts, number, state = take(data.prompts_per_round), data.rounds + len(data.ahead), trainer_state(trainer)
    return start(prompts, seed=module.seed, number=number, more_prompts=take, state=state), lambda: cursor


def _plan(trainer: Trainer, module: OnPolicyAlgorithm, data: ExperienceDataModule) -> str:
    size, new_tokens = module.collector.group_size, module.collector.sampling.token_limit
    rounds = -(-(planned_steps(trainer) or 0) // data.steps_per_epoch())
    span = f"{rounds} rounds" if rounds else "open-ended rounds"
    share = (rounds or 1) * data.prompts_per_round / data.num_prompts
    completions = -(-data.prompts_per_round * size // data.updates_per_round)
    covering = f"covering {share:.0%} of the {data.num_prompts:,} prompts{'' if rounds else ' each'}"
    origin = "from the environment" if data.prompts is None else "from a stream" if data.stream else covering
    ahead = f", sampled {data.rounds_ahead} round(s) ahead" if data.rounds_ahead else ""
    return (
        f"Plan: {span} of {data.prompts_per_round} prompts x {size}, {origin}{ahead}; "
        f"{data.steps_per_epoch()} optimizer step(s) per "
        f"round, of {completions} completions; up to {new_tokens:,} new tokens; seed {module.seed}."
    )

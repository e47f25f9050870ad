"""The data module of the on-policy algorithms."""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, Literal, Protocol, cast

import numpy as np
import torch
from lightning.pytorch import Trainer
from torch import Tensor

from lit_rlhf.core.errors import require, require_count
from lit_rlhf.core.images import dump_images, load_images
from lit_rlhf.core.options import passed_on, with_options
from lit_rlhf.core.seeds import permutation
from lit_rlhf.data.micro_batches import TokenBudget
from lit_rlhf.data.prompts import Data, HeldOut, PromptDataModule, TaskTable, was_raw_format
from lit_rlhf.data.steps import Loader, OtherData, Workload, step_batches, warn_of_unchecked_data
from lit_rlhf.distributed.ranks import Heartbeat, Ranks
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.models.networks import Networks
from lit_rlhf.rewards.scorer import Scorer
from lit_rlhf.rollout.ahead import Finished, RoundsAhead
from lit_rlhf.rollout.stored import dump_round, load_round
from lit_rlhf.types import Prompt, Sampling, Tokenizer

HELD_OUT_PROMPTS_PER_DEVICE = 256
_SANITY_CHECK_PROMPTS = 2
_SETTINGS = ("prompts_per_round", "updates_per_round", "epochs_per_round", "rounds_ahead", "shuffle")


class Learner(Protocol):
    """What the data module asks of a module."""

    tokenizer: Tokenizer
    networks: Networks
    group_size: int
    val_group_size: int
    completions_together: int
    sampling: Sampling
    val_sampling: Sampling
    token_budget: TokenBudget
    seed: int
    tasks: TaskTable
    heartbeat: Heartbeat
    scorer: Scorer

    @property
    def raw_templates(self) -> bool: ...

    def prompt_room(self) -> int | None: ...

    def loss_weights(self, step: Experience) -> Tensor: ...


@with_options
class ExperienceDataModule(PromptDataModule):
    """Holds one round of experience, serves it as micro-batches, and has it refilled when it is used up.

    Args:
        prompts_per_round: Prompts sampled in a round, over all devices. One round is one Lightning epoch.
        updates_per_round: Optimizer steps that one pass over the round's completions is cut into.
        epochs_per_round: Passes over the round's completions.
        rounds_ahead: Sample each round with the weights of this many rounds before, so that its scoring, and a
            server's sampling, go on while those rounds train. Importance weights correct for the lag.
        resume_with_new_data: Let a resumed run go on with other prompts or templates than its checkpoint's.
    """

    def __init__(
        self,
        prompts: Data | None = None,
        *,
        prompts_per_round: int = 16,
        updates_per_round: int = 1,
        epochs_per_round: int = 1,
        rounds_ahead: int = 0,
        resume_with_new_data: bool = False,
        val_prompts: HeldOut | None = None,
        test_prompts: HeldOut | None = None,
        val_share: float = 0.0,
        max_val_prompts: int | None = None,
        shuffle: bool = True,
        prompt_column: int | str | None = None,
        answer_column: int | str | None = None,
        template: str = "",
        system_prompt: str = "",
        prefill: str = "",
        chat: bool | None = None,
        chat_template: str = "",
        chat_template_kwargs: dict[str, Any] | None = None,
        min_prompt_chars: int = 0,
        max_prompt_tokens: int | None = None,
        overlong: Literal["error", "drop", "cut"] = "error",
        ignore: list[str] | None = None,
    ) -> None:
        super().__init__(**passed_on(PromptDataModule, locals()))
        require_count("prompts_per_round", prompts_per_round)
        require_count("updates_per_round", updates_per_round)
        require_count("epochs_per_round", epochs_per_round)
        require_count("rounds_ahead", rounds_ahead, minimum=0)
        self.prompts_per_round, self.rounds_ahead = prompts_per_round, rounds_ahead
        self.updates_per_round, self.epochs_per_round = updates_per_round, epochs_per_round
        self.resume_with_new_data = resume_with_new_data
        self.experience: Experience | None = None  # the whole round, on every rank's host
        self.rounds = 0  # begun to be trained on
        self.cursor = 0  # prompts that those rounds took
        self.ahead = RoundsAhead()  # the rounds after them
        self.saves_at_once = False  # without those that are still in flight
        self._first_step = 0  # the optimizer step that first uses `experience`

    @property
    def _trainer(self) -> Trainer:
        require(self.trainer, "Pass the data module itself to the Trainer: `trainer.fit(model, datamodule=data)`.")
        assert self.trainer is not None
        return self.trainer

    def steps_per_epoch(self) -> int:
        return self.updates_per_round * self.epochs_per_round

    def steps_until(self, epoch: int) -> int:
        return epoch * self.steps_per_epoch()

    def has_validation(self) -> bool:
        return self.val_prompts is not None or self.val_share > 0

    def attach(self, module: Learner) -> None:
        if module.raw_templates and not module.tasks and was_raw_format(self.prompts, vars(self)):
            self.chat = False
            self._loaded = None
        self.open(
            module.tokenizer,
            room=module.prompt_room(),
            tasks=module.tasks,
            processor=module.networks.processor,
            reward_columns=module.scorer.columns,
        )
        if self._trainer.state.fn != "fit":
            return
        self.require_prompts()
        completions = self.prompts_per_round * module.group_size
        require(
            self.updates_per_round <= completions,
            f"`updates_per_round` is {self.updates_per_round}, but a round has only {completions} completions "
            f"(`prompts_per_round` {self.prompts_per_round} x `group_size` {module.group_size}).",
        )
        if self._trainer.global_step == 0:  # a new run, or one whose checkpoint is about to be restored
            self.experience, self.rounds, self.cursor, self._first_step = None, 0, 0, 0
            self.ahead = RoundsAhead()
        self.ahead.drop_unfinished()

    def workload(self, module: Learner) -> Workload:
        """Return the sizes of a round in which every completion reaches `max_new_tokens`."""
        typical_prompt, longest_prompt = self.prompt_lengths()
        new_tokens = module.sampling.token_limit
        group_tokens = typical_prompt + module.group_size * new_tokens
        round_tokens = self.prompts_per_round * group_tokens
        held_out = min(
            self.num_held_out, HELD_OUT_PROMPTS_PER_DEVICE * (self.trainer.world_size if self.trainer else 1)
        )
        held_out_tokens = held_out * (typical_prompt + module.val_group_size * module.val_sampling.token_limit)
        return Workload(
            typical_prompt=typical_prompt,
            longest_sequence=longest_prompt + module.completions_together * new_tokens,
            step_tokens=math.ceil(round_tokens / self.updates_per_round),
            group_tokens=group_tokens,
            sampled_sequences=max(self.prompts_per_round * module.group_size, held_out * module.val_group_size),
            sampled_tokens=max(round_tokens, held_out_tokens),
        )

    def position(self, global_step: int) -> tuple[int, int]:
        taken = global_step - self._first_step
        inside = self.experience is not None and taken < self.steps_per_epoch()
        return (self.rounds - 1, taken) if inside else (self.rounds, 0)

    def fill(self, experience: Experience, cursor: int) -> None:
        """Begin a round with this experience, which took the prompts up to `cursor`."""
        self.experience, self.cursor, self._first_step = experience, cursor, self._trainer.global_step
        self.rounds += 1
        self.ahead.release()
        if self.stream:
            self.stream.release(cursor)

    def abandon_round(self) -> None:
        """The round's remaining steps get fillers only, which the module must skip."""
        assert self.experience is not None
        self.experience = self.experience.replace(forwarded=torch.zeros(len(self.experience), dtype=torch.bool))
        self.experience.abandoned = True

    def train_dataloader(self) -> Loader:
        return Loader(self._round, lambda: self.steps_per_epoch() * self._trainer.accumulate_grad_batches)

    def _round(self) -> Iterator[Batch]:
        trainer = self._trainer
        module = cast(Learner, trainer.lightning_module)
        if self.position(trainer.global_step)[0] == self.rounds:
            self.experience = None
            refillers = [callback for callback in trainer.callbacks if hasattr(callback, "refill")]  # type: ignore[attr-defined]
            require(refillers, "The Trainer has no `RolloutCallback`; let `configure_callbacks` call the parent's.")
            refillers[0].refill(trainer, module, self)
        for index in range(self.position(trainer.global_step)[1], self.steps_per_epoch()):
            step = self._step(index, module.seed)
            rows = step.forwarded.nonzero()[:, 0]
            lag, weights = trainer.global_step - step.policy_version, module.loss_weights(step)
            ranks = Ranks.of(trainer)
            count = trainer.accumulate_grad_batches
            for batch in step_batches(step, weights, rows, module.token_budget, ranks, count, together=step.together):
                batch.policy_lag, batch.is_only_step = lag, self.steps_per_epoch() == 1
                yield batch

    def _step(self, index: int, seed: int) -> Experience:
        """Each pass shuffles whole groups, so that a prompt is forwarded as few times as possible."""
        assert self.experience is not None
        if self.updates_per_round == 1:
            return self.experience
        passes, update = divmod(index, self.updates_per_round)
        places = permutation(len(self.experience.prompts), seed, "updates", self.rounds, passes)
        rows = np.argsort(places[self.experience.groups.numpy()], kind="stable").reshape(-1, self.experience.together)
        shares = np.array_split(rows, min(self.updates_per_round, len(rows)))
        return self.experience.select(torch.from_numpy(shares[update % len(shares)].ravel()))

    def val_dataloader(self) -> Loader:
        return self._held_out_loader("validate")

    def test_dataloader(self) -> Loader:
        return self._held_out_loader("test")

    def predict_dataloader(self) -> Loader:
        return self._held_out_loader("predict")

    def _held_out_loader(self, stage: Literal["validate", "test", "predict"]) -> Loader:
        """Every rank gets all the prompts, and the module shares them out."""
        prompts, size = self.held_out(stage), HELD_OUT_PROMPTS_PER_DEVICE * self._trainer.world_size
        settings = {"validate": "`val_prompts` or `val_share`", "test": "`test_prompts`", "predict": "`test_prompts`"}
        require(prompts, f"There are no prompts to {stage} on: set {settings[stage]}.")

        def batches() -> Iterator[PromptBatch]:
            count = _SANITY_CHECK_PROMPTS if self._trainer.sanity_checking else size
            return (PromptBatch(prompts[start : start + count], start) for start in range(0, len(prompts), size))

        return Loader(batches, lambda: -(-len(prompts) // size))

    def state_dict(self) -> dict[str, Any]:
        if not self.saves_at_once:
            self.finish_rounds_ahead()
        inside = self.position(self._trainer.global_step)[0] < self.rounds
        return {
            "stepped_data": "rounds",
            "prompts": self.fingerprint(),
            "columns": self.column_digests(),
            "stream": self.stream and self.stream.state_dict(self.cursor),
            "rounds": self.rounds,
            "cursor": self.cursor,
            "first_step": self._first_step,
            "experience": _plain(self.experience) if inside and self.experience else None,
            "ahead": [(dump_round(rollout), cursor) for rollout, cursor in self.ahead.ready()],
            "num_prompts": self.num_prompts,
            "may_be_misread": False,
            "settings": self.settings(),
        }

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SETTINGS} | self.describe_prompts()

    def preview_state(self, state: Mapping[str, Any]) -> None:
        """The length of a round does not depend on the checkpoint."""

    @property
    def has_rounds_in_flight(self) -> bool:
        return len(self.ahead.ready()) < len(self.ahead)

    def finish_rounds_ahead(self) -> None:
        """A collective. The signal that a save answers must not interrupt it."""
        if self.has_rounds_in_flight:
            with cast(Learner, self._trainer.lightning_module).heartbeat.holding_signals():
                self.ahead.finish()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.trainer is None or self.trainer.state.fn != "fit":
            return
        state = state_dict
        self.rounds = state["rounds"]
        self.cursor = state["cursor"]
        self._first_step = state["first_step"]
        ahead = state["ahead"]
        try:
            self._require_same_prompts(state)
            if self.stream:
                self.stream.load_state_dict(state["stream"])
        except OtherData:
            if not self.resume_with_new_data:
                raise
            ahead = []  # those rounds took the old prompts
            self._start_new_data(state)
        rewards = cast(Learner, self.trainer.lightning_module).scorer.names
        self.ahead = RoundsAhead(Finished(load_round(text, rewards), cursor) for text, cursor in ahead)
        saved = state["experience"]
        if saved and "images" in saved:
            saved = saved | {"images": list(map(load_images, saved["images"]))}
        self.experience = saved and Experience(**saved).to("cpu")

    def _require_same_prompts(self, state: Mapping[str, Any]) -> None:
        fingerprints = {self.fingerprint()}
        if cast(Learner, self._trainer.lightning_module).raw_templates and was_raw_format(self.prompts, vars(self)):
            fingerprints.add(self._fingerprint(chat=None))
        if state["prompts"] not in fingerprints and state["may_be_misread"] and self.has_structured_prompts:
            warn_of_unchecked_data("prompts")
        elif state["prompts"] not in fingerprints or bool(state["stream"]) != bool(self.stream):
            raise OtherData("The checkpoint was made from other `prompts`, or another template.")
        for then, now in zip(state["columns"], self.column_digests(), strict=False):
            renamed = {digest for name, digest in now.items() if name not in then}
            edited = [repr(name) for name, digest in then.items() if now.get(name) != digest and digest not in renamed]
            if edited:
                changed = " and ".join(edited)
                raise OtherData(f"The checkpoint was made from other `prompts`: their column {changed} has changed.")

    def _start_new_data(self, state: Mapping[str, Any]) -> None:
        """As many prompts as before keep their order, so the run keeps its place. Otherwise it starts a new pass."""
        if self.stream:
            self.stream.restart()
        if self.stream or state["stream"] or state["num_prompts"] != self.num_prompts:
            self.cursor = 0


def _plain(experience: Experience) -> dict[str, Any]:
    images = {"images": list(map(cache(dump_images), experience.images))}  # a group's are then saved once
    return vars(experience) | (images if experience.images else {})


class PromptBatch:
    """Held-out prompts. A plain class, so that Lightning does not search their columns for tensors to move."""

    def __init__(self, prompts: list[Prompt], start: int) -> None:
        self.prompts, self.start = prompts, start

    def __len__(self) -> int:
        return len(self.prompts)

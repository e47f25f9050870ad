"""The data module of the on-policy algorithms: it holds one round, and serves it as micro-batches."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, Literal, Unpack, cast, get_args

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn

from lit_rlhf.core.defaults import largest_episode
from lit_rlhf.core.errors import require, require_choice, require_count
from lit_rlhf.core.images import dump_images, load_images
from lit_rlhf.core.options import with_options
from lit_rlhf.core.seeds import permutation
from lit_rlhf.data.base import Data
from lit_rlhf.data.prompts import PromptBatch, PromptDataModule, PromptOptions, was_raw_format
from lit_rlhf.data.selection import PromptHistory, PromptSelection, PromptSelector, Solved
from lit_rlhf.data.steps import (
    AgentLimits,
    Loader,
    OtherData,
    SteppedData,
    Workload,
    step_batches,
    warn_of_unchecked_data,
)
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import Batch, Context, Experience, with_nan_for_none
from lit_rlhf.metrics import Groups, Values
from lit_rlhf.modules.sampling import SamplingModule
from lit_rlhf.rollout.collector import Collector
from lit_rlhf.types import Prompt

HELD_OUT_PROMPTS_PER_DEVICE = 256
_SANITY_CHECK_PROMPTS = 2
_SETTINGS = ("prompts_per_round", "updates_per_round", "epochs_per_round", "rounds_ahead", "shuffle")
_HISTORY_CLEARED = "The prompts or the rewards' names have changed, so each prompt's history starts again."
_COUNTS_CLEARED = (
    "A reward, `pass_score` or `pass_reward` has changed, so the count of how often each prompt was solved starts "
    "again. `lit-rlhf prompts` shows that count."
)
_SKIPPING_GOES_ON = (
    " Adaptive selection still skips prompts whose groups had equal scores under the earlier rewards. It forgets those "
    "scores only when a reward gets another `name`."
)


@with_options
class ExperienceDataModule(PromptDataModule, SteppedData):
    """Holds one round of experience, serves it as micro-batches, and has it refilled when it is used up.

    Data options:
        prompts_per_round: Prompts sampled in a round, over all devices. One round is one Lightning epoch.
        updates_per_round: Optimizer steps that one pass over the round's completions is cut into.
        epochs_per_round: Passes over the round's completions.
        rounds_ahead: Sample each round with the weights of this many rounds before, so that its scoring, and a
            server's sampling, go on while those rounds train. Importance weights correct for the lag.
        prompt_selection: uniform samples every prompt in each pass. adaptive mostly skips those that are likely to
            get equal scores, and so to teach nothing. It judges by their earlier groups and those of similar prompts.
            The default is adaptive for `GRPO`, unless its loss can learn from equal scores, and else uniform.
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
        prompt_selection: PromptSelection | None = None,
        resume_with_new_data: bool = False,
        **given: Unpack[PromptOptions],
    ) -> None:
        options = PromptOptions(**given)
        super().__init__(prompts, **options)
        require_count("prompts_per_round", prompts_per_round)
        require_count("updates_per_round", updates_per_round)
        require_count("epochs_per_round", epochs_per_round)
        require_count("rounds_ahead", rounds_ahead, minimum=0)
        if prompt_selection is not None:
            require_choice("prompt_selection", prompt_selection, get_args(PromptSelection))
        self.prompts_per_round = prompts_per_round
        self.updates_per_round = updates_per_round
        self.epochs_per_round = epochs_per_round
        self.rounds_ahead = rounds_ahead
        self.prompt_selection = prompt_selection
        self.resume_with_new_data = resume_with_new_data

        self.experience: Experience | None = None  # The whole round, on every rank's host.
        self.first_step = 0  # The optimizer step that first uses `experience`.
        # The collector's count of rounds and its prompt cursor, as they were when it handed over `experience`.
        self.rounds = 0
        self.cursor = 0
        self.rounds_in_checkpoint: int | None = None  # It is None unless the Trainer's current call has loaded one.
        self._columns_in_checkpoint: dict[str, None] = {}
        self.selector = PromptSelector([])
        self._fingerprint_of_history = ""
        self._notice = ""  # It is printed as training starts, because a resume loads the state twice.
        self._last_collector: Collector | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_last_collector": None}

    @property
    def _trainer(self) -> Trainer:
        require(self.trainer, "Pass the data module itself to the Trainer: `trainer.fit(model, datamodule=data)`.")
        assert self.trainer is not None
        return self.trainer

    @property
    def _module(self) -> SamplingModule:
        return cast(SamplingModule, self._trainer.lightning_module)

    # Training

    def train_dataloader(self) -> Loader:
        return Loader(self._rest_of_round, lambda: self.steps_per_epoch() * self._trainer.accumulate_grad_batches)

    def _rest_of_round(self) -> Iterator[Batch]:
        """Yield this rank's batches until the round ends. If it is used up, `RolloutCallback` brings the next."""
        trainer = self._trainer
        module = self._module
        if self._notice:
            rank_zero_info(self._notice)
            self._notice = ""
        rounds_over, steps_taken = self.position(trainer.global_step)
        if rounds_over == self.rounds:
            self.experience = None
            self._ask_for_a_refill()
        ranks = Ranks.of(trainer)
        for index in range(steps_taken, self.steps_per_epoch()):
            step = self._completions_of_step(index, module.seed)
            policy_lag = trainer.global_step - step.policy_version
            rows = step.forwarded.nonzero()[:, 0]
            weights = module.loss_weights(step)
            count = trainer.accumulate_grad_batches
            for batch in step_batches(step, weights, rows, module.token_budget, ranks, count, together=step.together):
                batch.policy_lag = policy_lag
                batch.is_only_step = self.steps_per_epoch() == 1
                yield batch

    def _ask_for_a_refill(self) -> None:
        trainer = self._trainer
        refillers = [callback for callback in trainer.callbacks if hasattr(callback, "refill")]  # type: ignore[attr-defined]
        require(refillers, "The Trainer has no `RolloutCallback`; let `configure_callbacks` call the parent's.")
        refillers[0].refill(trainer, self._module, self)

    def take_prompts(self, cursor: int, count: int) -> list[Prompt]:
        """Return the `count` prompts that the run samples from position `cursor` on."""
        return self.selector.take(self, cursor, count, seed=self._module.seed, adaptive=self.selection == "adaptive")

    @property
    def selection(self) -> PromptSelection:
        """The selection that the run uses: `prompt_selection`, or else the module's default."""
        if self.prompts is None:  # An environment or an agent writes a new prompt each time, so none can be skipped.
            return "uniform"
        return self.prompt_selection or self._module.default_prompt_selection

    def selection_metrics(self, groups: Groups) -> dict[str, Values]:
        """Return what selection adds to the metrics of the round that is due, or replaces in them."""
        # A round from the checkpoint of an earlier release has no choices yet. It skipped no prompt.
        self.selector.choose(self, len(groups), seed=self._module.seed, adaptive=False)
        metrics: dict[str, Values] = {**self.selector.estimate_uniform_rewards(groups)}
        if self.selection == "adaptive":
            metrics["selection/skipped"] = self.selector.skipped_share(len(groups))
            totals = [sample.score.total for group in groups for sample in group]
            metrics["selection/reward"] = with_nan_for_none(totals)
        return metrics

    def fill(self, experience: Experience, sampled: Groups) -> None:
        """Begin a round with this experience, and add all the groups that were `sampled` for it to the history."""
        module = self._module
        self.selector.record(sampled, module.tie_reward, module.is_solved)
        self.experience = experience
        self.first_step = self._trainer.global_step
        self._follow(self._module.collector)
        if self.stream:
            self.stream.release(self.selector.stream_position)

    def _follow(self, collector: Collector) -> None:
        self._last_collector = collector
        self.rounds = collector.rounds
        self.cursor = collector.cursor

    def _completions_of_step(self, index: int, seed: int) -> Experience:
        """Return one optimizer step's part of the round. A pass shuffles whole groups, so that prompts stay shared."""
        experience = self.experience
        assert experience is not None
        if self.updates_per_round == 1:
            return experience
        pass_number, update = divmod(index, self.updates_per_round)
        prompts = experience.groups.numpy()
        num_prompts = len(experience.prompts)
        if experience.origins is not None:  # The groups of a prompt's roles stay together.
            prompts = experience.origins.numpy()
            num_prompts = int(prompts.max()) + 1
        prompt_places = permutation(num_prompts, seed, "updates", self.rounds, pass_number)
        rows = np.argsort(prompt_places[prompts], kind="stable").reshape(-1, experience.together)
        parts = np.array_split(rows, min(self.updates_per_round, len(rows)))
        return experience.select(torch.from_numpy(parts[update % len(parts)].ravel()))

    def before_update(self) -> None:
        self._module.collector.wait_for_delivery()

    def abandon_round(self) -> None:
        """Give the round's remaining steps fillers only, which the module must skip."""
        assert self.experience is not None
        self.experience = self.experience.replace(forwarded=torch.zeros(len(self.experience), dtype=torch.bool))
        self.experience.abandoned = True

    def steps_per_epoch(self) -> int:
        return self.updates_per_round * self.epochs_per_round

    def steps_until(self, epoch: int) -> int:
        return epoch * self.steps_per_epoch()

    def position(self, global_step: int) -> tuple[int, int]:
        steps_taken = global_step - self.first_step
        if self.experience is not None and steps_taken < self.steps_per_epoch():
            return self.rounds - 1, steps_taken
        return self.rounds, 0

    def sampled_prompts(self, solved: Solved = "any") -> list[dict[str, Any]]:
        """Return the training prompts that have been sampled so far, in the order of the data.

        Each is a dict with its `prompt`, its row's `columns`, its number of `samples`, and how many of those were
        `solved`, as pass@k counts it.

        Args:
            solved: Keep the prompts that were solved `never`, `sometimes` or `always`, those that stayed `unscored`,
                or `any` of them.
        """
        require_choice("solved", solved, get_args(Solved))
        require(
            self._loaded,
            "This data module has read no prompts. Call it after a `fit` in this process, or use `lit-rlhf prompts`.",
        )
        counts = self.selector.history.counts(solved)
        rows = []
        for key, prompt in self.prompts_by_key(counts, self.selector.stream_position):
            rows.append({"prompt": prompt.content, "columns": dict(prompt.columns), **counts[key]})
        if len(rows) < len(counts):
            rank_zero_warn(f"{len(counts) - len(rows):,} of the prompts are left out: the stream now gives other rows.")
        return rows

    # Set-up

    def attach(self, module: SamplingModule) -> None:
        """Read the prompts for this module's tokenizer. It runs on every rank, before a checkpoint is restored."""
        self.rounds_in_checkpoint = None
        self._columns_in_checkpoint = {}
        if module.raw_templates and not module.tasks and was_raw_format(self.prompts, vars(self)):
            self.chat = False
            self._loaded = None
        self.open(
            module.tokenizer,
            room=module.prompt_room(),
            tasks=module.tasks,
            processor=module.networks.processor,
            reward_columns=module.scorer.columns,
            code_tasks=None if module.raw_templates else module.scorer.code_tasks,  # An old run keeps its format.
            is_for_test=self._trainer.state.fn == "test",
        )
        if self._trainer.state.fn == "fit":
            self._begin_fit(module)

    def _begin_fit(self, module: SamplingModule) -> None:
        self.require_prompts()
        completions = self.prompts_per_round * module.group_size
        require(
            self.updates_per_round <= completions,
            f"`updates_per_round` is {self.updates_per_round}, but a round has only {completions} completions "
            f"(`prompts_per_round` {self.prompts_per_round} x `group_size` {module.group_size}).",
        )
        compares_scores = module.group_size > 1 and module.scorer.names
        require(
            self.prompt_selection != "adaptive" or compares_scores,
            "`prompt_selection: adaptive` looks for groups whose scores differ, so it needs a `reward` and a "
            "`group_size` of at least 2.",
        )
        collector = module.collector
        if self._trainer.global_step == 0:  # The run is new, or its checkpoint is still to be restored.
            self.selector = PromptSelector(module.scorer.names)
            self.experience = None
            self.first_step = 0
            collector.restart()
        elif collector is not self._last_collector or (collector.rounds, collector.cursor) != (
            self.rounds,
            self.cursor,
        ):
            collector.restart(rounds=self.rounds, cursor=self.cursor)  # Its queue holds another data module's prompts.
        self._follow(collector)
        self._drop_outdated_history()
        collector.begin_run(needs_logprobs=bool(self.rounds_ahead or module.loss_settings().importance_cap))

    def _drop_outdated_history(self) -> None:
        """Clear what the selector has learnt of other prompts or from other rewards than the run now has."""
        module = self._module
        history = self.selector.history
        if self.selector.count_under(module.solving_criteria()):
            self._notice = _COUNTS_CLEARED
            if self.selection == "adaptive":
                self._notice += _SKIPPING_GOES_ON
        has_other_prompts = self._fingerprint_of_history != self.fingerprint()
        self._fingerprint_of_history = self.fingerprint()
        if has_other_prompts or history.reward_names != module.scorer.names:
            if len(history):
                self._notice = _HISTORY_CLEARED
            self.selector.history = PromptHistory(module.scorer.names)

    def workload(self, module: SamplingModule) -> Workload:
        """Return the sizes of a round in which every completion reaches `max_new_tokens`."""
        typical_prompt, longest_prompt = self.prompt_lengths()
        new_tokens = module.sampling.token_limit
        held_out_new_tokens = module.val_sampling.token_limit
        longest_sequence = longest_prompt + module.completions_together * new_tokens
        agent = None
        if module.agent is not None:
            agent = AgentLimits(
                max_new_tokens=new_tokens,
                longest_prompt=longest_prompt,
                context_length=module.networks.context_length,
                is_divisible=module.divides_episodes,
                together=module.completions_together,
            )
            new_tokens = agent.largest_episode
            held_out_new_tokens = largest_episode(held_out_new_tokens, longest_prompt, agent.context_length)
            longest_sequence = agent.longest_sequence
        group_tokens = typical_prompt + module.group_size * new_tokens
        round_tokens = self.prompts_per_round * group_tokens
        held_out = min(self.num_held_out, self._held_out_batch_size())
        held_out_tokens = held_out * (typical_prompt + module.val_group_size * held_out_new_tokens)
        return Workload(
            typical_prompt=typical_prompt,
            longest_sequence=longest_sequence,
            step_tokens=math.ceil(round_tokens / self.updates_per_round),
            group_tokens=group_tokens,
            sampled_sequences=max(self.prompts_per_round * module.group_size, held_out * module.val_group_size),
            sampled_tokens=max(round_tokens, held_out_tokens),
            agent=agent,
        )

    # Validation, test and prediction

    def has_validation(self) -> bool:
        return self.val_prompts is not None or self.val_share > 0

    def val_dataloader(self) -> Loader:
        return self._held_out_loader("validate", "`val_prompts` or `val_share`")

    def test_dataloader(self) -> Loader:
        return self._held_out_loader("test", "`test_prompts`")

    def predict_dataloader(self) -> Loader:
        return self._held_out_loader("predict", "`test_prompts`")

    def _held_out_batch_size(self) -> int:
        if self.trainer is None:
            return HELD_OUT_PROMPTS_PER_DEVICE
        return HELD_OUT_PROMPTS_PER_DEVICE * Ranks.of(self.trainer).size

    def _held_out_loader(self, stage: Literal["validate", "test", "predict"], options: str) -> Loader:
        """Return a loader that gives every rank all the prompts. The collector deals them out."""
        prompts = self.held_out(stage)
        require(prompts, f"There are no prompts to {stage} on: set {options}.")
        if stage == "test":  # It has not read the training data, whose further columns a reward may need as None.
            prompts = [replace(prompt, columns={**self._columns_in_checkpoint, **prompt.columns}) for prompt in prompts]
        size = self._held_out_batch_size()
        starts = range(0, len(prompts), size)

        def batches() -> Iterator[PromptBatch]:
            count = _SANITY_CHECK_PROMPTS if self._trainer.sanity_checking else size
            for start in starts:
                yield PromptBatch(prompts[start : start + count], start)

        return Loader(batches, lambda: len(starts))

    # Checkpoints

    def settings(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in _SETTINGS}
        return settings | {"prompt_selection": self.selection} | self.describe_prompts()

    def stop_waiting(self) -> bool:
        return self._module.collector.stop()

    def finish_sampling(self) -> None:
        self._module.collector.finish_sampling()

    def state_dict(self) -> dict[str, Any]:
        """Return the place in the run: the collector's queue and cursor, and the round if it is not used up."""
        rounds_over, _ = self.position(self._trainer.global_step)
        experience = None
        if self.experience is not None and rounds_over < self.rounds:
            experience = _dump_experience(self.experience)
        return {
            "stepped_data": "rounds",
            **self._module.collector.state_dict(),
            "first_step": self.first_step,
            "experience": experience,
            "stream": self.stream_state(self.selector.stream_position),
            "selection": self.selector.state_dict(),
            **self.describe_data(),
        }

    def stream_state(self, position: int) -> dict[str, Any] | None:
        """Return what takes the stream back to this position, or None if the prompts are no stream."""
        if self.stream is None:
            return None
        return self.stream.state_dict(position)

    def describe_data(self) -> dict[str, Any]:
        """Return the part of the `state_dict` that no round changes."""
        return {
            "prompts": self.fingerprint(),
            "columns": self.column_digests(),
            "column_names": self.column_names(),
            "num_prompts": self.num_prompts,
            "may_be_misread": False,
            "settings": self.settings(),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rounds_in_checkpoint = state_dict.get("rounds")  # The checkpoint may be of a run that sampled none.
        self._columns_in_checkpoint = dict.fromkeys(state_dict.get("column_names", ()))
        if self.trainer is None or self.trainer.state.fn != "fit":
            return
        module = self._module
        collector = module.collector
        try:
            self.load_selection(state_dict, raw_templates=module.raw_templates)
            collector.load_state_dict(state_dict)
        except OtherData:
            if not self.resume_with_new_data:
                raise
            if self.stream:
                self.stream.restart()
            collector.restart(rounds=state_dict["rounds"], cursor=self._cursor_in_new_data(state_dict))
            self.selector = PromptSelector(module.scorer.names, collector.cursor)
            self._notice = _HISTORY_CLEARED
        self._drop_outdated_history()
        self._load_round(state_dict)

    def _load_round(self, state_dict: Mapping[str, Any]) -> None:
        self._follow(self._module.collector)
        self.first_step = state_dict["first_step"]
        self.experience = None
        if state_dict["experience"]:
            self.experience = _load_experience(state_dict["experience"])

    def load_selection(self, state: Mapping[str, Any], *, raw_templates: bool = False) -> None:
        """Restore the place in the prompts and their history. Raise `OtherData` if the state is of other prompts."""
        self._require_same_prompts(state, raw_templates=raw_templates)
        if self.stream:
            self.stream.load_state_dict(state["stream"])
        self.selector = PromptSelector([], state["cursor"])
        if state["selection"]:
            self.selector.load_state_dict(state["selection"])

    def _require_same_prompts(self, state: Mapping[str, Any], *, raw_templates: bool) -> None:
        fingerprints = {self.fingerprint()}
        if raw_templates and was_raw_format(self.prompts, vars(self)):
            fingerprints.add(self._fingerprint(chat=None))
        are_the_same = state["prompts"] in fingerprints
        if not are_the_same and state["may_be_misread"] and self.has_structured_prompts:
            warn_of_unchecked_data("prompts")
        elif not are_the_same or bool(state["stream"]) != bool(self.stream):
            raise OtherData("The checkpoint was made from other `prompts`, or another template.")
        for saved, current in zip(state["columns"], self.column_digests(), strict=False):
            edited = " and ".join(map(repr, _edited_columns(saved, current)))
            if edited:
                raise OtherData(f"The checkpoint was made from other `prompts`: their column {edited} has changed.")

    def _cursor_in_new_data(self, state: Mapping[str, Any]) -> int:
        """As many prompts as before keep their order, so the run keeps its place. Otherwise it starts a new pass."""
        if self.stream or state["stream"] or state["num_prompts"] != self.num_prompts:
            return 0
        return state["cursor"]


def experience_data(trainer: Trainer) -> ExperienceDataModule:
    """Return the data module of a Trainer that runs an on-policy algorithm."""
    return trainer.datamodule  # type: ignore[attr-defined]


def _edited_columns(saved: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """Return the columns whose digests have changed. One that has only been renamed has not."""
    renamed = {digest for name, digest in current.items() if name not in saved}
    return [name for name, digest in saved.items() if current.get(name) != digest and digest not in renamed]


def _dump_experience(experience: Experience) -> dict[str, Any]:
    """Return the experience as tensors and plain values."""
    fields = dict(vars(experience))
    dump = cache(dump_images)  # A group's images are then saved once.
    if experience.images:
        fields["images"] = [dump(images) for images in experience.images]
    if experience.contexts:
        fields["contexts"] = [
            [context._asdict() | {"images": dump(context.images)} for context in row] for row in experience.contexts
        ]
    return fields


def _load_experience(stored: Mapping[str, Any]) -> Experience:
    fields = dict(stored)
    if "images" in fields:
        fields["images"] = [load_images(images) for images in fields["images"]]
    if "contexts" in fields:
        fields["contexts"] = [[_load_context(context) for context in row] for row in fields["contexts"]]
    return Experience(**fields).to("cpu")


def _load_context(stored: Mapping[str, Any]) -> Context:
    on_host = {name: value.cpu() for name, value in stored.items() if isinstance(value, torch.Tensor)}
    return Context(**{**stored, **on_host, "images": load_images(stored["images"])})

"""From the completions of an optimizer step to each device's micro-batches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from lit_rlhf.core.errors import UsageError
from lit_rlhf.data.micro_batches import TokenBudget, arrange
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.experience import Batch, Experience
from lit_rlhf.rollout.round import TrainerState


@dataclass(frozen=True)
class Workload:
    """The tokens of a run.

    Attributes:
        typical_prompt: The median length of a prompt.
        longest_sequence: The most tokens that cannot be split: a prompt and its completion, or both sides of a pair.
        step_tokens: The most tokens in one optimizer step, over all devices.
        group_tokens: The most tokens in a group, with a prompt of the median length.
        sampled_sequences: The most completions that are sampled together. It is 0 for a module that samples nothing.
        sampled_tokens: The most tokens in those completions and their prompts.
    """

    typical_prompt: int = 1
    longest_sequence: int = 1
    step_tokens: int = 1
    group_tokens: int = 1
    sampled_sequences: int = 0
    sampled_tokens: int = 0


@runtime_checkable
class SteppedData(Protocol):
    """A data module whose place in the run follows from the count of optimizer steps, so that it resumes exactly.

    Its `state_dict` holds the key "stepped_data", and its `settings()` under "settings".
    """

    def attach(self, module: Any) -> None:
        """Read the data for this module's tokenizer. Runs on every rank, before a checkpoint is restored."""
        ...

    def format_settings(self) -> dict[str, Any]:
        """How prompts are formatted, which `generate` and an export must follow."""
        ...

    def workload(self, module: Any) -> Workload:
        """Return the sizes of the data, once it has been read."""
        ...

    def settings(self) -> dict[str, Any]:
        """Return what a resumed run reports if it has changed."""
        ...

    def preview_state(self, state: Mapping[str, Any]) -> None:
        """Take from a checkpoint's plain values what `steps_until` needs."""
        ...

    def steps_per_epoch(self) -> int: ...

    def steps_until(self, epoch: int) -> int:
        """Return how many optimizer steps the run has taken when this epoch begins."""
        ...

    def has_validation(self) -> bool: ...

    def position(self, global_step: int) -> tuple[int, int]:
        """The epochs that are over, and the optimizer steps taken in the next."""
        ...


class OtherData(UsageError):
    """The data is not that of the checkpoint's run."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause} Resume with the same data, or set the data module's `resume_with_new_data` to go on with this "
            "data and keep the weights and the optimizer's state."
        )


def warn_of_unchecked_data(setting: str) -> None:
    """Conversations are read in another way than when an earlier release took its digest of them."""
    rank_zero_warn(
        f"The `{setting}` do not give the tokens that they gave the checkpoint's run. Either they have changed, or the "
        "lit_rlhf that saved it misread their tool calls, reasoning, dialogues or text. The run goes on from its step."
    )


def stepped_data(trainer: Trainer) -> SteppedData | None:
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, SteppedData) else None


def planned_steps(trainer: Trainer) -> int | None:
    """Optimizer steps in the whole run; None if it has no end."""
    limits: list[float] = [trainer.max_steps]
    if trainer.state.fn == "fit" and (epochs := trainer.max_epochs or 0) > 0:
        data = stepped_data(trainer)
        limits += [data.steps_until(epochs) if data else trainer.estimated_stepping_batches]
    return min((int(limit) for limit in limits if 0 < limit < float("inf")), default=None)


def trainer_state(trainer: Trainer | None) -> TrainerState:
    if trainer is None:
        return TrainerState()
    progress = trainer.global_step, planned_steps(trainer) or 0, trainer.current_epoch
    return TrainerState(*progress, trainer.is_global_zero, not trainer.local_rank)


class Loader:
    """Sized, so that Lightning fetches no batch ahead: that would sample a round before the last update."""

    def __init__(self, batches: Callable[[], Iterator[Any]], length: Callable[[], int]) -> None:
        self._batches, self._length = batches, length

    def __len__(self) -> int:
        return self._length()

    def __iter__(self) -> Iterator[Any]:
        yield from self._batches()  # nothing runs until the first `next`; Lightning calls `iter` early, and twice

    # The data module keeps the place. Having these tells Lightning that the loader resumes.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def step_batches(
    step: Experience,
    weights: Tensor,
    rows: Tensor,
    budget: TokenBudget,
    ranks: Ranks,
    count: int = 1,
    *,
    together: int = 1,
) -> Iterator[Batch]:
    """Yield this rank's part of `rows` as `count` batches, each of one or more micro-batches.

    `weights` is each token's share of the step's loss. Each run of `together` rows stays in one micro-batch.
    """
    # Lightning averages over the batches of a step, and the strategy averages over the ranks.
    step = step.replace(weights=weights * ranks.size * count)
    waves, needs_checkpointing = arrange(step, rows, budget, ranks=ranks.size, fewest_waves=count, together=together)
    for index in range(count):
        micro_batches = [wave[ranks.rank] for wave in waves[index::count]]
        own_rows = [row for micro_batch in micro_batches for row in micro_batch]
        part = step.select(torch.tensor(own_rows)) if own_rows else step.filler_row()
        batch = Batch(**vars(part), filler=not own_rows)
        batch.micro_batch_sizes = tuple(map(len, micro_batches))
        batch.needs_checkpointing = needs_checkpointing
        yield batch

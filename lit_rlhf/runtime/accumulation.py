"""Runs each of Lightning's batches as the micro-batches that it holds, and sums their gradients.

Lightning fixes the number of batches in an epoch before a round is sampled, so it cannot count micro-batches. It gets
`accumulate_grad_batches` batches per optimizer step, and each of those holds as many micro-batches as the budget needs.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ParallelStrategy

from lit_rlhf.experience import Batch
from lit_rlhf.runtime.patches.lightning import is_accumulating, train_in_parts
from lit_rlhf.runtime.protocols import Algorithm
from lit_rlhf.strategies.zero import zero_stage


def train_in_micro_batches(trainer: Trainer, module: Algorithm) -> None:
    train_in_parts(trainer, _split, partial(_around_micro_batch, trainer, module))


def _split(batch: object) -> list[Any]:
    return batch.micro_batches() if isinstance(batch, Batch) else [batch]


@contextmanager
def _around_micro_batch(trainer: Trainer, module: Algorithm, micro_batch: object, is_last: bool) -> Iterator[None]:
    """Surround one forward and backward pass. Gradients are synchronised only in the last one of an optimizer step."""
    with ExitStack() as contexts:
        if zero_stage(trainer):
            engine: Any = trainer.model
            engine.set_gradient_accumulation_boundary(is_last and not is_accumulating(trainer))
        elif not is_last and isinstance(trainer.strategy, ParallelStrategy):
            contexts.enter_context(trainer.strategy.block_backward_sync())
        if isinstance(micro_batch, Batch) and micro_batch.needs_checkpointing:
            for network in module.networks.by_name().values():
                contexts.enter_context(network.checkpointing())
        yield
    if not is_last:
        module.heartbeat.sync()  # so that a signal need not wait for the whole step

"""The parts of `gpu_check` that test strategies and collectives on one GPU, each against a plain run."""

import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from benchmarks.gpu_card import Part
from benchmarks.gpu_runs import GAP_PER_ROUNDING, Watch, make_trainer
from lit_rlhf.distributed.ranks import Ranks
from lit_rlhf.distributed.strategy import full_tensor
from lit_rlhf.strategies import DeepSpeedStrategy
from tests.runs import PROMPTS, make_data, make_module, sgd

_COLLECTIVES = ("all_reduce", "all_gather_object")
_FP32_TOLERANCE = 1e-5


def strategies(part: Part) -> None:
    """Train with DDP and FSDP2 on one rank, over NCCL."""
    _compare(part, {"ddp": DDPStrategy, "fsdp2": ModelParallelStrategy})


def zero(part: Part) -> None:
    """Train with each ZeRO stage on one rank, over NCCL."""
    if part.lacks("deepspeed", tested="ZeRO"):
        return
    _compare(part, {f"zero{stage}": partial(DeepSpeedStrategy, stage=stage) for stage in (1, 2, 3)})


def two_ranks(part: Part) -> None:
    """Train with DDP on two ranks that share the device. NCCL refuses that, so they talk over gloo.

    They first take different micro-batches, and then split the tokens of each.
    """
    device = torch.device("cuda", 0) if part.card.is_gpu else torch.device("cpu")
    ddp = partial(DDPStrategy, parallel_devices=[device] * 2, process_group_backend="gloo")
    _compare(part, {"ddp": ddp, "context_parallel": ddp})


def _compare(part: Part, makers: dict[str, Callable[[], object]]) -> None:
    """Require each strategy to give the plain run's weights in fp32, and to train and validate in 16 bits."""
    environment = dict(os.environ)  # Lightning takes the ranks' address away when a run ends.
    plain_weights, _ = _tiny_run(part, "auto", "32-true")
    watch = Watch(part.card)
    _tiny_run(part, "auto", part.card.precision, watch)
    limit = GAP_PER_ROUNDING * watch.rounding
    for name, make_strategy in makers.items():
        split = 2 if name == "context_parallel" else 1
        try:
            with forced_collectives() as counts:
                os.environ.update(environment)
                weights, _ = _tiny_run(part, make_strategy(), "32-true", context_parallel_size=split)
                os.environ.update(environment)
                _, gap = _tiny_run(part, make_strategy(), part.card.precision, context_parallel_size=split)
        except Exception as error:
            traceback.print_exc()
            part.add_line("failed", f"{name}: {error!r}"[:500])
            continue
        difference = float(torch.stack([(weights[key] - plain_weights[key]).abs().max() for key in weights]).max())
        result = {"backend": dist.get_backend(), "ranks": dist.get_world_size(), "our_collectives": counts}
        part.report(**{name: result | {"difference_in_fp32": difference, "sampler_gap": gap, "gap_limit": limit}})
        part.require(
            difference < _FP32_TOLERANCE, f"{name}: a weight differs from the plain run's by {difference:.2g}."
        )
        part.require(gap <= limit, f"{name}: the sampler gap is {gap:.2g}, and rounding explains at most {limit:.2g}.")
        part.require(all(counts[collective] for collective in _COLLECTIVES), f"{name}: our collectives were skipped.")


def _tiny_run(
    part: Part, strategy: object, precision: str, *callbacks: Watch, context_parallel_size: int = 1
) -> tuple[dict, float]:
    """Train and validate a tiny model. Return its weights, and the sampler gap of its last round."""
    module = make_module(optimizer=sgd, context_parallel_size=context_parallel_size)
    data = make_data(val_prompts=PROMPTS[:2])
    options = {"strategy": strategy, "max_epochs": 2, "accumulate_grad_batches": 2, "callbacks": list(callbacks)}
    trainer = make_trainer(part.card, precision, check_val_every_n_epoch=2, **options)
    trainer.fit(module, datamodule=data)
    gap = float(trainer.callback_metrics["policy/sampler_gap"])
    weights = {name: full_tensor(parameter).float().cpu() for name, parameter in module.named_parameters()}
    trainer.validate(module, datamodule=data, verbose=False)
    return weights, gap


class _OneAsSeveral(int):
    """A number of ranks that is 1 in all arithmetic, and passes for several in `size > 1` and `size == 1`."""

    __hash__ = int.__hash__

    def __gt__(self, other: int) -> bool:
        return other <= 1

    def __eq__(self, other: object) -> bool:
        return other is self

    def __ne__(self, other: object) -> bool:
        return other is not self


@contextmanager
def forced_collectives() -> Iterator[Counter]:
    """Make the collectives that lit_rlhf skips on one rank. Yield the number of its calls of each."""
    ranks_of = Ranks.of
    one = _OneAsSeveral(1)
    counts: Counter = Counter()

    def as_several(trainer: Any) -> Ranks:
        ranks = ranks_of(trainer)
        if ranks.size == 1:
            return replace(ranks, size=one)
        return ranks

    def counted(name: str, collective: Callable, *arguments: Any, **options: Any) -> Any:
        if sys._getframe(1).f_globals["__name__"].startswith("lit_rlhf."):
            counts[name] += 1
        return collective(*arguments, **options)

    with ExitStack() as patches:
        patches.enter_context(patch.object(Ranks, "of", as_several))
        for name in _COLLECTIVES:
            patches.enter_context(patch.object(dist, name, partial(counted, name, getattr(dist, name))))
        yield counts

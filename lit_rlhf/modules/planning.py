"""Describes a module, its data and its Trainer to the memory plan, and refuses a run that cannot fit."""

from collections.abc import Callable
from dataclasses import replace

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_warn

from lit_rlhf.core.errors import UsageError
from lit_rlhf.data.micro_batches import Layout
from lit_rlhf.distributed.hardware import Hardware
from lit_rlhf.distributed.strategy import offloads_optimizer, offloads_parameters, optimizer_class, zero_stage
from lit_rlhf.memory.advice import explain_misfit
from lit_rlhf.memory.job import Job, Sharding
from lit_rlhf.memory.plan import Plan, make_plan
from lit_rlhf.memory.shapes import ModelShape
from lit_rlhf.models.attention import is_checkpointing
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.parts import has_mixers
from lit_rlhf.models.policy import Policy


def describe_job(networks: Networks, trainer: Trainer, hardware: Hardware, optimizer: Callable | None) -> Job:
    """Return the part of a job that every module has. The networks need not hold weights."""
    shapes = {}
    for name, network in networks.by_name().items():
        shapes[name] = ModelShape.of(network.model, quantized=bool(networks.quantization))
    if not isinstance(networks.policy, Policy):  # a reward model computes no logits over the vocabulary
        shapes["policy"] = replace(shapes["policy"], vocabulary=1)
    trained = [network for name, network in networks.by_name().items() if shapes[name].trained]
    return Job(
        models=shapes,
        hardware=hardware,
        sharding=_sharding(trainer),
        offloads_optimizer=offloads_optimizer(trainer),
        offloads_parameters=offloads_parameters(trainer),
        half_precision="16" in trainer.precision,
        optimizer_bytes=_optimizer_bytes(optimizer),
        loading_bytes=_loading_bytes(networks, shapes["policy"]),
        layout=_layout(networks),
        can_checkpoint=all(network.can_checkpoint for network in trained),
        gradient_checkpointing=all(network.can_checkpoint and is_checkpointing(network.model) for network in trained),
        head_bytes=networks.head_bytes,
    )


def _sharding(trainer: Trainer) -> Sharding:
    if isinstance(trainer.strategy, ModelParallelStrategy):
        return "fsdp2"
    by_stage: tuple[Sharding, ...] = ("none", "zero1", "zero2", "zero3")
    return by_stage[zero_stage(trainer)]


def _loading_bytes(networks: Networks, policy: ModelShape) -> int:
    if networks.quantization:  # the file's 16 bits
        return 2
    loads_as_kept = networks.has_dtype or policy.is_quantized
    return 0 if loads_as_kept else 4


def _layout(networks: Networks) -> Layout:
    if not networks.expects_fast_paths:
        return "padded"
    has_recurrent_layers = any(has_mixers(network.model) for network in networks.by_name().values())
    return "repeated" if has_recurrent_layers else "shared"


def _optimizer_bytes(optimizer: Callable | None) -> float:
    """Return the bytes of state for each parameter. An optimizer that is not known counts as Adam."""
    name = getattr(optimizer_class(optimizer), "__name__", "")
    if "8bit" in name:
        return 2
    if name == "SGD":
        return 4 if getattr(optimizer, "keywords", {}).get("momentum") else 0
    return {"Adafactor": 0, "Muon": 4, "Lion": 4, "RMSprop": 4, "Adagrad": 4}.get(name, 8)


def without_training(job: Job) -> Job:
    """Return the job of a Trainer that only validates, tests or predicts."""
    return replace(job, models={name: model.frozen(mixed_precision=False) for name, model in job.models.items()})


def require_fit(plan: Plan) -> None:
    """Refuse a run that no budget can make fit. Sizes that the user set are theirs to choose, and get a warning."""
    plan = plan.after_loading()
    if plan.fits:
        return
    with_default_sizes = make_plan(replace(plan.job, micro_batch_tokens=None, cache_tokens=None)).after_loading()
    if not with_default_sizes.fits:
        raise UsageError(explain_misfit(with_default_sizes))
    rank_zero_warn(explain_misfit(plan))


def require_room_to_load(job: Job) -> None:
    """Refuse a policy that outgrows the host by itself, before loading it has the process killed."""
    plan = make_plan(job)
    if plan.peak.host > job.hardware.host_bytes:
        raise UsageError(explain_misfit(plan))

"""Describes a module, its data and its Trainer to the memory plan, and refuses a run that cannot fit."""

from collections.abc import Callable
from dataclasses import replace

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_warn
from torch import nn

from lit_rlhf.core.errors import UsageError
from lit_rlhf.data.steps import Layout
from lit_rlhf.distributed.hardware import Hardware
from lit_rlhf.distributed.strategy import (
    mixed_dtype,
    offloads_optimizer,
    offloads_parameters,
    optimizer_class,
    shards_weights,
    zero_stage,
)
from lit_rlhf.memory.advice import explain_misfit
from lit_rlhf.memory.job import Job, Sharding
from lit_rlhf.memory.plan import Plan, make_plan
from lit_rlhf.memory.shapes import ModelShape
from lit_rlhf.models.attention import is_checkpointing
from lit_rlhf.models.networks import Networks
from lit_rlhf.models.parts import contains_recurrent_layers
from lit_rlhf.models.policy import Policy

_SHARDING_BY_ZERO_STAGE: tuple[Sharding, ...] = ("none", "zero1", "zero2", "zero3")
_ADAM_STATE_BYTES = 8  # for each parameter
_STATE_BYTES = {"Adafactor": 0, "Muon": 4, "Lion": 4, "RMSprop": 4, "Adagrad": 4}


def plan_job(job: Job, *, trains: bool, previous: Plan | None) -> Plan:
    """Return the job's memory plan. A plan for training must fit, which is checked unless it equals `previous`."""
    if not trains:
        frozen_models = {name: model.frozen(mixed_precision=False) for name, model in job.models.items()}
        return make_plan(replace(job, models=frozen_models))
    plan = make_plan(job)
    if plan != previous:
        _require_fit(plan)
    return plan


def _require_fit(plan: Plan) -> None:
    """Refuse a run that no budget can make fit. Sizes that the user set are theirs to choose, and get a warning."""
    plan = plan.after_loading()
    if plan.fits:
        return
    with_default_sizes = make_plan(replace(plan.job, micro_batch_tokens=None, cache_tokens=None)).after_loading()
    if not with_default_sizes.fits:
        raise UsageError(explain_misfit(with_default_sizes))
    rank_zero_warn(explain_misfit(plan))


def require_room_to_load(networks: Networks, trainer: Trainer, hardware: Hardware, optimizer: Callable | None) -> None:
    """Refuse a policy that outgrows the host by itself, before loading it has the process killed."""
    if isinstance(networks.source, nn.Module):  # It is in memory already.
        return
    outline = networks.policy_outline(mixed_dtype(trainer))
    plan = make_plan(describe_job(outline, trainer, hardware, optimizer))
    if plan.peak.host > hardware.host_bytes:
        raise UsageError(explain_misfit(plan))


def describe_job(networks: Networks, trainer: Trainer, hardware: Hardware, optimizer: Callable | None) -> Job:
    """Return the part of a job that every module has. The networks need not hold weights."""
    shapes = {}
    for name, network in networks.by_name().items():
        shapes[name] = ModelShape.of(network.model, quantized=bool(networks.quantization))
    if not isinstance(networks.policy, Policy):  # A reward model computes no logits over the vocabulary.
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
        loading_bytes=_loading_bytes(networks, trainer),
        layout=_layout(networks),
        can_checkpoint=all(network.can_checkpoint for network in trained),
        gradient_checkpointing=all(network.can_checkpoint and is_checkpointing(network.model) for network in trained),
        head_bytes=networks.head_bytes,
    )


def _sharding(trainer: Trainer) -> Sharding:
    if isinstance(trainer.strategy, ModelParallelStrategy):
        return "fsdp2"
    return _SHARDING_BY_ZERO_STAGE[zero_stage(trainer)]


def _optimizer_bytes(optimizer: Callable | None) -> float:
    """Return the bytes of state for each parameter. An optimizer that is not known counts as Adam."""
    name = getattr(optimizer_class(optimizer), "__name__", "")
    if "8bit" in name:
        return 2
    if name == "SGD":
        has_momentum = getattr(optimizer, "keywords", {}).get("momentum")
        return 4 if has_momentum else 0
    return _STATE_BYTES.get(name, _ADAM_STATE_BYTES)


def _loading_bytes(networks: Networks, trainer: Trainer) -> int:
    """Return the bytes that a parameter takes until its whole model has loaded, or 0 if it can stay in its file."""
    policy = networks.policy
    if policy.has_experts and shards_weights(trainer):  # Each layer's experts are sharded as soon as they are read.
        return 0
    if vars(policy.model).get("is_dequantized"):
        return 4
    if policy.has_experts and networks.quantization:  # They are stacked in 16 bits, and quantised afterwards.
        return 2
    return 0


def _layout(networks: Networks) -> Layout:
    """Return how a micro-batch will be laid out: padded, or packed with each prompt repeated or shared."""
    if not networks.expects_fast_paths:
        return "padded"
    has_recurrent_layers = any(contains_recurrent_layers(network.model) for network in networks.by_name().values())
    if has_recurrent_layers:
        return "repeated"
    return "shared"

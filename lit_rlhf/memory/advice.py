"""Explains why a job does not fit in memory, and lists the changes that would make it fit, cheapest first."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from lit_rlhf.data.steps import AgentLimits
from lit_rlhf.memory import footprint
from lit_rlhf.memory.job import Job
from lit_rlhf.memory.plan import Plan, make_plan

_MAX_DEVICES = 1024
_DEVICES_PER_HOST = 8
_MIN_SEQUENCE_TOKENS = 256  # Few tasks could do with shorter sequences.
_LORA = "train LoRA adapters (`lora: {r: 16}`)"
_ZERO3 = "shard the weights with ZeRO-3 (`strategy: deepspeed_stage_3`)"
_LOCKSTEP = "sample from the sharded weights, which is slow (`lockstep: true`)"
_VLLM = "sample through vLLM on other devices (a `VLLMSampler` as `sampler`)"

Change = tuple[str, Job]  # A change is a description of what to do, and the job afterwards.


def gigabytes(count: float) -> str:
    """Format a number of bytes in GB, or in MB if it is small."""
    if count >= 1e8:
        return f"{count / 1e9:,.1f} GB"
    return f"{count / 1e6:,.1f} MB"


def explain_misfit(plan: Plan) -> str:
    """Return which phase of a plan does not fit, and what to change."""
    hardware = plan.job.hardware
    if hardware.gpu_bytes is not None and plan.peak.device > hardware.gpu_bytes:
        phase = max(plan.phases, key=lambda name: plan.phases[name].device)
        need = f"{gigabytes(plan.peak.device)} on each GPU, which has {gigabytes(hardware.gpu_bytes)}"
    else:
        phase = max(plan.phases, key=lambda name: plan.phases[name].host)
        need = f"{gigabytes(plan.peak.host)} on the host, which has {gigabytes(hardware.host_bytes)}"
    lines = [f"The run does not fit in memory: its {phase} phase needs about {need}."]
    if _cannot_sample(plan.job):
        least = gigabytes(footprint.least_to_sample(plan.job))
        lines.append(
            f"To sample, each GPU needs {least} for a whole copy of the policy and the KV cache of the longest "
            f"sequence. More GPUs do not reduce that. To keep this policy and this length, {_VLLM}."
        )
    changes = fitting_changes(plan.job)
    if not changes:
        lines.append("No single change makes it fit. Combine several, or use a smaller model or a larger machine.")
    else:
        lines.append(f"The cheapest change that fits: {changes[0]}.")
    lines += [f"This would fit too: {change}." for change in changes[1:]]
    return "\n".join(lines)


def _cannot_sample(job: Job) -> bool:
    """Return whether the built-in sampler would not fit on a GPU even if that held nothing else."""
    gpu_bytes = job.hardware.gpu_bytes
    return gpu_bytes is not None and job.samples_locally and footprint.least_to_sample(job) > gpu_bytes


def fitting_changes(job: Job) -> list[str]:
    """Return the cheapest change of each kind with which the job fits."""
    kinds = (
        _sizes,
        _precision,
        _reward_models,
        _sharding,
        _vllm,
        _adapters,
        _offload,
        _more_devices,
        _context_parallelism,
        _lockstep,
        _shorter_sequences,
    )
    descriptions = []
    for changes_of_one_kind in kinds:
        for description, changed_job in changes_of_one_kind(job):
            plan = make_plan(changed_job)
            if not plan.fits:
                continue
            if plan.expects_offload or (changed_job.offloads_optimizer and not job.offloads_optimizer):
                description += f", if the host has {gigabytes(plan.peak.host)}"
            descriptions.append(description)
            break
    return descriptions


def split_that_avoids_offload(job: Job) -> int | None:
    """Return the smallest `context_parallel_size` with which the job fits and offloads no activations, if any does."""
    for size in _larger_split_sizes(job):
        plan = make_plan(replace(job, context_parallel_size=size))
        if plan.fits and not plan.expects_offload:
            return size
    return None


def _larger_split_sizes(job: Job) -> Iterator[int]:
    """Yield each larger `context_parallel_size` that divides the devices of a host, doubling from the job's own."""
    if job.layout != "shared":  # Only attention on the fast path can be split.
        return
    size = 2 * job.context_parallel_size
    while job.hardware.devices_per_host % size == 0:
        yield size
        size *= 2


def _sizes(job: Job) -> Iterator[Change]:
    """Yield the changes that let the plan choose a size that the user has set."""
    if job.micro_batch_tokens:
        yield "leave `micro_batch_tokens` unset", replace(job, micro_batch_tokens=None)
    if job.cache_tokens:
        yield "leave `cache_tokens` unset", replace(job, cache_tokens=None)
    if job.micro_batch_tokens and job.cache_tokens:
        unset = replace(job, micro_batch_tokens=None, cache_tokens=None)
        yield "leave `micro_batch_tokens` and `cache_tokens` unset", unset


def _precision(job: Job) -> Iterator[Change]:
    if job.on_gpu and not job.half_precision:
        yield "use mixed precision (`precision: bf16-mixed`)", replace(job, half_precision=True)


def _reward_models(job: Job) -> Iterator[Change]:
    halved = tuple(
        replace(model, trained=0, frozen_bytes=min(model.weight_bytes, 2 * model.parameters))
        for model in job.reward_models
    )
    yield "load the reward model in 16 bits (its `dtype: bfloat16`)", replace(job, reward_models=halved)


def _sharding(job: Job) -> Iterator[Change]:
    if job.hardware.devices == 1:
        return
    yield "shard the optimizer with ZeRO-2 (`strategy: deepspeed_stage_2`)", replace(job, sharding="zero2")
    if not job.policy.is_quantized:
        yield _ZERO3, replace(job, sharding="zero3")


def _through_vllm(job: Job) -> Job:
    return replace(job, samples_locally=False, lockstep=False)


def _and_through_vllm(job: Job, changes: Iterable[Change]) -> Iterator[Change]:
    """Yield the changes, and then each of them again with sampling through vLLM, if the job's GPUs sample now."""
    changes = list(changes)
    yield from changes
    if job.on_gpu and job.samples_locally:
        for description, changed_job in changes:
            yield f"{description}, and {_VLLM}", _through_vllm(changed_job)


def _vllm(job: Job) -> Iterator[Change]:
    if not (job.on_gpu and job.samples_locally):
        return
    yield _VLLM, _through_vllm(job)
    if not _any_fits(_sharding(job)):
        yield from _and_through_vllm(job, _sharding(job))


def _any_fits(changes: Iterable[Change]) -> bool:
    return any(make_plan(changed_job).fits for _, changed_job in changes)


def _with_lora(job: Job) -> Job:
    """Return the job with LoRA adapters. It needs no reference model, because the frozen base serves as one."""
    models = {name: model for name, model in job.models.items() if name != "reference"}
    adapted = {name: model.with_lora(mixed_precision=job.half_precision) for name, model in models.items()}
    return replace(job, models=adapted)


def _adapters(job: Job) -> Iterator[Change]:
    adapted = job
    if not job.policy.has_adapter:
        adapted = _with_lora(job)
        yield _LORA, adapted
    quantized = {name: model.in_four_bits() for name, model in adapted.models.items()}
    if not job.shards_weights:
        yield "use QLoRA (`lora: {r: 16}` and `quantization: nf4`)", replace(adapted, models=quantized, loading_bytes=2)
    if job.hardware.devices > 1 and not job.policy.has_adapter:
        yield from _and_through_vllm(job, [(f"{_LORA}, and {_ZERO3}", replace(adapted, sharding="zero3"))])


def _offload(job: Job) -> Iterator[Change]:
    if job.on_gpu and not job.offloads_optimizer:
        offloaded = replace(job, sharding="zero2", offloads_optimizer=True)
        yield "offload the optimizer (`strategy: deepspeed_stage_2_offload`)", offloaded


def _more_devices(job: Job) -> Iterator[Change]:
    """Yield the job under ZeRO-3 on ever more GPUs, first with the built-in sampler and then with vLLM."""
    if _any_fits(_sharding(job)):  # Sharding over the present devices is enough.
        return
    if _any_fits(_vllm(job)):  # With vLLM, the present devices are enough.
        yield from _on_more_devices(job)
    else:
        yield from _and_through_vllm(job, _on_more_devices(job))


def _on_more_devices(job: Job) -> Iterator[Change]:
    if not job.on_gpu or job.policy.is_quantized:
        return
    devices = 2 * job.hardware.devices
    while devices <= _MAX_DEVICES:
        hardware = replace(job.hardware, devices=devices, devices_per_host=min(devices, _DEVICES_PER_HOST))
        description = f"use {devices} devices"
        if job.sharding != "zero3":
            description += f", and {_ZERO3}"
        yield description, replace(job, hardware=hardware, sharding="zero3")
        devices *= 2


def _with_each_sharding(job: Job) -> Iterator[Change]:
    """Yield the job as it is, which has an empty description, and then under ZeRO-3 on ever more devices."""
    yield "", job
    if job.sharding != "zero3" and job.hardware.devices > 1 and not job.policy.is_quantized:
        yield _ZERO3, replace(job, sharding="zero3")
    yield from _on_more_devices(job)


def _joined(*descriptions: str) -> str:
    return ", and ".join(filter(None, descriptions))


def _context_parallelism(job: Job) -> Iterator[Change]:
    """Yield the job with each micro-batch split over ever more devices of a host, where it needs that to fit."""
    changes = []
    for description, sharded in _with_each_sharding(job):
        if make_plan(_through_vllm(sharded)).fits:
            break
        for size in _larger_split_sizes(sharded):
            split = f"split each micro-batch over {size} devices (`context_parallel_size: {size}`)"
            changes.append((_joined(description, split), replace(sharded, context_parallel_size=size)))
    yield from _and_through_vllm(job, changes)


def _lockstep(job: Job) -> Iterator[Change]:
    """Yield the job with sampling from ZeRO-3's shards, on the fewest devices, unless it then fits without that."""
    if job.lockstep or not job.samples_locally:
        return
    for description, sharded in _with_each_sharding(job):
        if make_plan(sharded).fits:
            return
        if sharded.sharding == "zero3":
            yield _joined(description, _LOCKSTEP), replace(sharded, lockstep=True)


def _shorter_sequences(job: Job) -> Iterator[Change]:
    if job.workload.agent is not None:
        yield from _shorter_episodes(job, job.workload.agent)
        return
    options = "the data's `max_tokens`"
    if job.workload.sampled_sequences:
        options = "the sum of the data's `max_prompt_tokens` and of `sampling.max_new_tokens`"
    tokens = job.workload.longest_sequence // 2
    while tokens >= _MIN_SEQUENCE_TOKENS:
        workload = replace(job.workload, longest_sequence=tokens)
        yield f"lower {options} to {tokens:,}", replace(job, workload=workload)
        tokens //= 2


def _shorter_episodes(job: Job, limits: AgentLimits) -> Iterator[Change]:
    """Yield ever lower limits. An agent's sequences are longer than its limit, which leaves out the opening request."""
    tokens = limits.max_new_tokens // 2
    while tokens >= _MIN_SEQUENCE_TOKENS:
        lower = replace(limits, max_new_tokens=tokens)
        workload = replace(job.workload, agent=lower, longest_sequence=lower.longest_sequence)
        yield f"lower `sampling.max_new_tokens` to {tokens:,}", replace(job, workload=workload)
        tokens //= 2

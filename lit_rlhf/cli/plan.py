"""`lit-rlhf plan` works out the memory that a config needs, without loading weights."""

import math
import sys
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Trainer

from lit_rlhf._patches.console import without_trainer_messages
from lit_rlhf.cli.preview import open_prompts, require_matching_data
from lit_rlhf.core.errors import require, require_number
from lit_rlhf.distributed.hardware import Hardware, total_bytes, total_host_bytes
from lit_rlhf.distributed.strategy import require_fp32_weights
from lit_rlhf.memory.advice import explain_misfit, gigabytes, split_that_avoids_offload
from lit_rlhf.memory.plan import Plan, make_plan
from lit_rlhf.modules.base import PolicyModule
from lit_rlhf.modules.sampling import SamplingModule
from lit_rlhf.runtime.refusals import refuse_tensor_parallelism

# A run that needs more than this share of the memory is reported as only just fitting.
_TIGHT_SHARE = 0.9
_SHORT_EPISODE_TOKENS = 1024
_STRATEGY_NAMES = {"none": "no sharding", "zero1": "ZeRO-1", "zero2": "ZeRO-2", "zero3": "ZeRO-3", "fsdp2": "FSDP2"}


def plan_of(module: PolicyModule, data: Any, trainer: Trainer, hardware: Hardware) -> Plan:
    """Return the plan of a module whose networks are not built yet. They are then built without weights."""
    require_matching_data(module, data)
    require_fp32_weights(trainer)
    refuse_tensor_parallelism(trainer)
    module.networks.without_weights = True
    module.trainer = trainer
    data.trainer = trainer
    module.check_strategy()
    module.build()
    if isinstance(module, SamplingModule):
        open_prompts(module, data)
    return make_plan(module.describe_job(hardware, data.workload(module)))


def show_plan(module: PolicyModule, data: Any, trainer: Trainer, hardware: Hardware) -> None:
    """Print the plan, and exit with 1 if the run does not fit."""
    plan = plan_of(module, data, trainer, hardware)
    for section in (_describe_job(plan, module), _describe_phases(plan), _describe_sizes(plan)):
        print(section, end="\n\n")
    if isinstance(module, SamplingModule) and module.agent is not None:
        print(_describe_short_episodes(plan), end="\n\n")
    if not plan.fits:
        print(explain_misfit(plan))
        sys.exit(1)
    print(_describe_fit(plan))


def planned_hardware(trainer_config: dict[str, Any], gpu_memory: float | None) -> Hardware:
    """Return the machines that a config asks for: GPUs of `gpu_memory` gigabytes, or else those of this machine."""
    accelerator = trainer_config["accelerator"]
    visible_gpus = 0
    if accelerator != "cpu":
        visible_gpus = torch.cuda.device_count()
    gpu_bytes = None
    host_bytes: float = total_host_bytes()
    if gpu_memory is not None:
        require_number("--gpu-memory", gpu_memory, positive=True)
        gpu_bytes = gpu_memory * 1e9
        host_bytes = math.inf  # The run is for another machine, whose host is not known.
    elif visible_gpus:
        gpu_bytes = total_bytes(torch.device("cuda", 0))
    else:
        require(
            accelerator not in ("gpu", "cuda"),
            "The config asks for a GPU, and this machine has none. Give its size, as in `--gpu-memory 80`.",
        )
    per_host = _device_count(trainer_config["devices"], available=max(1, visible_gpus))
    return Hardware(gpu_bytes, host_bytes, per_host * trainer_config["num_nodes"], per_host)


def planning_trainer(trainer_config: dict[str, Any], hardware: Hardware) -> Trainer:
    """Return a Trainer on the CPU with the strategy and precision that `fit` would have. It never runs."""
    precision = trainer_config["precision"]
    if precision is None and hardware.gpu_bytes is not None:
        precision = "bf16-mixed"
    if str(precision) in ("16", "16-mixed"):  # A CPU does not offer fp16, and bf16 takes the same memory.
        precision = "bf16-mixed"
    with without_trainer_messages():
        return Trainer(
            accelerator="cpu",
            devices=hardware.devices,
            strategy=trainer_config["strategy"],
            precision=precision,
            logger=False,
            enable_checkpointing=False,
        )


def _device_count(devices: int | str | list[int], available: int) -> int:
    """Return how many devices the Trainer's `devices` selects, in any of the forms that it takes."""
    if isinstance(devices, list):
        return len(devices)
    if str(devices) in ("auto", "-1"):
        return available
    if "," in str(devices):
        return len(str(devices).strip(", ").split(","))
    require(str(devices).isdigit() and int(devices), f"`trainer.devices` is {devices!r}, which counts no devices.")
    return int(devices)


def _describe_job(plan: Plan, module: PolicyModule) -> str:
    """Return the lines on the models, the hardware and the longest sequence."""
    job = plan.job
    lines = []
    for name, model in job.models.items():
        lines.append(f"{name.capitalize()}: {model.parameters:,} parameters, of which {model.trained:,} train.")
    for model in job.reward_models:
        lines.append(f"Reward model: {model.parameters:,} parameters, in {gigabytes(model.weight_bytes)}.")
    lines.append(_describe_hardware(plan))
    content = "one example"
    if isinstance(module, SamplingModule) and module.agent is not None:
        part = "longest branch" if module.divides_episodes else "largest episode"
        content = f"the agent's {part} that `sampling.max_new_tokens` and the context allow"
    elif job.workload.sampled_sequences:
        content = "the longest prompt and `sampling.max_new_tokens`"
    lines.append(f"Longest sequence: {job.workload.longest_sequence:,} tokens, for {content}.")
    return "\n".join(lines)


def _describe_hardware(plan: Plan) -> str:
    job = plan.job
    hardware = job.hardware
    if hardware.gpu_bytes is None:
        devices = f"{hardware.devices} CPU process(es) on a host of {gigabytes(hardware.host_bytes)}"
    else:
        devices = f"{hardware.devices} GPU(s) of {gigabytes(hardware.gpu_bytes)}"
    precision = "mixed precision" if job.half_precision else "fp32"
    strategy = _STRATEGY_NAMES[job.sharding]
    if job.offloads_optimizer:
        strategy += " with offload"
    if job.context_parallel_size > 1:
        strategy += f", and each micro-batch split over {job.context_parallel_size} devices"
    return f"Hardware: {devices}, in {precision}, with {strategy}."


def _describe_phases(plan: Plan) -> str:
    """Return a table of the memory that each phase of a round needs, on each device and on each host."""
    lines = [f"{'Phase':<10}{'Each device':>14}{'Each host':>14}"]
    for name, phase in {**plan.phases, "peak": plan.peak}.items():
        device_bytes = phase.device
        if not plan.job.on_gpu:
            device_bytes = phase.host / plan.job.hardware.devices_per_host
        on_device = gigabytes(device_bytes) if device_bytes else "-"
        lines.append(f"{name:<10}{on_device:>14}{gigabytes(phase.host):>14}")
    if not plan.job.on_gpu:
        lines.append("On a CPU, a device is a process, and its memory is part of the host's.")
    return "\n".join(lines)


def _describe_sizes(plan: Plan) -> str:
    """Return the lines on what the plan has chosen: the micro-batch size, gradient checkpointing and the KV cache."""
    budget = plan.budget
    if not plan.fits and budget.tokens == 1:
        return "No memory is left for a micro-batch."
    lines = [f"Micro-batch budget: {budget.tokens:,} tokens (`micro_batch_tokens`)."]
    lines += _describe_savings(plan)
    if plan.cache_tokens:
        lines.append(f"KV cache: {plan.cache_tokens:,} tokens, {gigabytes(plan.cache_bytes)} (`cache_tokens`).")
    else:
        lines.append("KV cache: none, because the training devices do not sample.")
    return "\n".join(lines)


def _describe_savings(plan: Plan) -> list[str]:
    """Return the lines on how the update saves memory: gradient checkpointing, tiles, and offload to the host."""
    budget = plan.budget
    long_steps = f"each step that has a sequence of over {budget.checkpointing_above:,} tokens"
    if not plan.expects_checkpointing:
        return ["Gradient checkpointing: off."]
    lines = [f"Gradient checkpointing: on in {long_steps}."]
    if plan.job.gradient_checkpointing:
        lines = ["Gradient checkpointing: on."]
    if plan.expects_tiles:
        above = f"{budget.checkpointing_above:,}"
        lines.append(f"Above {above} tokens, the MLPs work in tiles of {budget.tile_tokens:,} tokens.")
    if budget.checkpointed_tokens > budget.tokens and plan.has_long_steps:
        lines.append(f"With checkpointing, the budget rises to {budget.checkpointed_tokens:,} tokens.")
    if plan.expects_offload:
        length = round(budget.offloading_above * plan.job.context_parallel_size)
        size = gigabytes(plan.offloaded_bytes)
        lines.append(f"Above {length:,} tokens, activations are offloaded to the host's RAM, and take up to {size}.")
        split = split_that_avoids_offload(plan.job)
        if split:
            lines.append(f"With `context_parallel_size: {split}`, none would be offloaded.")
    return lines


def _describe_short_episodes(plan: Plan) -> str:
    """Return how much less an agent needs that stays far below its limits, as most do."""
    job = plan.job
    tokens = min(job.workload.longest_sequence, _SHORT_EPISODE_TOKENS)
    short_plan = make_plan(replace(job, workload=replace(job.workload, longest_sequence=tokens, agent=None)))
    update = short_plan.phases["update"]
    need = update.device if job.on_gpu else update.host
    return (
        "These figures are for the most that the agent's limits allow, since nothing else says what it will send. "
        f"With episodes of up to {tokens:,} tokens, the update needs {gigabytes(need)}."
    )


def _describe_fit(plan: Plan) -> str:
    """Return the verdict on a plan that fits."""
    hardware = plan.job.hardware
    used = plan.peak.host / hardware.host_bytes
    if hardware.gpu_bytes is not None:
        used = plan.peak.device / hardware.gpu_bytes
    verdict = "The run fits."
    if used > _TIGHT_SHARE:
        verdict = f"The run only just fits, in {used:.0%} of the memory. The estimate's error may exceed what is left."
    if hardware.host_bytes == math.inf:
        verdict += f" Check that each host has {gigabytes(plan.peak.host)} of memory: this plan does not know the host."
    return verdict

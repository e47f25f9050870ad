"""The bytes that each part of a run takes on one rank. docs/memory.md explains the formulas."""

from typing import NamedTuple

from lit_rlhf.generation.builtin import MOST_MERGED
from lit_rlhf.generation.cache import LOGIT_COPIES
from lit_rlhf.generation.scheduler import MAX_ROWS, PREFILL_TOKENS
from lit_rlhf.memory.job import Job
from lit_rlhf.memory.shapes import ModelShape

PROCESS_BYTES = 0.6e9  # Python with torch, transformers and Lightning imported
_CUDA_BYTES = 0.8e9  # the context, the loaded kernels and the libraries' workspaces
_ZERO_BUCKET = 200_000_000  # Lightning's `reduce_bucket_size`, in numbers. ZeRO holds two such buckets
_ZERO3_LIVE_PARAMETERS = 1_000_000_000  # DeepSpeed's `stage3_max_live_parameters`
_DENSE_LOGIT_COPIES = 6  # in fp32, when autograd takes the softmax and the entropy of all the logits
_REWARD_BATCH = 16


class Bytes(NamedTuple):
    device: float
    host: float = 0.0


def resident(job: Job) -> Bytes:
    """Return what is held in every phase: the weights, the optimizer's state and the reward models."""
    devices = job.hardware.devices
    if job.uses_deepspeed:
        weights = float(job.working_bytes * job.parameters)
        if job.policy.is_quantized:
            weights = sum(model.frozen_bytes for model in job.models.values()) + job.working_bytes * job.trained
        master_weights = 0 if job.sharding == "zero3" and not job.half_precision else 4
        optimizer = (job.optimizer_bytes + master_weights) * job.trained / devices
    else:
        weights = sum(model.weight_bytes for model in job.models.values())
        optimizer = job.optimizer_bytes * job.trained
    if job.shards_weights:
        weights /= devices
    if job.sharding == "fsdp2":
        optimizer /= devices

    device = _unshardable(job)
    host = PROCESS_BYTES
    if job.sharding == "none" and devices > 1:
        device += 4 * job.trained  # DDP's buckets
    if job.offloads_optimizer:
        host += optimizer + 4 * job.trained / devices  # with the gradient that the host steps on
    else:
        device += optimizer
    if job.offloads_parameters:
        host += weights
    else:
        device += weights
    return Bytes(device, host)


def _unshardable(job: Job) -> float:
    reward_models = sum(model.weight_bytes for model in job.reward_models)
    return reward_models + (_CUDA_BYTES if job.on_gpu else 0)


def loading(job: Job) -> Bytes:
    """Return the peak while the models load. They load on the host, one at a time, and frozen ones are then cast."""
    kept = [model.weight_bytes for model in job.models.values()]
    as_loaded = [job.loading_bytes * model.parameters for model in job.models.values()]
    host = sum(kept) + max(0, *(before - after for before, after in zip(as_loaded, kept, strict=True)))
    if job.sharding == "zero3":  # each layer is sharded as it is read
        host = job.working_bytes * job.parameters / job.hardware.devices
    return Bytes(0.0, PROCESS_BYTES + host)


def gathered_weights(job: Job) -> float:
    """Return the layers that a sharding strategy holds whole during a pass."""
    if job.sharding == "zero3":
        return job.working_bytes * min(job.parameters, _ZERO3_LIVE_PARAMETERS)
    if job.sharding == "fsdp2":
        policy = job.policy
        layers = 2 * policy.linear_parameters / policy.layers  # the one in use, and the next
        return job.working_bytes * (layers + policy.parameters - policy.linear_parameters)
    return 0.0


def update_overhead(job: Job) -> float:
    """Return the part of an update that does not grow with the micro-batch: mostly the gradients, which are fp32."""
    gradients = 4.0 * job.trained
    if job.sharding in ("zero2", "zero3", "fsdp2"):
        gradients /= job.hardware.devices
    total = gradients + gathered_weights(job)
    if job.uses_deepspeed:
        bucket = _ZERO_BUCKET if job.on_gpu else min(_ZERO_BUCKET, job.trained)  # a CPU maps only what it touches
        total += 2 * 4 * bucket
    if job.sharding == "none" and job.half_precision:  # autocast keeps its 16-bit copies for backward
        total += 2 * job.trained
    if job.policy.trained and not job.policy.has_adapter:  # the embeddings' gradient, before it is added to the sum
        total += 4 * job.policy.vocabulary * job.policy.hidden_size
    return total


def bytes_per_token(job: Job, *, checkpointing: bool) -> float:
    """Return what each token of a micro-batch adds to an update."""
    total = 0.0
    for model in job.models.values():
        if model.trained and checkpointing:  # each layer's input, and one layer with its gradients
            total += 4 * model.layers * model.hidden_size + 2 * _layer_bytes(job, model)
        elif model.trained:
            total += (model.layers + 1) * _layer_bytes(job, model)
    if job.layout == "padded":
        total += _DENSE_LOGIT_COPIES * 4 * job.policy.vocabulary
    return max(total, _layer_bytes(job, job.policy), 1.0)


def _layer_bytes(job: Job, model: ModelShape) -> float:
    """Return the activations of one token in one layer."""
    context = job.workload.longest_sequence
    return model.activation_bytes(half_precision=job.half_precision, context=context) / model.layers


def _passing_bytes(job: Job, model: ModelShape) -> float:
    """Return what one token takes in a pass without gradients, which frees much of a layer as it goes."""
    return 0.7 * _layer_bytes(job, model)


def head(job: Job, tokens: float) -> float:
    """Return the logits of a micro-batch. The fast path computes them in chunks, within `head_bytes`."""
    if job.layout == "padded":
        return 0.0
    return min(job.head_bytes, 1.5 * 4 * tokens * job.policy.vocabulary)


def scoring(job: Job, tokens: float) -> float:
    """Return the peak of the passes without gradients: a reward model's, or the reference's over `tokens`."""
    per_token = max(_passing_bytes(job, model) for model in job.models.values())
    if job.layout == "padded":
        per_token += _DENSE_LOGIT_COPIES * 4 * job.policy.vocabulary
    peaks = [tokens * per_token + head(job, tokens) / 4 + gathered_weights(job)]
    texts = min(_REWARD_BATCH, job.workload.sampled_sequences)
    for model in job.reward_models:
        peaks.append(texts * job.workload.longest_sequence * _passing_bytes(job, model))
    return max(peaks)


def sampling_overhead(job: Job) -> float:
    """Return what the built-in sampler needs beside its KV cache: its copy of the weights, a prefill, and logits."""
    policy = job.policy
    weights = 0.0
    if job.lockstep:
        weights = gathered_weights(job)
    elif job.shards_weights:
        weights = job.working_bytes * policy.parameters
    elif job.half_precision and not (job.uses_deepspeed or policy.has_adapter):  # they are cast once for a round
        weights = 2 * policy.parameters
    merged = job.working_bytes * policy.linear_parameters
    device_bytes = job.hardware.gpu_bytes or job.hardware.host_bytes
    if policy.has_adapter and not (policy.is_quantized or job.lockstep) and merged <= MOST_MERGED * device_bytes:
        weights += merged

    devices = job.hardware.devices
    rows = min(MAX_ROWS, job.workload.sampled_sequences / devices)
    prefill_tokens = min(PREFILL_TOKENS, job.workload.sampled_tokens / devices)
    return weights + max(LOGIT_COPIES * 4 * rows * policy.vocabulary, prefill_tokens * _passing_bytes(job, policy))


def cache_bytes_per_token(job: Job) -> int:
    return job.working_bytes * job.policy.cached_features

"""The bytes that each part of a run takes on one rank. docs/memory.md explains the formulas."""

import math
from typing import Literal, NamedTuple

from lit_rlhf.generation.builtin import MOST_CAST, MOST_MERGED
from lit_rlhf.generation.cache import LOGIT_COPIES
from lit_rlhf.generation.scheduler import MAX_ROWS, PREFILL_TOKENS
from lit_rlhf.memory.job import Job
from lit_rlhf.memory.shapes import ModelShape
from lit_rlhf.rewards.classifier import MAX_BATCH_TOKENS

PROCESS_BYTES = 0.6e9  # Python takes this much once torch, transformers and Lightning are imported.
_CUDA_BYTES = 0.8e9  # This is for the CUDA context, the loaded kernels and the libraries' workspaces.
_ZERO_BUCKET = 200_000_000  # This is Lightning's `reduce_bucket_size`, in numbers. ZeRO holds two such buckets.
_ZERO3_LIVE_PARAMETERS = 1_000_000_000  # This is DeepSpeed's `stage3_max_live_parameters`.
_DENSE_LOGIT_COPIES = 6  # Autograd holds this many fp32 copies for the softmax and the entropy of all the logits.
_REWARD_BATCH = 16
_JOINED_COPIES = 3  # One is sent, one is received, and one holds the states that predict a completion.
_WITH_GRADIENTS = 1.5  # At its peak in backward, a layer without its MLP holds up to this many times its activations.

# How a pass saves memory. Each way includes those before it: gradient checkpointing, MLPs that work in tiles, and the
# layers' inputs on the host.
Saving = Literal["none", "checkpointing", "tiles", "offload"]


class Bytes(NamedTuple):
    """An amount of memory on a device, and one on its host."""

    device: float
    host: float = 0.0


def resident(job: Job) -> Bytes:
    """Return what is held in every phase: the weights, the optimizer's state and the reward models."""
    devices = job.hardware.devices
    weights = _weight_bytes(job)
    optimizer = _optimizer_bytes(job)
    device = _unshardable(job)
    host = PROCESS_BYTES
    if job.sharding == "none" and devices > 1:
        device += 4 * job.trained  # DDP keeps the gradients a second time, in its buckets.
    if job.offloads_optimizer:
        host += optimizer + 4 * job.trained / devices  # The host also holds the gradient that it steps on.
    else:
        device += optimizer
    if job.offloads_parameters:
        host += weights
    else:
        device += weights
    return Bytes(device, host)


def _weight_bytes(job: Job) -> float:
    """Return one rank's part of the weights of all models."""
    models = job.models.values()
    if not job.uses_deepspeed:
        weights = sum(model.weight_bytes for model in models)
    elif job.policy.is_quantized:
        weights = sum(model.frozen_bytes for model in models) + job.working_bytes * job.trained
    else:
        weights = float(job.working_bytes * job.parameters)
    if job.shards_weights:
        weights /= job.hardware.devices
    return weights


def _optimizer_bytes(job: Job) -> float:
    """Return one rank's part of the optimizer's state, with any fp32 master weights."""
    per_parameter = job.optimizer_bytes
    # DeepSpeed keeps an fp32 copy of the weights, unless ZeRO-3's shards are in fp32 already.
    if job.uses_deepspeed and (job.sharding != "zero3" or job.half_precision):
        per_parameter += 4
    if job.sharding == "none":
        return per_parameter * job.trained
    return per_parameter * job.trained / job.hardware.devices


def _unshardable(job: Job) -> float:
    """Return what every device holds in full, whatever the strategy."""
    reward_models = sum(model.weight_bytes for model in job.reward_models)
    if job.on_gpu:
        return reward_models + _CUDA_BYTES
    return reward_models


def loading(job: Job) -> Bytes:
    """Return the peak while the models load. Weights stay in their files until each is cast or sharded by itself."""
    models = job.models.values()
    kept = _weight_bytes(job)
    # The largest weight, which as a rule is the embeddings, is held once more as it is stored.
    transient = max(2.0 * model.vocabulary * model.hidden_size for model in models)
    if job.loading_bytes and job.shards_weights:
        transient = job.loading_bytes * job.parameters
    elif job.loading_bytes:
        transient = max(transient, *(job.loading_bytes * model.parameters - model.weight_bytes for model in models))
    if job.shards_weights and not job.offloads_parameters:  # Each shard goes straight to its device.
        return Bytes(kept, PROCESS_BYTES + transient)
    return Bytes(0.0, PROCESS_BYTES + kept + transient)


def gathered_weights(job: Job) -> float:
    """Return the layers that a sharding strategy holds whole during a pass."""
    if job.sharding == "zero3":
        # That limit holds back only the prefetch. A layer's experts are gathered at once, however large they are.
        largest_mlp = max(model.tiled_parameters / model.layers for model in job.models.values())
        return job.working_bytes * min(job.parameters, max(_ZERO3_LIVE_PARAMETERS, largest_mlp))
    if job.sharding == "fsdp2":
        policy = job.policy
        layers = 2 * policy.linear_parameters / policy.layers  # These are the layer in use and the next one.
        return job.working_bytes * (layers + policy.parameters - policy.linear_parameters)
    return 0.0


def update_overhead(job: Job) -> float:
    """Return the part of an update that does not grow with the micro-batch: mostly the gradients, which are fp32."""
    gradients = 4.0 * job.trained
    if job.sharding in ("zero2", "zero3", "fsdp2"):
        gradients /= job.hardware.devices
    total = gradients + gathered_weights(job)
    if job.uses_deepspeed:
        bucket = _ZERO_BUCKET
        if not job.on_gpu:  # A CPU maps only the memory that it touches.
            bucket = min(bucket, job.trained)
        total += 2 * 4 * bucket
    if job.sharding == "none" and job.half_precision:  # Autocast keeps its 16-bit copies for the backward pass.
        total += 2 * job.trained
    if job.policy.trained and not job.policy.has_adapter:  # The embeddings' gradient is built, then accumulated.
        total += 4 * job.policy.vocabulary * job.policy.hidden_size
    return total


def bytes_per_token(job: Job, saving: Saving) -> float:
    """Return what each token of a micro-batch adds to an update on one rank, which may hold only a part of them."""
    total = 0.0
    for model in job.models.values():
        if model.trained:
            total += _kept_bytes(job, model, saving)
    if job.layout == "padded":
        total += _DENSE_LOGIT_COPIES * 4 * job.policy.vocabulary
    without_gradients = _inference_bytes(job, job.policy, tiles=saving in ("tiles", "offload"))
    return max(total, without_gradients, 1.0) / job.context_parallel_size + _joined_bytes(job)


def _joined_bytes(job: Job) -> float:
    """Return what every rank holds of every token under context parallelism: copies of its last hidden state."""
    if job.context_parallel_size == 1:
        return 0.0
    return _JOINED_COPIES * max(_hidden_bytes(job, model) for model in job.models.values())


def _kept_bytes(job: Job, model: ModelShape, saving: Saving) -> float:
    """Return what one token takes in a model that trains."""
    layer_bytes = _layer_bytes(job, model, fused=_keeps_fused_activations(job))
    layer_inputs = model.layers * _hidden_bytes(job, model)
    if saving == "none":
        return (model.layers + 1) * layer_bytes
    if saving == "checkpointing":  # It keeps each layer's input, and one layer with its gradients.
        return layer_inputs + 2 * layer_bytes
    one_layer = _WITH_GRADIENTS * (_layer_bytes(job, model) - _mlp_bytes(job, model))
    if saving == "tiles":
        return layer_inputs + one_layer
    return _hidden_bytes(job, model) + one_layer


def _uncast_bytes(job: Job) -> int:
    """Return the size of a number outside autocast. It is fp32, unless the strategy casts all weights to 16 bits."""
    if job.sharding == "none":
        return 4
    return job.working_bytes


def _hidden_bytes(job: Job, model: ModelShape) -> int:
    """Return the size of a token's input to a layer."""
    return _uncast_bytes(job) * model.hidden_size


def _mlp_bytes(job: Job, model: ModelShape) -> float:
    """Return the part of `_layer_bytes` that is in an MLP that can work in tiles."""
    return job.working_bytes * model.tiled_features / model.layers


def tile(job: Job, tokens: int | None) -> float:
    """Return what one MLP takes while it works on a tile of so many tokens. It does not grow with the sequence."""
    if tokens is None:
        return 0.0
    peaks = []
    for model in job.models.values():
        peak = 2 * tokens * _mlp_bytes(job, model)
        # These are the fp32 sum of its weights' gradients and one tile's part, or else its unpacked 4-bit weights.
        if model.is_quantized or (model.trained and not model.has_adapter):
            peak += (4 + _uncast_bytes(job)) * model.tiled_parameters / model.layers
        peaks.append(peak)
    return max(peaks)


def offloaded_inputs(job: Job, fewest_tokens: float, most_tokens: float) -> float:
    """Return the host's memory for the layers' inputs of one rank, if its passes have between so many tokens.

    torch rounds pinned memory up to a power of two, and keeps the blocks of each size for later passes.
    """
    total = 0
    for model in job.models.values():
        if model.trained:
            smallest = math.ceil(math.log2(max(1, fewest_tokens) * _hidden_bytes(job, model)))
            largest = math.ceil(math.log2(most_tokens * _hidden_bytes(job, model)))
            total += model.layers * sum(2**power for power in range(smallest, largest + 1))
    return total


def _keeps_fused_activations(job: Job) -> bool:
    """Return whether fused layers save memory. Under ZeRO-3, they call the stock linear layers and norms."""
    return job.on_gpu and job.layout != "padded" and job.sharding != "zero3"


def _layer_bytes(job: Job, model: ModelShape, *, fused: bool = False) -> float:
    """Return the activations of one token in one layer."""
    all_layers = model.activation_bytes(
        half_precision=job.half_precision,
        context=job.workload.longest_sequence,
        fused=fused,
        fallback=job.layout == "padded",
    )
    return all_layers / model.layers


def _inference_bytes(job: Job, model: ModelShape, *, tiles: bool = False) -> float:
    """Return what one token takes in a pass without gradients, which frees much of a layer as it goes."""
    whole_layer = 0.7 * _layer_bytes(job, model)
    if tiles:
        return min(whole_layer, _layer_bytes(job, model) - _mlp_bytes(job, model))
    return whole_layer


def head(job: Job, tokens: float) -> float:
    """Return one rank's logits of a micro-batch. The fast path computes them in chunks, within `head_bytes`."""
    if job.layout == "padded":
        return 0.0
    return min(job.head_bytes, 1.5 * 4 * tokens / job.context_parallel_size * job.policy.vocabulary)


def scoring(job: Job, tokens: float, tile_tokens: int | None = None) -> float:
    """Return the peak of a pass without gradients over a micro-batch, such as the reference's."""
    per_token = max(_inference_bytes(job, model, tiles=bool(tile_tokens)) for model in job.models.values())
    if job.layout == "padded":
        per_token += _DENSE_LOGIT_COPIES * 4 * job.policy.vocabulary
    activations = tokens * (per_token / job.context_parallel_size + _joined_bytes(job)) + tile(job, tile_tokens)
    return activations + head(job, tokens) / 4 + gathered_weights(job)


def reward_pass(job: Job, model: ModelShape) -> float:
    """Return the peak of a reward model's pass, which is its standard forward pass."""
    longest_text = int(min(job.workload.longest_sequence, model.most_positions))
    texts = min(_REWARD_BATCH, job.workload.sampled_sequences)
    tokens = max(longest_text, min(texts * longest_text, MAX_BATCH_TOKENS))
    is_16_bit = model.weight_bytes < 3 * model.parameters  # It computes in the dtype of its weights.
    all_layers = model.activation_bytes(half_precision=is_16_bit, context=longest_text, fallback=True)
    return tokens * 0.7 * all_layers / model.layers


def _fp32_copies(job: Job) -> float:
    """Return the size in fp32 of the policy's weights that are held in 16 bits, in a run that computes in fp32."""
    policy = job.policy
    computes_in_16_bits = job.half_precision or policy.frozen_bytes <= 2 * (policy.parameters - policy.trained)
    if computes_in_16_bits or job.sharding != "none" or policy.is_quantized:
        return 0.0
    return 2 * (4 * policy.parameters - policy.weight_bytes)


def sampling_overhead(job: Job) -> float:
    """Return what the built-in sampler needs beside its KV cache: its copy of the weights, a prefill, and logits."""
    policy = job.policy
    weights = 0.0
    if job.lockstep:
        weights = gathered_weights(job)
    elif job.shards_weights:
        weights = job.working_bytes * policy.parameters
    elif job.half_precision and not (job.uses_deepspeed or policy.has_adapter):  # They are cast once per round.
        weights = 2 * policy.parameters
    merged = job.working_bytes * policy.linear_parameters
    device_bytes = job.hardware.gpu_bytes or job.hardware.host_bytes
    cast = _fp32_copies(job)
    if 0 < cast <= MOST_CAST * device_bytes:  # An adapter is merged into these copies.
        weights += cast
    elif policy.has_adapter and not (policy.is_quantized or job.lockstep) and merged <= MOST_MERGED * device_bytes:
        weights += merged

    devices = job.hardware.devices
    rows = min(MAX_ROWS, job.workload.sampled_sequences / devices)
    prefill_tokens = min(PREFILL_TOKENS, job.workload.sampled_tokens / devices)
    prefill = prefill_tokens * _inference_bytes(job, policy) + long_prefill(job)
    return weights + max(LOGIT_COPIES * 4 * rows * policy.vocabulary, prefill)


def long_prefill(job: Job) -> float:
    """Return what a prefill takes beyond its usual size. It reads a prompt, or a preempted completion, in one pass."""
    return max(0, job.workload.longest_sequence - PREFILL_TOKENS) * _inference_bytes(job, job.policy)


def least_to_sample(job: Job) -> float:
    """Return the size of one whole copy of the policy, with a KV cache for the longest sequence."""
    weights = min(job.policy.weight_bytes, job.working_bytes * job.policy.parameters)
    if job.lockstep:
        weights = gathered_weights(job)
    return weights + job.workload.longest_sequence * cache_bytes_per_token(job)


def cache_bytes_per_token(job: Job) -> int:
    """Return the size of one token's keys and values in the KV cache."""
    return job.working_bytes * job.policy.cached_features

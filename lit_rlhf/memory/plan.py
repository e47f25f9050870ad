"""Works out a job's token budget, the size of its KV cache, and the memory of each of its phases."""

import math
from dataclasses import dataclass, replace

from lit_rlhf.data.steps import TokenBudget
from lit_rlhf.generation.cache import DEFAULT_CACHE_TOKENS
from lit_rlhf.memory import footprint
from lit_rlhf.memory.footprint import Bytes
from lit_rlhf.memory.job import Job

_USABLE_SHARE = 0.85  # The rest of the memory is for the allocator's gaps and for errors of the estimate.
_FAST_ON_A_GPU = 32_768  # No GPU gains from more tokens in a micro-batch.
_FAST_ON_A_CPU = 1024  # A CPU gains little from more tokens. docs/memory.md has the measurement.
_FAST_BYTES = 2**28  # A small model needs this many bytes of activations, or Python's overhead dominates.
_PROMPTS_PER_BUDGET = 3  # A group that is split then repeats its prompt in at most a third of each micro-batch.


@dataclass(frozen=True)
class Plan:
    """What a job needs.

    Attributes:
        phases: The peak of each phase, on one device and on one host. On a CPU the host's figure counts everything.
        cache_tokens: The size of the KV cache. It is 0 if the training devices do not sample.
        cache_bytes: The memory of that cache.
        host_cache_limit: The size to which a CPU's cache may grow when more is sampled than the job foresees.
    """

    job: Job
    budget: TokenBudget
    cache_tokens: int
    cache_bytes: int
    host_cache_limit: int
    phases: dict[str, Bytes]

    @property
    def peak(self) -> Bytes:
        """The most that any phase needs on a device, and the most that any needs on a host."""
        phases = self.phases.values()
        return Bytes(max(phase.device for phase in phases), max(phase.host for phase in phases))

    @property
    def fits(self) -> bool:
        hardware = self.job.hardware
        return self.peak.device <= (hardware.gpu_bytes or 0) and self.peak.host <= hardware.host_bytes

    def after_loading(self) -> "Plan":
        """Return the plan of a run whose models are in memory already."""
        return replace(self, phases={name: peak for name, peak in self.phases.items() if name != "loading"})

    @property
    def expects_checkpointing(self) -> bool:
        """Whether the longest sequence that the run can have needs gradient checkpointing."""
        return self.job.gradient_checkpointing or _largest_item(self.job, self.budget) > self.budget.checkpointing_above


def make_plan(job: Job) -> Plan:
    """Size the micro-batches and the KV cache to the job's memory, and predict the peak of each phase."""
    resident = footprint.resident(job)
    budget = _token_budget(job, _room_beside(job, resident, footprint.update_overhead(job)))
    cache_limit = job.cache_tokens or _cache_limit(job, _room_beside(job, resident, footprint.sampling_overhead(job)))
    cache_tokens = _cache_tokens(job, cache_limit)
    cache_bytes = cache_tokens * footprint.cache_bytes_per_token(job)

    transient = {}  # Each phase adds this much to the resident bytes.
    if job.samples_locally:
        transient["sampling"] = footprint.sampling_overhead(job) + cache_bytes
    if job.workload.sampled_sequences:
        transient["scoring"] = footprint.scoring(job, _largest_micro_batch(job, budget, 2 * budget.tokens))
    transient["update"] = _update_bytes(job, budget)

    phases = {"loading": footprint.loading(job)}
    phases |= {name: Bytes(resident.device + added, resident.host) for name, added in transient.items()}
    by_machine = {name: _on_one_machine(job, per_rank) for name, per_rank in phases.items()}
    return Plan(job, budget, cache_tokens, cache_bytes, min(cache_limit, DEFAULT_CACHE_TOKENS), by_machine)


def _room_beside(job: Job, resident: Bytes, overhead: float) -> float:
    """Return the bytes that one rank may give to activations or to the KV cache.

    A margin stays unused. In a tight job it shrinks to half of what is left, or that job would get no room at all.
    """
    total = job.hardware.gpu_bytes
    taken = resident.device + overhead
    if total is None:
        total = job.hardware.host_bytes / job.hardware.devices_per_host
        taken += resident.host
    return max(_USABLE_SHARE * total - taken, (total - taken) / 2)


def _on_one_machine(job: Job, per_rank: Bytes) -> Bytes:
    """Return what one device and one host need, given that all ranks of a host share its memory."""
    ranks = job.hardware.devices_per_host
    if job.on_gpu:
        return Bytes(per_rank.device, ranks * per_rank.host)
    return Bytes(0.0, ranks * (per_rank.device + per_rank.host))


def _token_budget(job: Job, room: float) -> TokenBudget:
    """Return the size of a micro-batch, and the sequence length above which gradient checkpointing switches on."""
    if job.micro_batch_tokens:
        tokens = checkpointed_tokens = capacity = job.micro_batch_tokens
    else:
        capacity = _tokens_that_fit(job, room, checkpointing=job.gradient_checkpointing)
        tokens = min(capacity, _tokens_for_speed(job))
        checkpointed_tokens = min(_tokens_that_fit(job, room, checkpointing=True), _tokens_for_speed(job))
    checkpointing_above = math.inf
    if job.can_checkpoint and not job.gradient_checkpointing:
        checkpointing_above = capacity
        capacity = _with_checkpointing(job, capacity, room)
    return TokenBudget(
        tokens=tokens,
        checkpointing_above=checkpointing_above,
        checkpointed_tokens=checkpointed_tokens,
        layout=job.layout,
        # A layer spends 24 H^2 operations on a token's projections, and 4 H on each token that it attends to.
        attention_span=6 * job.policy.hidden_size,
        capacity=capacity,
    )


def _with_checkpointing(job: Job, tokens: int, room: float) -> int:
    """Return how many tokens fit with gradient checkpointing, where so many fit without."""
    if not job.micro_batch_tokens:
        return _tokens_that_fit(job, room, checkpointing=True)
    saving = footprint.bytes_per_token(job, checkpointing=False) / footprint.bytes_per_token(job, checkpointing=True)
    return max(tokens, int(tokens * saving))


def _tokens_that_fit(job: Job, room: float, *, checkpointing: bool) -> int:
    """Return the largest micro-batch whose activations and logits fit in `room` bytes."""
    per_token = footprint.bytes_per_token(job, checkpointing=checkpointing)
    with_all_logits = room / (per_token + footprint.head(job, 1))
    with_chunked_logits = (room - footprint.head(job, math.inf)) / per_token
    return _rounded_down(max(with_all_logits, with_chunked_logits))


def _tokens_for_speed(job: Job) -> int:
    """Return the size beyond which a larger micro-batch is hardly faster."""
    for_prompts = _PROMPTS_PER_BUDGET * job.workload.typical_prompt
    if job.on_gpu:
        return max(_FAST_ON_A_GPU, for_prompts)
    for_small_models = _rounded_down(_FAST_BYTES / footprint.bytes_per_token(job, checkpointing=False))
    return max(_FAST_ON_A_CPU, for_small_models, for_prompts)


def _rounded_down(tokens: float) -> int:
    """Keep four leading bits, so that two machines whose memory differs slightly get the same figure."""
    count = max(1, int(tokens))
    unit = 1 << max(0, count.bit_length() - 4)
    return count // unit * unit


def _largest_item(job: Job, budget: TokenBudget) -> float:
    """Return the most tokens that get a micro-batch to themselves.

    An episode whose branches share much stays whole for as long as it fits, though it could be divided.
    """
    workload = job.workload
    if workload.agent is None:
        return workload.longest_sequence
    whole_episode: float = workload.agent.largest_episode
    if job.layout == "padded":  # Each branch is a row of its own, so it repeats what it shares.
        whole_episode = math.inf
    return max(workload.longest_sequence, min(whole_episode, budget.capacity))


def _largest_micro_batch(job: Job, budget: TokenBudget, limit: int) -> float:
    """Return the tokens of the largest micro-batch that the job can have, if it is filled up to `limit` tokens."""
    workload = job.workload
    tokens = min(limit, workload.step_tokens / job.hardware.devices)
    if workload.group_tokens <= tokens < 2 * workload.group_tokens:  # A second group would not fit beside the first.
        tokens = workload.group_tokens
    return max(tokens, _largest_item(job, budget))


def _update_bytes(job: Job, budget: TokenBudget) -> float:
    """Return the larger of a step without gradient checkpointing and, if one can occur, a step with it."""

    def step_bytes(tokens: float, *, checkpointing: bool) -> float:
        activations = tokens * footprint.bytes_per_token(job, checkpointing=checkpointing)
        return footprint.update_overhead(job) + activations + footprint.head(job, tokens)

    plain_tokens = min(_largest_micro_batch(job, budget, budget.tokens), budget.checkpointing_above)
    peaks = [step_bytes(plain_tokens, checkpointing=job.gradient_checkpointing)]
    if _largest_item(job, budget) > budget.checkpointing_above:
        peaks.append(step_bytes(_largest_micro_batch(job, budget, budget.checkpointed_tokens), checkpointing=True))
    return max(peaks)


def _cache_limit(job: Job, room: float) -> int:
    """Return how many tokens of KV cache fit in `room` bytes. A CPU gains little from more than the default."""
    tokens = _rounded_down(room / max(1, footprint.cache_bytes_per_token(job)))
    if job.on_gpu:
        return tokens
    return min(tokens, DEFAULT_CACHE_TOKENS)


def _cache_tokens(job: Job, limit: int) -> int:
    """Return the size of the KV cache: at least one whole sequence, and at most the rank's part of a round."""
    if not job.samples_locally:
        return 0
    useful = math.ceil(job.workload.sampled_tokens / job.hardware.devices)
    return max(min(limit, useful), job.workload.longest_sequence)

"""Works out a job's token budget, the size of its KV cache, and the memory of each of its phases."""

import math
from dataclasses import dataclass, replace

from lit_rlhf.data.steps import TokenBudget
from lit_rlhf.generation.cache import DEFAULT_CACHE_TOKENS
from lit_rlhf.memory import footprint
from lit_rlhf.memory.footprint import Bytes, Saving
from lit_rlhf.memory.job import Job

_USABLE_SHARE = 0.85  # The rest of the memory is for the allocator's gaps and for errors of the estimate.
_FAST_ON_A_GPU = 32_768  # No GPU gains from more tokens in a micro-batch.
_FAST_ON_A_CPU = 1024  # A CPU gains little from more tokens. docs/memory.md has the measurement.
_FAST_BYTES = 2**28  # A small model needs this many bytes of activations, or Python's overhead dominates.
_PROMPTS_PER_BUDGET = 3  # A group that is split then repeats its prompt in at most a third of each micro-batch.
_MAX_TILE_TOKENS = 4096  # An MLP's matmuls gain little from more rows.
_MIN_TILE_TOKENS = 64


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
    def has_long_steps(self) -> bool:
        """Whether the run can have a sequence that is too long for an ordinary step."""
        return _has_long_steps(self.job, self.budget)

    @property
    def expects_checkpointing(self) -> bool:
        """Whether the longest sequence that the run can have needs gradient checkpointing."""
        return self.job.gradient_checkpointing or self.has_long_steps

    @property
    def expects_tiles(self) -> bool:
        """Whether that sequence needs the MLPs to work in tiles."""
        return self.has_long_steps and self.budget.tile_tokens is not None

    @property
    def expects_offload(self) -> bool:
        """Whether that sequence needs the layers' inputs to wait on the host."""
        return _needs_offload(self.job, self.budget)

    @property
    def offloaded_bytes(self) -> float:
        """The memory that those inputs take on one host."""
        return self.job.hardware.devices_per_host * _offloaded_bytes(self.job, self.budget)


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
        transient["scoring"] = _scoring_bytes(job, budget)
    transient["update"] = _update_bytes(job, budget)

    phases = {"loading": footprint.loading(job)}
    host = resident.host + _offloaded_bytes(job, budget)  # torch keeps pinned memory from one round to the next.
    phases |= {name: Bytes(resident.device + added, host) for name, added in transient.items()}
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
    """Return the size of a micro-batch, and the lengths above which a sequence needs each way of saving memory."""
    capacity = job.micro_batch_tokens or _tokens_that_fit(job, room, _usual_saving(job))
    tokens = job.micro_batch_tokens or min(capacity, _tokens_for_speed(job))
    budget = TokenBudget(
        tokens=tokens,
        checkpointed_tokens=tokens,
        layout=job.layout,
        # A layer spends 24 H^2 operations on a token's projections, and 4 H on each token that it attends to.
        attention_span=6 * job.policy.hidden_size,
        capacity=capacity,
    )
    if job.can_checkpoint:
        return _with_long_steps(job, budget, room)
    return budget


def _usual_saving(job: Job) -> Saving:
    """Return how a step without a long sequence saves memory."""
    if job.gradient_checkpointing:
        return "checkpointing"
    return "none"


def _with_long_steps(job: Job, budget: TokenBudget, room: float) -> TokenBudget:
    """Add to a budget what holds for the steps with a sequence above its capacity."""
    saving: Saving = "tiles"
    tile_tokens = _tile_tokens(job, budget)
    on_device = _tokens_that_fit(job, room - footprint.tile(job, tile_tokens), saving)
    without_tiles = _tokens_that_fit(job, room, "checkpointing")
    if without_tiles > on_device and not _tiles_pay_off(job, tile_tokens):
        saving = "checkpointing"
        on_device = without_tiles
    on_device = max(on_device, budget.tokens)

    if job.micro_batch_tokens:
        checkpointed_tokens = budget.tokens
        ratio = footprint.bytes_per_token(job, _usual_saving(job)) / footprint.bytes_per_token(job, saving)
        capacity = int(budget.tokens * max(1, ratio))
    else:
        checkpointed_tokens = min(on_device, _tokens_for_speed(job))
        capacity = max(on_device, int(budget.capacity))
    budget = replace(
        budget, checkpointing_above=budget.capacity, checkpointed_tokens=checkpointed_tokens, capacity=capacity
    )
    if saving == "tiles":
        budget = replace(budget, tile_tokens=tile_tokens)
    if saving == "tiles" and job.on_gpu:
        budget = replace(budget, offloading_above=on_device / job.context_parallel_size)
    return budget


def _tiles_pay_off(job: Job, tile_tokens: int) -> bool:
    """Return whether the longest sequence saves more by tiles than the sums of a wide MLP's gradients take."""
    least = footprint.bytes_per_token(job, "offload" if job.on_gpu else "tiles")
    saved = job.workload.longest_sequence * (footprint.bytes_per_token(job, "checkpointing") - least)
    return saved > footprint.tile(job, tile_tokens)


def _tile_tokens(job: Job, budget: TokenBudget) -> int:
    """Return the size of an MLP's tiles: one rank's part of an ordinary micro-batch, within limits."""
    tokens = min(_MAX_TILE_TOKENS, math.ceil(budget.tokens / job.context_parallel_size))
    if job.micro_batch_tokens:
        return tokens
    return max(_MIN_TILE_TOKENS, tokens)


def _tokens_that_fit(job: Job, room: float, saving: Saving) -> int:
    """Return the largest micro-batch whose activations and logits fit in `room` bytes."""
    per_token = footprint.bytes_per_token(job, saving)
    with_all_logits = room / (per_token + footprint.head(job, 1))
    with_chunked_logits = (room - footprint.head(job, math.inf)) / per_token
    return _rounded_down(max(with_all_logits, with_chunked_logits))


def _tokens_for_speed(job: Job) -> int:
    """Return the size beyond which a larger micro-batch is hardly faster."""
    for_prompts = _PROMPTS_PER_BUDGET * job.workload.typical_prompt
    if job.on_gpu:
        return max(_FAST_ON_A_GPU * job.context_parallel_size, for_prompts)
    for_small_models = _rounded_down(_FAST_BYTES / footprint.bytes_per_token(job, "none"))
    return max(_FAST_ON_A_CPU * job.context_parallel_size, for_small_models, for_prompts)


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
    tokens = min(limit, workload.step_tokens / job.data_parallel_size)
    if workload.group_tokens <= tokens < 2 * workload.group_tokens:  # A second group would not fit beside the first.
        tokens = workload.group_tokens
    return max(tokens, _largest_item(job, budget))


def _has_long_steps(job: Job, budget: TokenBudget) -> bool:
    return _largest_item(job, budget) > budget.checkpointing_above


def _needs_offload(job: Job, budget: TokenBudget) -> bool:
    tokens_on_a_rank = _largest_item(job, budget) / job.context_parallel_size
    return _has_long_steps(job, budget) and tokens_on_a_rank > budget.offloading_above


def _offloaded_bytes(job: Job, budget: TokenBudget) -> float:
    """Return what one rank keeps on the host for its longest sequences."""
    if not _needs_offload(job, budget):
        return 0.0
    tokens_on_a_rank = _largest_item(job, budget) / job.context_parallel_size
    return footprint.offloaded_inputs(job, budget.offloading_above + 1, tokens_on_a_rank)


def _scoring_bytes(job: Job, budget: TokenBudget) -> float:
    """Return the largest pass without gradients. Its micro-batches hold twice the budget, or a long sequence."""
    tokens = _largest_micro_batch(job, budget, 2 * budget.tokens)
    peaks = [footprint.reward_pass(job, model) for model in job.reward_models]
    if _has_long_steps(job, budget):
        tokens = min(tokens, max(2 * budget.tokens, budget.checkpointing_above))
        long_tokens = _largest_micro_batch(job, budget, budget.checkpointed_tokens)
        peaks.append(footprint.scoring(job, long_tokens, budget.tile_tokens))
    return max([footprint.scoring(job, tokens), *peaks])


def _update_bytes(job: Job, budget: TokenBudget) -> float:
    """Return the peak of the largest micro-batch, over all the ways of saving memory that the job can come to use."""

    def step_bytes(tokens: float, saving: Saving) -> float:
        activations = tokens * footprint.bytes_per_token(job, saving)
        return footprint.update_overhead(job) + activations + footprint.head(job, tokens)

    plain_tokens = min(_largest_micro_batch(job, budget, budget.tokens), budget.checkpointing_above)
    peaks = [step_bytes(plain_tokens, _usual_saving(job))]
    if _has_long_steps(job, budget):
        tile = footprint.tile(job, budget.tile_tokens)
        long_tokens = _largest_micro_batch(job, budget, budget.checkpointed_tokens)
        tokens_without_offload = min(long_tokens, budget.offloading_above * job.context_parallel_size)
        saving: Saving = "tiles" if budget.tile_tokens else "checkpointing"
        peaks.append(step_bytes(tokens_without_offload, saving) + tile)
        if _needs_offload(job, budget):
            peaks.append(step_bytes(long_tokens, "offload") + tile)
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

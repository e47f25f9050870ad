"""The parts of `gpu_check` that measure speed: whole rounds, steady decode steps, and updates at published shapes."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import lightning as L
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_card import Card, Part
from benchmarks.gpu_models import Run, choose, free_memory
from benchmarks.gpu_runs import Round, Watch, check_run, check_weights, checked_memory, checked_paths, chosen_run, fit
from benchmarks.speed_ours import needed_flops
from benchmarks.workloads import Workload
from lit_rlhf import Episode, Request, Sampling
from lit_rlhf.data.steps import arrange
from lit_rlhf.distributed.strategy import replicate
from lit_rlhf.generation.builtin import PolicyView
from lit_rlhf.generation.graphs import GraphedStep

GIB = 2**30
DECODE_ROWS = (16, 128, 512)
SAMPLING_TARGETS = {"Qwen2.5-1.5B": 25_000, "Qwen2.5-7B with LoRA": 12_000}  # These are tokens per second on an H100.
_WARM_UP_TOKENS = 16
_UNSTEADY_PASSES = 24  # The prefills and the capture of the CUDA graph are among a call's first passes.
_STEADY_STEPS = 64  # This is a multiple of the steps between the host's reads, so it includes the host's work.
_FEW_STEPS = 8
_GENERATE_ROWS = 128


class Published(NamedTuple):
    """A row of benchmarks/results/BENCHMARKS.md in prime-rl, of 2026-02-07: RL on one H100, with recomputation."""

    model: str
    lora: bool
    context: int
    tokens_per_second: int
    reserved_gib: float


PRIME_RL = [
    Published("Qwen3-4B", True, 16384, 6230, 23.3),
    Published("Qwen3-0.6B", False, 16384, 11900, 12.5),
    Published("Qwen3-0.6B", True, 16384, 13340, 5.1),
    Published("Qwen3-4B", True, 65536, 4160, 42.0),
]


def seconds_of(run: Callable[[], object], card: Card, repeats: int = 1) -> float:
    """Return the time of the fastest of `repeats` runs."""
    times = []
    for _ in range(repeats):
        started = card.now()
        run()
        times.append(card.now() - started)
    return min(times)


def half_dtype(card: Card) -> torch.dtype:
    return torch.float16 if card.precision == "16-mixed" else torch.bfloat16


def peak_speeds(card: Card) -> dict[str, float]:
    """Measure the bytes per second that a copy reads and writes, and the FLOP/s of a large 16-bit matmul."""
    size = 8192 if card.is_gpu else 128
    left, right = torch.randn(2, size, size, device=card.device, dtype=half_dtype(card))
    source, target = torch.empty(2, 8 * size, size, device=card.device, dtype=half_dtype(card))
    return {
        "bytes_per_second": 2 * source.nbytes / seconds_of(lambda: target.copy_(source), card, 10),
        "flops": 2 * size**3 / seconds_of(lambda: left @ right, card, 10),
    }


# A whole round


class TimedRound(L.Callback):
    """Keeps the first round short, and times decode steps after it. The second round then finds its kernels built."""

    def __init__(self, part: Part, run: Run) -> None:
        self._part = part
        self._run = run
        self.capture_seconds = 0.0

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        new_tokens = self._run.new_tokens if trainer.current_epoch else _WARM_UP_TOKENS
        module.collector.sampling = replace(module.sampling, max_new_tokens=new_tokens)
        self.capture_seconds = 0.0

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if trainer.current_epoch == 0:
            steps = {rows: decode_speed(module, self._part.card, self._run, rows) for rows in DECODE_ROWS}
            self._part.report(decode_steps=steps)


def timed_round(part: Part) -> None:
    """Report a round's speed, then profiles of its phases, and then the speed of transformers' `generate`."""
    card = part.card
    run = chosen_run(part)
    limits = peak_speeds(card)
    watch = Watch(card)
    timed = TimedRound(part, run)
    record = GraphedStep._record

    def timed_record(*arguments: Any) -> Any:
        started = card.now()
        graph = record(*arguments)
        timed.capture_seconds += card.now() - started
        return graph

    with patch.object(GraphedStep, "_record", timed_record):
        module = fit(part, run, watch, [timed])
    check_run(part, module, watch)
    measured = watch.rounds[-1]
    speeds = round_speeds(module, measured, limits)
    part.report(**speeds, capture_seconds=timed.capture_seconds)
    target = SAMPLING_TARGETS.get(replace(run, is_toy=False).title)
    if target:
        rate = speeds["tokens_per_second"]["sampling"]
        part.report(h100_sampling_target=target)
        part.add_line("comparisons", f"{run.title} samples {rate:,.0f} tokens/s. The target on an H100 is {target:,}.")

    module.to(card.device)  # Lightning has moved it to the host.
    generate_rate = generate_speed(module, card, measured.experience.prompts[0])
    part.report(generate_tokens_per_second=generate_rate)
    write_profiles(part, module, run, measured.experience)  # This comes last, since a profiler slows later launches.


def round_speeds(module: Any, measured: Round, limits: dict[str, float]) -> dict[str, Any]:
    experience = measured.experience
    tokens = int(experience.mask.sum())
    seconds = {name: phase.seconds for name, phase in measured.phases.items()}
    needed = needed_flops(module, experience, Workload("", 0, 0, 0))
    flops = {"sampling": needed["sample"], "scoring": needed["prepare"], "update": needed["train"]}
    return {
        "longest": int(experience.lengths.max()),
        "round_seconds": sum(seconds.values()),
        "tokens_per_second": {name: tokens / seconds[name] for name in seconds},
        "bandwidth_limit": tokens * limits["bytes_per_second"] / bytes_to_sample(module, experience),
        "share_of_measured_flops": {name: flops[name] / seconds[name] / limits["flops"] for name in seconds},
    }


def bytes_to_sample(module: Any, experience: Any) -> int:
    """Return the bytes that sampling the round must read.

    Each step reads the 16-bit weights once, and the keys and values of each live row's completion and of each live
    group's prompt.
    """
    model = module.policy.model
    lengths = experience.lengths
    layers = (weight for name, weight in model.model.layers.named_parameters() if "lora_" not in name)
    weights = 2 * (sum(weight.numel() for weight in layers) + model.lm_head.weight.numel())
    tokens_read = int((lengths * (lengths - 1)).sum()) // 2
    for group, prompt in enumerate(experience.prompts):
        tokens_read += len(prompt) * int(lengths[experience.groups == group].max())
    return weights * int(lengths.max()) + 2 * module.memory_plan.job.policy.cached_features * tokens_read


def decode_steadily(module: Any, run: Run, rows: int, steps: int, at_each_end: Callable[[], object]) -> bool:
    """Sample `rows` completions that never stop, and call `at_each_end` before and after `steps` steady steps.

    Return whether all rows ran in each step. They do not if the KV cache is too small for them.
    """
    chance = random.Random(0)
    requests = []
    for first_seed in range(0, rows, run.group_size):
        prompt = chance.choices(range(1000), k=run.prompt_tokens)
        requests.append(Request(prompt_ids=prompt, seeds=list(range(first_seed, first_seed + run.group_size))))
    new_tokens = _UNSTEADY_PASSES + steps + _FEW_STEPS
    passes = 0

    def before_pass(finished: int, total: int) -> None:
        nonlocal passes
        if passes in (_UNSTEADY_PASSES, _UNSTEADY_PASSES + steps):
            at_each_end()
        passes += 1

    counting = patch.object(module.sampler, "on_forward", before_pass)
    with counting, module.autocast(), module.policy.sampling_model(gather=True) as model:
        policy = PolicyView(model, module.tokenizer, stop_ids=frozenset())
        module.sampler.sample(policy, requests, Sampling(max_new_tokens=new_tokens))
    return passes < new_tokens + _UNSTEADY_PASSES


def decode_speed(module: Any, card: Card, run: Run, rows: int) -> dict[str, float] | str:
    """Return the time of a decode step with every row live, without prefill and capture."""
    steps = _FEW_STEPS if run.is_toy else _STEADY_STEPS
    times = []
    if not decode_steadily(module, run, rows, steps, lambda: times.append(card.now())):
        return "The KV cache does not hold this many rows."
    seconds = (times[1] - times[0]) / steps
    return {"milliseconds": 1000 * seconds, "tokens_per_second": rows / seconds}


def generate_speed(module: Any, card: Card, prompt: list[int]) -> float:
    """Return the tokens per second of transformers' `generate` at its best: in 16 bits, early, with every row live."""
    model = replicate(module.policy.model, dtype=half_dtype(card))
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)
    model.config.eos_token_id = None
    # A small card has no room to give each row a copy of a long prompt's keys and values.
    ids = torch.tensor([prompt if card.is_large else prompt[:32]] * _GENERATE_ROWS, device=card.device)
    steps = 3 * _FEW_STEPS

    def seconds(tokens: int) -> float:
        return seconds_of(lambda: model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens), card)

    seconds(1 + steps)  # Some of torch's attention backends plan once for each length.
    return len(ids) * steps / (seconds(1 + steps) - seconds(1))


def write_profiles(part: Part, module: Any, run: Run, experience: Any) -> None:
    """Add the profiles of a few steady decode steps, and of one micro-batch of the update, to profiles.txt."""
    card = part.card
    activities = [ProfilerActivity.CPU]
    order = "self_cpu_time_total"
    if card.is_gpu:
        activities.append(ProfilerActivity.CUDA)
        order = "self_device_time_total"

    def write(title: str, profiler: profile) -> None:
        table = profiler.key_averages().table(sort_by=order, row_limit=30, max_name_column_width=70)
        with (part.folder / "profiles.txt").open("a") as file:
            print(f"{run.title}: {title}\n{table}", file=file)

    slots, _ = arrange(experience, torch.arange(len(experience)), module.token_budget, ranks=1)
    batch = experience.select(torch.tensor(slots[0][0])).to(card.device)
    with profile(activities=activities) as profiler:
        with module.autocast():
            loss = module.policy(batch).logprobs.mean()
        loss.backward()
        card.now()
    write(f"one micro-batch of the update, with {len(batch.ids):,} completion tokens", profiler)
    module.zero_grad()

    for rows in (DECODE_ROWS[0], DECODE_ROWS[-1]):
        profiler = profile(activities=activities)
        switches = [profiler.stop, profiler.start]

        def switch(switches: list[Callable[[], None]] = switches) -> None:
            card.now()
            switches.pop()()

        if decode_steadily(module, run, rows, _FEW_STEPS, switch):
            write(f"{_FEW_STEPS} decode steps of {rows} rows", profiler)


# The update alone, at the shapes of prime-rl's rows


class RandomSampler:
    """Stands in for sampling, which would take minutes at these lengths. Its first round is shorter, as a warm-up."""

    def __init__(self) -> None:
        self._chance = random.Random(0)
        self._is_warmed_up = False

    def sample(self, policy: PolicyView, requests: Sequence[Request], sampling: Sampling) -> list[Episode]:
        vocabulary = policy.model.config.vocab_size
        length = sampling.token_limit if self._is_warmed_up else sampling.token_limit // 4
        self._is_warmed_up = True
        episodes = []
        for _ in range(sum(len(request.seeds) for request in requests)):
            ids = self._chance.choices(range(vocabulary), k=length)
            episodes.append(Episode(ids=ids, logprobs=[-math.log(vocabulary)] * length))
        return episodes


class FreeMemory(L.Callback):
    """Empties the allocator's cache after each round, so that the next one reserves only what it needs itself."""

    def __init__(self, card: Card) -> None:
        self._card = card

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        free_memory(self._card)


def update_run(row: Published, card: Card, scratch: Path) -> Run | None:
    """Return a run of two sequences per step, each a micro-batch of its own, or None if the card is too small."""
    options = {"kl_coef": 0, "gradient_checkpointing": True, "sampler": RandomSampler()}
    sizes = {"prompts": 1, "group_size": 2, "prompt_tokens": 1, "new_tokens": row.context - 1}
    run = Run(model=row.model, lora=row.lora, options=options | {"micro_batch_tokens": row.context}, **sizes)
    return choose([run], card, scratch)


def updates(part: Part) -> None:
    """Time an optimizer step of GRPO without a reference, with its loss, clipping and Adam, beside prime-rl's."""
    has_run = False
    for row in PRIME_RL:
        title = f"{Run(model=row.model, lora=row.lora).title} at {row.context:,} tokens"
        run = update_run(row, part.card, part.scratch)
        if run is None:
            part.report(**{title: "It is too large for this card, its host or its disk."})
            continue
        result = timed_update(part, run)
        free_memory(part.card)
        published = {"tokens_per_second": row.tokens_per_second, "reserved_gib": row.reserved_gib}
        part.report(**{title: result | {"prime_rl_on_an_h100": published}})
        ours = f"{result['tokens_per_second']:,.0f} tokens/s in {result['reserved_gib']:.1f} GiB"
        theirs = f"{row.tokens_per_second:,} in {row.reserved_gib} GiB"
        toy = " (at toy size)" * run.is_toy
        part.add_line("comparisons", f"{title}{toy} trains {ours}. prime-rl on an H100 has {theirs}.")
        has_run = True
    part.require(has_run, "None of the shapes fits.")


def timed_update(part: Part, run: Run) -> dict[str, Any]:
    watch = Watch(part.card, measures_rounding=False)
    module = fit(part, run, watch, [FreeMemory(part.card)])
    check_weights(part, watch)
    measured = watch.rounds[-1]
    update = measured.phases["update"]
    tokens = len(measured.experience.ids) + len(measured.experience) * run.prompt_tokens
    return {
        "tokens": tokens,
        "tokens_per_second": tokens / update.seconds,
        "reserved_gib": update.reserved / GIB,
        "allocated_gib": update.allocated / GIB,
        "paths": checked_paths(part, watch.paths),
        "memory": checked_memory(part, module, watch),
    }

"""Trains for `gpu_check`, and checks what every run must show: fast paths, a small sampler gap and planned memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import lightning as L
import torch
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DeepSpeedStrategy

from benchmarks.gpu_card import AMPERE, Card, Part
from benchmarks.gpu_models import Run, build, candidates, choose, write_weights
from benchmarks.workloads import peak_bytes
from lit_rlhf import Experience
from lit_rlhf.distributed.strategy import has_finite_weights, weights_digest
from lit_rlhf.models import head, varlen
from lit_rlhf.models.attention import has_fused_layers
from lit_rlhf.modules.sampling import SampleObserver

# The sampler and the learner round independently, so they may differ by 1.4 times what each differs from fp32.
GAP_PER_ROUNDING = 3
_ROUNDING_ROWS = 8
_ROUNDING_TOKENS = 256
_CHECKED_ROUNDS = 2  # The second round is the first with trained weights, Adam's state and a merged adapter.
# The plan leaves 15% of the card for its errors. A phase fails if it is off by more than that, and by a gigabyte.
_MOST_OVER_PLAN = 1 / 0.85
_NEGLIGIBLE_BYTES = 1e9


@dataclass
class Phase:
    """The time and the peak memory of one phase of a round. On a CPU, all three sizes are the process's peak so far.

    Attributes:
        allocated: The most that tensors took.
        reserved: The most that torch's allocator held, with its gaps.
        used: `allocated`, and what the GPU holds outside torch, such as the CUDA context. The plan predicts this.
    """

    seconds: float
    allocated: int
    reserved: int
    used: int


@dataclass
class Round:
    """What was measured in one round."""

    phases: dict[str, Phase] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    experience: Any = None


class Watch(SampleObserver):
    """Measures each phase of each round. The phases have the names that the memory plan gives them.

    Attributes:
        rounding: The `rounding_error` before the first update. After it, fp32 would also differ by a small step that 16
            bits round away for the sampler and the learner alike, and the limit on their gap would be too high.
    """

    def __init__(self, card: Card, *, measures_rounding: bool = True) -> None:
        self.card = card
        self.rounds: list[Round] = []
        self._measures_rounding = measures_rounding

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.host_peak_of_loading = peak_bytes("cpu")
        self._first_digest = weights_digest(_trained(module))

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self.rounds.append(Round())
        self._begin_phase()

    def on_samples(self, trainer: Any, module: Any, stage: str, groups: object) -> None:
        if stage == "train":
            self._end_phase("sampling")

    def on_train_batch_start(self, trainer: Any, module: Any, batch: object, batch_idx: int) -> None:
        if batch_idx > 0:
            return
        self._end_phase("scoring")
        if self._measures_rounding and len(self.rounds) == 1:
            self.rounding = rounding_error(module, trainer.datamodule.experience)
            self._begin_phase()

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._end_phase("update")
        latest = self.rounds[-1]
        latest.metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        latest.experience = trainer.datamodule.experience
        module.zero_grad()  # The run frees them too, but only after the next phase has begun here.

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self.paths = paths_of(module)
        self.has_trained = weights_digest(_trained(module)) != self._first_digest
        self.has_finite_weights = has_finite_weights(_trained(module))
        trainer.optimizers[0].state.clear()  # Otherwise Lightning would copy it to the host.

    def _begin_phase(self) -> None:
        self._started = self.card.now()
        if self.card.is_gpu:
            torch.cuda.reset_peak_memory_stats()

    def _end_phase(self, name: str) -> None:
        seconds = self.card.now() - self._started
        allocated = peak_bytes(self.card.device)
        phase = Phase(seconds, allocated, reserved=allocated, used=allocated)
        if self.card.is_gpu:
            free, total = torch.cuda.mem_get_info()
            phase.reserved = torch.cuda.max_memory_reserved()
            phase.used += total - free - torch.cuda.memory_reserved()
        self.rounds[-1].phases[name] = phase
        self._begin_phase()


def _trained(module: Any) -> list[torch.Tensor]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


@torch.no_grad()
def rounding_error(module: Any, experience: Experience) -> float:
    """Return the mean difference between log-probs in the run's precision and in fp32, on the longest completions.

    Both come from the model's standard forward pass, so an error in a fast path cannot raise the limit on itself.
    That pass makes all the logits at once, so it reads only the start of each completion.
    """
    policy = module.policy
    was_fast = policy.fast
    policy.fast = False
    differences = []
    for row in experience.lengths.argsort(descending=True, stable=True)[:_ROUNDING_ROWS].tolist():
        prompt = experience.prompts[int(experience.groups[row])]
        ids = experience.ids[experience.token_index(torch.tensor([row]))][:_ROUNDING_TOKENS]
        batch = Experience.from_ids([prompt], [[ids.tolist()]], [experience.images_of(row)]).to(module.device)
        in_fp32 = policy(batch).logprobs
        with module.autocast():
            differences.append((policy(batch).logprobs - in_fp32).abs())
    policy.fast = was_fast
    return float(torch.cat(differences).mean())


def make_trainer(card: Card, precision: str, **options: Any) -> L.Trainer:
    is_deepspeed = isinstance(options.get("strategy"), DeepSpeedStrategy)  # It scales the loss itself.
    plugins: list[Any] = [LightningEnvironment()]  # Lightning would otherwise take a SLURM or MPI job's ranks.
    if precision == "16-mixed" and not is_deepspeed:
        # At the default scale, all the steps of a short run might overflow and be skipped.
        scaler = torch.amp.GradScaler(card.device, init_scale=256)
        plugins.append(MixedPrecision("16-mixed", card.device, scaler))
    else:
        options["precision"] = precision
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return L.Trainer(accelerator=card.device, devices=1, plugins=plugins, num_sanity_val_steps=0, **quiet, **options)


def chosen_run(part: Part) -> Run:
    run = choose(candidates(part.name, part.card), part.card, part.scratch)
    if run is None:
        raise RuntimeError("Not even this part's smallest model fits the GPU, the host's memory and the disk.")
    part.report(model=run.title)
    return run


def fit(part: Part, run: Run, watch: Watch, callbacks: Sequence[L.Callback] = ()) -> Any:
    """Write the run's models, train from their folders, and return the module."""
    module, data = build(run, part.scratch)
    write_weights(run, part.card, part.scratch)
    options = {"max_epochs": run.rounds, "gradient_clip_val": 1.0, "callbacks": [watch, *callbacks]}
    make_trainer(part.card, run.precision or part.card.precision, **options).fit(module, datamodule=data)
    return module


def fit_and_check(part: Part, run: Run, callbacks: Sequence[L.Callback] = ()) -> list[Round]:
    watch = Watch(part.card)
    module = fit(part, run, watch, callbacks)
    check_run(part, module, watch)
    return watch.rounds


def check_run(part: Part, module: Any, watch: Watch) -> None:
    """Report and check a finished run's paths, sampler gap, memory and weights."""
    experience = watch.rounds[-1].experience
    part.report(precision=module.trainer.precision, completions=len(experience), tokens=int(experience.mask.sum()))
    part.report(paths=checked_paths(part, watch.paths))
    part.report(sampler_gap=checked_gaps(part, watch))
    part.report(memory=checked_memory(part, module, watch))
    check_weights(part, watch)


def check_weights(part: Part, watch: Watch) -> None:
    part.require(watch.has_trained, "No weight changed.")
    part.require(watch.has_finite_weights, "A weight is not finite.")


def paths_of(module: Any) -> dict[str, bool]:
    """Return whether the module takes each fast path that applies to its run. Its weights must be on their device."""
    networks = module.networks.by_name().values()
    paths = {
        "packed_passes": all(network.fast for network in networks),
        "varlen_attention": bool(varlen.VERIFIED_DEVICES),
        "fused_layers": all(has_fused_layers(network.model) for network in networks),
        "fused_head": bool(head.FUSED),
    }
    sampler = module.collector.backends.builtin
    if sampler:
        paths |= {"engine": sampler.loop is None, "triton_sampling": sampler.triton, "graphs": sampler.uses_graphs}
    if module.policy.has_experts:
        paths["routing_replay"] = module.trainer.datamodule.experience.experts is not None
    return paths


def checked_paths(part: Part, paths: dict[str, bool]) -> dict[str, bool]:
    """Require every path that the card has. One can be missing though no start-up check has logged a fallback."""
    is_needed = {
        "packed_passes": True,
        "engine": True,
        "routing_replay": True,
        "varlen_attention": part.card.capability >= AMPERE,
        "graphs": part.needs_graphs,
    }
    for name, is_taken in paths.items():
        part.require(is_taken or not is_needed.get(name, part.card.is_gpu), f"The run did not use {name}.")
    return paths


def checked_gaps(part: Part, watch: Watch) -> dict[str, Any]:
    limit = GAP_PER_ROUNDING * watch.rounding
    metrics = [measured.metrics for measured in watch.rounds[:_CHECKED_ROUNDS]]
    # A round that older weights have sampled logs no gap, and its metrics still hold that of the round before.
    gaps = [logged["policy/sampler_gap"] for logged in metrics if not logged.get("policy/lag")]
    part.require(gaps, "No round measured the sampler gap.")
    for gap in gaps:
        part.require(gap <= limit, f"The sampler gap is {gap:.2g}, and rounding explains at most {limit:.2g}.")
    return {"by_round": gaps, "rounding": watch.rounding, "limit": limit}


def checked_memory(part: Part, module: Any, watch: Watch) -> dict[str, Any]:
    """Return each phase's peak over the rounds beside the plan's, in gigabytes."""
    plan = module.memory_plan
    loading = {"measured": watch.host_peak_of_loading, "planned": plan.phases["loading"].host}
    memory = {"loading_on_host": loading}
    for name in watch.rounds[-1].phases.keys() & plan.phases.keys():
        phases = [measured.phases[name] for measured in watch.rounds]
        used = max(phase.used for phase in phases)
        planned = plan.phases[name].device or plan.phases[name].host
        memory[name] = {"measured": used, "planned": planned, "reserved": max(phase.reserved for phase in phases)}
        limit = max(_MOST_OVER_PLAN * planned, planned + _NEGLIGIBLE_BYTES)
        allocated = max(phase.allocated for phase in phases)  # Unlike `used`, it leaves other programs' memory out.
        failure = f"The {name} allocated {allocated / 1e9:.1f} GB, and the plan said {planned / 1e9:.1f} GB."
        part.require(allocated <= limit, failure)
    in_gigabytes = {}
    for name, sizes in sorted(memory.items()):
        in_gigabytes[name] = {kind: round(size / 1e9, 2) for kind, size in sizes.items()}
    return in_gigabytes | {"micro_batch_tokens": plan.budget.tokens}

"""Whole bf16 GRPO rounds for `gpu_check`, on models of Qwen2.5's shapes with random weights."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import lightning as L
import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu_peaks import peaks, seconds_of
from benchmarks.growth import Numbers
from benchmarks.speed_ours import time_rounds
from benchmarks.workloads import Workload, peak_bytes
from lit_rlhf import LoRA, Request, Sampling
from lit_rlhf.data.steps import arrange
from lit_rlhf.distributed.strategy import replicate
from lit_rlhf.generation.builtin import PolicyView
from lit_rlhf.models import varlen


@dataclass(frozen=True)
class Shape:
    """The sizes of a model, and of the round that it samples."""

    hidden: int
    intermediate: int
    heads: int
    key_heads: int
    vocabulary: int
    lora: bool = False
    layers: int = 28
    prompts: int = 64
    prompt_tokens: int = 300
    mean_tokens: int = 600
    new_tokens: int = 2048


SHAPES = {"1.5B": Shape(1536, 8960, 12, 2, 151936), "7B": Shape(3584, 18944, 28, 4, 152064, lora=True)}
TOY = {"hidden": 32, "intermediate": 48, "heads": 4, "key_heads": 2, "vocabulary": 1000}
TOY |= {"layers": 2, "prompts": 2, "prompt_tokens": 10, "mean_tokens": 10, "new_tokens": 40}
GROUP_SIZE = 8
SHORT_TOKENS = 25
FASTEST_PATHS = {
    "cuda": {"policy_is_fast": True, "sampler": "fast with Triton and graphs", "varlen": True},
    "cpu": {"policy_is_fast": True, "sampler": "fast", "varlen": False},
}


def make_model(shape: Shape, device: str) -> Any:
    """Return a model with random weights, whose completions have geometric lengths with the mean `mean_tokens`.

    Its tokens are about equally likely, and one in `mean_tokens` is a stop token.
    """
    config = transformers.Qwen2Config(
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        tie_word_embeddings=not shape.lora,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype="bfloat16" if shape.lora else "float32")
    model.generation_config.eos_token_id = list(range(0, shape.vocabulary, shape.mean_tokens))
    return model


class Keep(L.Callback):
    """Keeps the module, and the experience and the figures of its last round."""

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self.module = module
        self.experience = trainer.datamodule.experience
        self.gap = float(trainer.callback_metrics["policy/sampler_gap"])
        self.peak = peak_bytes(module.device.type)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        trainer.optimizers[0].state.clear()  # Otherwise Lightning would copy it to the host.


def rounds(name: str, folder: Path, device: str) -> Iterator[dict]:
    """Yield the figures of a timed round, then a profile, and then the speed of transformers' `generate`."""
    shape = SHAPES[name]
    if device != "cuda":
        shape = replace(shape, **TOY)
    limits = peaks(device)
    chance = random.Random(0)
    kept = Keep()
    prompts = [chance.choices(range(shape.vocabulary), k=shape.prompt_tokens) for _ in range(2 * shape.prompts)]
    rows = [{"prompt": " ".join(map(str, ids))} for ids in prompts]
    workload = Workload("", shape.prompts, GROUP_SIZE, shape.new_tokens)
    options = {"tokenizer": Numbers(), "lora": LoRA() if shape.lora else None, "callbacks": [kept]}
    (timed,) = time_rounds(workload, rows, device, policy=make_model(shape, device), precision="bf16-mixed", **options)
    yield figures(timed, kept, limits, device)

    module = kept.module
    module.zero_grad()
    module.to(device)
    path = folder / f"profile-{name}.txt"
    path.write_text(profile_round(module, kept.experience, device))
    yield {"profile": path.name}

    module.zero_grad()
    yield {"generate_tokens_per_second": generate_rate(module, kept.experience.prompts, device)}


def figures(timed: dict, kept: Keep, limits: dict[str, float], device: str) -> dict:
    """Return the report's entry for a timed round. It fails if a fast path was not taken, or the sampler is off."""
    module = kept.module
    experience = kept.experience
    phases = ("sample", "prepare", "train")
    paths = {
        "policy_is_fast": module.policy.fast,
        "sampler": module.sampler.path,
        "varlen": bool(varlen.VERIFIED_DEVICES),
    }
    return {
        "completions": len(experience),
        "tokens": timed["tokens"],
        "longest": int(experience.lengths.max()),
        "tokens_per_second": {phase: timed["tokens"] / timed[phase] for phase in phases},
        "round_seconds": timed["seconds"],
        "bandwidth_limit": timed["tokens"] * limits["bytes_per_second"] / bytes_to_sample(module, experience),
        "share_of_measured_flops": {phase: timed["flops"][phase] / timed[phase] / limits["flops"] for phase in phases},
        "update_flops": timed["flops"]["train"] / timed["train"],
        "recording_seconds": timed["recording"],
        "peak_bytes": kept.peak,
        "planned_peak_bytes": timed["planned_peak"],
        "sampler_gap": kept.gap,
        "paths": paths,
        "failed": not (kept.gap < 0.03 and paths == FASTEST_PATHS[device]),
    }


def profile_round(module: Any, experience: Any, device: str) -> str:
    """Return the profiles of sampling a few tokens, and of one micro-batch of the update."""
    requests = [Request(prompt_ids=ids, seeds=list(range(GROUP_SIZE))) for ids in experience.prompts]
    slots, _ = arrange(experience, torch.arange(len(experience)), module.token_budget, ranks=1)
    batch = experience.select(torch.tensor(slots[0][0])).to(device)

    def sample() -> None:
        with module.autocast(), module.policy.sampling_model(gather=True) as model:
            policy = PolicyView(model, module.tokenizer, frozenset())
            module.sampler.sample(policy, requests, Sampling(max_new_tokens=SHORT_TOKENS))

    def update() -> None:
        with module.autocast():
            loss = module.policy(batch).logprobs.mean()
        loss.backward()

    tables = {f"Sampling {SHORT_TOKENS} tokens": sample, "One micro-batch of the update": update}
    return "\n\n".join(f"{title}\n{profiled(run, device)}" for title, run in tables.items())


def bytes_to_sample(module: Any, experience: Any) -> int:
    """Return the bytes that sampling the round must read.

    Each step reads the bf16 weights once, and the keys and values of each live row's completion and of each live
    group's prompt.
    """
    model = module.policy.model
    lengths = experience.lengths
    config = model.config
    layers = (p for name, p in model.model.layers.named_parameters() if "lora_" not in name)
    weights = 2 * (sum(parameter.numel() for parameter in layers) + model.lm_head.weight.numel())
    per_token = 2 * 2 * config.num_hidden_layers * model.model.layers[0].self_attn.k_proj.out_features
    tokens_read = int((lengths * (lengths - 1)).sum()) // 2
    for group, prompt in enumerate(experience.prompts):
        tokens_read += len(prompt) * int(lengths[experience.groups == group].max())
    return weights * int(lengths.max()) + per_token * tokens_read


def profiled(run: Callable[[], object], device: str) -> str:
    """Return a table of the operations that take the most time in `run`."""
    activities = [ProfilerActivity.CPU]
    order = "self_cpu_time_total"
    if device == "cuda":
        activities.append(ProfilerActivity.CUDA)
        order = "self_device_time_total"
    with profile(activities=activities) as profiler:
        seconds_of(run, device)
    return profiler.key_averages().table(sort_by=order, row_limit=30, max_name_column_width=70)


def generate_rate(module: Any, prompts: list[list[int]], device: str) -> float:
    """Return the tokens per second of transformers' `generate` at its best: in bf16, early, with every row live."""
    model = replicate(module.policy.model, dtype=torch.bfloat16)
    ids = torch.tensor(prompts, device=device).repeat_interleave(GROUP_SIZE, 0)
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)

    def seconds(tokens: int) -> float:
        return seconds_of(
            lambda: model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens), device
        )

    seconds(1 + 2 * SHORT_TOKENS)  # Some of torch's attention backends plan once for each length.
    return len(ids) * 2 * SHORT_TOKENS / (seconds(1 + 2 * SHORT_TOKENS) - seconds(1))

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
from lit_rlhf.data.micro_batches import arrange
from lit_rlhf.distributed.sharding import replicate
from lit_rlhf.generation.builtin import PolicyView
from lit_rlhf.models import varlen


@dataclass(frozen=True)
class Shape:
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
GROUP_SIZE, SHORT_TOKENS = 8, 25
FASTEST_PATHS = {
    "cuda": {"policy_is_fast": True, "sampler": "fast with Triton and replay", "varlen": True},
    "cpu": {"policy_is_fast": True, "sampler": "fast", "varlen": False},
}


def make_model(shape: Shape, device: str) -> Any:
    """Its tokens are about equally likely, so with one in `mean_tokens` a stop token, lengths are geometric."""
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
    """Keeps what the last round leaves."""

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self.module, self.experience = module, trainer.datamodule.experience
        self.gap, self.peak = float(trainer.callback_metrics["policy/sampler_gap"]), peak_bytes(module.device.type)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        trainer.optimizers[0].state.clear()  # or Lightning would copy it to the host


def rounds(name: str, folder: Path, device: str) -> Iterator[dict]:
    shape = SHAPES[name] if device == "cuda" else replace(SHAPES[name], **TOY)
    limits, chance, kept = peaks(device), random.Random(0), Keep()
    prompts = [chance.choices(range(shape.vocabulary), k=shape.prompt_tokens) for _ in range(2 * shape.prompts)]
    rows = [{"prompt": " ".join(map(str, ids))} for ids in prompts]
    workload = Workload("", shape.prompts, GROUP_SIZE, shape.new_tokens)
    options = {"tokenizer": Numbers(), "lora": LoRA() if shape.lora else None, "callbacks": [kept]}
    (timed,) = time_rounds(workload, rows, device, policy=make_model(shape, device), precision="bf16-mixed", **options)
    module, experience, phases = kept.module, kept.experience, ("sample", "prepare", "train")
    paths = {"policy_is_fast": module.policy.fast, "sampler": module.sampler.path, "varlen": bool(varlen.PROVEN)}
    yield {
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
    module.zero_grad()
    module.to(device)
    requests = [Request(prompt_ids=ids, seeds=list(range(GROUP_SIZE))) for ids in experience.prompts]
    waves, _ = arrange(experience, torch.arange(len(experience)), module.token_budget, ranks=1)
    batch = experience.select(torch.tensor(waves[0][0])).to(device)

    def sample() -> None:
        with module.autocast(), module.policy.sampling_model(gather=True) as model:
            policy = PolicyView(model, module.tokenizer, frozenset())
            module.sampler.sample(policy, requests, Sampling(max_new_tokens=SHORT_TOKENS))

    def update() -> None:
        with module.autocast():
            loss = module.policy(batch).logprobs.mean()
        loss.backward()

    tables = {f"Sampling {SHORT_TOKENS} tokens": sample, "One micro-batch of the update": update}
    text = "\n\n".join(f"{title}\n{profiled(run, device)}" for title, run in tables.items())
    (path := folder / f"profile-{name}.txt").write_text(text)
    yield {"profile": path.name}
    module.zero_grad()
    yield {"generate_tokens_per_second": generate_rate(module, experience.prompts, device)}


def bytes_to_sample(module: Any, experience: Any) -> int:
    """Each step reads the bf16 weights once, each live row's own keys and values, and each live group's prompt's."""
    model, lengths = module.policy.model, experience.lengths
    config, layers = model.config, (p for name, p in model.model.layers.named_parameters() if "lora_" not in name)
    weights = 2 * (sum(parameter.numel() for parameter in layers) + model.lm_head.weight.numel())
    per_token = 2 * 2 * config.num_hidden_layers * model.model.layers[0].self_attn.k_proj.out_features
    prompts = sum(len(ids) * int(lengths[experience.groups == at].max()) for at, ids in enumerate(experience.prompts))
    return weights * int(lengths.max()) + per_token * (prompts + int((lengths * (lengths - 1)).sum()) // 2)


def profiled(run: Callable[[], object], device: str) -> str:
    with profile(activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device == "cuda")]) as profiler:
        seconds_of(run, device)
    order = "self_device_time_total" if device == "cuda" else "self_cpu_time_total"
    return profiler.key_averages().table(sort_by=order, row_limit=30, max_name_column_width=70)


def generate_rate(module: Any, prompts: list[list[int]], device: str) -> float:
    """transformers' own, in bf16, at its best: the first steps after the prompts, with every row still live."""
    model = replicate(module.policy.model, dtype=torch.bfloat16)
    ids = torch.tensor(prompts, device=device).repeat_interleave(GROUP_SIZE, 0)
    model.generation_config = transformers.GenerationConfig(do_sample=True, top_k=0, pad_token_id=0)

    def seconds(tokens: int) -> float:
        return seconds_of(
            lambda: model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens), device
        )

    seconds(1 + 2 * SHORT_TOKENS)  # some of torch's attention backends plan once for each length
    return len(ids) * 2 * SHORT_TOKENS / (seconds(1 + 2 * SHORT_TOKENS) - seconds(1))

"""Times lit_rlhf's rounds, and counts the arithmetic that they need."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import lightning as L
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from benchmarks.caller import CALLS, weather
from benchmarks.workloads import KL_COEF, LR, WARM_UP_TOKENS, Workload, free_reward
from lit_rlhf import GRPO, PPO, Distillation, ExperienceDataModule, Sampling
from lit_rlhf.generation.graphs import GraphedStep
from lit_rlhf.models.parts import is_recurrent_layer, stacked_experts, text_model, towers
from lit_rlhf.rewards import RewardModel


class Clock(L.Callback):
    def __init__(self, workload: Workload) -> None:
        self.workload, self.rounds, self._started = workload, [], 0.0
        self._record, self._recording = GraphedStep._record, 0.0

    def timed_record(self, *arguments: Any) -> Any:
        started = time.perf_counter()
        recording = self._record(*arguments)
        self._recording += time.perf_counter() - started
        return recording

    def on_train_epoch_start(self, trainer: L.Trainer, module: Any) -> None:
        module.collector.sampling = replace(
            module.sampling, max_new_tokens=self.workload.new_tokens if self.rounds else WARM_UP_TOKENS
        )
        self._started, self._recording = time.perf_counter(), 0.0

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds, experience = time.perf_counter() - self._started, trainer.datamodule.experience
        phases = {
            name: float(trainer.callback_metrics[f"time/{name}"]) for name in ("sample", "reward", "prepare", "train")
        }
        phases["recording"] = self._recording  # a part of sampling
        flops = needed_flops(module, experience, self.workload)
        calls = float(trainer.callback_metrics.get("tools/calls", 0)) * len(experience)
        counts = {"tokens": int(experience.mask.sum()), "calls": calls}
        peak = module.memory_plan.peak
        plan = {"planned_peak": peak.device or peak.host, "budget": module.token_budget.tokens}
        self.rounds.append({"seconds": seconds, **counts, **phases, **plan, "flops": flops})


def forward_flops(model: Any, experience: Any) -> tuple[float, float]:
    """Of the trunk's linear layers and causal attention, with a prompt read once; and of the head, at completions."""
    head = model.get_output_embeddings().weight.numel()
    embeddings = {id(layer.weight) for layer in model.modules() if isinstance(layer, torch.nn.Embedding)}
    text, config = text_model(model) if towers(model) else model.base_model, model.config.get_text_config()
    body = sum(p.numel() for p in text.parameters() if p.ndim == 2 and id(p) not in embeddings)
    if stacked := sum(p.numel() for experts in stacked_experts(model) for p in experts.parameters()):
        body += stacked * config.num_experts_per_tok / config.num_experts
    attending = config.num_hidden_layers - sum(map(is_recurrent_layer, model.modules()))
    tokens = len(experience.ids)
    trunk = 2 * body * (sum(map(len, experience.prompts)) + tokens - len(experience))
    pairs = sum(len(prompt) * (len(prompt) + 1) / 2 for prompt in experience.prompts)  # of a query and a key it sees
    for group, length in zip(experience.groups.tolist(), experience.lengths.tolist(), strict=True):
        pairs += (length - 1) * (len(experience.prompts[group]) + length / 2)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    trunk += 4 * config.num_attention_heads * head_size * attending * pairs
    return trunk, 2 * head * tokens


def needed_flops(module: Any, experience: Any, workload: Workload) -> dict[str, float]:
    trunk, head = forward_flops(module.policy.model, experience)
    policy, critic = trunk + head, trunk * workload.ppo
    teacher = sum(forward_flops(module.teacher.model, experience)) if workload.teacher else 0
    return {  # frozen weights need no gradient of their own
        "sample": policy,
        "reward": critic,
        "prepare": 0 if teacher else policy + critic,
        "train": (2 if module.lora else 3) * workload.passes * (policy + critic) + teacher,
    }


def time_rounds(
    workload: Workload,
    rows: list[dict],
    device: str,
    *,
    policy: Any = None,
    precision: Any = "32-true",
    callbacks: Sequence[L.Callback] = (),
    **options: Any,
) -> list[dict]:
    options |= {"group_size": workload.group_size, "lr": LR, "kl_coef": KL_COEF, "seed": 0}
    options.setdefault("sampling", Sampling(max_new_tokens=workload.new_tokens))
    if workload.tool:
        options |= {"tools": [weather], "max_turns": CALLS + 1}
    if workload.ppo:
        scorer = AutoModelForSequenceClassification.from_pretrained(workload.model, num_labels=1)
        reward = RewardModel(
            scorer, tokenizer=AutoTokenizer.from_pretrained(workload.model), batch_size=workload.prompts
        )
        module = PPO(workload.model, reward, critic=workload.model, critic_lr=LR, **options)
    elif workload.teacher:
        del options["kl_coef"]
        module = Distillation(workload.model, workload.teacher, **options)
    else:
        module = GRPO(policy or workload.model, free_reward, **options)
    data = ExperienceDataModule(
        rows, prompts_per_round=workload.prompts, epochs_per_round=workload.passes, shuffle=False
    )
    clock = Clock(workload)
    trainer = L.Trainer(
        precision=precision,
        accelerator=device,
        devices=1,
        max_epochs=len(rows) // workload.prompts,
        gradient_clip_val=1.0,
        callbacks=[clock, *callbacks],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with patch.object(GraphedStep, "_record", lambda *arguments: clock.timed_record(*arguments)):
        trainer.fit(module, datamodule=data)
    return clock.rounds[1:]

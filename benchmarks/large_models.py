"""Prints the table of docs/scaling.md: settings with which GRPO fits on large models, by the memory plan.

    python -m benchmarks.large_models

Each model is built without weights, from the sizes in its published config. Nothing is measured.
"""

import math
import tempfile
from dataclasses import dataclass
from typing import Any

import transformers
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_rlhf import GRPO, ExperienceDataModule, LoRA, Sampling, VLLMSampler
from lit_rlhf.cli.plan import plan_of, planning_trainer
from lit_rlhf.distributed.hardware import Hardware
from lit_rlhf.memory.plan import Plan
from lit_rlhf.strategies import DeepSpeedStrategy
from tests.tiny import make_tokenizer

PROMPT_TOKENS = 1000
PROMPTS_PER_ROUND = 64
DEVICES_PER_HOST = 8


def _sizes(hidden: int, intermediate: int, layers: int, heads: int, key_heads: int, **more: Any) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        **more,
    }


_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_COMMON = {"vocab_size": 151_936, "head_dim": 128, "dtype": "bfloat16", "max_position_embeddings": 131_072}
MODELS = {
    "Qwen3-4B": ("qwen3", _sizes(2560, 9728, 36, 32, 8, tie_word_embeddings=True)),
    "Qwen3-8B": ("qwen3", _sizes(4096, 12_288, 36, 32, 8)),
    "Qwen3-32B": ("qwen3", _sizes(5120, 25_600, 64, 64, 8)),
    "Qwen3-30B-A3B": ("qwen3_moe", _sizes(2048, 6144, 48, 32, 4, **_EXPERTS)),
}
_TRAINED = {"LoRA": {"lora": LoRA()}, "QLoRA": {"lora": LoRA(), "quantization": "nf4"}, "all weights": {}}


@dataclass(frozen=True)
class Setting:
    """A run of GRPO. `tokens` counts a prompt and its completion, and every option that is not here has its default."""

    model: str
    trains: str
    devices: int
    gigabytes: int
    tokens: int
    strategy: str = ""
    uses_vllm: bool = False
    context_parallel_size: int = 1

    def plan(self) -> Plan:
        hardware = Hardware(self.gigabytes * 1e9, math.inf, self.devices, min(self.devices, DEVICES_PER_HOST))
        trainer = planning_trainer({"precision": None, "strategy": _strategy(self.strategy)}, hardware)
        options: dict[str, Any] = {"context_parallel_size": self.context_parallel_size, **_TRAINED[self.trains]}
        if self.uses_vllm:
            options["sampler"] = VLLMSampler("http://127.0.0.1:8000")  # A plan does not connect to it.
        sampling = Sampling(max_new_tokens=self.tokens - PROMPT_TOKENS)
        data = ExperienceDataModule(["a" * PROMPT_TOKENS], prompts_per_round=PROMPTS_PER_ROUND)
        family, sizes = MODELS[self.model]
        with tempfile.TemporaryDirectory() as folder:
            transformers.AutoConfig.for_model(family, **_COMMON, **sizes).save_pretrained(folder)
            module = GRPO(folder, _no_reward, tokenizer=make_tokenizer(chat=False), sampling=sampling, **options)
            return plan_of(module, data, trainer, hardware)


def _no_reward(completions: list[str]) -> list[float]:
    return [0.0] * len(completions)


def _strategy(name: str) -> Any:
    if name == "fsdp2":
        return ModelParallelStrategy()
    if name.startswith("zero"):
        return DeepSpeedStrategy(stage=int(name.removeprefix("zero")))
    return "auto"


SETTINGS = [
    Setting("Qwen3-4B", "LoRA", 1, 24, 32_000),
    Setting("Qwen3-4B", "all weights", 4, 80, 32_000, "zero2"),
    Setting("Qwen3-8B", "QLoRA", 1, 24, 32_000),
    Setting("Qwen3-8B", "LoRA", 1, 80, 32_000),
    Setting("Qwen3-8B", "QLoRA", 1, 80, 128_000),
    Setting("Qwen3-8B", "all weights", 8, 80, 32_000, "fsdp2"),
    Setting("Qwen3-8B", "all weights", 8, 80, 128_000, "fsdp2", context_parallel_size=4),
    Setting("Qwen3-32B", "QLoRA", 1, 80, 32_000),
    Setting("Qwen3-32B", "LoRA", 4, 80, 32_000, "fsdp2", uses_vllm=True),
    Setting("Qwen3-32B", "LoRA", 8, 80, 100_000, "fsdp2", uses_vllm=True, context_parallel_size=4),
    Setting("Qwen3-32B", "all weights", 16, 80, 32_000, "fsdp2", uses_vllm=True, context_parallel_size=2),
    Setting("Qwen3-30B-A3B", "QLoRA", 1, 80, 32_000),
    Setting("Qwen3-30B-A3B", "LoRA", 2, 80, 32_000, "fsdp2", uses_vllm=True),
    Setting("Qwen3-30B-A3B", "all weights", 16, 80, 32_000, "fsdp2", uses_vllm=True),
]
HEADER = (
    "| Model | Trains | Training GPUs | Strategy | Tokens | Sampler | Offloaded activations on each host |\n"
    "|---|---|---|---|---|---|---|"
)


def row_of(setting: Setting, plan: Plan) -> str:
    """Return a line of the table."""
    strategy = f"`{setting.strategy}`" if setting.strategy else "none"
    if setting.context_parallel_size > 1:
        strategy += f", `context_parallel_size: {setting.context_parallel_size}`"
    cells = [
        setting.model,
        setting.trains,
        f"{setting.devices} of {setting.gigabytes} GB",
        strategy,
        f"{setting.tokens:,}" if plan.fits else "does not fit",
        "vLLM" if setting.uses_vllm else "built-in",
        f"{plan.offloaded_bytes / 1e9:,.0f} GB" if plan.expects_offload else "none",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    print(HEADER)
    for setting in SETTINGS:
        print(row_of(setting, setting.plan()), flush=True)


if __name__ == "__main__":
    main()

"""Measures what routing replay does to `policy/sampler_gap` in bf16: python -m benchmarks.routing_gap

The models are small and random, with 32 experts of which a token visits 4. Both sides train on the same samples.
"""

import logging
import statistics
import warnings

import lightning as L
import torch
import transformers

from benchmarks.growth import Numbers
from benchmarks.workloads import free_reward
from lit_rlhf import GRPO, ExperienceDataModule, Sampling

SEEDS = range(3)
SIZES = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "intermediate_size": 64,
    "num_experts_per_tok": 4,
    "initializer_range": 0.08,  # A layer's output is then about as large as its input, as in a trained model.
    "eos_token_id": None,
    "pad_token_id": None,
}
FAMILIES = {
    "qwen3_moe": {"num_experts": 32, "moe_intermediate_size": 64, "norm_topk_prob": True},
    "glm4_moe": {"n_routed_experts": 32, "moe_intermediate_size": 64, "first_k_dense_replace": 1},
    "gpt_oss": {"num_local_experts": 32},
}


def sampler_gap(family: str, seed: int, *, routing_replay: bool) -> float:
    """Return the mean difference between the sampler's and the learner's log-probs in one round."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    options = {"sampling": Sampling(max_new_tokens=64), "kl_coef": 0, "seed": seed}
    module = GRPO(model, free_reward, tokenizer=Numbers(), routing_replay=routing_replay, **options)
    data = ExperienceDataModule([f"{number} 7 8 9" for number in range(4)], prompts_per_round=4)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", precision="bf16-mixed", max_epochs=1, enable_model_summary=False, **quiet)
    trainer.fit(module, datamodule=data)
    return float(trainer.callback_metrics["policy/sampler_gap"])


def main() -> None:
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    print("| Family | Without replay | With replay |\n|---|---|---|")
    for family in FAMILIES:
        cells = []
        for routing_replay in (False, True):
            gaps = [sampler_gap(family, seed, routing_replay=routing_replay) for seed in SEEDS]
            cells.append(f"{statistics.mean(gaps):.4f} ({min(gaps):.4f} to {max(gaps):.4f})")
        print(f"| {family} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

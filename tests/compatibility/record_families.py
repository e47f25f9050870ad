"""Records checkpoints of models that a71feed loaded or adapted in its own way. Run it once, in a checkout of that.

It reads each base from a folder named after its family: python record_families.py tests/compatibility/a71feed/families
"""

import contextlib
import sys

import lightning as L
from safetensors.torch import save_file

from lit_rlhf import GRPO, ExperienceDataModule, LoRA, Sampling

# Only Qwen3.5's text model was loaded, Gemma 3's tower trained or got adapters, and so did routers and experts.
RUNS = ["qwen3_5", "gemma3", "gemma3-lora", "qwen3_moe-lora"]
SAVED_AT = 1
LAST_STEP = 4


def a_and_length(completions):
    return [text.count("a") + len(text) / 10 for text in completions]


def train(run, steps, ckpt_path=None):
    family, _, lora = run.partition("-")
    options = {"group_size": 3, "sampling": Sampling(max_new_tokens=6), "lr": 0.001, "seed": 1}
    if lora:
        options["lora"] = LoRA(r=2, lora_alpha=4)
    module = GRPO(family, a_and_length, **options)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(accelerator="cpu", max_steps=steps, **quiet)
    data = ExperienceDataModule(["ab", "cde", "f", "ghij", "klm", "ba"], prompts_per_round=3, updates_per_round=2)
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return module, trainer


if __name__ == "__main__":
    with contextlib.chdir(sys.argv[1]):
        for run in RUNS:
            train(run, SAVED_AT)[1].save_checkpoint(f"{run}.ckpt")
            state = train(run, LAST_STEP)[0].state_dict()
            save_file({name: value.clone() for name, value in state.items()}, f"{run}.safetensors")

"""Records runs that leave their settings at the defaults. Run it in a checkout of the release, once.

python -m tests.compatibility.record_defaults tests/compatibility/<commit>
"""

import contextlib
import sys

import torch
from safetensors.torch import save_file

from lit_rlhf import DPO, GRPO, PPO, ExampleDataModule, ExperienceDataModule, LoRA, RewardModeling
from tests.compatibility.record import a_and_length
from tests.runs import make_trainer, sgd
from tests.tiny import LETTERS, make_tokenizer, save_model

RUNS = {
    "GRPO-lora": lambda: GRPO("base", a_and_length, group_size=2, lora=LoRA(r=2), seed=1),
    "GRPO-adamw": lambda: GRPO("base", a_and_length, group_size=2, optimizer=torch.optim.AdamW, lr=1e-5, seed=1),
    "GRPO-sgd": lambda: GRPO("base", a_and_length, group_size=2, optimizer=sgd, lr=1e-5, weight_decay=0.1, seed=1),
    "PPO": lambda: PPO("base", a_and_length, seed=1),
    "RewardModeling-lora": lambda: RewardModeling("base", lora=LoRA(r=2), seed=1),
    "DPO-simpo": lambda: DPO("base", loss="simpo", seed=1),
}
SAVED_AT = 1
LAST_STEP = 4
_PROMPTS = ["ab", "cde", "f", "ghij"]


def train(run, steps, ckpt_path=None):
    module = RUNS[run]()
    trainer = make_trainer(max_steps=steps)
    if isinstance(module, GRPO | PPO):
        data = ExperienceDataModule(_PROMPTS, prompts_per_round=2)
    else:
        rows = [{"prompt": prompt, "chosen": prompt[::-1] + "a", "rejected": "l" + prompt} for prompt in _PROMPTS]
        data = ExampleDataModule(rows, examples_per_step=2)
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return module, trainer


def record():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokenizer = make_tokenizer(LETTERS, chat=False)
    save_model("base", tokenizer=tokenizer, initializer_range=0.3, max_position_embeddings=2048, **sizes)
    for run in RUNS:
        train(run, SAVED_AT)[1].save_checkpoint(f"{run}.ckpt")
        save_file(train(run, LAST_STEP)[0].state_dict(), f"{run}.safetensors")


if __name__ == "__main__":
    with contextlib.chdir(sys.argv[1]):
        record()

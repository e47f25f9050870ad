"""Records runs with a `template` on a model that has a chat template. Run it in a checkout of the release, once.

python -m tests.compatibility.record_templates tests/compatibility/<commit>
"""

import contextlib
import sys

import torch
from safetensors.torch import save_file

from lit_rlhf import GRPO, SFT, ExampleDataModule, ExperienceDataModule, Sampling
from tests.compatibility.record import a_and_length
from tests.runs import make_trainer
from tests.tiny import LETTERS, make_tokenizer

RUNS = ("GRPO-template", "SFT-template")
_ROWS = [{"question": each, "answer": each[::-1], "ground_truth": "a\nA: b"} for each in ("ab", "cde", "f", "ghij")]


def make_module(run):
    options = {"tokenizer": make_tokenizer(LETTERS), "optimizer": torch.optim.SGD, "lr": 0.1, "seed": 1}
    if run.startswith("SFT"):
        return SFT("base", **options)
    return GRPO("base", a_and_length, group_size=2, sampling=Sampling(max_new_tokens=6), **options)


def train(run, steps, ckpt_path=None, **data_options):
    module = make_module(run)
    trainer = make_trainer(max_steps=steps)
    if run.startswith("SFT"):
        data = ExampleDataModule(_ROWS, examples_per_step=2, template="k{prompt}l", **data_options)
    else:
        data = ExperienceDataModule(_ROWS, prompts_per_round=2, template="k{prompt}l", **data_options)
    trainer.fit(module, datamodule=data, ckpt_path=ckpt_path)
    return module, trainer


if __name__ == "__main__":
    with contextlib.chdir(sys.argv[1]):
        for run in RUNS:
            train(run, 1)[1].save_checkpoint(f"{run}.ckpt")
            save_file(train(run, 4)[0].state_dict(), f"{run}.safetensors")

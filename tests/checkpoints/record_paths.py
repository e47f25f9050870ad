"""Records how a release stored our import paths. Run it once, with that release first on `PYTHONPATH`.

    python tests/checkpoints/record_paths.py tests/checkpoints/<commit>

The runs name their model and data by relative paths, which `prepare_working_folder` creates.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import lightning as L

from lit_rlhf import GRPO, ExperienceDataModule, Sampling
from lit_rlhf.cli import main
from lit_rlhf.rewards import MathReward
from lit_rlhf.tasks import exact_match

BASE = Path(__file__).absolute().parents[1] / "compatibility" / "71a96b9" / "base"
PROMPTS = [{"prompt": "ab", "ground_truth": "1"}, {"prompt": "cd", "ground_truth": "2"}]

# It names everything by the module that defined it in 71a96b9, as `help` and editors showed it.
CONFIG = """
model:
  class_path: lit_rlhf.algorithms.grpo.GRPO
  init_args:
    policy: base
    group_size: 2
    sampling: {max_new_tokens: 3}
    reward:
      - lit_rlhf.tasks.dates.exact_match
      - class_path: lit_rlhf.rewards.reward.Reward
        init_args: {fn: "lit_rlhf.rewards.maths:MathReward", weight: 0.5}
data:
  class_path: lit_rlhf.datamodules.experience.ExperienceDataModule
  init_args:
    prompts_per_round: 2
    prompts:
      class_path: lit_rlhf.data.sources.Source
      init_args: {path: prompts.jsonl}
trainer:
  accelerator: cpu
  default_root_dir: run
  max_epochs: 1
  enable_progress_bar: false
  callbacks:
    - class_path: lit_rlhf.callbacks.health.HealthCheck
"""


def prepare_working_folder():
    shutil.copytree(BASE, "base")
    Path("prompts.jsonl").write_text('{"prompt": "ab", "ground_truth": "1"}\n{"prompt": "cd", "ground_truth": "2"}\n')


def train_in_python(rounds, ckpt_path=None):
    """Return the Trainer of a run whose rewards are given as a function and a class of ours."""
    module = GRPO("base", [exact_match, MathReward], group_size=2, sampling=Sampling(max_new_tokens=3), seed=0)
    trainer = L.Trainer(
        accelerator="cpu", max_epochs=rounds, logger=False, enable_checkpointing=False, enable_progress_bar=False
    )
    trainer.fit(module, datamodule=ExperienceDataModule(PROMPTS, prompts_per_round=2), ckpt_path=ckpt_path)
    return trainer


def record(folder):
    prepare_working_folder()
    train_in_python(1).save_checkpoint(folder / "python.ckpt")
    Path("run.yaml").write_text(CONFIG)
    main(["fit", "--config", "run.yaml"])
    logs = Path("run/lightning_logs/version_0")
    shutil.copy(logs / "config.yaml", folder / "config.yaml")
    shutil.copy(logs / "checkpoints" / "last.ckpt", folder / "command.ckpt")


if __name__ == "__main__":
    target = Path(sys.argv.pop()).absolute()
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record(target)

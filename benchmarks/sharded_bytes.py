"""Trains the quickstart's model for two rounds on two ranks, and prints the bytes that a rank holds.

python -m benchmarks.sharded_bytes ddp zero1 zero2 zero3 zero3_offload
"""

import gc
import sys
from typing import Any

import lightning as L
import torch

from lit_rlhf.cli import main


def held(tensors: Any) -> int:
    """Counts each block of memory once, however many views it has."""
    local = (getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor)) for tensor in tensors)
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in local}.values())


class Bytes(L.Callback):
    def on_train_end(self, trainer: L.Trainer, module: Any) -> None:
        optimizer = getattr(trainer.optimizers[0], "optimizer", trainer.optimizers[0])
        weights = list(module.policy.parameters())
        moments = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
        masters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        sizes = {
            "policy": held(weights),
            "reference": held(module.reference.parameters()),
            "optimizer": held(weights + masters + moments) - held(weights),
        }
        figures = ", ".join(f"{name} {size / 1e6:.0f} MB" for name, size in sizes.items())
        metrics = {name: round(float(trainer.callback_metrics[name]), 4) for name in ("reward/mean", "kl/reference")}
        print(f"rank {trainer.global_rank}, {type(optimizer).__name__}: {figures}; {metrics}", flush=True)


if __name__ == "__main__":
    options = {
        "model.sampling.max_new_tokens": 4,
        "model.group_size": 4,
        "data.prompts_per_round": 2,
        "trainer.accelerator": "cpu",
        "trainer.devices": 2,
        "trainer.max_epochs": 2,
        "trainer.logger": False,
        "trainer.enable_checkpointing": False,
        "trainer.enable_progress_bar": False,
        "trainer.callbacks": '[{"class_path": "__main__.Bytes"}]',
    }
    for strategy in sys.argv[1:]:
        print(strategy, flush=True)
        configs = ["--config=configs/quickstart.yaml", f"--config=configs/strategies/{strategy}.yaml"]
        main(["fit", *configs, *(f"--{key}={value}" for key, value in options.items())])
        gc.collect()

"""What the processes of the multi-process tests run."""

import os

import lightning as L
import torch
from lightning.pytorch import strategies
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from lit_rlhf import GRPO, PPO, LoRA
from lit_rlhf.distributed.strategy import full_tensor
from lit_rlhf.strategies import DeepSpeedStrategy
from tests.runs import Recorder, make_data, make_module, make_trainer

LORA = LoRA(r=2, lora_alpha=4, target_modules=["v_proj", "down_proj"])


class BarelyStockDeepSpeed(strategies.DeepSpeedStrategy):
    """Lightning's own strategy, with only its refusal of a CPU lifted."""

    root_device = torch.device("cpu", 0)

    def setup_environment(self):
        from deepspeed.ops import __compatible_ops__

        __compatible_ops__["deepspeed_shm_comm"] = False
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


def make_strategy(name):
    """From names such as "ddp", "fsdp2", "zero2", "zero3+offload" and "stock zero1"."""
    if "zero" not in name:
        return {"single": "auto", "ddp": "ddp", "fsdp2": ModelParallelStrategy()}[name]
    stage = int(name.partition("zero")[2][0])
    kind = BarelyStockDeepSpeed if name.startswith("stock") else DeepSpeedStrategy
    strategy = kind(stage=stage, offload_optimizer="offload" in name, offload_parameters="zero3+offload" in name)
    threshold = 100 if name.startswith("stock") else 0  # by default, nothing this small would ever be sharded
    small = {"reduce_bucket_size": 50000, "allgather_bucket_size": 50000}
    strategy.config["zero_optimization"].update(small, stage3_param_persistence_threshold=threshold)
    return strategy


class SaveEachStep(L.Callback):
    """As `step-3.ckpt`, and inside an accumulation as `inside-3.ckpt`; at a round's end as `end-3.ckpt`."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        whole = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        trainer.save_checkpoint(f"{self.folder}/{'step' if whole else 'inside'}-{trainer.global_step}.ckpt")

    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(f"{self.folder}/end-{trainer.global_step}.ckpt")


def set_up(policy, strategy="single", algorithm="grpo", *, module=None, data=None, callbacks=(), **trainer_options):
    recorder = Recorder()
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    options = {"accumulate_grad_batches": 2, "devices": ranks, "strategy": make_strategy(strategy), **trainer_options}
    if "max_steps" not in options:
        options.setdefault("max_epochs", 2)
    trainer = make_trainer(callbacks=[recorder, *callbacks], **options)
    model = make_module({"grpo": GRPO, "ppo": PPO}.get(algorithm, algorithm), policy, **(module or {}))
    return trainer, model, make_data(**{"updates_per_round": 2, **(data or {})}), recorder


def train(*arguments, ckpt_path=None, weights_only=None, export=None, **options):
    trainer, model, data, recorder = set_up(*arguments, **options)
    trainer.fit(model, datamodule=data, ckpt_path=ckpt_path, weights_only=weights_only)
    if export:
        model.export(export)
    optimizer = getattr(trainer.optimizers[0], "optimizer", trainer.optimizers[0])
    return {
        "weights": {name: full_tensor(p).float().cpu() for name, p in model.named_parameters()},
        "trained": [name for name, p in model.named_parameters() if p.requires_grad],
        "rounds": [(r.prompts, r.ids.tolist(), r.lengths.tolist()) for r in recorder.rounds],
        "versions": [r.policy_version for r in recorder.rounds],
        "metrics": recorder.metrics,
        "progress": (trainer.global_step, trainer.current_epoch, data.rounds, data.cursor),
        "state": {key: model.run_state()[key] for key in ("kl", "scores", "seed")},
        "lr": [group["lr"] for group in optimizer.param_groups],
        "optimizer": (type(optimizer).__name__, optimizer.defaults.get("fused")),
        "fast": (model.policy.fast, getattr(model.sampler, "loop", None) is None),
    }


def largest_difference(first, second):
    assert first["weights"].keys() == second["weights"].keys()
    return max(float((value - second["weights"][name]).abs().max()) for name, value in first["weights"].items())

"""Prints the host memory that an export and a weight sync take at their peak, beyond what the process held before.

python -m benchmarks.export_memory FOLDER [--lora] [--strategy zero2 | zero3 | fsdp2]

The model has random weights, and its base is stored in bf16. A strategy runs on two ranks. Pages of mapped files are
counted apart, because the system takes them back when it needs the room. It runs on Linux only.
"""

import argparse
import gc
import threading
from collections.abc import Callable
from pathlib import Path

import lightning as L
import psutil
import torch
import transformers
from lightning.pytorch.strategies import ModelParallelStrategy

from lit_rlhf import SFT, ExampleDataModule, LoRA
from lit_rlhf._patches.allocator import trim_freed_memory
from lit_rlhf.checkpoints.export import export_checkpoint
from lit_rlhf.distributed.ranks import Heartbeat, Ranks
from lit_rlhf.generation.weight_sync import Weights
from lit_rlhf.strategies import DeepSpeedStrategy
from lit_rlhf.types import Sampling
from tests.tiny import make_tokenizer

STRATEGIES = {
    "zero2": lambda: DeepSpeedStrategy(stage=2, reduce_bucket_size=10**7, allgather_bucket_size=10**7),
    "zero3": lambda: DeepSpeedStrategy(stage=3, reduce_bucket_size=10**7),
    "fsdp2": ModelParallelStrategy,
}
# The model has 98 million parameters. In fp32 it takes 390 MB, and its largest weight 25 MB.
SIZES = {"vocab_size": 8192, "hidden_size": 768, "intermediate_size": 2048, "num_hidden_layers": 12}


def save_base(folder: Path) -> None:
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=12)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def peak_of(work: Callable[[], None]) -> str:
    """Do the work, while another thread reads the process's memory every millisecond."""
    gc.collect()
    trim_freed_memory()
    process = psutil.Process()
    readings = [process.memory_info()]
    is_done = threading.Event()

    def watch() -> None:
        while not is_done.wait(0.001):
            readings.append(process.memory_info())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    work()
    is_done.set()
    watcher.join()
    allocated = [reading.rss - reading.shared for reading in readings]
    mapped = [reading.shared for reading in readings]
    return f"{(max(allocated) - allocated[0]) / 1e6:.0f} MB, and {(max(mapped) - mapped[0]) / 1e6:.0f} MB mapped"


def main(folder: Path, lora: bool, strategy: str | None) -> None:
    if not (folder / "base").exists():
        save_base(folder / "base")
    module = SFT(str(folder / "base"), lora=LoRA() if lora else None, optimizer=torch.optim.SGD, lr=1e-3)
    trainer = L.Trainer(
        accelerator="cpu",
        devices=2 if strategy else 1,
        strategy=STRATEGIES[strategy]() if strategy else "auto",
        max_steps=1,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(module, datamodule=ExampleDataModule(2 * [{"prompt": "ab", "completion": "cd"}]))
    trainer.save_checkpoint(folder / "last.ckpt")

    module.export(folder / "live", dtype="bfloat16")  # The first export also imports libraries.
    weights = Weights(module.networks, Heartbeat(Ranks.of(trainer)), 0, Sampling(), needs_logprobs=False)
    jobs = {
        "export": lambda: module.export(folder / "live", dtype="bfloat16"),
        "sync": lambda: weights.save(folder / "sent", dtype="bfloat16"),
    }
    if trainer.is_global_zero:
        jobs["checkpoint"] = lambda: export_checkpoint(
            str(folder / "last.ckpt"), str(folder / "saved"), dtype="bfloat16"
        )
    for name, job in jobs.items():
        print(f"rank {trainer.global_rank}, {name}: {peak_of(job)}", flush=True)
    trainer.strategy.barrier()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--lora", action="store_true")
    parser.add_argument("--strategy", choices=STRATEGIES)
    main(**vars(parser.parse_args()))

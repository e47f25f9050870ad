"""Measures the peak memory of loading a bf16 model of a few hundred MB: python -m benchmarks.loading [CASE ...]

A case is `model,strategy,precision,weights`, such as `dense,fsdp2,bf16-mixed,lora`. It runs in processes of its own,
two for a strategy that shards. The figure is the growth of a rank's peak resident memory (VmHWM, on Linux) from before
the models load until the strategy has set them up and every weight has been read once, divided by the file's size.
Pages of a mapped file count in full, though the ranks share them and the system may reclaim them.
"""

import argparse
import functools
import logging
import os
import re
import socket
import tempfile
import warnings
from pathlib import Path
from typing import Any

import lightning as L
import torch
import transformers
from lightning.pytorch.strategies import ModelParallelStrategy

from benchmarks.growth import Numbers
from benchmarks.workloads import free_reward
from lit_rlhf import GRPO, ExperienceDataModule, LoRA
from lit_rlhf._patches.allocator import trim_freed_memory
from lit_rlhf.strategies import DeepSpeedStrategy

LAYERS = {"hidden_size": 768, "num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
MODELS: dict[str, dict[str, Any]] = {
    "dense": {"model_type": "qwen3", "num_hidden_layers": 16, "intermediate_size": 3072, "vocab_size": 16_000},
    "large-vocabulary": {  # Its tied embeddings are 62% of the file.
        "model_type": "qwen3",
        "num_hidden_layers": 8,
        "intermediate_size": 3072,
        "vocab_size": 150_000,
        "tie_word_embeddings": True,
    },
    "experts": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 16,
        "num_experts": 16,
        "moe_intermediate_size": 256,
        "vocab_size": 16_000,
    },
}
SETTINGS = [
    "single,32-true,lora",
    "single,bf16-mixed,lora",
    "fsdp2,32-true,lora",
    "fsdp2,bf16-mixed,lora",
    "zero3,bf16-mixed,lora",
    "fsdp2,bf16-mixed,all",
]
CASES = [f"{model},{setting}" for model in MODELS for setting in SETTINGS]
_PAGE_BYTES = 4096


def save(folder: Path, **settings: Any) -> None:
    config = transformers.AutoConfig.for_model(**(LAYERS | settings))
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def status(field: str) -> int:
    """Return a size from the kernel's account of this process, in bytes."""
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


class Measured(Exception):
    """Ends a run once its models are loaded."""


class MeasuredGRPO(GRPO):
    """Raises `Measured` with the growth of the peak, before the optimizer or an engine takes any memory."""

    def build_networks(self) -> None:
        trim_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        self.resident_before = status("VmRSS")
        super().build_networks()

    def configure_optimizers(self) -> None:
        for weight in self.parameters():
            shard = getattr(weight, "_local_tensor", getattr(weight, "ds_tensor", weight))
            shard.detach().flatten()[:: _PAGE_BYTES // 4].sum()
        raise Measured(status("VmHWM") - self.resident_before)


def peak_growth(folder: Path, strategy: str, precision: str, weights: str) -> int:
    """Return the growth for a LoRA base, or for a policy whose weights all train together with its reference."""
    lora = LoRA() if weights == "lora" else None
    module = MeasuredGRPO(str(folder), free_reward, tokenizer=Numbers(), lora=lora, kl_coef=0.1)
    strategies = {"single": str, "fsdp2": ModelParallelStrategy, "zero3": functools.partial(DeepSpeedStrategy, stage=3)}
    trainer = L.Trainer(
        accelerator="cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy=strategies[strategy]() or "auto",
        precision=precision,
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
    )
    try:
        trainer.fit(module, datamodule=ExperienceDataModule(["1 2", "3 4"], prompts_per_round=2))
    except Measured as measured:
        return measured.args[0]
    raise AssertionError("The run was not stopped.")


def run_rank(rank: int, ranks: int, port: int, folder: Path, case: str) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    environment = {name: str(value) for name, value in place.items()}
    model, *setting = case.split(",")
    for name in (f"tiny-{model}", model):  # The tiny model makes the process import all that loading needs.
        os.environ.update(environment)
        growth = peak_growth(folder / name, *setting)
    size = (folder / model / "model.safetensors").stat().st_size
    print(
        f"{case}, rank {rank}: {growth / 1e6:.0f} MB for a file of {size / 1e6:.0f} MB, {growth / size:.2f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES)
    cases = parser.parse_args().cases
    transformers.logging.disable_progress_bar()
    torch.multiprocessing.get_context("forkserver").set_forkserver_preload(["benchmarks.growth", "peft"])
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        for model in {case.split(",")[0] for case in cases}:
            save(folder / model, **MODELS[model])
            save(folder / f"tiny-{model}", **(MODELS[model] | {"num_hidden_layers": 1, "vocab_size": 100}))
        for case in cases:
            ranks = 1 if ",single," in case else 2
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", 0))
                port = probe.getsockname()[1]
            torch.multiprocessing.start_processes(
                run_rank, (ranks, port, folder, case), ranks, start_method="forkserver"
            )


if __name__ == "__main__":
    main()

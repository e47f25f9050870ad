"""The parts of `gpu_check`. Each yields dicts for the report, and fails if one of them sets `failed`."""

import importlib.metadata
import importlib.util
import os
import re
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.gpu_peaks import peaks


def results_of(name: str, folder: Path, device: str) -> Iterator[dict]:
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("torch sees no GPU. `--device cpu` runs the same code at toy size.")
    parts = {"machine": machine, "tests": tests, "strategies": strategies}
    if name in parts:
        return parts[name](device)
    from benchmarks.gpu_rounds import rounds

    return rounds(name, folder, device)


def machine(device: str) -> Iterator[dict]:
    """Yield the versions of the libraries, and the device's name, memory and peak speeds."""
    versions = dict.fromkeys(("torch", "triton", "transformers", "lightning", "peft", "deepspeed"))
    for name in versions:
        if importlib.util.find_spec(name):
            versions[name] = importlib.metadata.version(name)
    yield versions
    if device == "cuda":
        yield {"gpu": torch.cuda.get_device_name(), "memory_bytes": torch.cuda.mem_get_info()[1]}
    yield peaks(device)


def tests(device: str) -> Iterator[dict]:
    """Run the GPU tests, and yield the counts after each one, because the time may run out."""
    command = [sys.executable, "-m", "pytest", "-m", "cuda", "-v", "--tb=short", "--show-capture=no"]
    if device == "cuda" and importlib.util.find_spec("xdist"):
        command += ["-n", "6"]  # The tests are small and mostly wait for the host, so several share the GPU.
    passed = 0
    failed = []
    line = ""
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="")
            outcome = re.search(r"\b(PASSED|FAILED|ERROR)\b.*\d+%\]|\d+%\] (PASSED|FAILED|ERROR)\b", line)
            if outcome is None:
                continue
            if "PASSED" in outcome.groups():
                passed += 1
            else:
                failed.append(line.strip()[:300])
            yield {"passed": passed, "failed": failed}
    yield {"summary": line.strip("= \n"), "failed": failed or bool(process.returncode)}


def strategies(device: str) -> Iterator[dict]:
    """Train with each strategy on one rank, over NCCL or else gloo.

    Each must give the plain run's weights in fp32, and must also run in bf16.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    plain_weights = None
    failed = []
    for name, make_strategy in _strategy_makers().items():
        os.environ.update(address)
        try:
            weights, _ = _tiny_run(make_strategy(), device, "32-true")
            if name == "single":
                plain_weights = weights
            difference = max(float((weights[key] - plain_weights[key]).abs().max()) for key in plain_weights)
            _, in_bf16 = _tiny_run(make_strategy(), device, "bf16-mixed")
            result = {"difference_in_fp32": difference, "in_bf16": in_bf16}
            if not (difference < 1e-5 and in_bf16["sampler_gap"] < 0.03):
                failed.append(name)
        except Exception as error:
            traceback.print_exc()
            result = {"error": repr(error)[:500]}
            failed.append(name)
        yield {name: result, "failed": failed}


def _strategy_makers() -> dict[str, Callable[[], object]]:
    from lightning.pytorch.strategies import ModelParallelStrategy

    from lit_rlhf.strategies import DeepSpeedStrategy

    makers = {"single": lambda: "auto", "ddp": lambda: "ddp", "fsdp2": ModelParallelStrategy}
    if importlib.util.find_spec("deepspeed"):
        for stage in (1, 2, 3):
            makers[f"zero{stage}"] = partial(DeepSpeedStrategy, stage=stage)
    return makers


def _tiny_run(strategy: object, device: str, precision: str) -> tuple[dict, dict]:
    """Train and validate a tiny model. Return its weights, and a summary of the run."""
    from lit_rlhf.distributed.strategy import full_tensor
    from tests.runs import PROMPTS, make_data, make_module, make_trainer, sgd

    module = make_module(optimizer=sgd)
    data = make_data(val_prompts=PROMPTS[:2])
    options = {"accelerator": device, "devices": 1, "strategy": strategy, "precision": precision}
    trainer = make_trainer(max_epochs=2, accumulate_grad_batches=2, **options)
    trainer.fit(module, datamodule=data)
    gap = float(trainer.callback_metrics["policy/sampler_gap"])
    weights = {name: full_tensor(parameter).float().cpu() for name, parameter in module.named_parameters()}
    trainer.validate(module, datamodule=data, verbose=False)
    backend = None
    if strategy != "auto":
        backend = torch.distributed.get_backend()
    return weights, {"backend": backend, "sampler_gap": gap, "sampler": module.sampler.path}

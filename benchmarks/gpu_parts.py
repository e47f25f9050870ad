"""The parts of `gpu_check`. Each yields dicts for the report; one that sets `failed` fails its part."""

import importlib.metadata
import importlib.util
import os
import re
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from benchmarks.gpu_peaks import peaks


def results_of(name: str, folder: Path, device: str) -> Iterator[dict]:
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("torch sees no GPU. `--device cpu` runs the same code at toy size.")
    if name in ("machine", "tests", "strategies"):
        return {"machine": machine, "tests": tests, "strategies": strategies}[name](device)
    from benchmarks.gpu_rounds import rounds

    return rounds(name, folder, device)


def machine(device: str) -> Iterator[dict]:
    names = ("torch", "triton", "transformers", "lightning", "peft", "deepspeed")
    yield {name: importlib.metadata.version(name) if importlib.util.find_spec(name) else None for name in names}
    if device == "cuda":
        yield {"gpu": torch.cuda.get_device_name(), "memory_bytes": torch.cuda.mem_get_info()[1]}
    yield peaks(device)


def tests(device: str) -> Iterator[dict]:
    """They are small and mostly wait for the host, so several share the GPU."""
    shared = ["-n", "6"] if device == "cuda" and importlib.util.find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-m", "cuda", "-v", "--tb=short", "--show-capture=no", *shared]
    passed, failed, line = 0, [], ""
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="")
            if outcome := re.search(r"\b(PASSED|FAILED|ERROR)\b.*\d+%\]|\d+%\] (PASSED|FAILED|ERROR)\b", line):
                passed += "PASSED" in outcome.groups()
                failed += [line.strip()[:300]] * ("PASSED" not in outcome.groups())
                yield {"passed": passed, "failed": failed}  # at once, since the time may run out
    yield {"summary": line.strip("= \n"), "failed": failed or bool(process.returncode)}


def strategies(device: str) -> Iterator[dict]:
    """On one rank, over NCCL or else gloo: each must give the plain run's weights in fp32, and also run in bf16."""
    from lightning.pytorch.strategies import ModelParallelStrategy

    from lit_rlhf.strategies import DeepSpeedStrategy

    makers: dict[str, Callable[[], object]] = {"single": lambda: "auto", "ddp": lambda: "ddp"}
    makers["fsdp2"] = ModelParallelStrategy
    if importlib.util.find_spec("deepspeed"):
        makers |= {f"zero{stage}": lambda stage=stage: DeepSpeedStrategy(stage=stage) for stage in (1, 2, 3)}
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    plain, failed = None, []
    for name, make in makers.items():
        os.environ.update(address)
        try:
            weights, _ = _tiny_run(make(), device, "32-true")
            plain = weights if name == "single" else plain
            difference = max(float((weights[key] - plain[key]).abs().max()) for key in plain)
            result = {"difference_in_fp32": difference, "in_bf16": _tiny_run(make(), device, "bf16-mixed")[1]}
            failed += [name] * (not (difference < 1e-5 and result["in_bf16"]["sampler_gap"] < 0.03))
        except Exception as error:
            traceback.print_exc()
            result, failed = {"error": repr(error)[:500]}, [*failed, name]
        yield {name: result, "failed": failed}


def _tiny_run(strategy: object, device: str, precision: str) -> tuple[dict, dict]:
    from lit_rlhf.distributed.sharding import full_tensor
    from tests.runs import PROMPTS, make_data, make_module, make_trainer, sgd

    module, data = make_module(optimizer=sgd), make_data(val_prompts=PROMPTS[:2])
    options = {"accelerator": device, "devices": 1, "strategy": strategy, "precision": precision}
    trainer = make_trainer(max_epochs=2, accumulate_grad_batches=2, **options)
    trainer.fit(module, datamodule=data)
    gap = float(trainer.callback_metrics["policy/sampler_gap"])
    weights = {name: full_tensor(parameter).float().cpu() for name, parameter in module.named_parameters()}
    trainer.validate(module, datamodule=data, verbose=False)
    backend = torch.distributed.get_backend() if strategy != "auto" else None
    return weights, {"backend": backend, "sampler_gap": gap, "sampler": module.sampler.path}

"""Times whole rounds of lit_rlhf and of TRL, in turn and in separate processes: `make bench`."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch

from benchmarks.caller import build_caller
from benchmarks.workloads import WORKLOADS, build_model, peak_bytes, prompts

PEERS = Path(".venv-peers")
# lit_rlhf tells glibc this by itself. Both sides get it from the environment, so that neither has an edge.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(10**11)}
PHASES = ("sample", "reward", "prepare", "train")


def peer_path(version: str) -> Path:
    """TRL alone, apart from our dependencies, so that both sides run on the same torch and transformers."""
    folder = PEERS / f"trl-{version}"
    if not folder.exists():
        install = ["pip", "install", "--quiet", "--no-deps", "--target", str(folder), f"trl=={version}.*"]
        subprocess.run([sys.executable, "-m", *install], check=True)
    return folder


def model_for(name: str, models: Path) -> str:
    """What both sides load."""
    workload = WORKLOADS[name]
    folder = models / name
    if workload.config:
        build_model(workload, str(folder))
    elif workload.tool:
        build_caller(workload.model, str(folder))
    return str(folder) if folder.exists() else workload.model


def measure(side: str, name: str, model: str, arguments: argparse.Namespace) -> dict:
    environment = os.environ | KEEP_FREED_MEMORY
    if side == "peer":
        environment["PYTHONPATH"] = str(
            peer_path("1.12" if WORKLOADS[name].ppo else "1.20")
        )  # 1.12 is the last with PPO
    options = [f"--{key}={getattr(arguments, key)}" for key in ("rounds", "device", "gsm8k")]
    if side == "ours" and arguments.micro_batch_tokens:
        options.append(f"--micro-batch-tokens={arguments.micro_batch_tokens}")
    command = [sys.executable, "-m", "benchmarks.speed", name, f"--side={side}", f"--model={model}", *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=3600)
    if done.returncode:
        sys.exit(f"{side} failed on {name}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def matmul_throughput(device: str) -> float:
    """The machine's best FLOP/s on a large fp32 matmul."""
    from lit_rlhf.kernels import ops

    size = 8192 if device == "cuda" else 2048
    left, right = torch.randn(2, size, size, device=device)
    seconds = []
    for _ in range(8):
        started = time.perf_counter()
        ops.large_linear(left, right)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def warm_up() -> str:
    """What the kernels cost a machine that has never built them."""
    from lit_rlhf.kernels import build

    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, TORCH_EXTENSIONS_DIR=folder):
        started = time.perf_counter()
        return f"kernels built in {time.perf_counter() - started:.1f} s" if build.library() else "no kernels"


def per_token(run: dict, key: str) -> float:
    return median(1000 * one[key] / one["tokens"] for one in run["rounds"])


def report(name: str, ours: dict, peer: dict | None, rate: float) -> None:
    for label, run in (("lit_rlhf", ours), ("TRL", peer)):
        if run:
            seconds, tokens = (median(one[key] for one in run["rounds"]) for key in ("seconds", "tokens"))
            each = sorted(1000 * one["seconds"] / one["tokens"] for one in run["rounds"])
            print(
                f"{name:8} {label:9} {seconds:6.1f} s per round of {tokens:5.0f} tokens, "
                f"{per_token(run, 'seconds'):6.1f} ms per token ({each[0]:.1f} to {each[-1]:.1f}; "
                f"{per_token(run, 'sample'):.1f} sampling), "
                f"peak {run['peak'] / 1e9:.2f} GB"
                + (f", {median(one['calls'] for one in run['rounds']):.0f} calls" if WORKLOADS[name].tool else "")
            )
    if peer:
        whole, sampling = (per_token(peer, key) / per_token(ours, key) for key in ("seconds", "sample"))
        print(f"{name:8} speed x{whole:.2f}, sampling x{sampling:.2f}, memory x{ours['peak'] / peer['peak']:.2f}")
    rounds = ours["rounds"]
    planned = rounds[0]["planned_peak"]
    print(
        f"{name:8} plan: {rounds[0]['budget']:,} tokens per micro-batch, peak {planned / 1e9:.2f} GB, "
        f"{planned / ours['peak'] - 1:+.0%} from the measured one"
    )
    shares = {phase: median(one["flops"][phase] / one[phase] / rate for one in rounds) for phase in PHASES}
    shares["round"] = median(sum(one["flops"].values()) / one["seconds"] / rate for one in rounds)
    spent = {phase: median(one[phase] for one in rounds) for phase in PHASES} | {
        "round": median(r["seconds"] for r in rounds)
    }
    parts = [f"{phase} {share:.0%} ({spent[phase]:.1f} s)" for phase, share in shares.items() if share]
    print(f"{name:8} recording the decode step: {median(one['recording'] for one in rounds):.2f} s per round")
    print(f"{name:8} share of matmul throughput: {', '.join(parts)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [name for name in WORKLOADS if name != "photos"]  # on which a CPU takes TRL too long
    parser.add_argument("workloads", nargs="*", default=usual, help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds, after the warm-up")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--gsm8k", default="openai/gsm8k", help="hub id, or a JSON Lines file of its test split")
    parser.add_argument("--no-peer", action="store_true", help="time lit_rlhf alone")
    parser.add_argument("--micro-batch-tokens", type=int, help="replaces lit_rlhf's default budget")
    parser.add_argument("--side", choices=["ours", "peer"], help=argparse.SUPPRESS)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.side:
        workload = replace(WORKLOADS[arguments.workloads[0]], model=arguments.model)
        time_rounds = importlib.import_module(f"benchmarks.speed_{arguments.side}").time_rounds
        options = {"micro_batch_tokens": arguments.micro_batch_tokens} if arguments.micro_batch_tokens else {}
        rounds = time_rounds(
            workload, prompts(workload, arguments.rounds, arguments.gsm8k), arguments.device, **options
        )
        print("\n" + json.dumps({"rounds": rounds, "peak": peak_bytes(arguments.device)}))
        return
    rate = matmul_throughput(arguments.device)
    print(f"{arguments.device}, {torch.get_num_threads()} threads, {rate / 1e9:.0f} GFLOP/s", flush=True)
    if arguments.device == "cpu":
        print(warm_up(), flush=True)
    with tempfile.TemporaryDirectory() as models:
        for name in arguments.workloads:
            model = model_for(name, Path(models))
            ours = measure("ours", name, model, arguments)
            report(name, ours, None if arguments.no_peer else measure("peer", name, model, arguments), rate)


if __name__ == "__main__":
    main()

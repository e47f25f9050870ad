"""How time and memory grow, on models built from a config, so that nothing is downloaded.

python -m benchmarks.growth [--device cuda]
"""

import argparse
import multiprocessing
import string
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any

import torch
import transformers

from benchmarks.speed_ours import time_rounds
from benchmarks.workloads import Workload, peak_bytes
from lit_rlhf import GRPO, Environment, Experience, Sampling, Step
from lit_rlhf._patches.allocator import keep_freed_memory
from lit_rlhf.tasks import new_model

HEAD_BYTES = 2**28


class Numbers:
    """A tokenizer for text that is already ids. Any other word is 0."""

    eos_token_id = None

    def encode(self, text: str) -> list[int]:
        return [int(word) if word.isdigit() else 0 for word in text.split()]

    def decode(self, ids: list[int]) -> str:
        return " ".join(map(str, ids))


def make_model(vocabulary: int, width: int, layers: int) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": max(2, width // 64), "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, max_position_embeddings=8192, eos_token_id=None, **sizes, **heads
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def rounds_of(scale: int, device: str, precision: str = "32-true") -> str:
    """`scale` times the prompts, on the default token budget."""
    model = make_model(50_000, 1024, 12) if device == "cuda" else make_model(8000, 256, 4)
    workload = Workload("", 4 * scale, 8, 256 if device == "cuda" else 32)
    rows = [
        {"prompt": " ".join(str(3 + (row + place) % 997) for place in range(32))} for row in range(3 * workload.prompts)
    ]
    rounds = time_rounds(workload, rows, device, policy=model, precision=precision, tokenizer=Numbers())
    per_token = median(1000 * one["seconds"] / one["tokens"] for one in rounds)
    peak = peak_bytes(device) / 1e9
    return f"{workload.prompts} prompts per round, {precision}: {per_token:.3f} ms per token, peak {peak:.2f} GB"


class Chatter(Environment):
    def step(self, message: str) -> Step:
        return Step("Go on, please.")


def turns_of(turns: int, device: str) -> str:
    """A token is a character, and a digit ends a turn."""
    with tempfile.TemporaryDirectory() as folder:
        new_model(folder)
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.content }}{{ eos_token }}{% endfor %}"
    model = make_model(len(tokenizer), *((1024, 12) if device == "cuda" else (256, 4)))
    workload = Workload("", 2, 8, 100 * turns)
    sampling = Sampling(max_new_tokens=workload.new_tokens, stop=list(string.digits))
    options = {"tokenizer": tokenizer, "environment_factory": Chatter, "max_turns": turns, "sampling": sampling}
    rounds = time_rounds(workload, [{"prompt": "Talk."}] * 12, device, policy=model, **options)
    seconds, sampled = (median(one[key] for one in rounds) for key in ("seconds", "sample"))
    needed = median(sum(one["flops"].values()) for one in rounds) / 1e9
    return f"{turns} turns: {seconds:.2f} s per round, {sampled:.2f} s of it sampling; it needs {needed:.0f} GFLOP"


def long_completion(device: str) -> str:
    module = GRPO(make_model(150_000, 32, 1), len, tokenizer=Numbers(), kl_coef=0, head_bytes=HEAD_BYTES)
    module.build()
    module.to(device).verify_fast_paths()
    keep_freed_memory()  # as in a run
    batch = Experience.from_ids([[3, 4]], [[[5] * 4096]]).to(device)
    before, started = peak_bytes(device), time.perf_counter()
    module.policy(batch).logprobs.sum().backward()
    grown = peak_bytes(device) - before
    return (
        f"4,096 tokens with a 150k vocabulary: the pass raised the peak by {grown / 1e6:.0f} MB in "
        f"{time.perf_counter() - started:.1f} s; the budget is {HEAD_BYTES / 1e6:.0f} MB, and dense logits are 2,458 MB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args().device
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:  # for its own peak
        tasks = [(rounds_of, 1, device), (rounds_of, 10, device), (long_completion, device)]
        tasks += [(turns_of, 4, device), (turns_of, 40, device)]
        for task in tasks + [(rounds_of, 10, device, "bf16-mixed")] * (device == "cuda"):
            print(pool.submit(*task).result(timeout=1800), flush=True)

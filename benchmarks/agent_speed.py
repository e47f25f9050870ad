"""What training an agent through the server costs: `python -m benchmarks.agent_speed [time] [tokens] [threads]`.

- time: the `tools` workload with `tools=`, and as an agent on the `openai` client. Both sides take the likeliest token,
  and their tools take the same times, so they do the same work.
- tokens: what training reads of an episode of 40 calls, against its distinct tokens.
- threads: how many threads 512 episodes need, for an async and for a sync agent.

Each measurement runs in a process of its own.
"""

import argparse
import asyncio
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import lightning as L
import openai
import torch

from benchmarks import caller
from benchmarks.speed import KEEP_FREED_MEMORY, model_for
from benchmarks.workloads import KL_COEF, LR, WORKLOADS, free_reward, prompts
from lit_rlhf import GRPO, ExperienceDataModule, Sampling
from lit_rlhf.environments.tools import schema_of
from lit_rlhf.tasks.scratch import new_model

WORKLOAD = WORKLOADS["tools"]
LONG_EPISODE_CALLS = 40
MANY_EPISODES = 512
_lookups: Counter[str] = Counter()


async def weather(city: str) -> str:
    """Looks up the weather.

    Args:
        city: Where.
    """
    _lookups[city] += 1
    number = _lookups[city]  # A series for each city gives both sides the same waits, however the prompts interleave.
    await asyncio.sleep(random.Random(f"{city} {number}").uniform(0.05, 2.0))
    return f"{10 + number} degrees and cloudy"  # With equal replies, an agent's episodes would copy each other's cache.


async def weather_agent(base_url: str, api_key: str, model: str, prompt: list[dict]) -> str:
    messages: list[Any] = list(prompt)
    async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for turn in range(caller.CALLS + 1):
            response = await client.chat.completions.create(model=model, messages=messages, tools=[schema_of(weather)])
            message = response.choices[0].message
            if not message.tool_calls or turn == caller.CALLS:
                break
            messages.append(message)
            for call in message.tool_calls:
                result = await weather(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content or ""


class Clock(L.Callback):
    """Records the wall time, the CPU time and the work of each round."""

    def __init__(self) -> None:
        self.rounds: list[dict[str, float]] = []

    def on_train_epoch_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        _lookups.clear()
        self._wall = time.perf_counter()
        self._cpu = time.process_time()

    def on_train_epoch_end(self, trainer: Any, module: L.LightningModule) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.rounds.append(
            {
                "wall": time.perf_counter() - self._wall,
                "cpu": time.process_time() - self._cpu,
                "sampling": float(trainer.callback_metrics["time/sample"]),
                "training": float(trainer.callback_metrics["time/train"]),
                "tokens": int(trainer.datamodule.experience.mask.sum()),
                "calls": _lookups.total(),
            }
        )


def fit(module: GRPO, rows: list, *, prompts_per_round: int, device: str, **data_options: Any) -> list[dict]:
    clock = Clock()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    rounds = len(rows) // prompts_per_round
    trainer = L.Trainer(
        accelerator=device, devices=1, max_epochs=rounds, gradient_clip_val=1.0, callbacks=[clock], **quiet
    )
    data = ExperienceDataModule(rows, prompts_per_round=prompts_per_round, shuffle=False, **data_options)
    trainer.fit(module, datamodule=data)
    return clock.rounds


def time_rounds(arguments: argparse.Namespace, **way: Any) -> list[dict]:
    """Return the rounds after the first, which warms up."""
    sampling = Sampling(max_new_tokens=WORKLOAD.new_tokens, top_k=1)
    options = {"group_size": WORKLOAD.group_size, "lr": LR, "kl_coef": KL_COEF, "max_turns": caller.CALLS + 1}
    module = GRPO(arguments.model, free_reward, sampling=sampling, seed=0, **options, **way)
    rows = prompts(WORKLOAD, arguments.rounds, gsm8k="")
    return fit(module, rows, prompts_per_round=WORKLOAD.prompts, device=arguments.device)[1:]


def count_tokens(arguments: argparse.Namespace, *, retries: bool) -> dict[str, int]:
    """Count the tokens that go through the model in training. With `retries`, every other call is asked again."""

    def agent(base_url: str, api_key: str, model: str, prompt: str) -> float:
        messages: list[Any] = [{"role": "user", "content": prompt}]
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            for turn in range(LONG_EPISODE_CALLS):
                message = (
                    client.chat.completions.create(model=model, messages=messages, max_tokens=16).choices[0].message
                )
                if not retries or turn % 2:
                    messages += [message, {"role": "user", "content": f"That was step {turn}. Go on."}]
        return sum(map(ord, message.content or "")) % 10

    counts = {"trained": 0, "distinct": 0}

    class Counting(GRPO):
        def make_experience(self, collected: Any, **keywords: Any) -> Any:
            counts["trained"] = 0  # The start-up checks have made passes too.
            counts["distinct"] = _distinct_tokens(collected.groups[0])
            return super().make_experience(collected, **keywords)

    def note_pass(layer: torch.nn.Module, inputs: tuple) -> None:
        if isinstance(layer, torch.nn.Embedding) and torch.is_grad_enabled():
            counts["trained"] += inputs[0].numel()

    module = Counting(arguments.model, agent=agent, group_size=2, sampling=Sampling(max_new_tokens=4096), seed=0)
    with torch.nn.modules.module.register_module_forward_pre_hook(note_pass):
        fit(module, ["Count."], prompts_per_round=1, device=arguments.device, chat_template="chatml_tools")
    return counts


def _distinct_tokens(samples: list) -> int:
    """Return the size of the tree of the samples' sequences, in which a shared prefix counts once."""
    root: dict = {}
    size = 0
    for sample in samples:
        for sequence in sample.trajectory.sequences:
            node = root
            for token in sequence.prompt_ids + sequence.episode.ids:
                size += token not in node
                node = node.setdefault(token, {})
    return size


def count_threads(arguments: argparse.Namespace, *, is_async: bool) -> dict[str, float]:
    """Run episodes of two calls with a wait between them, and return the most threads and open episodes at once."""
    peaks = {"threads": 0, "episodes": 0}
    running = set()
    question: Any = [{"role": "user", "content": "Hello."}]

    def note(api_key: str) -> None:
        running.add(api_key)
        peaks["threads"] = max(peaks["threads"], threading.active_count())
        peaks["episodes"] = max(peaks["episodes"], len(running))

    async def async_agent(base_url: str, api_key: str, model: str) -> float:
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            for _ in range(2):
                note(api_key)
                response = await client.chat.completions.create(model=model, messages=question, max_tokens=8)
                await asyncio.sleep(2)
        running.remove(api_key)
        return len(set(response.choices[0].message.content or ""))

    def sync_agent(base_url: str, api_key: str, model: str) -> float:
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            for _ in range(2):
                note(api_key)
                response = client.chat.completions.create(model=model, messages=question, max_tokens=8)
                time.sleep(2)
        running.remove(api_key)
        return len(set(response.choices[0].message.content or ""))

    module = GRPO(arguments.model, agent=async_agent if is_async else sync_agent, group_size=8, seed=0)
    rows = [f"Row {number}." for number in range(MANY_EPISODES // 8)]
    (only,) = fit(module, rows, prompts_per_round=len(rows), device=arguments.device, chat_template="chatml_tools")
    return peaks | only


MEASUREMENTS: dict[str, Callable[[argparse.Namespace], object]] = {
    "tools": lambda arguments: time_rounds(arguments, tools=[weather]),
    "agent": lambda arguments: time_rounds(arguments, agent=weather_agent),
    "chain": lambda arguments: count_tokens(arguments, retries=False),
    "retries": lambda arguments: count_tokens(arguments, retries=True),
    "async": lambda arguments: count_threads(arguments, is_async=True),
    "sync": lambda arguments: count_threads(arguments, is_async=False),
}


def measure(name: str, model: str, arguments: argparse.Namespace) -> Any:
    options = [f"--measure={name}", f"--model={model}", f"--rounds={arguments.rounds}", f"--device={arguments.device}"]
    command = [sys.executable, "-m", "benchmarks.agent_speed", *options]
    done = subprocess.run(command, env=os.environ | KEEP_FREED_MEMORY, capture_output=True, text=True, timeout=3600)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def report_time(model: str, arguments: argparse.Namespace) -> None:
    medians = {}
    for side in ("tools", "agent"):
        rounds = measure(side, model, arguments)
        medians[side] = {key: median(one[key] for one in rounds) for key in rounds[0]}
        print(
            "{side:8} {wall:5.1f} s per round ({sampling:.1f} s sampling, {training:.1f} s training), {cpu:5.1f} s of "
            "CPU, {tokens:.0f} sampled tokens, {calls:.0f} tool calls".format(side=side, **medians[side]),
            flush=True,
        )
    ratios = {key: medians["agent"][key] / medians["tools"][key] for key in medians["tools"]}
    print("agent over tools: wall x{wall:.2f}, sampling x{sampling:.2f}, CPU x{cpu:.2f}".format(**ratios))
    if abs(ratios["tokens"] - 1) > 0.01 or ratios["calls"] != 1:
        print("The two sides did not do the same work.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["time", "tokens", "threads"], help="time, tokens, threads")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds, after the warm-up")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", help="the folder of a model that `build_caller` has trained, to save that time")
    parser.add_argument("--measure", choices=MEASUREMENTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print("\n" + json.dumps(MEASUREMENTS[arguments.measure](arguments)))
        return
    with tempfile.TemporaryDirectory() as models:
        tiny = str(Path(models, "tiny"))
        new_model(tiny, context=8192)
        if "time" in arguments.parts:
            report_time(arguments.model or model_for("tools", Path(models)), arguments)
        if "tokens" in arguments.parts:
            for name in ("chain", "retries"):
                counts = measure(name, tiny, arguments)
                print(
                    f"{name:8} 2 episodes of {LONG_EPISODE_CALLS} calls: {counts['trained']:,} trained tokens, "
                    f"{counts['distinct']:,} distinct, x{counts['trained'] / counts['distinct']:.2f}",
                    flush=True,
                )
        if "threads" in arguments.parts:
            for name in ("async", "sync"):
                print(
                    "{name:8} {total} episodes, {episodes} at once: {threads} threads, {sampling:.1f} s sampling, "
                    "{cpu:.1f} s of CPU".format(name=name, total=MANY_EPISODES, **measure(name, tiny, arguments)),
                    flush=True,
                )


if __name__ == "__main__":
    main()

"""What `rounds_ahead` hides: a reward that waits, and a server that samples and loads. `python -m benchmarks.overlap`

They sleep for as long as the update takes, and so leave the processor to the learner, as another machine would.
"""

import argparse
import asyncio
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import lightning as L
import numpy as np

from benchmarks.workloads import KL_COEF, LR, WORKLOADS, free_reward, prompts
from lit_rlhf import GRPO, Episode, ExperienceDataModule, Request, Sampling
from lit_rlhf.generation.weight_sync import Delivery, SyncsInBackground

WORKLOAD, WARM_UP = WORKLOADS["short"], 2


class SimulatedServer:
    """Takes a copy of the weights, and answers with random tokens after `seconds`."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds

    def update_weights(self, weights: Any) -> None:
        self.model = weights.copy()

    def sample(self, policy: Any, requests: Sequence[Request], sampling: Sampling) -> list[Episode]:
        time.sleep(self.seconds)
        size, seeds = sampling.max_new_tokens, [seed for request in requests for seed in request.seeds]
        drawn = (np.random.default_rng(seed).integers(1000, size=size).tolist() for seed in seeds)
        return [Episode(ids=ids, logprobs=[-7.0] * size, truncated=True) for ids in drawn]


class LoadsInBackground(SyncsInBackground, SimulatedServer):
    """Takes `seconds` to load new weights, and as long again to sample. It syncs as `VLLMSampler` does."""

    def take_weights(self, weights: Any) -> Delivery:
        model = weights.copy()

        async def deliver() -> dict[str, float]:
            await asyncio.sleep(self.seconds)
            self.model = model
            return {}

        return deliver


class LoadsWhileTrainingWaits(LoadsInBackground):
    def update_weights(self, weights: Any) -> dict[str, float]:
        return super().update_weights(weights)


def waiting_reward(seconds: float) -> Callable:
    def waits(completion_ids: list[list[int]]) -> list[float]:
        time.sleep(seconds)
        return free_reward(completion_ids)

    return waits


class Clock(L.Callback):
    def __init__(self) -> None:
        self.ends, self.updates = list[float](), list[float]()

    def on_train_epoch_end(self, trainer: L.Trainer, module: Any) -> None:
        self.ends.append(time.perf_counter())
        self.updates.append(sum(float(trainer.callback_metrics[f"time/{name}"]) for name in ("prepare", "train")))


def run(rounds: int, ahead: int, reward: Callable = free_reward, **options: Any) -> tuple[list[float], list[float]]:
    """The seconds of each round, and of its update with the reference's pass."""
    options |= {"group_size": WORKLOAD.group_size, "sampling": Sampling(max_new_tokens=WORKLOAD.new_tokens)}
    module, clock = GRPO(WORKLOAD.model, reward, lr=LR, kl_coef=KL_COEF, seed=0, **options), Clock()
    data = ExperienceDataModule(prompts(WORKLOAD, rounds, ""), prompts_per_round=WORKLOAD.prompts, rounds_ahead=ahead)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    L.Trainer(devices=1, max_epochs=WARM_UP + rounds, callbacks=[clock], **quiet).fit(module, datamodule=data)
    return [end - start for start, end in pairwise(clock.ends[WARM_UP - 1 :])], clock.updates[WARM_UP:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=4, help="timed rounds of a run, after the warm-up")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each case, in turn, since machines drift")
    parser.add_argument("--only-sync", action="store_true", help="compare only the two ways to sync")
    arguments = parser.parse_args()
    seconds: dict[str, list[float]] = defaultdict(list)
    for _ in range(arguments.repeats):
        rounds, updates = run(arguments.rounds, 0)
        seconds["a free reward, no lag"] += rounds
        seconds["its update"] += updates
        update = statistics.median(updates)
        for kind, how in ((LoadsInBackground, "beside training"), (LoadsWhileTrainingWaits, "while training waits")):
            seconds[f"a server that loads {how}"] += run(arguments.rounds, 1, sampler=kind(update / 2))[0]
        if arguments.only_sync:
            continue
        for ahead, lag in ((1, "a round ahead"), (0, "no lag")):
            seconds[f"a reward that waits, {lag}"] += run(arguments.rounds, ahead, waiting_reward(update))[0]
        for ahead, lag in ((1, "a round ahead"), (0, "no lag")):
            seconds[f"a server, {lag}"] += run(arguments.rounds, ahead, sampler=SimulatedServer(update))[0]
    middle = {name: statistics.median(each) for name, each in seconds.items()}
    for name, each in seconds.items():
        print(f"=> {name}: {middle[name]:.2f} s ({min(each):.2f} to {max(each):.2f})")
    if arguments.only_sync:
        return
    added = middle["a reward that waits, a round ahead"] / middle["a free reward, no lag"] - 1
    gain = middle["a server, no lag"] / middle["a server, a round ahead"]
    print(f"=> a round ahead, the reward adds {added:.1%}, and a run on the server is {gain:.2f} times as fast")


if __name__ == "__main__":
    main()

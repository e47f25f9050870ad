"""What `rounds_ahead` hides: a reward that waits, and a server that samples. `python -m benchmarks.overlap`

Both sleep for as long as the update takes, and so leave the processor to the learner, as another machine would.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import lightning as L
import numpy as np

from benchmarks.workloads import KL_COEF, LR, WORKLOADS, free_reward, prompts
from lit_rlhf import GRPO, Episode, ExperienceDataModule, Request, Sampling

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


def run(name: str, rounds: int, *, ahead: int, reward: Callable = free_reward, **options: Any) -> tuple[float, float]:
    """The median seconds of a round, and of its update with the reference's pass."""
    options |= {"group_size": WORKLOAD.group_size, "sampling": Sampling(max_new_tokens=WORKLOAD.new_tokens)}
    module, clock = GRPO(WORKLOAD.model, reward, lr=LR, kl_coef=KL_COEF, seed=0, **options), Clock()
    data = ExperienceDataModule(prompts(WORKLOAD, rounds, ""), prompts_per_round=WORKLOAD.prompts, rounds_ahead=ahead)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    L.Trainer(devices=1, max_epochs=WARM_UP + rounds, callbacks=[clock], **quiet).fit(module, datamodule=data)
    seconds = [end - start for start, end in pairwise(clock.ends[WARM_UP - 1 :])]
    middle, update = statistics.median(seconds), statistics.median(clock.updates[WARM_UP:])
    spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
    print(f"=> {name}, rounds_ahead={ahead}: {middle:.2f} s per round ({spread}), update {update:.2f} s", flush=True)
    return middle, update


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="timed rounds, after the warm-up")
    rounds = parser.parse_args().rounds
    free, update = run("a reward that costs nothing", rounds, ahead=0)
    for ahead in (1, 0):
        waited, _ = run(f"a reward that waits {update:.2f} s", rounds, ahead=ahead, reward=waiting_reward(update))
        print(f"=> it adds {waited / free - 1:.1%} to a round")
    in_turn, overlapped = (
        run(f"a server that takes {update:.2f} s", rounds, ahead=ahead, sampler=SimulatedServer(update))[0]
        for ahead in (0, 1)
    )
    print(f"=> {in_turn / overlapped:.2f} times as fast with the lag")


if __name__ == "__main__":
    main()

"""What the host does for one large round, from the end of scoring to the end of the update.

python -m benchmarks.host_work [--algorithm ppo] [--prompts 512] [--tokens 2000]

A real `fit` runs on made-up samples, as they arrive from eight ranks. In place of a network's pass, only its packed row
and the index tables of variable-length attention are built. GRPO makes two passes, the reference's and the update's,
and this one process does the shared steps for all the ranks.
"""

import argparse
import hashlib
import logging
import pickle
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import CSVLogger

from benchmarks.growth import Numbers, make_model
from lit_rlhf import GRPO, PPO, Experience, ExperienceDataModule, Sampling
from lit_rlhf.callbacks import RoundLog, rollout
from lit_rlhf.callbacks.sample_logger import SampleLogger
from lit_rlhf.data import steps
from lit_rlhf.models.critic import Critic
from lit_rlhf.models.packing import Packing
from lit_rlhf.models.policy import Policy, PolicyOutput
from lit_rlhf.rollout.round import Round, gather_groups
from lit_rlhf.types import Episode, Prompt, Sample, Score, Turns

RANKS = 8
GROUP_SIZE = 8
PROMPT_TOKENS = 300
MICRO_BATCH_TOKENS = 16_384
VOCABULARY = 150_000
TURNS = 4
TOKEN_TEXT = "word"
GATHERING = "every rank: gathering the round"


def make_sample(prompt: Prompt, mean_tokens: int, has_turns: bool, random: np.random.Generator) -> Sample:
    """Return a scored sample. One with turns has an action mask, and a reward from its environment for each token."""
    length = int(random.integers(mean_tokens // 2, 3 * mean_tokens // 2, endpoint=True))
    ids = random.integers(VOCABULARY, size=length).tolist()
    logprobs = (-random.random(length, np.float32)).tolist()
    total = float(random.random())
    if not has_turns:
        score = Score(total=total, terms={"reward": total})
        return Sample(prompt=prompt, episode=Episode(ids=ids, logprobs=logprobs), text=TOKEN_TEXT * length, score=score)

    parts = 2 * TURNS - 1
    action_mask = (np.arange(length) * parts // length % 2 == 0).tolist()
    messages = []
    for part in range(parts):
        messages.append({"role": "tool" if part % 2 else "assistant", "content": TOKEN_TEXT * (length // parts)})
    rewards = [0.0] * (length - 1) + [total]
    return Sample(
        prompt=prompt,
        episode=Episode(ids=ids, logprobs=logprobs, chosen=action_mask),
        text=messages[-1]["content"],
        score=Score(total=total, terms={"reward": total}, per_token=list(rewards)),
        turns=Turns(messages=messages, tools=[], ended="answer", rewards=rewards),
    )


class Arrivals:
    """Stands in for the ranks of a gather. Like `all_gather_object`, it pickles one part and unpickles all of them."""

    rank = 0
    size = RANKS

    def __init__(self, prompts: int, mean_tokens: int, has_turns: bool) -> None:
        random = np.random.default_rng(0)
        prompt_ids = random.integers(VOCABULARY, size=(prompts, PROMPT_TOKENS)).tolist()
        text = TOKEN_TEXT * PROMPT_TOKENS
        self._prompts = [Prompt(ids=ids, text=text, content=text) for ids in prompt_ids]
        self._sent: list[bytes] = []
        for rank in reversed(range(RANKS)):
            own_prompts = [prompt for prompt in self._prompts[rank::RANKS] for _ in range(GROUP_SIZE)]
            self._own_samples = [make_sample(prompt, mean_tokens, has_turns, random) for prompt in own_prompts]
            with suppress(StopIteration):
                sender: Any = SimpleNamespace(gather=self._keep, rank=rank, size=RANKS)
                gather_groups(sender, self._prompts, GROUP_SIZE, self._own_samples, {})

    def _keep(self, value: object) -> None:
        self._sent.insert(0, pickle.dumps(value))
        raise StopIteration

    def gather(self, value: object) -> list[Any]:
        return [pickle.loads(sent) for sent in (pickle.dumps(value), *self._sent[1:])]

    def next_round(self, request: object) -> Round:
        groups, _ = gather_groups(self, self._prompts, GROUP_SIZE, self._own_samples, {})
        return Round(groups=groups, version=0, sampled=groups, seconds={"sample": 1.0})


def pass_without_a_model(network: Any, batch: Experience, *arguments: object, **options: object) -> PolicyOutput:
    assert network.pack(batch).by_varlen
    values = torch.full((len(batch.ids),), -0.5)
    return PolicyOutput(values, values, values, None)


class Stopwatch(Callback):
    """Adds up the processor time of each step of one round. A step's time leaves out that of the steps inside it."""

    def __init__(self, arrivals: Arrivals) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.checksum = ""
        self._arrivals = arrivals
        self._running: list[str] = []
        self._since = 0.0
        self._stack = ExitStack()

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        weight = next(module.policy.parameters())

        def training_step(batch: Experience, batch_idx: int) -> torch.Tensor:  # The loss is the device's work.
            module.policy(batch)
            return weight.sum() * 0

        stand_ins = [
            (module.collector, "next_round", self._arrivals.next_round),
            (module, "training_step", training_step),
            (Policy, "forward", pass_without_a_model),
            (Critic, "__call__", lambda critic, batch, hidden: torch.full((len(batch.ids),), 0.1)),
        ]
        for owner, name, stand_in in stand_ins:
            self._stack.enter_context(patch.object(owner, name, stand_in))
        timed = [
            (module.collector, "next_round", GATHERING),
            (rollout, "_metrics_of", "every rank: sample metrics"),
            (SampleLogger, "on_samples", "rank 0: writing samples.jsonl"),
            (RoundLog, "add_round", "rank 0: writing the round log"),
            (Experience, "from_samples", "every rank: Experience.from_samples"),
            (module, "_shape_scores", "every rank: shaping scores"),
            (module, "measure", "every rank: collecting the results of passes"),
            (module, "_add_kl", "every rank: KL"),
            (module, "prepare", "every rank: advantages"),
            (module, "make_experience", "every rank: their statistics, and clearing NaN"),
            (rollout.RolloutCallback, "refill", "every rank: checking and freeing the samples"),
            (module, "loss_weights", "every rank: loss weights"),
            (steps, "arrange", "every rank: arranging micro-batches"),
            (Experience, "select", "shared: cutting micro-batches"),
            (Packing, "__init__", "shared: Packing, for all passes"),
            (Packing.by_varlen, "func", "shared: index tables, for all passes"),
        ]
        for owner, name, step in timed:
            self.seconds[step] = 0.0
            self._stack.enter_context(patch.object(owner, name, self._timing(step)(getattr(owner, name))))
        self._stack.enter_context(self._timing("shared: the Trainer's loop, and all else"))

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self._stack.close()
        digest = hashlib.sha256()
        for tensor in trainer.datamodule.experience._tensors().values():
            digest.update(tensor.numpy().tobytes())
        self.checksum = digest.hexdigest()[:12]

    def report(self) -> dict[str, float]:
        """Return the seconds of each step, and their totals."""
        total = sum(self.seconds.values())
        shared = sum(seconds for step, seconds in self.seconds.items() if step.startswith("shared"))
        return {
            **self.seconds,
            "total": total,
            f"total for rank 0 of {RANKS}": total - shared + shared / RANKS,
            "total for a single rank, which gathers nothing": total - self.seconds[GATHERING],
        }

    @contextmanager
    def _timing(self, step: str) -> Iterator[None]:
        self._lap()
        self._running.append(step)
        yield
        self._lap()
        self._running.pop()

    def _lap(self) -> None:
        now = time.process_time()
        if self._running:
            self.seconds[self._running[-1]] += now - self._since
        self._since = now


def time_a_round(algorithm: type, prompts: int, mean_tokens: int, has_turns: bool) -> Stopwatch:
    stopwatch = Stopwatch(Arrivals(prompts, mean_tokens, has_turns))
    module = algorithm(
        make_model(16, 16, 1),
        lambda completions, **columns: [0.0] * len(completions),
        tokenizer=Numbers(),
        group_size=GROUP_SIZE,
        kl_coef=0.04,
        sampling=Sampling(max_new_tokens=2 * mean_tokens),
        micro_batch_tokens=MICRO_BATCH_TOKENS,
    )
    data = ExperienceDataModule(["1 2"] * prompts, prompts_per_round=prompts)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = Trainer(accelerator="cpu", max_epochs=1, logger=CSVLogger(folder), callbacks=[stopwatch], **quiet)
        trainer.fit(module, datamodule=data)
    return stopwatch


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", choices=["grpo", "ppo"], default="grpo")
    parser.add_argument("--prompts", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=2000, help="the mean length of a completion")
    given = parser.parse_args()
    torch.set_num_threads(1)  # as under torchrun
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    algorithm = {"grpo": GRPO, "ppo": PPO}[given.algorithm]
    time_a_round(algorithm, RANKS, 16, has_turns=False)  # The first round imports modules.
    single, episodes = (time_a_round(algorithm, given.prompts, given.tokens, has_turns) for has_turns in (False, True))
    print(f"{'Seconds of processor time':<50}{'single turns':>14}{'episodes':>14}")
    for (step, seconds), episode_seconds in zip(single.report().items(), episodes.report().values(), strict=True):
        print(f"{step:<50}{seconds:>14.2f}{episode_seconds:>14.2f}")
    print(f"{'checksum of the experience':<50}{single.checksum:>14}{episodes.checksum:>14}")

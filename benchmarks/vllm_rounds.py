"""Trains SmolLM2-135M-Instruct on a running `vllm serve` of it, and reports the gap after each sync.

    python -m benchmarks.vllm_rounds http://127.0.0.1:8000 lora whole tools

`lora` comes first, because the others replace the server's weights.
"""

import argparse
import tempfile
from typing import Any

import lightning as L

from benchmarks.caller import CALLS, build_caller, question, weather
from benchmarks.workloads import SMOL
from lit_rlhf import GRPO, ExperienceDataModule, LoRA, Sampling, VLLMSampler
from lit_rlhf.callbacks import SampleObserver

_SHOWN = ["sampler/probe_gap", "policy/sampler_gap", "importance/spread", "reward/mean", "tools/calls"]
_SHOWN += ["time/sync", "time/delivery", "time/learner_wait"]


class BlockingSampler(VLLMSampler):
    """Training waits for the whole of each sync, as it does for any `update_weights` of a user's."""

    def update_weights(self, weights: Any) -> dict[str, float]:
        return super().update_weights(weights)


def brevity(completion_ids: list[list[int]]) -> list[float]:
    return [-len(ids) / 100 - len(set(ids)) / 100 for ids in completion_ids]


class Report(SampleObserver):
    def on_samples(self, trainer: L.Trainer, module: Any, stage: str, groups: list) -> None:
        self.sample = groups[0][0]

    def on_train_epoch_end(self, trainer: L.Trainer, module: Any) -> None:
        metrics = trainer.callback_metrics
        shown = ", ".join(f"{name} {float(metrics[name]):.2g}" for name in _SHOWN if name in metrics)
        print(f"=> round {trainer.current_epoch}: {shown}; {self.sample.text!r}", flush=True)


def train(kind: str, arguments: argparse.Namespace, folder: str) -> None:
    options: dict[str, Any] = {"policy": SMOL, "lr": 2e-5, "sampling": Sampling(max_new_tokens=24, temperature=0.8)}
    if kind == "lora":
        options |= {"lora": LoRA(r=8, lora_alpha=16), "lr": 5e-4}
    if kind == "tools":
        build_caller(SMOL, folder)
        options |= {"policy": folder, "tools": [weather], "max_turns": CALLS + 1}
        options["sampling"] = Sampling(max_new_tokens=256, temperature=1.3)
    if arguments.lr:
        options["lr"] = arguments.lr
    sampler_class = BlockingSampler if arguments.blocking else VLLMSampler
    module = GRPO(reward=brevity, sampler=sampler_class(arguments.url), group_size=4, seed=0, **options)
    rows = [{"prompt": [question(number)[1]]} for number in range(16)]
    data = ExperienceDataModule(rows, prompts_per_round=2, rounds_ahead=arguments.rounds_ahead)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    print(f"=> {kind}", flush=True)
    trainer = L.Trainer(
        devices=1, max_epochs=arguments.rounds, precision=arguments.precision, callbacks=[Report()], **quiet
    )
    trainer.fit(module, datamodule=data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("kinds", nargs="+", choices=["lora", "whole", "tools"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rounds-ahead", type=int, default=0)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--lr", type=float, help="it decides how many weights a patch holds")
    parser.add_argument("--blocking", action="store_true", help="let training wait for the whole of each sync")
    arguments = parser.parse_args()
    for kind in arguments.kinds:
        with tempfile.TemporaryDirectory() as folder:
            train(kind, arguments, folder)


if __name__ == "__main__":
    main()

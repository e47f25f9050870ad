"""Runs the shipped configs and reports what they learn, on prompts that they never trained on.

    python benchmarks/learning.py dates
    python benchmarks/learning.py calculator --tuning
    python benchmarks/learning.py ppo_lora --hh hh_rlhf.jsonl --oasst oasst1_messages.jsonl

A config with `test_prompts` is judged on those, unless `--tuning` asks for its `val_prompts`.
Further arguments go to the last stage's `lit-rlhf fit`. A stage whose export is already under runs/ is not run again.
"""

import argparse
import functools
import json
import statistics
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from lit_rlhf import PPO, Sampling
from lit_rlhf.cli import CLI
from lit_rlhf.rewards import ClassifierReward
from lit_rlhf.tasks import Dates, calculator, exact_match, new_model

CONFIGS = Path(__file__).parents[1] / "configs"
SHOWN = 8


def compare(name: str, before: list[float], after: list[float]) -> None:
    """One score a prompt on each side. The error is the standard error of the paired differences."""
    changes = [new - old for old, new in zip(before, after, strict=True)]
    error = statistics.stdev(changes) / len(changes) ** 0.5
    means = f"{statistics.fmean(before):.3f} -> {statistics.fmean(after):.3f}"
    print(f"{name}: {means} ({statistics.fmean(changes):+.3f} +- {error:.3f}, {len(changes)} prompts)", flush=True)


def written(sample: Any) -> object:
    return (
        [turn.get("tool_calls") or turn["content"] for turn in sample.turns.messages] if sample.turns else sample.text
    )


class Evidence(Callback):
    """Samples the held-out prompts before and after training, with the same random numbers."""

    tuning = False

    def sample(self, trainer: Any, module: Any) -> tuple[dict[str, list[float]], list[Any]]:
        data = trainer.datamodule
        prompts = (not self.tuning and data.held_out("test")) or data.held_out("validate")
        groups = module.roll_out(prompts, key=("val",), held_out=True).groups
        scores = defaultdict(list)
        for group in groups:
            for name in group[0].score.terms:
                scores[name].append(statistics.fmean(sample.score.terms[name] or 0.0 for sample in group))
            scores["tokens"].append(statistics.fmean(sample.episode.num_chosen for sample in group))
        greedy = replace(module.val_sampling, temperature=0.0)
        for (sample,) in module.roll_out(prompts, key=("val",), sampling=greedy, group_size=1).groups:
            for name, term in sample.score.terms.items():
                scores[f"{name}, greedy"].append(term or 0.0)
        return scores, [group[0] for group in groups[:SHOWN]]

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.before = self.sample(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        (old, old_samples), (new, new_samples) = self.before, self.sample(trainer, pl_module)
        for first, second in zip(old_samples, new_samples, strict=True):
            print(f"{first.prompt.text[-100:]!r}\n    before {written(first)!r}\n    after  {written(second)!r}")
        for name in old:
            compare(name, old[name], new[name])
        print(f"optimizer: {type(trainer.optimizers[0]).__name__}, strategy: {type(trainer.strategy).__name__}")


class Measured(CLI):
    def before_fit(self) -> None:
        if hasattr(self.model, "roll_out"):
            self.trainer.callbacks.append(Evidence())
            self.trainer.limit_val_batches = 0


def fit(*configs: str, options: list[str]) -> Any:
    wall, cpu = time.perf_counter(), time.process_time()
    quiet = ["--trainer.enable_progress_bar=false", "--trainer.enable_model_summary=false"]
    cli = Measured(["fit", *(f"--config={CONFIGS / name}.yaml" for name in configs), *quiet, *options])
    if not hasattr(cli.model, "roll_out"):
        cli.trainer.validate(cli.model, datamodule=cli.datamodule)
    seconds = f"{time.perf_counter() - wall:.0f} s, of which {time.process_time() - cpu:.0f} s on the CPU"
    print(
        f"{configs[-1]}: {cli.trainer.global_step} steps in {seconds}, {torch.get_num_threads()} thread(s)", flush=True
    )
    return cli


def stage(run: str, *configs: str, options: tuple[str, ...] = ()) -> None:
    if not Path("runs", run, "export").exists():
        fit(*configs, options=list(options))


def prepare_dates(*, rwkv: bool) -> None:
    new_model("runs/dates_scratch")
    stage("classifier_dates", "classifier_dates")
    if rwkv:
        new_model("runs/dates_scratch_rwkv", family="rwkv")
        stage("sft_dates_rwkv", "sft_dates", "small/sft_dates_rwkv")
    else:
        stage("sft_dates", "sft_dates")


def best_of_four() -> None:
    """The classifier chooses among the SFT model's samples, and the right answer, which it never sees, judges."""
    reward = ClassifierReward("runs/classifier_dates/export", label_column="label", output="logit")
    model = PPO("runs/sft_dates/export", reward, sampling=Sampling(max_new_tokens=12), seed=0)
    rows = list(Dates("validation"))
    answers = [row["answer"] for row in rows]
    one, best = (exact_match(model.generate(rows, best_of=count), answers) for count in (1, 4))
    compare("exact_match, one sample -> best of 4", one, best)


@functools.wraps(calculator)
def switched_off(expression: str) -> int:
    raise RuntimeError("it is switched off.")


def without_the_calculator(tuning: bool) -> None:
    """The trained policy, greedy: with a calculator that only fails, and with none on offer."""
    run = ["validate" if tuning else "test", f"--config={CONFIGS / 'grpo_calculator.yaml'}"]
    run += ["--model.policy=runs/grpo_calculator/export", "--model.val_sampling={temperature: 0}"]
    for tools in ("[__main__.switched_off]", "null"):
        print(f"tools: {tools}", flush=True)
        CLI([*run, f"--model.tools={tools}", "--trainer.enable_progress_bar=false"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    agents = ["calculator", "grpo_guessing", "ppo_guessing"]
    parser.add_argument(
        "task", choices=["dates", "dates_rwkv", "arithmetic", "ppo_gpt2", "ppo_lora", "best_of_4", *agents]
    )
    parser.add_argument("--tuning", action="store_true", help="judge on val_prompts, to choose settings")
    parser.add_argument("--hh", default="Anthropic/hh-rlhf", help="path or hub id, for ppo_lora")
    parser.add_argument("--oasst", default="OpenAssistant/oasst1", help="path or hub id, for ppo_lora")
    arguments, options = parser.parse_known_args()
    Evidence.tuning = arguments.tuning
    if arguments.task in ("dates", "dates_rwkv", "best_of_4"):
        prepare_dates(rwkv=arguments.task == "dates_rwkv")
    match arguments.task:
        case "dates":
            fit("ppo_dates", "small/ppo_dates", options=options)
        case "dates_rwkv":
            fit("ppo_rwkv", "small/ppo_rwkv", options=options)
        case "best_of_4":
            best_of_four()
        case "arithmetic":
            fit("grpo_arithmetic", options=options)
        case "calculator":
            stage("sft_calculator", "sft_calculator")
            fit("grpo_calculator", options=options)
            without_the_calculator(arguments.tuning)
        case "grpo_guessing" | "ppo_guessing":
            new_model("runs/guessing_scratch", layers=3)
            stage("sft_guessing", "sft_guessing")
            fit(arguments.task, options=options)
        case "ppo_gpt2":
            fit("ppo_gpt2", options=options)
        case "ppo_lora":
            pairs = json.dumps([{"path": arguments.hh}, {"path": arguments.oasst}])
            stage("reward_model_small", "reward_model", "small/reward_model", options=(f"--data.examples={pairs}",))
            mixture = json.dumps([{"path": arguments.hh, "weight": 0.7}, {"path": arguments.oasst, "weight": 0.3}])
            fit("ppo_lora", "small/ppo_lora", options=[f"--data.prompts={mixture}", *options])


if __name__ == "__main__":
    main()

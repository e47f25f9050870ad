"""The time and the sampled tokens that GRPO takes to reach a held-out score, with each prompt selection and in TRL.

    python -m benchmarks.time_to_score mixed --tuning --sides uniform adaptive --lr 1e-4 2e-4 4e-4
    python -m benchmarks.time_to_score mixed --plot mixed.png

Every combination of the given settings is run, each in a process of its own. The clock starts before the model loads,
and stops while the held-out prompts are scored: the validation's with `--tuning`, and else the test's. Each run's curve
is kept in runs/time_to_score, and is not measured again. With OMP_NUM_THREADS=1 the clock counts processor time,
so that several tuning runs can share a machine.
"""

import argparse
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import lightning as L
import numpy as np
import torch
import transformers

from benchmarks.scored_tasks import TASKS, Task
from benchmarks.speed import KEEP_FREED_MEMORY, peer_path
from benchmarks.workloads import peer_settings
from lit_rlhf import GRPO, ExperienceDataModule, LoRA, Sampling

SIDES = ("uniform", "adaptive", "trl")
RESULTS = Path("runs", "time_to_score")
POINTS = 8  # A run of lit_rlhf is scored this many times after its start.
PEER_TIMES_AS_LONG = 5  # TRL trains this many times as long as lit_rlhf takes to reach the goal.
Curve = list[dict[str, float]]


@dataclass(frozen=True, kw_only=True)
class Run:
    """The settings of one run. It ends with the first round after `seconds`."""

    task: str
    side: str
    lr: float
    kl_coef: float
    group_size: int
    completions: int
    seconds: float
    split: str
    threads: int
    bf16: bool = False
    seed: int = 0

    @property
    def label(self) -> str:
        prompts = self.completions // self.group_size
        side = f"{self.side} in bf16" if self.bf16 else self.side
        return f"{side}, lr {self.lr:g}, KL {self.kl_coef:g}, {prompts} x {self.group_size}"

    @property
    def file(self) -> Path:
        return RESULTS / ("_".join(map(str, asdict(self).values())) + ".json")


class Referee:
    """Keeps a run's time, counts its samples, and scores its weights at regular times."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.task: Task = TASKS[run.task](run.split)
        self.curve: Curve = []
        self._clock = time.process_time if run.threads == 1 else time.perf_counter
        self._totals = {"seconds": 0.0, "rounds": 0, "tokens": 0, "groups": 0, "zero_variance": 0}
        self._add_point(self.task.load_model())

    def restart_clock(self) -> None:
        self._resumed = self._clock()

    def reward(self, prompts: list[str], completions: list[str], completion_ids: list, **columns: Any) -> list[float]:
        """Return the task's scores. Both trainers pass a round's groups one after another."""
        scores = self.task.reward(prompts, completions, **columns)
        groups = np.reshape(scores, (-1, self.run.group_size))
        self._totals["tokens"] += sum(map(len, completion_ids))
        self._totals["groups"] += len(groups)
        self._totals["zero_variance"] += int((np.ptp(groups, axis=1) == 0).sum())
        return scores

    def ends_after_round(self, model: Any) -> bool:
        self._totals["rounds"] += 1
        self._totals["seconds"] += self._clock() - self._resumed
        self.restart_clock()
        seconds = self._totals["seconds"]
        has_ended = seconds >= self.run.seconds
        interval = min(self.run.seconds / POINTS, self.task.seconds / 3)
        if has_ended or seconds // interval > self.curve[-1]["seconds"] // interval:
            self._add_point(model)
        return has_ended

    def _add_point(self, model: Any) -> None:
        self.curve.append(self._totals | self.task.evaluate(model))
        self.restart_clock()


def train_ours(referee: Referee) -> None:
    run = referee.run
    task = referee.task

    class AskReferee(L.Callback):
        def on_train_epoch_end(self, trainer: L.Trainer, module: Any) -> None:
            trainer.should_stop = referee.ends_after_round(module.policy.model)

    module = GRPO(
        task.load_model(),
        referee.reward,
        tokenizer=task.tokenizer,
        lora=LoRA() if task.uses_lora else None,
        group_size=run.group_size,
        sampling=Sampling(max_new_tokens=task.new_tokens),
        kl_coef=run.kl_coef,
        lr=run.lr,
        seed=run.seed,
    )
    prompts_per_round = run.completions // run.group_size
    data = ExperienceDataModule(task.rows("train"), prompts_per_round=prompts_per_round, prompt_selection=run.side)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(
        accelerator="cpu",
        precision="bf16-mixed" if run.bf16 else "32-true",
        max_epochs=-1,
        gradient_clip_val=1.0,
        callbacks=[AskReferee()],
        **quiet,
    )
    trainer.fit(module, datamodule=data)


def train_trl(referee: Referee) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    run = referee.run
    task = referee.task

    class AskReferee(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
            control.should_training_stop |= referee.ends_after_round(model)

    adapter = None
    if task.uses_lora:
        adapter = LoraConfig(r=LoRA.r, lora_alpha=LoRA.lora_alpha, target_modules="all-linear", task_type="CAUSAL_LM")
    data = Dataset.from_list(task.rows("train"))
    referee.restart_clock()  # Its imports do not count.
    with tempfile.TemporaryDirectory() as folder:
        micro_batch = min(run.completions, 32)  # Larger ones take more memory, and are no faster.
        config = GRPOConfig(
            **peer_settings(folder, "cpu") | {"learning_rate": run.lr, "bf16": run.bf16},
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=run.completions // micro_batch,
            num_generations=run.group_size,
            max_completion_length=task.new_tokens,
            beta=run.kl_coef,
            use_bias_correction_kl=False,  # This gives plain k3, as ours is.
            lr_scheduler_type="constant",
            max_steps=100_000,
            disable_dropout=True,
            pad_to_multiple_of=None,
            seed=run.seed,
        )
        model = task.load_model()
        trainer = GRPOTrainer(model, referee.reward, config, data, callbacks=[AskReferee()], peft_config=adapter)
        for each in (trainer.model, trainer.ref_model):
            if isinstance(each, transformers.GPT2LMHeadModel):
                each.base_model.register_forward_pre_hook(with_positions, with_kwargs=True)
        trainer.train()


def with_positions(model: Any, arguments: tuple, options: dict) -> tuple[tuple, dict]:
    """TRL pads on the left and gives its training passes no positions, which for GPT-2 are absolute."""
    if options.get("position_ids") is None:
        options["position_ids"] = (options["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return arguments, options


def curve_of(run: Run) -> Curve:
    """Return a run's curve, and measure it first unless it has been."""
    if not run.file.exists():
        environment = os.environ | KEEP_FREED_MEMORY
        if run.side == "trl":
            environment["PYTHONPATH"] = os.pathsep.join([str(peer_path("1.20")), *sys.path])
        command = [sys.executable, "-m", "benchmarks.time_to_score", run.task, "--run", json.dumps(asdict(run))]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=4 * run.seconds + 600)
        if done.returncode:
            sys.exit(f"{run.label} failed:\n{done.stderr[-3000:]}")
    return json.loads(run.file.read_text())


def measure(run: Run) -> None:
    referee = Referee(run)
    if run.side == "trl":
        train_trl(referee)
    else:
        train_ours(referee)
    RESULTS.mkdir(parents=True, exist_ok=True)
    run.file.write_text(json.dumps(referee.curve))


def at_goal(curve: Curve, goal: float) -> dict[str, float] | None:
    """Return the point at which a curve first reaches the goal, between two of its own, or None if it never does."""
    for before, after in itertools.pairwise(curve):
        if after["score"] >= goal:
            scores = [before["score"], after["score"]]
            return {name: float(np.interp(goal, scores, [before[name], after[name]])) for name in after}
    return None


def mean_curve(curves: list[Curve]) -> Curve:
    """Return the mean of the seeds' curves, at every time at which one of them has a point."""
    times = sorted({point["seconds"] for curve in curves for point in curve})
    means = {}
    for name in curves[0][0]:
        by_seed = []
        for curve in curves:
            by_seed.append(np.interp(times, [point["seconds"] for point in curve], [point[name] for point in curve]))
        means[name] = np.mean(by_seed, axis=0).tolist()
    return [dict(zip(means, values, strict=True)) for values in zip(*means.values(), strict=True)]


def final_score(curve: Curve) -> float:
    """Return the mean of the last two points, since a single one is noisy."""
    return fmean(point["score"] for point in curve[-2:])


def describe_arrival(curve: Curve, goal: float) -> str:
    point = at_goal(curve, goal)
    if point is None:
        return f"not at the goal after {curve[-1]['seconds']:.0f} s and {curve[-1]['tokens']:,.0f} tokens"
    text = f"at the goal after {point['seconds']:.1f} s and {point['tokens']:,.0f} tokens"
    if "kl" in point:
        text += f", with a KL of {point['kl']:.1f}"
    return text


def describe(curve: Curve, goal: float) -> str:
    last = curve[-1]
    scores = " ".join(f"{point['score']:.3f}" for point in curve)
    zero_variance = last["zero_variance"] / last["groups"]
    return f"{scores}; {last['rounds']} rounds, {zero_variance:.0%} zero-variance; {describe_arrival(curve, goal)}"


def report(curves: dict[Run, list[Curve]], goal: float) -> None:
    print(f"\nThe goal is {goal:.3f}.")
    for setting, runs in curves.items():
        arrival = describe_arrival(mean_curve(runs), goal)
        print(f"{setting.label}: the seeds' mean ends at {fmean(map(final_score, runs)):.3f}, and is {arrival}")
        for curve in runs:
            print(f"    {describe(curve, goal)}")


def plot(curves: dict[Run, list[Curve]], goal: float, output: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.4, 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2, sharey=True), ("seconds", "tokens"), strict=True):
        axes.set_xlabel("sampled tokens" if name == "tokens" else name)
        axes.locator_params(axis="x", nbins=5)
        axes.axhline(goal, color="grey", linestyle=":")
        for color, (setting, runs) in enumerate(curves.items()):
            for number, curve in enumerate(runs):
                scores = [point["score"] for point in curve]
                label = None if number else setting.label
                axes.plot([point[name] for point in curve], scores, ".-", color=f"C{color}", label=label)
    figure.axes[0].set_ylabel("held-out score")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, fontsize="small")
    figure.savefig(output, dpi=90)


def settings_of(arguments: argparse.Namespace) -> list[Run]:
    """Return every combination of the command line's settings, with the task's own for those that it leaves out."""
    task = TASKS[arguments.task]
    choices = {
        "kl_coef": arguments.kl_coef or [task.kl_coef],
        "group_size": arguments.group_size,
        "completions": arguments.completions or [task.completions_per_round],
    }
    shared = {
        "task": arguments.task,
        "seconds": float(arguments.seconds or task.seconds),
        "split": "validation" if arguments.tuning else "test",
        "threads": torch.get_num_threads(),
    }
    settings = []
    for side in arguments.sides:
        choices["lr"] = arguments.lr or [task.lr[side]]
        for values in itertools.product(*choices.values()):
            chosen = dict(zip(choices, values, strict=True))
            settings.append(Run(side=side, bf16=side in arguments.bf16, **chosen, **shared))
    return settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=list(TASKS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--bf16", nargs="+", choices=SIDES, default=[], help="the sides that use mixed precision")
    parser.add_argument("--tuning", action="store_true", help="score the validation prompts")
    parser.add_argument("--seeds", type=int, nargs="+", help="by default 0 1 2, or with --tuning 3")
    parser.add_argument("--lr", type=float, nargs="+")
    parser.add_argument("--kl-coef", type=float, nargs="+")
    parser.add_argument("--group-size", type=int, nargs="+", default=[8])
    parser.add_argument("--completions", type=int, nargs="+", help="the completions in a round")
    parser.add_argument("--seconds", type=float, help="how long lit_rlhf trains, or TRL if it runs alone")
    parser.add_argument("--goal", type=float, help="by default the task's, or else the first setting's final score")
    parser.add_argument("--plot", help="where to draw the curves")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.run:
        measure(Run(**json.loads(arguments.run)))
        return

    seeds = arguments.seeds or ([3] if arguments.tuning else [0, 1, 2])
    settings = settings_of(arguments)
    first = [setting for setting in settings if setting.side != "trl"] or settings  # Alone, TRL trains for `seconds`.
    curves: dict[Run, list[Curve]] = {setting: [] for setting in first}
    for seed, setting in itertools.product(seeds, curves):  # In turn, so that a drift in speed reaches all alike.
        curves[setting].append(curve_of(replace(setting, seed=seed)))
    goal = arguments.goal or TASKS[arguments.task].goal or fmean(map(final_score, next(iter(curves.values()))))
    arrivals = filter(None, (at_goal(mean_curve(runs), goal) for runs in curves.values()))
    our_seconds = min((point["seconds"] for point in arrivals), default=settings[0].seconds)
    for setting in settings:
        if setting not in curves:
            longer = replace(setting, seconds=float(math.ceil(PEER_TIMES_AS_LONG * our_seconds)))
            curves[setting] = [curve_of(replace(longer, seed=seed)) for seed in seeds]
    report(curves, goal)
    if arguments.plot:
        plot(curves, goal, arguments.plot)


if __name__ == "__main__":
    main()

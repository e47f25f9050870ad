"""How long lit_rlhf and TRL take to reach a reward of 0.9 on the quickstart's task, and at what KL.

    python -m benchmarks.race --tuning --lrs 5e-5 1e-4 2e-4
    python -m benchmarks.race --plot docs/race.png

Both run GRPO with the same settings and reward, each run in a process of its own. Every few rounds the clock stops,
and one evaluator samples held-out openings from a copy of the weights: the validation's with `--tuning`, and else the
test's. The clock starts before the models load, and after the imports.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import fmean
from typing import Any

import lightning as L
import numpy as np
import torch
import transformers

from benchmarks.speed import KEEP_FREED_MEMORY, peer_path
from benchmarks.workloads import GPT2, SENTIMENT, peer_settings
from lit_rlhf import GRPO, Experience, ExperienceDataModule, Sampling
from lit_rlhf.rewards import ClassifierReward
from lit_rlhf.tasks import ReviewOpenings

GOAL, MOST_ROUNDS, ROUNDS_BETWEEN = 0.9, 30, 2
PROMPTS, GROUP_SIZE, NEW_TOKENS, KL_COEF = 4, 8, 16, 0.1
SIDES = {"ours": "lit_rlhf", "peer": "TRL"}
Curve = list[dict[str, float]]


class Referee:
    """Keeps the time, and scores either side's weights with the same random numbers."""

    def __init__(self, split: str, seed: int) -> None:
        self.reward = ClassifierReward(SENTIMENT, label="POSITIVE")
        self.judged = GRPO(GPT2, self.reward, sampling=Sampling(max_new_tokens=NEW_TOKENS), val_group_size=2, seed=seed)
        self.prompts = ExperienceDataModule().render(list(ReviewOpenings(split)), self.judged.tokenizer, room=None)
        self.curve: Curve = [{"rounds": 0, "seconds": 0.0, **self.scores()}]
        self.resumed = time.perf_counter()

    @torch.no_grad()
    def scores(self) -> dict[str, float]:
        groups = self.judged.roll_out(self.prompts, key=("val",), held_out=True).groups
        samples = Experience.from_samples(groups)
        kl = self.judged.policy(samples, kl_to=self.judged.reference.distribution(samples)).kl
        return {"reward": float(samples.scores.mean()), "kl": float(kl.sum()) / len(samples)}

    def is_over(self, model: Any, rounds: int) -> bool:
        if rounds % ROUNDS_BETWEEN:
            return False
        seconds = self.curve[-1]["seconds"] + time.perf_counter() - self.resumed
        self.judged.policy.model.load_state_dict(model.state_dict())
        self.curve.append({"rounds": rounds, "seconds": seconds, **self.scores()})
        self.resumed = time.perf_counter()
        return self.curve[-1]["reward"] >= GOAL


def run_ours(referee: Referee, lr: float, seed: int) -> None:
    class Ask(L.Callback):
        def on_train_epoch_end(self, trainer: L.Trainer, module: Any) -> None:
            trainer.should_stop = referee.is_over(module.policy.model, trainer.global_step)

    sampling = Sampling(max_new_tokens=NEW_TOKENS)
    module = GRPO(GPT2, referee.reward, group_size=GROUP_SIZE, sampling=sampling, kl_coef=KL_COEF, lr=lr, seed=seed)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(accelerator="cpu", max_epochs=MOST_ROUNDS, gradient_clip_val=1.0, callbacks=[Ask()], **quiet)
    trainer.fit(module, datamodule=ExperienceDataModule(ReviewOpenings("train"), prompts_per_round=PROMPTS))


def run_peer(referee: Referee, lr: float, seed: int) -> None:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    class Ask(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
            control.should_training_stop |= referee.is_over(model, state.global_step)

    def sentiment(prompts: list[str], completions: list[str], **_: object) -> list[float | None]:
        return referee.reward(prompts=prompts, completions=completions)

    data = Dataset.from_list([{"prompt": text} for text in ReviewOpenings("train")])
    referee.resumed = time.perf_counter()  # after its imports
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            **peer_settings(folder, "cpu") | {"learning_rate": lr},
            per_device_train_batch_size=PROMPTS * GROUP_SIZE,
            num_generations=GROUP_SIZE,
            max_completion_length=NEW_TOKENS,
            beta=KL_COEF,
            use_bias_correction_kl=False,  # plain k3, as ours
            lr_scheduler_type="constant",
            max_steps=MOST_ROUNDS,
            disable_dropout=True,
            pad_to_multiple_of=None,
            model_init_kwargs={"dtype": "float32"},
            seed=seed,
        )
        trainer = GRPOTrainer(GPT2, sentiment, config, data, callbacks=[Ask()])
        for model in (trainer.model, trainer.ref_model):
            model.base_model.register_forward_pre_hook(with_positions, with_kwargs=True)
        trainer.train()


def with_positions(model: Any, arguments: tuple, options: dict) -> tuple[tuple, dict]:
    """TRL pads on the left and gives its training passes no positions, which for GPT-2 are absolute."""
    if options.get("position_ids") is None:
        options["position_ids"] = (options["attention_mask"].cumsum(1) - 1).clamp(min=0)
    return arguments, options


def race(side: str, lr: float, seed: int, *, tuning: bool) -> Curve:
    environment = os.environ | KEEP_FREED_MEMORY
    if side == "peer":
        environment["PYTHONPATH"] = os.pathsep.join([str(peer_path("1.20")), *sys.path])
    options = [f"--side={side}", f"--{side}={lr}", f"--seeds={seed}", *["--tuning"] * tuning]
    command = [sys.executable, "-m", "benchmarks.race", *options]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=3600)
    if done.returncode:
        sys.exit(f"{SIDES[side]} failed:\n{done.stderr[-3000:]}")
    curve = json.loads(done.stdout.splitlines()[-1])
    rewards = " ".join(f"{point['reward']:.2f}" for point in curve)
    print(f"{SIDES[side]:8} lr {lr:g}, seed {seed}: {describe(at_goal(curve))} ({rewards})", flush=True)
    return curve


def at_goal(curve: Curve) -> dict[str, float]:
    """Between the last two points. NaN for a run that never got there."""
    rewards = [point["reward"] for point in curve[-2:]]
    return {
        name: float(np.interp(GOAL, rewards, [point[name] for point in curve[-2:]])) if rewards[1] >= GOAL else np.nan
        for name in ("rounds", "seconds", "kl")
    }


def describe(point: dict[str, float]) -> str:
    return f"{point['seconds']:.1f} s, {point['rounds']:.1f} rounds, KL {point['kl']:.2f}"


def plot(curves: dict[str, list[Curve]], output: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.4, 3.2), layout="constrained")
    for place, (name, title) in enumerate({"reward": "Reward on the test openings", "kl": "KL per completion"}.items()):
        axes = figure.add_subplot(1, 2, place + 1, title=title, xlabel="seconds")
        for color, (side, runs) in enumerate(curves.items()):
            for number, curve in enumerate(runs):
                points = ([point[key] for point in curve] for key in ("seconds", name))
                axes.plot(*points, ".-", color=f"C{color}", label=None if number else SIDES[side])
    figure.axes[0].axhline(GOAL, color="grey", linestyle=":")
    figure.axes[0].legend(loc="lower right")
    figure.savefig(output, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for side, name in SIDES.items():
        parser.add_argument(f"--{side}", type=float, default=2e-4, help=f"{name}'s learning rate")
    parser.add_argument("--tuning", action="store_true", help="judge on the validation openings, at each of --lrs")
    parser.add_argument("--lrs", type=float, nargs="+", default=[5e-5, 1e-4, 2e-4])
    parser.add_argument("--seeds", type=int, nargs="+", help="by default 0 1 2, or with --tuning 3")
    parser.add_argument("--plot", help="where to draw the curves")
    parser.add_argument("--side", choices=list(SIDES), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    seeds = arguments.seeds or ([3] if arguments.tuning else [0, 1, 2])
    if side := arguments.side:
        referee = Referee("validation" if arguments.tuning else "test", seeds[0])
        {"ours": run_ours, "peer": run_peer}[side](referee, getattr(arguments, side), seeds[0])
        print("\n" + json.dumps(referee.curve))
        return
    for lr in arguments.lrs if arguments.tuning else [None]:
        curves: dict[str, list[Curve]] = {side: [] for side in SIDES}
        for seed in seeds:  # in turn, so that a drift in the machine's speed reaches both
            for side in SIDES:
                curves[side].append(race(side, lr or getattr(arguments, side), seed, tuning=arguments.tuning))
        for side, runs in curves.items() if len(seeds) > 1 else ():
            means = {name: fmean(at_goal(curve)[name] for curve in runs) for name in ("rounds", "seconds", "kl")}
            print(f"{SIDES[side]:8} mean: {describe(means)}")
    if arguments.plot:
        plot(curves, arguments.plot)


if __name__ == "__main__":
    main()

"""Runs the shipped configs and reports what they learn, on test prompts that no setting was chosen on.

    python -m benchmarks.learning dates
    python -m benchmarks.learning dates --tuning --model.lr 1e-4
    python -m benchmarks.learning ppo_lora --sst2 sst2.tsv
    python -m benchmarks.learning shapes --data.prompts.init_args.shuffled true

To choose settings, use `--tuning`, which judges on the validation prompts and never reads the test's.
Further arguments go to the last stage's `lit-rlhf fit`, which runs once for each seed. The stages before it run with
seed 0, and not at all if their export is already under runs/.
"""

import argparse
import ast
import functools
import os
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from benchmarks.evidence import Evidence, compare, gather, show_samples
from benchmarks.workloads import SENTIMENT
from lit_rlhf import GRPO, PPO, ExperienceDataModule, Sampling
from lit_rlhf.cli import CLI
from lit_rlhf.rewards import ClassifierReward
from lit_rlhf.tasks import Dates, ReviewOpenings, calculator, exact_match, new_model, right_number

CONFIGS = Path(__file__).parents[1] / "configs"
# The configs of each run, the last stage last. A stage is named for its folder under runs/.
DATES = {"classifier_dates": ["classifier_dates"], "sft_dates": ["sft_dates"]}
REVIEWS, GUESSING = {"sft_small": ["sft", "small/sft"]}, {"sft_guessing": ["sft_guessing"]}
TASKS: dict[str, tuple[dict[str, list[str]], list[str]]] = {
    "quickstart": ({}, ["quickstart"]),
    "ppo_sentiment": ({}, ["ppo_sentiment"]),
    "dates": (DATES, ["ppo_dates", "small/ppo_dates"]),
    "dates_rwkv": (
        {"classifier_dates": ["classifier_dates"], "sft_dates_rwkv": ["sft_dates", "small/sft_dates_rwkv"]},
        ["ppo_rwkv", "small/ppo_rwkv"],
    ),
    "best_of_4": (DATES, []),
    "arithmetic": ({}, ["grpo_arithmetic"]),
    "code": ({}, ["grpo_code"]),
    "shapes": ({}, ["grpo_shapes"]),
    "ppo_gpt2": ({}, ["ppo_gpt2"]),
    "ppo_lora": (
        REVIEWS | {"reward_model_small": ["reward_model", "small/reward_model"]},
        ["ppo_lora", "small/ppo_lora"],
    ),
    "dpo": (REVIEWS, ["dpo", "small/dpo"]),
    "kto": (REVIEWS, ["kto", "small/kto"]),
    "distillation": ({}, ["distillation", "small/distillation"]),
    "calculator": ({"sft_calculator": ["sft_calculator"]}, ["grpo_calculator"]),
    "grpo_guessing": (GUESSING, ["grpo_guessing"]),
    "ppo_guessing": (GUESSING, ["ppo_guessing"]),
    "notes": ({}, ["grpo_notes"]),
    "tictactoe": ({"sft_tictactoe": ["sft_tictactoe"]}, ["grpo_tictactoe"]),
}
NEW_MODELS: dict[str, dict[str, Any]] = {
    "classifier_dates": {"folder": "runs/dates_scratch"},
    "sft_dates_rwkv": {"folder": "runs/dates_scratch_rwkv", "family": "rwkv"},
    "sft_guessing": {"folder": "runs/guessing_scratch", "layers": 3},
    "sft_tictactoe": {"folder": "runs/tictactoe_scratch", "layers": 3},
}


def cpu_time() -> float:
    """The seconds of this process and of its children that have ended, such as sandboxes."""
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


class BeforeAndAfter(Callback):
    def __init__(self, stage: str) -> None:
        self.stage, self.found = stage, []
        self.cpu_seconds = 0.0

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        started = cpu_time()
        self.found.append(gather(pl_module, trainer.datamodule.held_out(self.stage)))
        self.cpu_seconds += cpu_time() - started

    on_train_end = on_train_start


class Run:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.sst2 = arguments.sst2
        self.stage, self.split = ("validate", "validation") if arguments.tuning else ("test", "test")

    def fit(self, configs: list[str], options: list[str]) -> tuple[Any, list[Evidence]]:
        watcher, sst2 = BeforeAndAfter(self.stage), self.sst2

        class Measured(CLI):
            def before_instantiate_classes(self) -> None:
                super().before_instantiate_classes()
                for data in vars(self.config.fit.data.init_args).values():
                    if "RatedReviews" in str(getattr(data, "class_path", "")):
                        data.init_args.source = sst2

            def before_fit(self) -> None:
                self.trainer.limit_val_batches = 0
                own = [each for each in self.trainer.callbacks if type(each).__name__ not in _SHOWING]
                self.trainer.callbacks = own + [watcher] * hasattr(self.model, "roll_out")

        started, quiet = time.perf_counter(), ["--trainer.enable_progress_bar=false"]
        cpu_started = cpu_time()
        cli = Measured(["fit", *(f"--config={CONFIGS / name}.yaml" for name in configs), *quiet, *options])
        seconds = time.perf_counter() - started
        print(f"{configs[-1]}: {cli.trainer.global_step} steps in {seconds:.0f} s, {torch.get_num_threads()} thread(s)")
        print(f"CPU time: {cpu_time() - cpu_started:.0f} s, of which {watcher.cpu_seconds:.0f} s to evaluate")
        if not watcher.found:
            has_test = self.stage == "test" and cli.datamodule.test_examples is not None
            judge = Trainer(logger=False, enable_progress_bar=False)
            print((judge.test if has_test else judge.validate)(cli.model, datamodule=cli.datamodule, verbose=False))
        return cli, watcher.found

    def last_stage(self, configs: list[str], seed: int, options: list[str]) -> tuple[Evidence, Evidence]:
        cli, found = self.fit(configs, [f"--seed_everything={seed}", *options])
        folders = cli.model.hparams["policy"], f"{cli.trainer.default_root_dir}/export"
        before, after = found or (self.sentiment(folder, seed) for folder in folders)
        return before, after

    def sentiment(self, folder: str, seed: int) -> Evidence:
        """Of a policy that learnt from fixed examples, as small/ppo_lora.yaml judges its own."""
        reward, sampling = ClassifierReward(SENTIMENT, label="POSITIVE"), Sampling(max_new_tokens=16)
        judged = GRPO(folder, reward, sampling=sampling, val_group_size=4, kl_coef=0.0, seed=seed)
        prompts = ExperienceDataModule().render(list(ReviewOpenings(self.split)), judged.tokenizer, room=None)
        return gather(judged, prompts)

    def best_of_four(self, seed: int) -> tuple[Evidence, Evidence]:
        """The classifier chooses among the SFT model's samples, and the right answer, which it never sees, judges."""
        reward = ClassifierReward("runs/classifier_dates/export", label_column="label", output="logit")
        model = PPO("runs/sft_dates/export", reward, sampling=Sampling(max_new_tokens=12), seed=seed)
        rows = list(Dates(self.split))
        answers = [row["answer"] for row in rows]
        one, best = ({"exact_match": exact_match(model.generate(rows, best_of=count), answers)} for count in (1, 4))
        return Evidence(one, []), Evidence(best, [])

    def without_the_calculator(self) -> None:
        """The trained policy, greedy: with a calculator that only fails, and with none on offer."""
        run = [self.stage, f"--config={CONFIGS / 'grpo_calculator.yaml'}", "--trainer.enable_progress_bar=false"]
        run += ["--model.policy=runs/grpo_calculator/export", "--model.val_sampling={temperature: 0}"]
        for tools in ("[__main__.switched_off]", "null"):
            print(f"tools: {tools}", flush=True)
            CLI([*run, f"--model.tools={tools}"])

    def with_swapped_notes(self, before: Evidence, after: Evidence, seed: int) -> None:
        """Each model answers from the other's notes, and the trained one from none. That shows where the gain is."""
        from lit_rlhf.tasks import note_taker

        async def answer(base_url: str, api_key: str, model: str, note: str, question: str) -> dict[str, str]:
            llm = note_taker.ChatOpenAI(base_url=base_url, api_key=api_key, model=model)
            reply = await llm.ainvoke(note_taker.new_history(note, question), max_tokens=note_taker.ANSWER_TOKENS)
            return {"answer": reply.text}

        notes = {"no": [""] * len(after.samples)}
        for name, evidence in {"untrained": before, "trained": after}.items():
            notes[name] = [ast.literal_eval(sample.turns.result)["note"] for sample in evidence.samples]
        policies = {"untrained": "HuggingFaceTB/SmolLM2-135M-Instruct", "trained": "runs/grpo_notes/export"}
        for reader, writer in [("untrained", "trained"), ("trained", "untrained"), ("trained", "no")]:
            pairs = zip(after.samples, notes[writer], strict=True)
            rows = [{**sample.prompt.columns, "note": note} for sample, note in pairs]
            model = GRPO(policies[reader], right_number, agent=answer, kl_coef=0.0, seed=seed)
            data = ExperienceDataModule(rows, val_prompts=rows)
            judge = Trainer(logger=False, enable_progress_bar=False)
            (metrics,) = judge.validate(model, datamodule=data, verbose=False)
            print(f"the {reader} model, from {writer} notes: {metrics['val/reward/mean']:.3f}", flush=True)


_SHOWING = ("BeforeAfter", "ShowSamples")  # they would sample the validation prompts too


@functools.wraps(calculator)
def switched_off(expression: str) -> int:
    raise RuntimeError("it is switched off.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", choices=list(TASKS))
    parser.add_argument("--tuning", action="store_true", help="judge on the validation prompts")
    parser.add_argument("--seeds", type=int, nargs="+", help="by default 0 1 2, or with --tuning 3")
    parser.add_argument("--sst2", default="SetFit/sst2", help="file or hub id of the rated sentences")
    arguments, options = parser.parse_known_args()
    run, (stages, configs) = Run(arguments), TASKS[arguments.task]
    for name, earlier in stages.items():
        if not Path("runs", name, "export").exists():
            if name in NEW_MODELS:
                new_model(**NEW_MODELS[name])
            run.fit(earlier, [])
    runs = []
    for seed in arguments.seeds or ([3] if arguments.tuning else [0, 1, 2]):
        runs.append(run.last_stage(configs, seed, options) if configs else run.best_of_four(seed))
        print(f"seed {seed}")
        show_samples(*runs[-1])
        compare(runs[-1:])
        if arguments.task == "notes" and not arguments.tuning and len(runs) == 1:
            run.with_swapped_notes(*runs[0], seed)
    if len(runs) > 1:
        print("all seeds")
        compare(runs)
    if arguments.task == "calculator":
        run.without_the_calculator()


if __name__ == "__main__":
    main()

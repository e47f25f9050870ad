"""The measurements behind the default learning rates and the default `max_new_tokens`.

    python -m benchmarks.defaults grpo
    python -m benchmarks.defaults sft dpo score_head --sst2 sst2.tsv
    python -m benchmarks.defaults lengths --math500 math500.jsonl

Every run trains distilgpt2 with seed 0. Choose a rate by the validation column; the test column confirms the choice.
"""

import argparse
import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import lightning as L
from transformers import AutoTokenizer

from benchmarks.workloads import GPT2, SENTIMENT, SMOL
from lit_rlhf import DPO, GRPO, PPO, SFT, ExampleDataModule, ExperienceDataModule, LoRA, RewardModeling, Sampling
from lit_rlhf.rewards import ClassifierReward
from lit_rlhf.tasks import RatedReviews, ReviewOpenings

Row = tuple[str, str]  # a setting, and what it scored


class History(L.Callback):
    """Keeps the value of one training metric in each round."""

    def __init__(self, metric: str) -> None:
        self.metric = metric
        self.values: list[float] = []

    def on_train_epoch_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        self.values.append(float(trainer.callback_metrics[self.metric]))


def make_trainer(**options: Any) -> L.Trainer:
    return L.Trainer(
        accelerator="cpu",
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )


def held_out_scores(module: L.LightningModule, data: L.LightningDataModule, metric: str, scale: float = 1) -> str:
    (validation,) = make_trainer().validate(module, datamodule=data, verbose=False)
    (test,) = make_trainer().test(module, datamodule=data, verbose=False)
    return f"{metric}: validation {scale * validation[f'val/{metric}']:.3f}, test {scale * test[f'test/{metric}']:.3f}"


def review_prompts(prompts_per_round: int) -> ExperienceDataModule:
    return ExperienceDataModule(
        ReviewOpenings("train"),
        val_prompts=ReviewOpenings("validation"),
        test_prompts=ReviewOpenings("test"),
        prompts_per_round=prompts_per_round,
    )


def review_examples(source: str, kind: Any) -> ExampleDataModule:
    train, validation, test = (
        RatedReviews(split, kind=kind, source=source) for split in ("train", "validation", "test")
    )
    return ExampleDataModule(train, val_examples=validation, test_examples=test)


def on_policy(algorithm: type, **options: Any) -> Any:
    reward = ClassifierReward(SENTIMENT, label="POSITIVE")
    return algorithm(GPT2, reward, sampling=Sampling(max_new_tokens=16), val_group_size=4, seed=0, **options)


def adapter_settings(whole_lr: float) -> dict[str, dict[str, Any]]:
    settings: dict[str, dict[str, Any]] = {f"whole weights at {whole_lr:g}": {"lr": whole_lr}}
    for factor in (1, 10):
        settings[f"LoRA at {factor * whole_lr:g}"] = {"lr": factor * whole_lr, "lora": LoRA()}
    return settings


def grpo(arguments: argparse.Namespace) -> Iterator[Row]:
    data = review_prompts(4)
    yield "untrained", held_out_scores(on_policy(GRPO), data, "reward/mean")
    for name, options in adapter_settings(1e-6).items():
        module = on_policy(GRPO, **options)
        make_trainer(max_epochs=100, limit_val_batches=0).fit(module, datamodule=data)
        yield name, held_out_scores(module, data, "reward/mean")


def one_epoch(module: L.LightningModule, data: ExampleDataModule, metric: str) -> str:
    make_trainer(max_epochs=1, limit_val_batches=0).fit(module, datamodule=data)
    return held_out_scores(module, data, metric)


def sft(arguments: argparse.Namespace) -> Iterator[Row]:
    data = review_examples(arguments.sst2, "demonstrations")
    for name, options in adapter_settings(2e-5).items():
        yield name, one_epoch(SFT(GPT2, seed=0, **options), data, "loss/mean")


def dpo(arguments: argparse.Namespace) -> Iterator[Row]:
    data = review_examples(arguments.sst2, "pairs")
    for name, options in adapter_settings(1e-6).items():
        yield name, one_epoch(DPO(GPT2, seed=0, **options), data, "loss/mean")


def simpo(arguments: argparse.Namespace) -> Iterator[Row]:
    data = review_examples(arguments.sst2, "pairs")
    for beta in (0.1, 2.0):
        module = DPO(GPT2, loss="simpo", beta=beta, lr=5e-5, seed=0)  # the rate of configs/small/dpo.yaml
        yield f"beta of {beta:g}", one_epoch(module, data, "reward/accuracy")
        chosen_logprobs = held_out_scores(module, data, "reward/chosen", scale=1 / beta)
        yield f"beta of {beta:g}", f"mean log-prob of the chosen replies, from {chosen_logprobs}"


def score_head(arguments: argparse.Namespace) -> Iterator[Row]:
    data = review_examples(arguments.sst2, "pairs")
    for factor in (1, 10, 100, 1000):
        module = RewardModeling(GPT2, template="{prompt}{response}", lr=1e-5, lr_multipliers={"score": factor}, seed=0)
        yield f"head at {factor * 1e-5:g}", one_epoch(module, data, "loss/mean")


def value_head(arguments: argparse.Namespace) -> Iterator[Row]:
    for rate in (1e-6, 1e-4, 1e-3, 1e-2):
        history = History("loss/value")
        explained = History("value/explained_variance")
        trainer = make_trainer(max_epochs=40, limit_val_batches=0, callbacks=[history, explained])
        trainer.fit(on_policy(PPO, lr=1e-6, critic_lr=rate), datamodule=review_prompts(16))
        loss, variance = statistics.fmean(history.values[-10:]), statistics.fmean(explained.values[-10:])
        yield f"head at {rate:g}", f"last 10 rounds: value loss {loss:.4f}, explained variance {variance:.3f}"


def lengths(arguments: argparse.Namespace) -> Iterator[Row]:
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    solutions = [json.loads(line)["solution"] for line in Path(arguments.math500).read_text().splitlines()]
    counts = [len(tokenizer.encode(solution)) + 1 for solution in solutions]  # with the stop token
    for limit in (128, 256, 512, 1024):
        share = statistics.fmean(count > limit for count in counts)
        yield f"{limit} tokens", f"cuts off {share:.1%} of the reference solutions"


def main() -> None:
    measurements = {each.__name__: each for each in (grpo, sft, dpo, simpo, score_head, value_head, lengths)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=list(measurements))
    parser.add_argument("--sst2", default="SetFit/sst2", help="file or hub id of the rated sentences")
    parser.add_argument("--math500", help="a JSON Lines file of MATH-500, for `lengths`")
    arguments = parser.parse_args()
    for name in arguments.names:
        for setting, result in measurements[name](arguments):
            print(f"{name:10} {setting:24} {result}", flush=True)


if __name__ == "__main__":
    main()

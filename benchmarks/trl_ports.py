"""Trains each port of a TRL example on both libraries, and compares them: `python -m benchmarks.trl_ports [NAME ...]`.

Both sides start from the same weights and take the same steps of plain SGD, so the change of the weights shows any
difference in the tokens, the masks, the advantages or the loss. We go first. TRL is then given our completions in place
of its own, but it builds every prompt, runs every tool and calls every reward itself. `trl_examples.py` has the ports.

Two known differences are taken out, so that they hide no other: the wording of a tool's error, and the newline that
some chat templates put after the last stop token. docs/from-trl.md describes both.
"""

import argparse
import itertools
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import lightning as L
import torch
import transformers
import trl
from torch import Tensor, nn

from benchmarks.trl_examples import LR, PORTS, Port, StandIns
from lit_rlhf.callbacks import RolloutCallback
from lit_rlhf.environments.session import Session, ToolResult
from lit_rlhf.rollout.round import Round
from lit_rlhf.types import Sample

# TRL adds 1e-4 to a group's deviation, where we add 1e-6. That alone changes an update by some 1e-4 of its size.
UPDATE_TOLERANCE = 1e-3
REWARD_TOLERANCE = 1e-5


class Outcome(NamedTuple):
    """What one library did. `rewards` has a row for each completion, with NaN where a reward gave None."""

    start: dict[str, Tensor]
    end: dict[str, Tensor]
    rewards: Tensor


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the weights that train, by their names in the transformers model."""
    weights = {name.removeprefix("base_model.model."): weight for name, weight in model.named_parameters()}
    return {name: weight.detach() for name, weight in weights.items() if weight.requires_grad}


def copies(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: weight.clone() for name, weight in weights.items()}


# Our side


class KeepStart(L.Callback):
    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        self.weights = copies(trained_weights(module.policy.model))


class KeepSamples(RolloutCallback):
    samples: list[Sample]

    def collect(self, trainer: L.Trainer, module: Any, data: Any) -> Round:
        collected = super().collect(trainer, module, data)
        self.samples = list(itertools.chain.from_iterable(collected.groups))
        return collected


def error_in_trls_words(session: Session, tool: object, error: Any) -> ToolResult:
    _, _, message = error.cause.partition(": ")
    return ToolResult(str({"error": message}), failed=True)


def train_ours(port: Port) -> tuple[Outcome, list[Sample]]:
    start = KeepStart()
    rollout = KeepSamples()
    rollout.samples = []
    trainer = L.Trainer(
        accelerator="cpu",
        max_steps=port.steps,
        callbacks=[start, rollout] if port.is_on_policy else [start],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with patch.object(Session, "_reply_to_error", error_in_trls_words):
        trainer.fit(port.module, datamodule=port.data)
    scores = [sample.score.terms.values() for sample in rollout.samples]
    rewards = torch.tensor([[torch.nan if score is None else score for score in row] for row in scores])
    return Outcome(start.weights, trained_weights(port.module.policy.model), rewards), rollout.samples


# TRL's side


def turns_by_context(samples: list[Sample]) -> dict[tuple[int, ...], list[list[int]]]:
    """Return the turns that our policy wrote after each sequence of tokens."""
    turns = defaultdict(list)
    for sample in samples:
        context = list(sample.prompt.ids)
        tokens = zip(sample.episode.ids, sample.episode.action_mask, strict=True)
        for is_sampled, run in itertools.groupby(tokens, key=lambda pair: pair[1]):
            ids = [token for token, _ in run]
            if is_sampled:
                turns[tuple(context)].append(ids)
            context += ids
    return turns


def replay_turns(trainer: Any, samples: list[Sample]) -> None:
    """Have TRL take our turns for its own. It fails if its policy would read other tokens than ours did."""
    turns = turns_by_context(samples)

    def generate(contexts: list[list[int]], *_: Any, **__: Any) -> Any:
        completions = []
        for context in contexts:
            if not turns.get(tuple(context)):
                decode = trainer.processing_class.decode
                waiting = "\n".join(repr(decode(ours)) for ours, left in turns.items() if left)
                raise AssertionError(f"TRL's policy reads\n{decode(context)!r}\nand ours read\n{waiting}")
            completions.append(turns[tuple(context)].pop(0))
        if isinstance(trainer, trl.GRPOTrainer):
            return completions, None, None
        return completions

    trainer._generate_single_turn = generate


def keep_rewards(trainer: Any) -> list[Tensor]:
    """Return a list that gets the result of each of TRL's calls of its rewards."""
    kept: list[Tensor] = []
    calculate = getattr(trainer, "_calculate_rewards", None)

    def calculate_and_keep(*arguments: Any) -> Tensor:
        kept.append(calculate(*arguments))
        return kept[-1]

    trainer._calculate_rewards = calculate_and_keep
    return kept


def train_trl(port: Port, start: dict[str, Tensor], samples: list[Sample], folder: Path) -> Outcome:
    config = getattr(trl, f"{port.trl_trainer}Config")(
        output_dir=str(folder / "trl"),
        max_steps=port.steps,
        optim="sgd",
        learning_rate=LR,
        lr_scheduler_type=port.trl_config.pop("lr_scheduler_type", "constant"),
        max_grad_norm=0.0,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        **port.trl_config,
    )
    trainer = getattr(trl, f"{port.trl_trainer}Trainer")(args=config, **port.trl_arguments)
    trainer.remove_callback(transformers.PrinterCallback)
    weights = trained_weights(trainer.model)
    assert weights.keys() == start.keys(), f"Only one side trains {sorted(weights.keys() ^ start.keys())}."
    for name, weight in weights.items():  # Adapters and new heads begin at random.
        weight.copy_(start[name])
    replay_turns(trainer, samples)
    rewards = keep_rewards(trainer)
    trainer.train()
    return Outcome(start, trained_weights(trainer.model), torch.cat(rewards) if rewards else torch.tensor([]))


# The comparison


def update_of(outcome: Outcome) -> Tensor:
    return torch.cat([(outcome.end[name] - outcome.start[name]).flatten() for name in sorted(outcome.start)])


def compare(name: str, stand_ins: StandIns) -> bool:
    """Print how far a port is from TRL, and return whether that is within the tolerances."""
    port = PORTS[name](stand_ins)
    ours, samples = train_ours(port)
    theirs = train_trl(port, ours.start, samples, stand_ins.folder)
    update_gap = float((update_of(ours) - update_of(theirs)).norm() / update_of(theirs).norm())
    reward_gap = 0.0
    if theirs.rewards.numel():
        gaps = (ours.rewards - theirs.rewards).abs()
        reward_gap = float(gaps.where(~(ours.rewards.isnan() & theirs.rewards.isnan()), 0).max())
    agrees = update_gap <= UPDATE_TOLERANCE and reward_gap <= REWARD_TOLERANCE
    verdict = "agrees" if agrees else "DIFFERS"
    print(f"{name:28} {verdict:8} update {update_gap:.1e}  rewards {reward_gap:.1e}", flush=True)
    return agrees


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PORTS), metavar="NAME", help=", ".join(PORTS))
    names = parser.parse_args().names
    with tempfile.TemporaryDirectory() as folder:
        stand_ins = StandIns(Path(folder))
        results = [compare(name, stand_ins) for name in names]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()

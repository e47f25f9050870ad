"""A callback that ends a run by showing what it changed."""

import statistics
from typing import Any, cast

from lightning.pytorch import Callback, LightningModule, Trainer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lit_rlhf.chat import conversation
from lit_rlhf.core.errors import require_count
from lit_rlhf.core.text import printable
from lit_rlhf.datamodules.experience import experience_data
from lit_rlhf.modules.sampling import SamplingModule, sampling_module
from lit_rlhf.runtime.run_folder import RunFolder


class BeforeAfter(Callback):
    """Samples the validation prompts before and after training, with the same random numbers, and prints both.

    Args:
        shown: How many prompts to show completions of.
    """

    def __init__(self, shown: int = 6) -> None:
        require_count("shown", shown, minimum=0)
        self.shown = shown
        self.before: dict[str, Any] = {}
        self.after: dict[str, Any] = {}
        self._kl: float | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"before": self.before}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.before = state_dict["before"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0 or not self.before:
            self.before = self._measure(trainer, sampling_module(pl_module))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.after = self._measure(trainer, sampling_module(pl_module))
        kl = trainer.callback_metrics.get("kl/reference")
        self._kl = None if kl is None else float(kl)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_global_zero:
            return
        console = Console(markup=False, highlight=False, emoji=False)
        if self.before and self.after:
            self._print_comparison(
                console, is_scored=bool(self.after["count"] or sampling_module(pl_module).needs_reward)
            )
        if self._kl is not None:
            console.print(f"KL to the reference in the last round: {self._kl:.2f} nats per completion")
        folder = RunFolder.of(trainer)
        if folder.saves:
            path = folder.store.last(cast(Any, pl_module).run_metadata)
            if path:
                console.print(f"Checkpoint: {path}", soft_wrap=True)

    def _measure(self, trainer: Trainer, module: SamplingModule) -> dict[str, Any]:
        """Sample the validation prompts, and return their mean reward, the number of scores, and some examples."""
        prompts = experience_data(trainer).held_out("validate")
        if not prompts or trainer.fast_dev_run:  # type: ignore[attr-defined]
            return {}
        groups = module.roll_out(prompts, key=("val",), held_out=True).groups
        scores = []
        for group in groups:
            scores += [sample.score.total for sample in group if sample.score.total is not None]
        examples = []
        for group in groups[: self.shown]:
            sample = group[0]
            examples.append((conversation.prompt_for_display(sample), conversation.shown(sample), sample.score.total))
        return {"reward": statistics.fmean(scores or [float("nan")]), "count": len(scores), "examples": examples}

    def _print_comparison(self, console: Console, *, is_scored: bool) -> None:
        table = Table("Prompt", "Before", "After", show_lines=True)
        for example_before, example_after in zip(self.before["examples"], self.after["examples"], strict=False):
            prompt, text_before, score_before = example_before
            _, text_after, score_after = example_after
            table.add_row(
                Text(printable(prompt)),
                _completion_cell(text_before, score_before, is_scored),
                _completion_cell(text_after, score_after, is_scored),
            )
        console.print(table)
        if is_scored:
            before = self.before["reward"]
            after = self.after["reward"]
            summary = f"{before:.3f} before, {after:.3f} after ({after - before:+.3f})"
            console.print(f"Mean reward of {self.after['count']} held-out completions: {summary}", soft_wrap=True)


def _completion_cell(text: str, score: float | None, is_scored: bool) -> Text:
    """Return a table cell with the completion, after its score in bold if the run has rewards."""
    if not is_scored:
        return Text(printable(text))
    label = "no score"
    if score is not None:
        label = f"{score:.2f}"
    return Text.assemble((label, "bold"), " ", printable(text))

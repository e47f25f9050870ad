"""Shows, while a run goes on, how the policy's replies have moved from the reference's."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from rich import get_console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from lit_rlhf.callbacks.sample_logger import log_table
from lit_rlhf.chat import conversation
from lit_rlhf.core.errors import require, require_count
from lit_rlhf.core.text import printable, printable_lines
from lit_rlhf.datamodules.experience import experience_data
from lit_rlhf.modules.sampling import SamplingModule, sampling_module
from lit_rlhf.types import Prompt, Sample


class ShowSamples(Callback):
    """Prints the reference's and the policy's completions of a few fixed prompts side by side, and logs them.

    Both draw the same random numbers, under `val_sampling`. In a run without a reference, the policy as it started
    stands in for it. No reward is called, and training is the same with this callback as without.

    Args:
        every_n_rounds: Show them after every this many rounds.
        prompts: Strings, lists of messages or rows. By default the first validation prompts, or else training ones.
        shown: Most prompts to show.
    """

    def __init__(
        self, every_n_rounds: int = 10, prompts: list[str | dict | list[dict]] | None = None, shown: int = 4
    ) -> None:
        require_count("every_n_rounds", every_n_rounds)
        require_count("shown", shown)
        is_list = isinstance(prompts, list | tuple) and len(prompts) > 0
        require(prompts is None or is_list, "`prompts` takes a list of prompts.")
        self.every_n_rounds = every_n_rounds
        self.prompts = prompts
        self.shown = shown
        self._rendered: list[Prompt] = []
        self._reference: dict[str, list[str]] = {}  # It holds the "prompts" and the reference's "completions".

    def state_dict(self) -> dict[str, Any]:
        return self._reference

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._reference = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        name = type(pl_module).__name__
        require(isinstance(pl_module, SamplingModule), f"`ShowSamples` is for PPO and GRPO, not {name}.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = sampling_module(pl_module)
        self._rendered = self._choose_prompts(trainer, module)
        if trainer.global_step == 0 or self._reference.get("prompts") != [prompt.text for prompt in self._rendered]:
            self._sample_reference(trainer, module)

    def _choose_prompts(self, trainer: Trainer, module: SamplingModule) -> list[Prompt]:
        data = experience_data(trainer)
        if self.prompts:
            return data.render(self.prompts[: self.shown], module.tokenizer, room=module.prompt_room())
        held_out = data.held_out("validate")
        if held_out:
            return held_out[: self.shown]
        if data.stream:  # Asking for the run's first prompts would rewind it.
            return data.first_prompts(self.shown)
        return data.training_prompts(0, min(self.shown, data.num_prompts), seed=module.seed)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = sampling_module(pl_module)
        rounds = trainer.current_epoch + 1
        if rounds % self.every_n_rounds:
            return
        if module.networks.reference is not None and module.loss_settings().reference_refresh:
            self._sample_reference(trainer, module)
        samples = self._sample(module)
        rows = self._rows_of(samples)
        if trainer.is_global_zero:
            _print_table(f"After round {rounds}", rows, has_turns=samples[0].turns is not None)
        for row, sample in zip(rows, samples, strict=True):
            if sample.images:
                row["Images"] = tuple(placed.image for placed in sample.images)
        log_table(trainer, "samples/side_by_side", rows, trainer.global_step)

    def _rows_of(self, samples: list[Sample]) -> list[dict[str, Any]]:
        columns = {"Prompt": [conversation.prompt_for_display(sample) for sample in samples]}
        if self._reference.get("completions"):
            columns["Reference"] = self._reference["completions"]
        columns["Policy"] = [conversation.shown(sample) for sample in samples]
        truths = [prompt.columns.get("ground_truth") for prompt in self._rendered]
        shown_truths = ["" if truth is None else str(truth) for truth in truths]
        if any(shown_truths):
            columns["Ground truth"] = shown_truths
        return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]

    def _sample(self, module: SamplingModule, *, from_reference: bool = False) -> list[Sample]:
        sampled = module.roll_out(
            self._rendered, key=("shown",), held_out=True, group_size=1, scored=False, from_reference=from_reference
        )
        return [sample for (sample,) in sampled.groups]

    def _sample_reference(self, trainer: Trainer, module: SamplingModule) -> None:
        completions = []
        if module.networks.reference is not None or trainer.global_step == 0:
            completions = [conversation.shown(sample) for sample in self._sample(module, from_reference=True)]
        self._reference = {"prompts": [prompt.text for prompt in self._rendered], "completions": completions}


def _print_table(title: str, rows: list[dict[str, str]], *, has_turns: bool) -> None:
    table = Table(title=title, show_lines=True)
    for name in rows[0]:
        table.add_column(name, overflow="fold")
    escape = printable_lines if has_turns else printable
    for row in rows:
        table.add_row(*(Text(escape(cell)) for cell in row.values()))
    with tqdm.external_write_mode():
        get_console().print(table)  # Lightning's rich progress bar uses this console.

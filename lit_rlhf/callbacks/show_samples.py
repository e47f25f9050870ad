"""Shows, while a run goes on, how the policy's replies have moved from the reference's."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from rich import get_console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from lit_rlhf.callbacks.protocols import OnPolicyAlgorithm, experience_data, on_policy
from lit_rlhf.callbacks.sample_logger import log_table
from lit_rlhf.chat import conversation
from lit_rlhf.core.errors import require, require_count
from lit_rlhf.core.text import printable, printable_lines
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
        require(
            prompts is None or (isinstance(prompts, list | tuple) and prompts), "`prompts` takes a list of prompts."
        )
        self.every_n_rounds, self.prompts, self.shown = every_n_rounds, prompts, shown
        self._rendered: list[Prompt] = []
        self._reference: dict[str, list[str]] = {}  # its "prompts" and "completions"

    def state_dict(self) -> dict[str, Any]:
        return self._reference

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._reference = state_dict

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        require(hasattr(pl_module, "roll_out"), f"`ShowSamples` is for PPO and GRPO, not {type(pl_module).__name__}.")

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, data = on_policy(pl_module), experience_data(trainer)
        if self.prompts:
            self._rendered = data.render(
                self.prompts[: self.shown], module.networks.tokenizer, room=module.prompt_room()
            )
        else:
            training, _ = data.take(min(self.shown, data.num_prompts), cursor=0, seed=module.seed)
            self._rendered = data.held_out("validate")[: self.shown] or training
        if trainer.global_step == 0 or self._reference.get("prompts") != [prompt.text for prompt in self._rendered]:
            self._sample_reference(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module, rounds = on_policy(pl_module), trainer.current_epoch + 1
        if rounds % self.every_n_rounds:
            return
        if module.networks.reference is not None and module.reference_refresh:
            self._sample_reference(trainer, module)
        truths = [prompt.columns.get("ground_truth") for prompt in self._rendered]
        samples = self._sample(module)
        columns = {
            "Prompt": [*map(conversation.shown_prompt, samples)],
            "Reference": self._reference.get("completions", []),
            "Policy": [*map(conversation.shown, samples)],
            "Ground truth": ["" if truth is None else str(truth) for truth in truths],
        }
        columns = {name: cells for name, cells in columns.items() if any(cells) or (cells and name != "Ground truth")}
        rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        seen = ({"Images": tuple(each.image for each in s.images)} if s.images else {} for s in samples)
        log_table(trainer, "samples/side_by_side", [*map(dict.__or__, rows, seen)], trainer.global_step)
        if trainer.is_global_zero:
            table = Table(title=f"After round {rounds}", show_lines=True)
            for name in columns:
                table.add_column(name, overflow="fold")
            escaped = printable_lines if samples[0].turns else printable
            for row in rows:
                table.add_row(*(Text(escaped(cell)) for cell in row.values()))
            with tqdm.external_write_mode():
                get_console().print(table)  # the console of Lightning's rich bar

    def _sample(self, module: OnPolicyAlgorithm, *, from_reference: bool = False) -> list[Sample]:
        options = {"group_size": 1, "scored": False, "from_reference": from_reference}
        return [group[0] for group in module.roll_out(self._rendered, key=("shown",), held_out=True, **options)]

    def _sample_reference(self, trainer: Trainer, module: OnPolicyAlgorithm) -> None:
        at_hand = module.networks.reference is not None or trainer.global_step == 0
        completions = [*map(conversation.shown, self._sample(module, from_reference=True))] if at_hand else []
        self._reference = {"prompts": [prompt.text for prompt in self._rendered], "completions": completions}

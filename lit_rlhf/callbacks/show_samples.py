"""Shows, while a run goes on, how the policy's replies have moved from the reference's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Callback, Trainer
from rich import get_console
from rich.table import Table
from rich.text import Text
from tqdm import tqdm

from lit_rlhf.callbacks.records import log_table
from lit_rlhf.errors import require, require_count
from lit_rlhf.generation.sampler import LocalSampler, PolicyView, sampling_model
from lit_rlhf.models.loading import stop_ids
from lit_rlhf.models.reference import AdapterReference, FrozenPolicy
from lit_rlhf.rollout.collector import Rollout, TrainerState, roll_out
from lit_rlhf.seeds import derive_seed
from lit_rlhf.text import printable
from lit_rlhf.types import Prompt

_KEY = "shown"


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

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        require(hasattr(pl_module, "roll_out"), f"`ShowSamples` is for PPO and GRPO, not {type(pl_module).__name__}.")

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        data = trainer.datamodule
        if self.prompts:
            self._rendered = data.render(self.prompts[: self.shown], pl_module.tokenizer, room=pl_module.prompt_room)
        else:
            training, _ = data.take(min(self.shown, data.num_prompts), cursor=0, seed=pl_module.seed)
            self._rendered = data.held_out("validate")[: self.shown] or training
        if trainer.global_step == 0 or self._reference.get("prompts") != [prompt.text for prompt in self._rendered]:
            self._draw_reference(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        rounds = trainer.current_epoch + 1
        if rounds % self.every_n_rounds:
            return
        if pl_module.reference is not None and pl_module.reference_refresh:
            self._draw_reference(trainer, pl_module)
        truths = [prompt.columns.get("ground_truth") for prompt in self._rendered]
        columns = {
            "Prompt": [prompt.text for prompt in self._rendered],
            "Reference": self._reference.get("completions", []),
            "Policy": self._from_policy(pl_module),
            "Ground truth": ["" if truth is None else str(truth) for truth in truths],
        }
        columns = {name: cells for name, cells in columns.items() if any(cells) or (cells and name != "Ground truth")}
        rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
        log_table(trainer, "samples/side_by_side", rows, trainer.global_step)
        if trainer.is_global_zero:
            table = Table(title=f"After round {rounds}", show_lines=True)
            for name in columns:
                table.add_column(name, overflow="fold")
            for row in rows:
                table.add_row(*(Text(printable(cell)) for cell in row.values()))
            with tqdm.external_write_mode():
                get_console().print(table)  # the console of Lightning's rich bar

    def _from_policy(self, module: Any) -> list[str]:
        return _texts(module.roll_out(self._rendered, key=(_KEY,), held_out=True, group_size=1, scored=False))

    def _draw_reference(self, trainer: Trainer, module: Any) -> None:
        if isinstance(module.reference, FrozenPolicy):
            completions = _from_frozen(module, self._rendered)
        elif isinstance(module.reference, AdapterReference):
            module.choose_paths()
            with module.reference.in_place_of_policy():
                completions = self._from_policy(module)
        else:
            completions = self._from_policy(module) if trainer.global_step == 0 else []
        self._reference = {"prompts": [prompt.text for prompt in self._rendered], "completions": completions}


def _from_frozen(module: Any, prompts: list[Prompt]) -> list[str]:
    """The reference may be of another architecture than the policy, so it gets a sampler and a proof of its own."""
    module.choose_paths()
    reference, pace = module.reference, module.pace
    sampler = LocalSampler(sum(len(prompt.ids) + module.val_sampling.max_new_tokens for prompt in prompts), pace.tick)

    @contextmanager
    def lend() -> Iterator[PolicyView]:
        with sampling_model(reference.model, gather=not module.lockstep) as model:
            sampler.choose_loop(model, module.probe_batch().prompts, pace.ranks, try_engine=reference.fast)
            with module.autocast():
                yield PolicyView(model, module.tokenizer, stop_ids(module.policy.model, module.tokenizer))

    seeds = [[derive_seed(module.seed, _KEY, slot, 0)] for slot in range(len(prompts))]
    options = {"sampler": sampler, "sampling": module.val_sampling, "pace": pace, "trainer_state": TrainerState()}
    return _texts(roll_out(lend(), prompts, seeds, scorer=None, **options))


def _texts(rollout: Rollout) -> list[str]:
    return [group[0].text for group in rollout.groups]

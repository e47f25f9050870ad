"""Ends a test with its means and their confidence intervals."""

from collections import defaultdict

import torch
from lightning.pytorch import LightningModule, Trainer

from lit_rlhf.core.text import printable
from lit_rlhf.functional.statistics import mean_with_interval
from lit_rlhf.modules.sampling import SampleObserver, SamplingModule
from lit_rlhf.types import Sample


class IntervalReport(SampleObserver):
    """Prints the 95% interval of each reward and of pass@k after `test`, unless that was called with `verbose=False`.

    The modules install one for a test.
    """

    def __init__(self) -> None:
        self._values: dict[str, list[list[float]]] = defaultdict(list)  # For each metric, a list for each prompt.
        self._num_prompts = 0

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._values.clear()
        self._num_prompts = 0

    def on_samples(self, trainer: Trainer, module: SamplingModule, stage: str, groups: list[list[Sample]]) -> None:
        if stage != "test" or not trainer.is_global_zero:
            return
        reward_names = ["reward/mean"]
        if len(module.scorer.names) > 1:
            reward_names += [f"reward/{name}" for name in module.scorer.names]
        for group in groups:
            metrics = module.held_out_metrics([group])
            names = [name for name in reward_names if name in metrics]
            names += [name for name in metrics if name.startswith("pass@")]
            prefixes = ["test"]
            if group[0].prompt.source:
                prefixes.append(f"test/{group[0].prompt.source}")
            for prefix in prefixes:
                for name in names:
                    self._values[f"{prefix}/{name}"].append(torch.as_tensor(metrics[name]).tolist())
        self._num_prompts += len(groups)

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._values or not trainer.test_loop.verbose:
            return
        lines = [f"Means over {self._num_prompts:,} test prompts, with 95% intervals:"]
        width = max(map(len, self._values))
        for name, values in self._values.items():
            lines.append(printable(f"  {name:{width}}  {_describe(values)}"))
        print("\n".join(lines), flush=True)


def _describe(values_by_prompt: list[list[float]]) -> str:
    mean, interval = mean_with_interval(values_by_prompt)
    if mean is None:
        return "no score"
    if interval is None:
        return f"{mean:.3f}, from one prompt"
    low, high = interval
    return f"{mean:.3f} [{low:.3f}, {high:.3f}]"

"""Which run a checkpoint or an export comes from, and how far that run had got."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from lit_rlhf.checkpoints.format import own_part


def new_id() -> str:
    return secrets.token_hex(4)  # not from the seeded generators, or two runs of one config would share it


@dataclass(frozen=True)
class RunMetadata:
    """What a checkpoint or an export records about the run that made its weights.

    Attributes:
        lineage: The run's id at step 0, then the id of each `fit` that trained them, with the step that it reached.
        metrics: As last logged.
        sources: The local folders of the models that the run loads.
        started: When the `fit` that saved the checkpoint began.
        home: Its run's `default_root_dir`, if the checkpoint lies outside it, as under W&B.
        resumable: Whether it holds the optimizer's state, as that was after a whole step.
        is_rolling: Whether the run's next checkpoint of its kind replaces it, as with `last.ckpt`.
        saved_as: The end of the path that it was written to. Under another name, it is a copy that the user keeps.
        scores: By metric, the value and the mode for which a `ModelCheckpoint` kept it.
        monitor: The metric by which its run's best checkpoint is chosen.
    """

    lineage: list[tuple[str, int]] = field(default_factory=lambda: [(new_id(), 0)])
    algorithm: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    sources: list[str] = field(default_factory=list)
    started: float = 0.0
    home: str = ""
    resumable: bool = True
    is_rolling: bool = False
    saved_as: str = ""
    scores: dict[str, tuple[float, str]] = field(default_factory=dict)
    monitor: str = ""

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any]) -> Self:
        saved = own_part(checkpoint).get("run") or {"lineage": [(new_id(), checkpoint["global_step"])]}
        return cls(**{each.name: saved[each.name] for each in fields(cls) if each.name in saved})

    @property
    def run(self) -> str:
        return self.lineage[0][0]

    @property
    def launch(self) -> str:
        return self.lineage[-1][0]

    @property
    def step(self) -> int:
        return self.lineage[-1][1]

    @property
    def lacks_a_start(self) -> bool:
        """Whether the lineage begins at a checkpoint that had no run metadata."""
        return self.lineage[0][1] > 0

    def trained(self, launch: str, step: int) -> Self:
        """Of the weights after `launch` has taken them to `step`."""
        return replace(self, lineage=[*self.lineage, (launch, step)]) if step > self.step else self

    def continues(self, other: "RunMetadata") -> bool:
        """Whether these weights are the other's, or were trained on from them."""
        return dict(self.lineage).get(other.launch, -1) >= other.step

"""Says which run a checkpoint or an export comes from, and how far that run had got."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from lit_rlhf.checkpoints.format import lit_rlhf_part


def new_id() -> str:
    """Return a random id. It does not come from the seeded generators, or two runs of one config would share it."""
    return secrets.token_hex(4)


@dataclass(frozen=True)
class RunMetadata:
    """What a checkpoint or an export records about the run that made its weights.

    A run may span several calls of `fit`, since each resume is a new call.

    Attributes:
        lineage: Pairs of an id and a step. The first is the run's id at step 0. Each later one is the id of a `fit`
            that trained these weights, with the step that it reached.
        branch: Names the checkpoint that `rewind` rebuilt, if these weights were trained from one. Else it is empty.
        algorithm: The name of the algorithm, for the model card.
        metrics: The metrics as they were last logged.
        sources: The local folders of the models that the run loads.
        started: The time at which the `fit` that saved the checkpoint began. It is 0 if a release did not record it.
        home: The run's `default_root_dir` if the checkpoint lies outside it, as under W&B. Otherwise it is empty.
        resumable: Whether the checkpoint holds the optimizer's state, as it was after a complete step.
        is_rolling: Whether the run's next checkpoint of the same kind replaces this one, as with `last.ckpt`.
        saved_as: The end of the path that it was written to. Under another name, it is a copy that the user keeps.
        scores: For each metric for which a `ModelCheckpoint` kept the checkpoint, the value and the mode.
        monitor: The metric by which the run's best checkpoint is chosen.
    """

    lineage: list[tuple[str, int]] = field(default_factory=lambda: [(new_id(), 0)])
    branch: str = ""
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
        """Return a loaded checkpoint's run metadata. One that has none begins a new lineage at its step."""
        saved = lit_rlhf_part(checkpoint).get("run")
        if not saved:
            return cls(lineage=[(new_id(), checkpoint["global_step"])])
        known_names = [known.name for known in fields(cls)]
        return cls(**{name: saved[name] for name in known_names if name in saved})

    @property
    def run(self) -> str:
        """The id of the run."""
        return self.lineage[0][0]

    @property
    def launch(self) -> str:
        """The id of the last `fit` that trained these weights."""
        return self.lineage[-1][0]

    @property
    def step(self) -> int:
        """The number of optimizer steps that these weights have had."""
        return self.lineage[-1][1]

    @property
    def began_without_metadata(self) -> bool:
        """Whether the lineage begins at a checkpoint that had no run metadata."""
        return self.lineage[0][1] > 0

    def trained(self, launch: str, step: int) -> Self:
        """Return the metadata of these weights after the `fit` with the id `launch` has trained them up to `step`."""
        if step <= self.step:
            return self
        return replace(self, lineage=[*self.lineage, (launch, step)])

    def continues(self, other: "RunMetadata") -> bool:
        """Return whether these weights are the other's, or were trained further from them."""
        steps_reached = dict(self.lineage)
        return steps_reached.get(other.launch, -1) >= other.step

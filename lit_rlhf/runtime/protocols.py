"""What the runtime asks of a module."""

from collections.abc import Mapping
from typing import Any, Literal, Protocol

from torch import Tensor

from lit_rlhf.checkpoints.run_metadata import RunMetadata
from lit_rlhf.data.steps import Workload
from lit_rlhf.distributed.ranks import Heartbeat
from lit_rlhf.memory.plan import Plan
from lit_rlhf.metrics import Meters, Values
from lit_rlhf.models.networks import Networks

Veto = bool | Literal["round"]  # whether to drop a step's gradients; "round" drops the round's later steps too


class Algorithm(Protocol):
    networks: Networks
    memory_plan: Plan | None
    heartbeat: Heartbeat
    meters: dict[bool, Meters]
    logs_each_step: bool
    prompt_format: dict[str, Any]
    optimizer_settings: list[dict[str, Any]]

    @property
    def run_metadata(self) -> RunMetadata: ...

    def attach(self) -> None: ...

    def plan_memory(self, workload: Workload) -> None: ...

    def detach(self) -> None: ...

    def verify_fast_paths(self) -> None: ...

    def check_checkpoint(self, checkpoint: Mapping[str, Any]) -> None: ...

    def vetoes_step(self) -> Veto: ...

    def track(self, name: str, values: Values, mask: Tensor | None = None) -> None: ...

"""What every part of `gpu_check` works with: the card that it runs on, and its entry in the report."""

import importlib.util
import json
import logging
import re
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import torch

from lit_rlhf.distributed.hardware import Hardware, total_bytes, total_host_bytes

AMPERE = (8, 0)
_GROUPED_MATMUL_GENERATIONS = (9, 10)


@dataclass(frozen=True)
class Card:
    """A GPU and its host. Without `gpu_bytes` it stands for the CPU, on which everything runs at toy size."""

    name: str
    gpu_bytes: float | None
    capability: tuple[int, int]
    host_bytes: float
    disk_bytes: float

    @classmethod
    def of(cls, device: str, scratch: Path) -> Self:
        host = (total_host_bytes(), shutil.disk_usage(scratch).free)
        if device == "cpu":
            return cls("CPU", None, (0, 0), *host)
        if not torch.cuda.is_available():
            raise RuntimeError("torch sees no GPU. `--device cpu` runs the same code at toy size.")
        gpu = torch.device("cuda", 0)
        return cls(torch.cuda.get_device_name(gpu), total_bytes(gpu), torch.cuda.get_device_capability(gpu), *host)

    @property
    def is_gpu(self) -> bool:
        return self.gpu_bytes is not None

    @property
    def device(self) -> str:
        return "cuda" if self.is_gpu else "cpu"

    @property
    def hardware(self) -> Hardware:
        return Hardware(self.gpu_bytes, self.host_bytes)

    @property
    def precision(self) -> str:
        if self.is_gpu and self.capability < AMPERE:
            return "16-mixed"
        return "bf16-mixed"

    @property
    def is_large(self) -> bool:
        """Whether it gets full-size rounds. Smaller cards are slower too, and would take too long over those."""
        return (self.gpu_bytes or 0) >= 40e9

    def now(self) -> float:
        """Wait for the device to finish its work, and return the time."""
        if self.is_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()


@dataclass
class Part:
    """A part while it runs. What it reports reaches the report at once, so it outlasts a crash or a time limit.

    Attributes:
        folder: Where the report is.
        scratch: A folder for models, which is deleted when the part ends.
    """

    name: str
    card: Card
    folder: Path
    scratch: Path
    _lists: dict[str, list[str]] = field(default_factory=dict)

    @property
    def needs_graphs(self) -> bool:
        """Whether decode steps must run as CUDA graphs. On most cards, experts wait for the host and so cannot."""
        if self.name == "experts":
            return self.card.capability[0] in _GROUPED_MATMUL_GENERATIONS
        return self.card.is_gpu

    def expects(self, fallback: str) -> bool:
        """Return whether this log line names a slower path that is the right one on this card."""
        if "variable-length attention" in fallback:
            return self.card.capability < AMPERE
        if "CUDA graphs" in fallback:
            return not self.needs_graphs
        return "The CPU kernels" in fallback

    def report(self, **values: object) -> None:
        with (self.scratch / "results.jsonl").open("a") as results:
            results.write(json.dumps(values) + "\n")

    def add_line(self, key: str, line: str) -> None:
        """Add a line to one of the entry's lists, unless it is there already."""
        lines = self._lists.setdefault(key, [])
        if line not in lines:
            lines.append(line)
            self.report(**{key: lines})

    def lacks(self, library: str, *, tested: str) -> bool:
        """Return whether a library is missing. If so, the part counts as not run, which is not a pass."""
        if importlib.util.find_spec(library):
            return False
        self.report(missing=f"Install {library} to test {tested}.")
        return True

    def require(self, condition: object, failure: str) -> None:
        """Fail the part unless the condition holds. The part goes on, so that it still reports its figures."""
        if not condition:
            self.add_line("failed", failure)


class FallbackHandler(logging.Handler):
    """Reports each fallback that a run logs, and fails the part unless that fallback is expected on its card."""

    def __init__(self, part: Part) -> None:
        super().__init__()
        self._part = part

    def emit(self, record: logging.LogRecord) -> None:
        line = record.getMessage()
        if re.search(r"\b(is|are|torch's) slower\b", line):
            self._part.add_line("fallbacks", line)
            self._part.require(self._part.expects(line), f"Unexpected fallback: {line}")


def watch_fallbacks(part: Part) -> None:
    """Send this process's fallbacks to the report, and the traceback behind each of them to the log."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).addHandler(FallbackHandler(part))
    logger = logging.getLogger("lit_rlhf")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(logging.StreamHandler())

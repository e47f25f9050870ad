"""The total memory of the devices and of the host. Free memory is never read, so other programs change no run."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

import psutil
import torch

from lit_rlhf.distributed.ranks import Ranks

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Hardware:
    """The machines of a run.

    Attributes:
        gpu_bytes: The memory of one GPU. It is None for a run on the CPU.
        host_bytes: The memory of one host, which its ranks share.
        devices: The number of ranks over all hosts.
        devices_per_host: The number of ranks on each host.
    """

    gpu_bytes: float | None
    host_bytes: float
    devices: int = 1
    devices_per_host: int = 1

    @classmethod
    def of(cls, ranks: Ranks, hosts: int = 1) -> Self:
        """Return the smallest device and host of any rank, so that all ranks plan alike. This is a collective."""
        device = torch.device(ranks.device)
        sizes = ranks.gather((total_bytes(device), total_host_bytes()))
        device_sizes, host_sizes = zip(*sizes, strict=True)
        gpu_bytes = None
        if is_cuda(device):
            gpu_bytes = min(device_sizes)
        return cls(gpu_bytes, min(host_sizes), ranks.size, max(1, ranks.size // hosts))


def is_cuda(device: torch.device) -> bool:
    return torch.empty(0, device=device).is_cuda


def total_bytes(device: torch.device) -> int:
    """Return the memory of a GPU, or that of the host for any other device."""
    if is_cuda(device):
        return torch.cuda.mem_get_info(device)[1]
    return total_host_bytes()


def total_host_bytes() -> int:
    """Return the machine's memory, or the limit of this process's container or SLURM job if that is lower."""
    limits = [file.read_text().strip() for file in _cgroup_limit_files() if file.is_file()]
    sizes = [int(limit) for limit in limits if limit != "max"]
    return min([psutil.virtual_memory().total, *sizes])


def _cgroup_limit_files() -> list[Path]:
    """Return the files that may hold a memory limit for this process's control group or for any of its ancestors."""
    if not _OWN_CGROUPS.is_file():
        return []
    files = []
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            if not controllers:  # Version 2 of the interface names no controllers, and version 1 does.
                files.append(_CGROUP_ROOT / ancestor / "memory.max")
            elif "memory" in controllers.split(","):
                files.append(_CGROUP_ROOT / "memory" / ancestor / "memory.limit_in_bytes")
    return files

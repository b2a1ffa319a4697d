"""Divides the cores that this process may use among the workers."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shoal.native import native


@dataclass(frozen=True)
class Share:
    cpus: Sequence[int]  # that the worker may run on
    threads: int

    def environment(self, networked: bool) -> dict[str, str]:
        """On several hosts, one op waits for the network while another computes."""
        return {
            "OMP_NUM_THREADS": str(self.threads),
            "TF_NUM_INTRAOP_THREADS": str(self.threads),
            "TF_NUM_INTEROP_THREADS": str(2 if networked else min(self.threads, 2)),
            # Or else glibc may hand a step's buffers back to the kernel, and fault them in again.
            "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
            "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
            # TensorFlow leaves oneDNN off on AVX2, where it makes dense and convolutional layers
            # more than twice as fast.
            **({"TF_ENABLE_ONEDNN_OPTS": "1"} if "avx2" in native.instruction_sets() else {}),
        }


def usable_cpus() -> list[int]:
    """The CPUs of this process's affinity, with the hardware threads of a core side by side."""

    def place(cpu: int) -> list[int]:
        topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
        files = [topology / "physical_package_id", topology / "core_id"]
        return [*(int(file.read_text()) for file in files if file.exists()), cpu]

    return sorted(os.sched_getaffinity(0), key=place)


def cpu_quota(root: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")) -> float:
    """The cores' worth of time that cgroups allow, as `docker run --cpus` sets it."""
    quota = math.inf
    for line in own.read_text().splitlines() if own.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, names = root, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(path.lstrip("/"))
        for folder in (mount / part for part in (group, *group.parents)):
            if (folder / names[0]).exists():
                allowed, period = " ".join((folder / name).read_text() for name in names).split()
                if allowed not in ("max", "-1"):
                    quota = min(quota, int(allowed) / int(period))
    return quota


def divide(workers: int, cpus: Sequence[int], quota: float) -> list[Share]:
    """Equal shares, because a synchronous job runs at the pace of its slowest worker."""
    if workers > len(cpus) or quota < len(cpus):
        # Workers take turns, or other containers use these CPUs too: the kernel places them best.
        return [Share(cpus, max(1, int(min(quota, len(cpus)) // workers)))] * workers
    bounds = [rank * len(cpus) // workers for rank in range(workers + 1)]
    return [Share(cpus[bounds[r] : bounds[r + 1]], len(cpus) // workers) for r in range(workers)]

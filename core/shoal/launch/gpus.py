"""Divides the GPUs that this process may use among the workers, without loading CUDA."""

import os
import shutil
import subprocess

from shoal import environment

_VISIBLE = "CUDA_VISIBLE_DEVICES"
# Or else TensorFlow takes all of a GPU, and leaves nothing for a second worker or for NCCL.
MEMORY_GROWTH = {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}


def divide(workers: int) -> list[dict[str, str]]:
    """The variables that show each worker of this host its GPU alone.

    CUDA IPC and NCCL reach a GPU that a process cannot see, since CUDA 10.1.
    """
    shared = workers == 1 or os.environ.get(environment.ALL_GPUS, "0") not in ("", "0")
    gpus = [] if shared else _usable()
    return [{_VISIBLE: gpus[k % len(gpus)]} if gpus else {} for k in range(workers)]


def _usable() -> list[str]:
    if _VISIBLE in os.environ:
        names = [name.strip() for name in os.environ[_VISIBLE].split(",")]
        # CUDA ignores an entry such as -1, and all after it.
        hidden = [k for k, name in enumerate(names) if not name or name.startswith("-")]
        return names[: min(hidden, default=None)]
    if not shutil.which("nvidia-smi"):
        return []
    # By their ids, because nvidia-smi and CUDA number them in different orders.
    query = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
    listing = subprocess.run(query, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return [word for word in listing.stdout.split() if word.startswith("GPU-")]

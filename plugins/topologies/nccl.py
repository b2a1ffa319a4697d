import importlib.util
from pathlib import Path

from .auto import Auto


class Nccl(Auto):
    """Hands sums and means of floating-point GPU arrays to NCCL. The rest goes as in auto.

    `library` is the path of libnccl: by default that of NVIDIA's wheel, or else the system's.
    """

    def __init__(self, library: str | None = None) -> None:
        wheels = importlib.util.find_spec("nvidia")
        folders = (wheels and wheels.submodule_search_locations) or []
        found = (path for folder in folders for path in Path(folder).glob("nccl/lib/libnccl.so.2"))
        self.nccl = library or str(next(found, "libnccl.so.2"))

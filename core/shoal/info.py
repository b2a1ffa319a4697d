"""`shoal info`"""

import importlib.metadata

from shoal.comm import mpi
from shoal.errors import CollectiveError, InstallationError
from shoal.launch import cores
from shoal.native import native


def show_installation() -> None:
    cpus = cores.usable_cpus()
    print(f"shoal       {importlib.metadata.version('shoal')}")
    print(f"built for   TensorFlow {native.tensorflow_version}")
    print(f"kernels     {native.instruction_set()} (of {', '.join(native.instruction_sets())})")
    print(f"GPU code    {native.cuda_build() or 'not built'}")
    try:
        gpus = ", ".join(native.gpu_names())
    except CollectiveError as error:
        gpus = f"none ({error})"
    print(f"GPUs        {gpus}")
    try:
        print(f"MPI         {mpi.describe()}")
    except InstallationError:
        print("MPI         none, so one host only: pip install 'shoal[mpi]'")
    print(f"cores       {min(len(cpus), cores.cpu_quota()):g}")

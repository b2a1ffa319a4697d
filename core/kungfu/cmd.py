"""The calls by which a program takes part in `kungfu-run -auto-recover`."""

import os
from pathlib import Path

import shoal
from kungfu.python import run_barrier

EPOCHS_FILE = "KUNGFU_EPOCHS_FILE"  # gets a byte for each epoch that all workers have finished


def monitor_epoch_end() -> None:
    """Count an epoch, which a restart takes off the program's --n-epochs or --num-epochs."""
    if EPOCHS_FILE in os.environ:
        run_barrier()
        if shoal.local_rank() == 0:
            with Path(os.environ[EPOCHS_FILE]).open("ab") as file:
                file.write(b".")


def monitor_batch_begin() -> None:
    """Nothing to do: the launcher watches the workers itself."""


monitor_batch_end = monitor_train_end = monitor_batch_begin

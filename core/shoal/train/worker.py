"""One worker of the training job: python -m shoal.train.worker FOLDER CONFIG_AS_JSON"""

import os
import signal
import sys
from pathlib import Path
from typing import Any

import shoal
from shoal.errors import CollectiveError, ShoalError
from shoal.garbage import collect_rarely
from shoal.launch.reports import report
from shoal.train.config import Config
from shoal.train.folder import RunFolder


def main(folder: RunFolder, config: Config) -> None:
    shoal.set_topology(config.create("topology"))
    shoal.mesh(model=config.mesh.model)
    # Whatever can be refused without TensorFlow is built before its slow import.
    algorithm = config.create("optimizer")
    dataset = _load_dataset(config)

    from shoal.train.loop import run

    run(config, folder, algorithm, dataset)


def _load_dataset(config: Config) -> Any:
    """Rank 0 goes first, so that files are downloaded once."""
    if shoal.rank() > 0:
        shoal.barrier()
    dataset = config.create("dataset")
    if shoal.rank() == 0:
        shoal.barrier()
    for split in ("train", "test"):
        if dataset.length(split) == 0:
            raise shoal.DataError(f"dataset {config.dataset.name} has no {split} examples.")
    return dataset


if __name__ == "__main__":
    collect_rarely()
    # As an exception, so that the W&B run is closed when the job is stopped.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        main(RunFolder(Path(sys.argv[1])), Config.model_validate_json(sys.argv[2]))
    except BrokenPipeError:
        report("refused", "Cannot pass on the output: Broken pipe.")
        sys.exit(1)
    except ShoalError as error:
        if isinstance(error, CollectiveError):
            raise
        report("refused", str(error))
        sys.exit(1)

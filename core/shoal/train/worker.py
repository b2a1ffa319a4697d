"""One worker of the training job: python -m shoal.train.worker FOLDER CONFIG_AS_JSON

Only rank 0's arguments count.
"""

import os
import re
import signal
import sys
from pathlib import Path
from typing import Any

import shoal
from shoal import plugins
from shoal.comm import emulation
from shoal.comm.objects import gather_objects
from shoal.errors import CollectiveError, ShoalError
from shoal.launch.reports import report
from shoal.startup import collect_rarely, import_keras
from shoal.train.config import Config
from shoal.train.folder import RunFolder


def main(folder: RunFolder, config: Config) -> None:
    shoal.set_topology(config.create("topology"))
    shoal.mesh(model=config.mesh.model)
    # Whatever can be refused without TensorFlow is built before its slow import.
    chosen = plugins.find("optimizer", config.optimizer.name)
    if re.search(rb"^(import|from) (tensorflow|keras)\b", chosen.path.read_bytes(), re.MULTILINE):
        import_keras()
    algorithm = config.create("optimizer")
    dataset = _load_dataset(config)

    import_keras()
    from shoal.train.loop import run

    emulation.start(config.network, shoal.world(), config.seed)  # a slow worker imports at speed
    run(config, folder, algorithm, dataset)


def _load_dataset(config: Config) -> Any:
    """Rank 0 goes first and then a worker of each host, so that a cache downloads a file once."""
    turn = 0 if shoal.rank() == 0 else 1 if shoal.local_rank() == 0 else 2
    for _ in range(turn):
        shoal.barrier()
    dataset = config.create("dataset")
    for _ in range(turn, 2):
        shoal.barrier()
    for split in ("train", "test"):
        if dataset.length(split) == 0:
            raise shoal.DataError(f"dataset {config.dataset.name} has no {split} examples.")
    return dataset


def _agree_on_run() -> tuple[RunFolder, Config]:
    arguments = gather_objects(sys.argv[1:] if shoal.rank() == 0 else None)[0]
    if not arguments:
        raise shoal.ConfigError("Rank 0 has started no run: see its output.")
    folder, config = RunFolder(Path(arguments[0])), Config.model_validate_json(arguments[1])
    if shoal.rank() == 0 and not folder.manifest.exists():
        raise shoal.ConfigError(
            f"Rank 0 runs on {os.uname().nodename}, which does not see {folder.path}. Start the "
            "job on one of its hosts, or choose a hydra.run.dir that they share."
        )
    config.workers = min(config.workers, shoal.size())  # a restart may have fewer
    config.max_workers = config.max_workers and shoal.size()
    return folder, config


if __name__ == "__main__":
    collect_rarely()
    # As an exception, so that the files being written are closed when the job is stopped.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        main(*_agree_on_run())
    except BrokenPipeError:
        report("refused", "Cannot pass on the output: Broken pipe.")
        sys.exit(1)
    except ShoalError as error:
        if isinstance(error, CollectiveError):
            raise
        report("refused", str(error))
        sys.exit(1)

"""The `shoal` command."""

import argparse
import importlib.metadata
import json
import math
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from shoal import environment, plugins
from shoal.comm import mpi
from shoal.comm.group import prove_routes
from shoal.errors import CollectiveError, ConfigError, InstallationError, ShoalError, WorkerError
from shoal.launch import cores, hosts
from shoal.launch.job import DEFAULT_TIMEOUT, Job
from shoal.launch.launcher import launch
from shoal.native import native


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["train"]:  # Hydra parses the rest
        from shoal.train.job import train

        run_command(lambda: train(arguments[1:]))
    else:
        options = _parser().parse_args(arguments)
        run_command(lambda: options.action(options))


def run_command(command: Callable[[], None]) -> None:
    """Run a command line's action. Shoal's own errors end it with their message alone."""
    plugins.pin_plugin_path()
    try:
        command()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` has
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except ShoalError as error:
        print(f"shoal: {error}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, WorkerError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def run_job(job: Job, before_restart: Callable[[Job], Job] | None = None) -> None:
    """Launch a job, after checking its topology here so that a mistake is reported once."""
    prove_routes(plugins.create("topology", job.topology), job.cluster)
    launch(job, before_restart)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shoal", description="Train on many worker processes.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("shoal"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("train", help="run the training job, such as: shoal train optimizer=sma")

    run = commands.add_parser("run", help="run your own program on several workers")
    run.add_argument(
        "-n", "-np", "--workers", type=int, help="in all; default: 2, or all the hosts' slots"
    )
    run.add_argument(
        "--max-workers", type=int, help="processes to start, with the spares for shoal.resize"
    )
    run.add_argument("-H", "--hosts", help="hosts to reach by ssh, with their slots: a:4,b:4")
    run.add_argument("--hostfile", help="the same, as a file with a host on each line")
    run.add_argument("--interface", help="the network interface between the hosts, such as eth0")
    run.add_argument(
        "--restarts", type=int, default=0, help="times to start the job again after a failure"
    )
    run.add_argument("--topology", default="auto", help="default: %(default)s")
    run.add_argument(
        "--timeout",
        type=float,
        help=f"seconds that a worker waits for another; default: {DEFAULT_TIMEOUT:g}",
    )
    run.add_argument(
        "--network",
        action="append",
        help="emulate a network: lan, wan, a YAML file or KEY=VALUE; it can be repeated",
    )
    run.add_argument("command", nargs=argparse.REMAINDER, help="such as: python train.py")
    run.set_defaults(action=_run)

    commands.add_parser("list", help="show the plugins and their options").set_defaults(
        action=_list
    )

    check = commands.add_parser("check", help="test a plugin, such as: shoal check optimizer=sma")
    check.add_argument("plugin", nargs="+", help="KIND=NAME, then any KIND.OPTION=VALUE")
    check.add_argument("-n", "--workers", type=int, default=3, help="default: %(default)s")
    check.add_argument(
        "--timeout", type=float, default=120, help="seconds for each property; default: %(default)g"
    )
    check.add_argument(
        "--cluster", help="HOSTSxWORKERS to plan a topology for, such as 128x8 or 2x4,1x2"
    )
    check.set_defaults(action=_check)

    compare = commands.add_parser("compare", help="tabulate and draw the results of runs")
    compare.add_argument("folder", nargs="+", type=Path, help="a run folder, or a folder of them")
    compare.add_argument(
        "--metric", help="default: test_accuracy, or test_perplexity for language models"
    )
    compare.add_argument(
        "--target", help="such as 0.95; default: a value that three quarters of the runs reach"
    )
    compare.add_argument(
        "--show", action="append", default=[], metavar="KEY", help="add a column from summary.json"
    )
    compare.add_argument(
        "--out", type=Path, default="comparison", help="for CSV and figures; default: %(default)s"
    )
    compare.add_argument("--markdown", action="store_true", help="print the table as Markdown")
    compare.add_argument("--no-figures", action="store_true", help="draw nothing")
    compare.set_defaults(action=_compare)

    commands.add_parser("info", help="show what was built and is in use").set_defaults(action=_info)
    return parser


def _run(options: argparse.Namespace) -> None:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    listed = hosts.listed(options.hosts, options.hostfile)
    most, workers = options.max_workers, options.workers
    if workers is None:
        workers = min(hosts.default_workers(listed), math.inf if most is None else most)
    if most is not None and most < workers:
        raise ConfigError(f"--max-workers {most} is below -n {workers}: it counts those too.")
    job = Job(
        command,
        workers if most is None else most,
        options.topology,
        environment.timeout() if options.timeout is None else options.timeout,
        restarts=options.restarts,
        initial=None if most is None else workers,
        hosts=listed,
        interface=options.interface,
    )
    if options.network:
        from shoal.comm import conditions  # pydantic is slow to import

        network = conditions.parse(options.network)
        network.check_job(job.cluster)
        os.environ[environment.NETWORK] = network.model_dump_json()
    run_job(job)


def _check(options: argparse.Namespace) -> None:
    from shoal.check.command import check  # Hydra is slow to import

    check(options.plugin, options.workers, options.timeout, options.cluster)


def _compare(options: argparse.Namespace) -> None:
    from shoal.compare.command import compare

    compare(
        [folder.expanduser() for folder in options.folder],
        options.out.expanduser(),
        metric=options.metric,
        target=options.target,
        extra=options.show,
        markdown=options.markdown,
        figures=not options.no_figures,
    )


def _list(options: argparse.Namespace) -> None:
    for kind in plugins.KINDS:
        print(f"{kind}=")
        names = plugins.names(kind)
        width = max(map(len, names)) + 2
        for name in names:
            try:
                description = plugins.describe(plugins.find(kind, name))
            except ShoalError as error:
                print(f"  {name:<{width}}BROKEN: {error}")
                continue
            print(f"  {name:<{width}}{description.summary}".rstrip())
            for option, default in description.options.items():
                print(f"  {'':<{width}}  {kind}.{option}={_spelled(default)}")


def _spelled(default: object) -> str:
    """As the command line takes it."""
    if default is plugins.REQUIRED:
        return f"{default} (required)"
    return default if isinstance(default, str) else json.dumps(default, separators=(",", ":"))


def _info(options: argparse.Namespace) -> None:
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
    print("transport   shared memory")
    try:
        print(f"MPI         {mpi.describe()}")
    except InstallationError:
        print("MPI         none, so one host only: pip install 'shoal[mpi]'")
    print(f"cores       {min(len(cpus), cores.cpu_quota()):g}")

"""The `shoal` command's arguments. Each command's code is imported when it is chosen."""

import argparse
import importlib.metadata
import os
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from shoal import environment, plugins
from shoal.errors import ShoalError, WorkerError


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments[:1] == ["train"]:  # Hydra parses the rest
        from shoal.train.job import train

        run_command(lambda: train(arguments[1:]))
    else:
        options = _parser().parse_args(arguments or ["--help"])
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shoal", description="Train on many worker processes.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("shoal"))
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    commands.add_parser("train", help="run the training job, such as: shoal train optimizer=sma")

    def command(
        name: str, action: Callable[[argparse.Namespace], None], summary: str
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(action=action)
        return added

    run = command("run", _run, "run your own program on several workers")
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
        help=f"seconds that a worker waits for another; default: {environment.DEFAULT_TIMEOUT:g}",
    )
    run.add_argument(
        "--network",
        action="append",
        help="emulate a network: lan, wan, a YAML file or KEY=VALUE; it can be repeated",
    )
    run.add_argument("command", nargs=argparse.REMAINDER, help="such as: python train.py")

    listing = command("list", _list, "show the plugins and their options")
    listing.add_argument("kind", nargs="*", help=f"{', '.join(plugins.KINDS)}; default: all")

    check = command("check", _check, "test a plugin, such as: shoal check optimizer=sma")
    check.add_argument("plugin", nargs="+", help="KIND=NAME, then any KIND.OPTION=VALUE")
    check.add_argument("-n", "--workers", type=int, default=3, help="default: %(default)s")
    check.add_argument(
        "--timeout", type=float, default=120, help="seconds for each property; default: %(default)g"
    )
    check.add_argument(
        "--cluster", help="HOSTSxWORKERS to plan a topology for, such as 128x8 or 2x4,1x2"
    )

    compare = command("compare", _compare, "tabulate and draw the results of runs")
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

    command("info", _info, "show what was built and is in use")
    return parser


def _run(options: argparse.Namespace) -> None:
    from shoal.launch.command import run

    run(options)


def _list(options: argparse.Namespace) -> None:
    from shoal.plugins.listing import show_plugins

    show_plugins(options.kind or plugins.KINDS)


def _check(options: argparse.Namespace) -> None:
    from shoal.check.command import check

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


def _info(options: argparse.Namespace) -> None:
    from shoal.info import show_installation

    show_installation()

"""The errors that Shoal raises."""

import difflib
import numbers
from collections.abc import Iterable


class ShoalError(Exception):
    """The base of Shoal's errors. Its message is complete without a traceback."""

    ag_pass_through = True  # or AutoGraph would raise a StagingError in its place


class ConfigError(ShoalError, ValueError):
    """A name, option or argument is wrong."""


class DataError(ShoalError):
    """A data file is missing or damaged."""


class CheckpointError(ShoalError):
    """A checkpoint cannot be written, or is not fit to continue from."""


class PluginError(ShoalError):
    """A plugin breaks the rules of its kind."""


class CollectiveError(ShoalError, RuntimeError):
    """A collective was refused or could not finish."""


class InstallationError(ShoalError, ImportError):
    """Shoal's native code cannot be used with what is installed."""


class WorkerError(ShoalError):
    """A worker failed, so the launcher stopped the job."""

    def __init__(self, message: str, exit_code: int, refused: bool = False) -> None:
        super().__init__(message)
        self.refused = refused  # the worker rejected its input, and did not crash
        self.exit_code = exit_code


def is_count(value: object) -> bool:
    """Whether it is a whole number from 1, which True is not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the `known` names, or else lists them all."""
    known = sorted(known)
    spellings = {option.lower(): option for option in known}
    if nearest := difflib.get_close_matches(name.lower(), spellings, n=3, cutoff=0.7):
        return f"Did you mean {' or '.join(spellings[found] for found in nearest)}?"
    return f"Choose from: {', '.join(known)}." if known else "There are none."

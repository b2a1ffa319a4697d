"""The conformance suite that `shoal check` and the tests run."""

import importlib
from collections.abc import Iterable, Iterator

from shoal.check.subject import Subject
from shoal.check.suite import Suite, Verdict

__all__ = ["Subject", "Verdict", "verdicts"]


def verdicts(subject: Subject, only: Iterable[str] | None = None) -> Iterator[Verdict]:
    """Check a plugin, one property at a time. All workers call this, and get the same answers."""
    # By name, because only some kinds need TensorFlow.
    suite: Suite = importlib.import_module(f"shoal.check.{subject.kind}").SUITE(subject)
    return suite.verdicts(only)

"""What the checks of every kind of plugin share."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar

from shoal.check.subject import Subject
from shoal.errors import PluginError

T = TypeVar("T")


class Verdict(NamedTuple):
    status: Literal["ok", "FAILED", "n/a", "not run"]
    property: str
    detail: str

    def __str__(self) -> str:
        return f"{self.status:<9}{self.property:<13}{self.detail}"


class Failed(PluginError):
    """A property does not hold. Its message says where."""


class NotApplicable(Exception):
    """A property makes no sense for this plugin. Its message says why."""


class Suite:
    """Each of `properties` is a method that returns what it has shown, or raises."""

    properties: ClassVar[tuple[str, ...]]

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.outcomes: dict[object, Any] = {}

    def verdicts(self, only: Iterable[str] | None = None) -> Iterator[Verdict]:
        reported: dict[Exception, str] = {}
        for name in self.properties if only is None else only:
            try:
                verdict = Verdict("ok", name, self.check(name))
            except NotApplicable as reason:
                verdict = Verdict("n/a", name, str(reason))
            except Exception as error:
                if error in reported:
                    verdict = Verdict(
                        "not run", name, f"because of the failure of {reported[error]}"
                    )
                else:
                    reported[error] = name
                    text = str(error) if isinstance(error, Failed) else self.subject.explain(error)
                    if ".py" not in text:  # with no better place, name the file
                        text = f"{self.subject.plugin.path}: {text}"
                    verdict = Verdict("FAILED", name, text)
            yield verdict

    def check(self, name: str) -> str:
        shown: str = getattr(self, name)()
        return shown


def once(method: Callable[[Any], T]) -> Callable[[Any], T]:
    """For work that several properties share: later calls get the same result or exception."""

    @functools.wraps(method)
    def remembered(suite: Suite) -> T:
        if method not in suite.outcomes:
            try:
                suite.outcomes[method] = method(suite)
            except Exception as error:
                suite.outcomes[method] = error
        outcome: T = suite.outcomes[method]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return remembered


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)

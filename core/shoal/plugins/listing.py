"""`shoal list`"""

import json
from collections.abc import Iterable, Iterator

from shoal.errors import ShoalError
from shoal.plugins.catalog import find, names
from shoal.plugins.source import REQUIRED, describe


def show_plugins(kinds: Iterable[str]) -> None:
    print("\n".join(line for kind in kinds for line in _lines(kind)))


def _lines(kind: str) -> Iterator[str]:
    yield f"{kind}="
    found = names(kind)
    width = max(map(len, found)) + 2
    for name in found:
        try:
            description = describe(find(kind, name))
        except ShoalError as error:
            yield f"  {name:<{width}}BROKEN: {error}"
            continue
        yield f"  {name:<{width}}{description.summary}".rstrip()
        for option, default in description.options.items():
            yield f"  {'':<{width}}  {kind}.{option}={_spelled(default)}"


def _spelled(default: object) -> str:
    """As the command line takes it."""
    if default is REQUIRED:
        return f"{default} (required)"
    return default if isinstance(default, str) else json.dumps(default, separators=(",", ":"))

"""The targets, meters and policies that are still in use, for a resize to carry."""

import weakref
from typing import Any, TypeVar

Thing = TypeVar("Thing")

_things: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def note(thing: Thing) -> Thing:
    _things[id(thing)] = thing
    return thing


def things() -> list[Any]:
    """In the order of their first notes."""
    return list(_things.values())

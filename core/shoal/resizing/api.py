"""Resizing in users' own loops."""

import gc
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from shoal import environment
from shoal.comm.group import world
from shoal.errors import ConfigError
from shoal.policy.policies import Policies
from shoal.sync import living

if TYPE_CHECKING:  # it brings pydantic, which is slow to import
    from shoal.resizing.roster import Part, Roster

Item = TypeVar("Item")


def elastic(
    steps: Iterable[Item],
    *,
    variables: Iterable[Any] = (),
    state: dict[str, Any] | None = None,
    workers: int | None = None,
) -> Iterator[Item]:
    """Loop over `steps`, which are the same on all ranks, and let `resize` act between them.

    Up to here every process is a worker. The loop starts with `workers`, by default the launcher's
    -n. Each spare runs the first step alone to warm up, sleeps, and ends when the loop does.

    A joiner starts at the others' next step. It gets all that has been distributed, the further
    `variables`, and rank 0's items of the dict `state`.
    """
    from shoal.comm.objects import gather_objects
    from shoal.resizing.roster import Roster

    gc.collect()  # so that all ranks forget the same models
    things = living.things()
    roster = Roster(living_parts(things))
    with roster.in_charge():
        workers = _starting_size(roster.limit) if workers is None else workers
        if len(set(gather_objects(f"{workers} {len(things)}"))) > 1:
            raise ConfigError(
                "The ranks enter shoal.elastic with different workers=, or have distributed or "
                "measured different things. Run the same code on all of them before the loop."
            )
        roster.prepare()
        roster.open(workers)
        if variables := list(variables):
            from shoal.resizing.parts import Variables

            roster.parts.insert(0, Variables(variables))
        numbered = enumerate(steps)
        for number, item in numbered:
            if number and roster.is_due:
                _require_nothing_new(things)
                if summons := roster.settle((number, state)):
                    target, theirs = summons.notes
                    if target > number:
                        _, item = next(itertools.islice(numbered, target - number - 1, None))
                    if state is not None:
                        state.clear()
                        state.update(theirs)
            yield item
        roster.close()


def resize(workers: int) -> None:
    """Train on this many workers from the next step. All workers call it in the same step.

    What cannot work raises ConfigError here, and changes nothing.
    """
    if roster := _roster():
        roster.request(workers)
    elif workers != world().size:
        raise ConfigError(
            f"shoal.resize({workers!r}) needs a loop that joiners can enter. Call it inside "
            "`for step in shoal.elastic(range(steps)):`."
        )


def max_workers() -> int:
    """The most workers that `resize` can give."""
    roster = _roster()
    return roster.limit if roster else environment.size()


def next_size() -> int:
    """The number of workers once any `resize` has taken effect."""
    roster = _roster()
    return (roster and roster.wanted) or world().size


def living_parts(things: Sequence[Any]) -> "list[Part]":
    """A loop of bare collectives needs no TensorFlow."""
    from shoal.resizing.policies import Adapting

    parts: list[Part] = [Adapting(thing) for thing in things if isinstance(thing, Policies)]
    if others := [thing for thing in things if not isinstance(thing, Policies)]:
        from shoal.resizing.parts import parts_of

        parts += parts_of(others)
    return parts


def _roster() -> "Roster | None":
    from shoal.resizing.roster import Roster

    return Roster.current


def _starting_size(limit: int) -> int:
    """A restart may have fewer processes than that, and a later loop keeps the size."""
    text = os.environ.pop(environment.WORKERS, "").strip() or str(limit)
    if not text.isdecimal() or int(text) < 1:
        raise ConfigError(f"{environment.WORKERS} is a whole number from 1, not '{text}'.")
    return min(int(text), limit)


def _require_nothing_new(things: Sequence[Any]) -> None:
    if len(living.things()) > len(things):
        raise ConfigError(
            "Something was distributed or measured inside the elastic loop, and joiners would "
            "lack it. Call shoal.distribute and shoal.measure before the loop."
        )

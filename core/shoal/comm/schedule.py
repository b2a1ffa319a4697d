"""Schedules: what every rank does with every chunk, round by round."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

# One rank's own data, a reduction of some ranks' data, or the collective's result.
Form = Literal["raw", "partial", "result"]


class Operand(NamedTuple):
    holder: int
    form: Form


class Update(NamedTuple):
    """`rank`'s value of `chunk` becomes the operands, folded in order."""

    chunk: int
    rank: int
    operands: tuple[Operand, ...]
    form: Form


@dataclass(frozen=True)
class Schedule:
    """`owners[c]` starts with the result of chunk `c`; without owners, this is a reduction."""

    size: int
    chunks: int
    rounds: Sequence[Sequence[Update]]
    owners: Sequence[int] = ()


def broadcast_schedule(all_reduce: Schedule, root: int) -> Schedule:
    return _spread(all_reduce, [root] * all_reduce.chunks)


def all_gather_schedule(all_reduce: Schedule) -> Schedule:
    return _spread(all_reduce, range(all_reduce.size))


def _spread(all_reduce: Schedule, owners: Sequence[int]) -> Schedule:
    """Copy each chunk from its owner to all, along the links that an all-reduce chunk takes.

    An all-reduce carries every rank's data to every rank, so following it reaches everyone.
    """
    reached = [{owner} for owner in owners]
    rounds = []
    for updates in all_reduce.rounds:
        copies = []
        for update in updates:
            for chunk in range(update.chunk, len(owners), all_reduce.chunks):
                if update.rank in reached[chunk]:
                    continue
                if holders := [held for held, _ in update.operands if held in reached[chunk]]:
                    source = (Operand(holders[0], "result"),)
                    copies.append(Update(chunk, update.rank, source, "result"))
        for copy in copies:
            reached[copy.chunk].add(copy.rank)
        if copies:
            rounds.append(sorted(copies))
    return Schedule(all_reduce.size, len(owners), rounds, owners)

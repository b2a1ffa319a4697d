"""Schedules: what every rank does with every chunk, round by round."""

import itertools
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
    # By all-reduce chunk and then rank: a bit for each chunk that follows it and has come there.
    held = [[0] * all_reduce.size for _ in range(all_reduce.chunks)]
    for chunk, owner in enumerate(owners):
        held[chunk % all_reduce.chunks][owner] |= 1 << chunk
    rounds = []
    for updates in all_reduce.rounds:
        copies: list[list[Update]] = [[] for _ in owners]
        results = []
        for followed, rank, operands, _ in updates:
            has = held[followed][rank]
            for holder, _ in operands:
                new, source = held[followed][holder] & ~has, (Operand(holder, "result"),)
                has |= new
                while new:
                    new ^= 1 << (chunk := new.bit_length() - 1)
                    copies[chunk].append(Update(chunk, rank, source, "result"))
            results.append((followed, rank, has))
        for followed, rank, has in results:
            held[followed][rank] = has
        if any(copies):
            rounds.append(list(itertools.chain(*copies)))
    return Schedule(all_reduce.size, len(owners), rounds, owners)

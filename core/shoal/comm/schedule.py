"""Schedules: what every rank does with every chunk, round by round."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

# One rank's own data, a reduction of some ranks' data, or the collective's result.
Form = Literal["raw", "partial", "result"]

# What one round sends. By sender and receiver, a bit for each chunk.
Links = dict[tuple[int, int], int]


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
    """An all-reduce."""

    size: int
    chunks: int
    rounds: Sequence[Sequence[Update]]

    def seen_by(self, own: int) -> Iterator[tuple[Links, list[Update]]]:
        """For each round, what all ranks send, and the updates of the rank `own`."""
        for updates in self.rounds:
            links: Links = defaultdict(int)
            for chunk, rank, operands, _ in updates:
                for holder, _ in operands:
                    if holder != rank:
                        links[holder, rank] |= 1 << chunk
            yield links, [update for update in updates if update.rank == own]


@dataclass(frozen=True)
class Spread:
    """Copies chunk `c` from `owners[c]` to all, along the links that an all-reduce chunk takes.

    An all-reduce carries every rank's data to every rank, so following it reaches everyone.
    """

    all_reduce: Schedule
    owners: Sequence[int]

    @property
    def chunks(self) -> int:
        return len(self.owners)

    def seen_by(self, own: int) -> Iterator[tuple[Links, list[Update]]]:
        """As for a schedule. The updates of all ranks would number the square of their count."""
        all_reduce = self.all_reduce
        # By all-reduce chunk and then rank: the chunks that follow it and have come there.
        held = [[0] * all_reduce.size for _ in range(all_reduce.chunks)]
        for chunk, owner in enumerate(self.owners):
            held[chunk % all_reduce.chunks][owner] |= 1 << chunk
        for updates in all_reduce.rounds:
            links: Links = defaultdict(int)
            results = []
            for followed, rank, operands, _ in updates:
                has = held[followed][rank]
                for holder, _ in operands:
                    if new := held[followed][holder] & ~has:
                        links[holder, rank] |= new
                        has |= new
                results.append((followed, rank, has))
            for followed, rank, has in results:
                held[followed][rank] = has
            copies = [
                Update(chunk, own, (Operand(holder, "result"),), "result")
                for (holder, rank), chunks in links.items()
                if rank == own
                for chunk in set_bits(chunks)
            ]
            yield links, copies


def broadcast_schedule(all_reduce: Schedule, root: int) -> Spread:
    return Spread(all_reduce, [root] * all_reduce.chunks)


def all_gather_schedule(all_reduce: Schedule) -> Spread:
    return Spread(all_reduce, range(all_reduce.size))


def set_bits(bits: int) -> Iterator[int]:
    """Their places, from the lowest."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest

"""Proves a topology's rounds by running them on symbols in place of numbers."""

import functools
import operator
from collections import defaultdict
from typing import NamedTuple

from shoal.comm.schedule import Form, Operand, Schedule, Update, set_bits
from shoal.comm.topology import Add, Copy, Round, Rounds
from shoal.errors import PluginError

MAX_CHUNKS = 4096
MAX_ROUNDS = 65536


class _Symbol(NamedTuple):
    ranks: int  # a bit for each rank whose data is in the value
    expression: int  # equal for values that were added up in the same order
    form: Form


def prove(rounds: Rounds, size: int) -> Schedule:
    """Check that every rank ends with every input exactly once, added up in the same order."""
    state = _State(size)
    updates = []
    for number, transfers in enumerate(rounds):
        if number == MAX_ROUNDS:
            raise PluginError(f"it has more than {MAX_ROUNDS} rounds")
        try:
            updates.append(state.run(transfers))
        except PluginError as error:
            raise PluginError(f"in round {number}, {error}") from None
    chunks = 1 + max((update.chunk for done in updates for update in done), default=0)
    for chunk in range(chunks):
        state.check_result(chunk)
    return Schedule(size, chunks, [done for done in updates if done])


class _State:
    def __init__(self, size: int) -> None:
        self.size = size
        self.everyone = (1 << size) - 1
        inputs = [_Symbol(1 << rank, rank, "raw") for rank in range(size)]
        self.values: dict[int, list[_Symbol]] = defaultdict(inputs.copy)  # by chunk, then rank
        self.expressions: dict[tuple[int, ...], int] = {}
        self.operand = functools.cache(Operand)  # a large schedule names each one many times

    def run(self, transfers: Round) -> list[Update]:
        arrivals: dict[tuple[int, int], list[Add | Copy]] = defaultdict(list)
        for transfer in map(self._checked, transfers):
            arrivals[transfer.chunk, transfer.destination].append(transfer)
        # Computed before any is stored: a round's transfers all see the values from before it.
        results = [self._receive(*place, arrivals[place]) for place in sorted(arrivals)]
        for update, symbol in results:
            self.values[update.chunk][update.rank] = symbol
        return [update for update, _ in results]

    def check_result(self, chunk: int) -> None:
        values = self.values[chunk]
        for rank, value in enumerate(values):
            if missing := self.everyone & ~value.ranks:
                raise PluginError(
                    f"rank {rank} ends without the data of {name_ranks(missing)} in chunk {chunk}"
                )
            if value != values[0]:
                raise PluginError(
                    f"ranks 0 and {rank} add up chunk {chunk} in different orders, so their "
                    "results would differ by rounding: reduce it once and copy the result"
                )

    def _checked(self, transfer: Add | Copy) -> Add | Copy:
        if not isinstance(transfer, (Add, Copy)):
            raise PluginError(f"{transfer!r} is not a shoal.Add or shoal.Copy")
        try:
            source, destination, chunk = map(operator.index, transfer)
        except TypeError:
            raise PluginError(f"{transfer} holds something other than integers") from None
        if not (0 <= source < self.size and 0 <= destination < self.size):
            raise PluginError(f"{transfer} names a rank outside 0 to {self.size - 1}")
        if source == destination:
            raise PluginError(f"{transfer} goes from a rank to itself")
        if not 0 <= chunk < MAX_CHUNKS:
            raise PluginError(f"{transfer} names a chunk outside 0 to {MAX_CHUNKS - 1}")
        return type(transfer)(source, destination, chunk)

    def _receive(self, chunk: int, rank: int, arrivals: list[Add | Copy]) -> tuple[Update, _Symbol]:
        values = self.values[chunk]
        if len(arrivals) == 1 and isinstance(arrivals[0], Copy):
            symbol = values[source := arrivals[0].source]
            return Update(chunk, rank, (self.operand(source, symbol.form),), symbol.form), symbol
        if any(isinstance(transfer, Copy) for transfer in arrivals):
            raise PluginError(f"rank {rank} gets a copy of chunk {chunk} and another transfer")
        holders = [rank, *(transfer.source for transfer in arrivals)]
        # Ordered by each value's lowest rank, which does not depend on who does the adding.
        holders.sort(key=lambda holder: values[holder].ranks & -values[holder].ranks)
        ranks = 0
        for holder in holders:
            if twice := ranks & values[holder].ranks:
                raise PluginError(
                    f"rank {rank} adds the data of {name_ranks(twice)} to chunk {chunk} twice"
                )
            ranks |= values[holder].ranks
        terms = tuple(values[holder].expression for holder in holders)
        expression = self.expressions.setdefault(terms, self.size + len(self.expressions))
        form: Form = "result" if ranks == self.everyone else "partial"
        operands = tuple(self.operand(holder, values[holder].form) for holder in holders)
        return Update(chunk, rank, operands, form), _Symbol(ranks, expression, form)


def name_ranks(bits: int) -> str:
    ranks = list(map(str, set_bits(bits)))
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks[:8])}{', ...' * (len(ranks) > 8)}"

"""Turns a schedule into one rank's plan. csrc/collectives/plan.h describes the fields."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shoal.comm.schedule import Form, Links, Schedule, Spread, Update, set_bits

# A transport holds a limited number of messages between two ranks, so wider rounds are split.
_MOST_TO_ONE_PEER = 32


class Source(NamedTuple):
    place: Literal["peer", "input", "output", "scratch"]
    number: int
    form: Form
    share: float = 1


@dataclass
class Action:
    chunk: int
    sources: list[Source]
    form: Form
    to_output: bool = False
    to_scratch: int = -1
    receivers: list[int] = field(default_factory=list)


@dataclass
class Plan:
    chunks: int
    scratch_slots: int
    most_messages: int
    most_to_one_peer: int
    stages: list[list[Action]]
    divisor: float = 0


@dataclass
class Plans:
    """The collectives planned so far for one range of sizes."""

    all_reduce: Plan
    all_gather: Plan | None = None
    broadcasts: dict[int, Plan] = field(default_factory=dict)


def lower(schedule: Schedule | Spread, rank: int) -> Plan:
    builder = _Builder(schedule, rank)
    messages: Counter[int] = Counter()
    most_to_one_peer = 0
    for links, updates in _narrow_rounds(schedule, rank):
        written: dict[int, int] = defaultdict(int)  # one message serves all of a chunk's receivers
        for (sender, _), chunks in links.items():
            written[sender] |= chunks
        messages.update({sender: chunks.bit_count() for sender, chunks in written.items()})
        most_to_one_peer = max(most_to_one_peer, _widest(links))
        own = (receiver for sender, receiver in links if sender == rank)
        for chunk, receiver in sorted((c, r) for r in own for c in set_bits(links[rank, r])):
            builder.send(chunk, receiver)
        builder.receive(updates)
    stages = [[stage[chunk] for chunk in sorted(stage)] for stage in builder.stages]
    most_messages = max(messages.values(), default=0)
    return Plan(schedule.chunks, len(builder.slots), most_messages, most_to_one_peer, stages)


def _narrow_rounds(schedule: Schedule | Spread, rank: int) -> Iterator[tuple[Links, list[Update]]]:
    """Chunks are independent of each other, so a round can be cut between any two of them."""
    for links, updates in schedule.seen_by(rank):
        width = _MOST_TO_ONE_PEER if _widest(links) > _MOST_TO_ONE_PEER else schedule.chunks
        for first in range(0, schedule.chunks, width):
            window = (1 << width) - 1 << first
            if part := {link: sent for link, chunks in links.items() if (sent := chunks & window)}:
                yield part, [update for update in updates if first <= update.chunk < first + width]


def _widest(links: Links) -> int:
    return max(map(int.bit_count, links.values()), default=0)


class _Builder:
    """Follows where each chunk's value is, and stores a value only if a later action reads it."""

    def __init__(self, schedule: Schedule | Spread, rank: int) -> None:
        self.rank = rank
        self.reduces = isinstance(schedule, Schedule)
        self.stages: list[dict[int, Action]] = [{}]
        self.slots: dict[int, int] = {}
        self.latest: dict[int, Action] = {}  # the action that made each chunk's current value
        self.coming: Counter[int] = Counter()  # each chunk's updates, where there may be several
        if isinstance(schedule, Spread):
            for chunk, owner in enumerate(schedule.owners):
                if owner == rank:
                    self._produce(chunk, [Source("input", 0, "result")], "result")
        elif schedule.size == 1:
            self._produce(0, [Source("input", 0, "raw")], "result")
        else:
            self.coming.update(u.chunk for done in schedule.rounds for u in done if u.rank == rank)

    def send(self, chunk: int, receiver: int) -> None:
        stage = self.stages[-1]
        if chunk not in stage:  # a value that is made in this stage goes straight into the message
            source = self._own(chunk)
            stage[chunk] = Action(chunk, [source], source.form)
        stage[chunk].receivers.append(receiver)

    def receive(self, updates: list[Update]) -> None:
        """Begin the next stage."""
        self.stages.append({})
        for chunk, _, operands, form in updates:
            sources = [
                self._own(chunk) if holder == self.rank else Source("peer", holder, theirs)
                for holder, theirs in operands
            ]
            self._produce(chunk, sources, form)

    def _produce(self, chunk: int, sources: list[Source], form: Form) -> None:
        self.coming[chunk] -= 1
        # The output is written once, because a pass may blend the result into it.
        action = Action(chunk, sources, form, to_output=self.coming[chunk] <= 0)
        self.stages[-1][chunk] = self.latest[chunk] = action

    def _own(self, chunk: int) -> Source:
        action = self.latest.get(chunk)
        if action is None:
            return Source("input", 0, "raw")
        if action.to_output and not self.reduces:
            return Source("output", 0, "result")
        action.to_scratch = self.slots.setdefault(chunk, len(self.slots))
        return Source("output" if action.to_output else "scratch", action.to_scratch, action.form)

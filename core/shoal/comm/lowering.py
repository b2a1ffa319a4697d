"""Turns a schedule into one rank's plan. csrc/collectives/plan.h describes the fields."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from shoal.comm.schedule import Form, Schedule, Update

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


def lower(schedule: Schedule, rank: int) -> Plan:
    rounds = [part for updates in schedule.rounds for part in _split(_Round(updates))]
    builder = _Builder(schedule, rank, len(rounds) + 1)
    messages: Counter[int] = Counter()
    for number, part in enumerate(rounds):
        messages.update(sender for sender, _ in {(s, chunk) for s, _, chunk in part.sends})
        for sender, receiver, chunk in part.sends:
            if sender == rank:
                builder.send(number, chunk, receiver)
        for update in part.updates:
            if update.rank == rank:
                builder.receive(number + 1, update)
    stages = [[stage[chunk] for chunk in sorted(stage)] for stage in builder.stages]
    most_messages = max(messages.values(), default=0)
    most_to_one_peer = max((part.most_to_one_peer for part in rounds), default=0)
    return Plan(schedule.chunks, len(builder.slots), most_messages, most_to_one_peer, stages)


class _Round:
    def __init__(self, updates: Sequence[Update]) -> None:
        self.updates = updates
        self.sends = [
            (holder, rank, chunk)
            for chunk, rank, operands, _ in updates
            for holder, _ in operands
            if holder != rank
        ]
        self.most_to_one_peer = max(Counter(send[:2] for send in self.sends).values())


def _split(whole: _Round) -> list[_Round]:
    """Chunks are independent of each other, so a round can be cut between any two of them."""
    if whole.most_to_one_peer <= _MOST_TO_ONE_PEER:
        return [whole]
    parts = defaultdict(list)
    for update in whole.updates:
        parts[update.chunk // _MOST_TO_ONE_PEER].append(update)
    return list(map(_Round, parts.values()))


class _Builder:
    """Follows where each chunk's value is, and stores a value only if a later action reads it."""

    def __init__(self, schedule: Schedule, rank: int, stages: int) -> None:
        self.rank = rank
        self.reduces = not schedule.owners
        self.stages: list[dict[int, Action]] = [{} for _ in range(stages)]
        self.slots: dict[int, int] = {}
        self.latest: dict[int, Action] = {}  # the action that made each chunk's current value
        updates = (update for done in schedule.rounds for update in done if update.rank == rank)
        self.last = {update.chunk: update for update in updates}
        for chunk, owner in enumerate(schedule.owners):
            if owner == rank:
                self._produce(0, chunk, [Source("input", 0, "result")], "result")
        if schedule.size == 1 and not schedule.owners:
            self._produce(0, 0, [Source("input", 0, "raw")], "result")

    def send(self, stage: int, chunk: int, receiver: int) -> None:
        # A value that is made in this stage goes straight into the message.
        if chunk not in self.stages[stage]:
            source = self._own(chunk)
            self.stages[stage][chunk] = Action(chunk, [source], source.form)
        self.stages[stage][chunk].receivers.append(receiver)

    def receive(self, stage: int, update: Update) -> None:
        sources = [
            self._own(update.chunk) if holder == self.rank else Source("peer", holder, form)
            for holder, form in update.operands
        ]
        # The output is written once, because a pass may blend the result into it.
        last = update is self.last[update.chunk]
        self._produce(stage, update.chunk, sources, update.form, last)

    def _produce(
        self, stage: int, chunk: int, sources: list[Source], form: Form, last: bool = True
    ) -> None:
        action = Action(chunk, sources, form, to_output=last)
        self.stages[stage][chunk] = self.latest[chunk] = action

    def _own(self, chunk: int) -> Source:
        action = self.latest.get(chunk)
        if action is None:
            return Source("input", 0, "raw")
        if action.to_output and not self.reduces:
            return Source("output", 0, "result")
        action.to_scratch = self.slots.setdefault(chunk, len(self.slots))
        return Source("output" if action.to_output else "scratch", action.to_scratch, action.form)

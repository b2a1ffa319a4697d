"""The checks of a topology."""

import itertools
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

import shoal
from shoal.check.rehearsal import Rehearsal
from shoal.check.suite import Failed, NotApplicable, Suite, once, require
from shoal.comm.lowering import Plans, lower
from shoal.comm.objects import gather_objects
from shoal.comm.routing import prove_gossip, prove_routes
from shoal.comm.topology import Cluster, Topology
from shoal.data.dataset import Array
from shoal.errors import ConfigError
from shoal.native import native

SIZES = range(1, 65)
_LAYOUTS = {
    "hosts of 4 ranks": lambda rank: rank // 4,
    "3 hosts that take the ranks in turn": lambda rank: rank % 3,
}
_LINE = 16  # float32 elements: chunks start on cache lines
_LARGEST = 1 << 24  # elements in a native run
_MOST_RANKS = 4096  # of a cluster that is asked for
_ALONE = 1 << 29  # the id of a group that only checks plans


class _OneHost(Cluster):
    """Notes whether a topology looks at the hosts. If not, other layouts need no proof."""

    def __getattribute__(self, name: str) -> Any:
        if name == "size":
            return len(vars(self)["hosts"])
        if name == "hosts":
            vars(self)["seen"] = True
        return super().__getattribute__(name)


class _Cost(NamedTuple):
    rounds: int
    chunks: int
    sent: list[int]  # chunks, by each rank
    crossings: int  # rounds that use the network
    links: Counter[tuple[int, int]]  # chunks, from one host to another

    def on_network(self) -> str:
        sent: Counter[int] = Counter()
        received: Counter[int] = Counter()
        for (source, destination), chunks in self.links.items():
            sent[source] += chunks
            received[destination] += chunks
        out, into, link = (
            f"{max(counts, default=0) / self.chunks:.3g}x"
            for counts in (sent.values(), received.values(), self.links.values())
        )
        return (
            f"{self.rounds} round{'s' * (self.rounds != 1)} ({self.crossings} on the network) and "
            f"up to {out} the data out of a host, {into} into one, {link} from one to another"
        )

    def __str__(self) -> str:
        most = max(self.sent) / self.chunks
        rounds = f"{self.rounds} round{'s' * (self.rounds != 1)}"
        return f"{rounds} and up to {most:.3g}x the data sent by a rank"


def parse_cluster(text: str) -> Cluster:
    """`2x4,1x2` is two hosts of four ranks, and then one of two."""
    if not re.fullmatch(r"([1-9]\d{0,8}x[1-9]\d{0,8},)+", f"{text.lower()},"):
        raise ConfigError(
            f"Cannot read the cluster {text}. Write HOSTSxWORKERS, such as 128x8 or 2x4,1x2."
        )
    parts = [tuple(map(int, part.split("x"))) for part in text.lower().split(",")]
    if (size := sum(hosts * each for hosts, each in parts)) > _MOST_RANKS:
        raise ConfigError(f"The cluster {text} has {size} workers, and the limit is {_MOST_RANKS}.")
    sizes = [each for hosts, each in parts for _ in range(hosts)]
    return Cluster(tuple(host for host, each in enumerate(sizes) for _ in range(each)))


def nearest_size(topology: Topology, wanted: int) -> int:
    """The number of workers nearest to `wanted` that the topology does not refuse."""
    for size in sorted({wanted, *SIZES[1:]}, key=lambda size: (abs(size - wanted), -size)):
        try:
            prove_routes(topology, size)
        except ConfigError:
            continue
        except Exception:  # a fault, which the workers will report
            pass
        return size
    return wanted


class TopologySuite(Suite):
    properties = ("proof", "native", "cost", "cluster", "gossip")

    @once
    def topology(self) -> Topology:
        topology: Topology = self.subject.create()
        return topology

    @once
    def sizes(self) -> list[int]:
        """Those that it is proved for. The ranks share the work."""
        topology, proved, refusals, faults = self.topology(), [], [], []
        for size in sorted({*SIZES, shoal.size()})[shoal.rank() :: shoal.size()]:
            try:
                self._prove(topology, size)
                proved.append(size)
            except ConfigError as refusal:
                refusals.append(str(refusal))
            except Failed as fault:
                faults.append((size, str(fault)))
                break
        proved, refusals, faults = (
            sorted(itertools.chain(*parts))
            for parts in zip(*gather_objects([proved, refusals, faults]), strict=True)
        )
        if faults:
            raise Failed(faults[0][1])
        if max(proved, default=1) == 1:
            raise Failed(f"{self._file}: it refuses every size from 2 to 64: {refusals[0]}")
        return proved

    def proof(self) -> str:
        sizes = self.sizes()
        others = "" if set(SIZES) <= set(sizes) else "; it refuses other sizes"
        return (
            f"every rank ends with every input once, in one order, for {_ranges(sizes)} ranks, on "
            f"one host and on several{others}"
        )

    def native(self) -> str:
        rehearsal, size = self.rehearsal(), shoal.size()
        lengths = {0, 1, 1001, 300_007, *(length for _, length, _ in self._routes(size))}

        def run() -> None:
            for length in sorted(lengths):
                inputs = _inputs(length, size)
                own, last = inputs[shoal.rank()], size - 1
                for name, result, expected in [
                    ("all_reduce", shoal.all_reduce(own), inputs.sum(axis=0)),
                    ("all_gather", shoal.all_gather(own), inputs),
                    ("broadcast", shoal.broadcast(own, last), inputs[last]),
                ]:
                    require(
                        np.array_equal(result, expected),
                        f"{self._file}: {name} of {length} elements is wrong.",
                    )
                rounded = shoal.all_gather(shoal.all_reduce(own / np.float32(7)))
                require(
                    (rounded == rounded[0]).all(),
                    f"{self._file}: the ranks round a sum of {length} elements differently.",
                )

        rehearsal.run(run)
        return f"all_reduce, all_gather and broadcast are exact for 0 to {max(lengths):,} elements"

    def cost(self) -> str:
        rehearsal, size = self.rehearsal(), shoal.size()
        routes = self._routes(size)

        def run() -> None:
            for _, length, cost in routes:
                before = shoal.world().bytes_sent
                shoal.all_reduce(np.ones(length, np.float32))
                counted = shoal.world().bytes_sent - before
                expected = cost.sent[shoal.rank()] * 4 * length // cost.chunks
                require(
                    counted == expected,
                    f"{self._file}: for {4 * length:,} bytes, the transport counts {counted:,} "
                    f"sent, and the rounds say {expected:,}.",
                )

        rehearsal.run(run)
        shown = [f"{f'from {least:,} bytes, ' * (len(routes) > 1)}{c}" for least, _, c in routes]
        shown[-1] += ", as the transport counts"
        if (largest := self.sizes()[-1]) > size:
            *_, there = self._costs(Cluster((0,) * largest)).values()
            shown.append(f"at {largest} ranks, {there}")
        return "; ".join(shown)

    def cluster(self) -> str:
        self.sizes()
        cluster, text, fault = parse_cluster(self.subject.cluster), None, None
        if shoal.rank() == 0:  # alone, since a large cluster takes much memory
            try:
                text = self._plan(cluster)
            except ConfigError:
                pass
            except Exception as error:
                fault = f"{self.subject.explain(error)} (on {self.subject.cluster})"
        text, fault = gather_objects([text, fault])[0]
        if fault:
            raise Failed(fault)
        if text is None:
            raise NotApplicable(f"it refuses {self.subject.cluster} workers")
        return f"proved and planned for {self.subject.cluster} workers: {text}"

    def gossip(self) -> str:
        rehearsal, size = self.rehearsal(), shoal.size()
        gossip = rehearsal.group.gossip
        inputs = _inputs(1001, size).astype(np.float64)

        def run() -> None:
            for push in [True] if gossip.refusal else [True, False]:
                for step, matrix in enumerate(gossip.matrices(push)):
                    mixed = shoal.all_gather(shoal.mix(inputs[shoal.rank()], step, push=push))
                    require(
                        np.allclose(mixed, matrix @ inputs)
                        and np.allclose(mixed.sum(axis=0), inputs.sum(axis=0)),
                        f"{self._file}: a native mix at step {step} does not follow the weights.",
                    )

        rehearsal.run(run)
        gaps, directed = [], False
        for ranks in sorted({size, 16, 64} & set(self.sizes())):
            there = prove_gossip(self.topology(), ranks)
            gap = there.spectral_gap(push=bool(there.refusal))
            require(gap > 1e-9, f"{self._file}: gossip never brings {ranks} ranks together.")
            period = f" (over {len(there.graphs)} steps)" * (len(there.graphs) > 1)
            gaps.append(f"{gap:.3g} at {ranks} ranks{period}")
            directed |= bool(there.refusal)
        return f"a native mix keeps the mean; spectral gap {', '.join(gaps)}" + (
            "; unbalanced, so for push-sum only" * directed
        )

    @once
    def rehearsal(self) -> Rehearsal:
        if shoal.size() not in self.sizes():
            raise NotApplicable(f"it refuses {shoal.size()} workers")
        return Rehearsal(self.subject, self.topology())

    def _prove(self, topology: Topology, size: int) -> None:
        cluster: Cluster = _OneHost((0,) * size)
        layout = "one host"
        try:
            prove_gossip(topology, cluster, prove_routes(topology, cluster))
            for layout in _LAYOUTS if "seen" in vars(cluster) else ():
                cluster = Cluster(tuple(map(_LAYOUTS[layout], range(size))))
                prove_gossip(topology, cluster, prove_routes(topology, cluster))
        except Exception as error:
            if isinstance(error, ConfigError) and layout == "one host":
                raise
            text = self.subject.explain(error)
            text = text if self.subject.origin(error) else f"{self._file}: {text}"
            raise Failed(f"{text} (size {size}, on {layout})") from None

    def _plan(self, cluster: Cluster) -> str:
        """Do what rank 0 of the cluster would, as far as the executor's limits. Say the costs."""
        routes = prove_routes(self.topology(), cluster)
        gossip = prove_gossip(self.topology(), cluster, routes)
        plans = {least: Plans(lower(schedule, 0)) for least, schedule in routes.items()}
        alone = native.Group(_ALONE, native.Region(size=1, cores=1, timeout=0), 0)
        alone.set_topology(
            0, plans, gossip.plans(0, push=False), gossip.plans(0, push=True), "", False
        )
        return "; ".join(
            f"{f'from {least:,} bytes, ' * (len(routes) > 1)}{cost.on_network()}"
            for least, cost in self._costs(cluster).items()
        )

    def _costs(self, cluster: Cluster) -> Mapping[int, _Cost]:
        """Counted from the transfers as they are written, apart from the proof and the plans."""
        costs, hosts = {}, cluster.hosts
        for least, rounds in sorted(self.topology().routes(cluster).items()):
            transfers = list(filter(None, map(list, rounds)))
            sent = Counter(transfer.source for transfer in itertools.chain(*transfers))
            chunks = 1 + max((t.chunk for t in itertools.chain(*transfers)), default=0)
            crossing = [
                [(hosts[a], hosts[b]) for a, b, _ in part if hosts[a] != hosts[b]]
                for part in transfers
            ]
            costs[least] = _Cost(
                len(transfers),
                chunks,
                [sent[rank] for rank in range(cluster.size)],
                sum(map(bool, crossing)),
                Counter(itertools.chain(*crossing)),
            )
        return costs

    def _routes(self, size: int) -> list[tuple[int, int, _Cost]]:
        """Each route's least bytes, a length that it cuts into equal chunks, and its cost."""
        costs, routes = self._costs(Cluster((0,) * size)), []
        for least, limit in itertools.pairwise([*costs, 4 * _LARGEST]):
            grain = _LINE * costs[least].chunks
            length = grain * (least // (4 * grain) + 1)
            if 4 * length < min(limit, 4 * _LARGEST):
                routes.append((least, length, costs[least]))
        return routes

    @property
    def _file(self) -> str:
        return str(self.subject.plugin.path)


def _inputs(length: int, size: int) -> Array:
    """A row for each rank, of whole numbers that add up exactly."""
    return np.random.default_rng(length).integers(-999, 999, (size, length)).astype(np.float32)


def _ranges(numbers: list[int]) -> str:
    runs = (list(run) for _, run in itertools.groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0][1]}{f' to {run[-1][1]}' * (len(run) > 1)}" for run in runs)


SUITE = TopologySuite

import itertools
import time
from typing import Any

import numpy as np

import shoal

SLOWER = 1.25  # a worker votes for a probe when its updates take this much longer, by communication
URGENT = 1.7  # and at this much, the probe does not wait for the budget
DEGRADED, RECOVERED = 1.6, 1.3  # a link's time, over that of the slowest link that is needed
WORTHWHILE = 0.1  # the share of an update that a detour must save
LARGEST = 1 << 26  # bytes in a trial


class AutoTopology(shoal.Policy):
    """Routes around degraded links between hosts, and returns when they recover.

    When most workers vote that communication has slowed, it times every link. The slowest link of
    the minimum spanning tree is one that no route can do without, so a link that is much slower is
    degraded. A detour is taken only if a second timing agrees, and if it wins a trial against the
    present route. Probes that nothing urgent calls for take about `budget` of the time.

    KungFu's vote keeps one reference for good, and leaves the reaction to the program.
    """

    every: int

    def __init__(self, every: int = 5, budget: float = 0.03) -> None:
        if every < 1 or not 0 < budget <= 1:
            raise ValueError(f"every={every} must be 1 or more, and budget={budget} in (0, 1].")
        self.every, self.budget = every, budget

    def look(self) -> None:
        training, state, cluster = self.training, self.state, shoal.world().cluster
        if state.get("hosts") != list(cluster.hosts):
            self._begin(cluster)
        if len(cluster.leaders) < 3 or not (timings := training.timings()):
            return
        talking = timings.transfer_seconds + timings.waiting_seconds
        usual = state["usual"] = np.minimum(state["usual"] or talking, talking)
        slowdown = timings.seconds / (timings.seconds - (talking - usual))
        rested = training.step >= state["rested"]
        votes = np.count_nonzero(slowdown > (SLOWER if rested else URGENT))
        if votes > cluster.size / 2 or (rested and state["recheck"]):
            start, update = time.perf_counter(), float(timings.seconds.mean())
            model_bytes = timings.bytes_sent.sum() / (2 * (cluster.size - 1))
            changed = self._probe(cluster.leaders, max(model_bytes, 1), update)
            spent = shoal.all_reduce(time.perf_counter() - start, "max")
            state["rested"] = training.step + int(spent / (self.budget * update))
            state["usual"] = None if changed else talking

    def _begin(self, cluster: shoal.Cluster) -> None:
        """At the start and after a resize. A detour stays until the next probe, if it still can."""
        hosts, before = len(cluster.leaders), self.state.get("avoid", [])
        avoid = [link for link in before if max(link) < hosts and hosts >= 3]
        self.state.update(
            hosts=list(cluster.hosts), usual=None, rested=0, recheck=True, avoid=avoid
        )
        if before and not avoid:
            self.training.reroute(None)
        if hosts < 3:
            self.training.log("with fewer than 3 hosts there is no other route to take")

    def _probe(self, leaders: list[int], model_bytes: float, update: float) -> bool:
        """Whether it has changed the route."""
        training, state, nbytes = self.training, self.state, int(min(model_bytes, LARGEST))
        links = shoal.measure_links(nbytes // len(leaders), leaders, repeats=2)
        if self._degraded(links) != state["avoid"]:
            links = np.minimum(links, shoal.measure_links(nbytes // len(leaders), leaders))
        avoid = self._degraded(links)
        state["recheck"] = bool(avoid)
        if avoid == state["avoid"]:
            return False
        if not avoid:
            training.log("the links have recovered")
            state["avoid"] = []
            training.reroute(None)
            return True
        detours = {
            shape: training.time_route(nbytes, "detour", avoid=avoid, shape=shape)
            for shape in ("trees", "ring")
        }
        shape, present = min(detours, key=detours.__getitem__), training.time_route(nbytes)
        saved = (present - detours[shape]) * model_bytes / nbytes
        if saved < WORTHWHILE * update or present < SLOWER * detours[shape]:
            return False
        for a, b in avoid:
            training.log(f"the link between hosts {a} and {b} takes {links[a, b] * 1e3:.3g} ms")
        state["avoid"] = avoid
        training.reroute("detour", avoid=avoid, shape=shape)
        return True

    def _degraded(self, links: Any) -> list[list[int]]:
        needed = max(links[edge] for edge in shoal.spanning_tree(links))
        return [
            [a, b]
            for a, b in itertools.combinations(range(len(links)), 2)
            if links[a, b] > needed * (RECOVERED if [a, b] in self.state["avoid"] else DEGRADED)
        ]

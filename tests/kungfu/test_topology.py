from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import shoal
from support.training import in_mode


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_ops_for_trees_and_schedules(workers, mode):
    def work():
        from kungfu.tensorflow import ops

        costs = [[0, 0.9, 0.2], [0.7, 0, 0.1], [0.4, 0.3, 0]][shoal.rank()]

        def body(step):
            edges = ops.global_minimum_spanning_tree(costs)
            mask = ops.get_neighbour_mask(edges)
            sizes = ops.step_based_schedule("3:1,5:2", step), ops.step_based_schedule("7:1,5:9")
            return edges, mask, ops.round_robin(mask), *sizes, ops.get_peer_latencies() > 0

        run = in_mode(mode, body)
        results = [[np.asarray(x).tolist() for x in run(tf.constant(step))] for step in range(4)]
        before = shoal.world().bytes_sent_to
        reduce = in_mode(mode, lambda x: ops.monitored_all_reduce(x, tree=[1, 1, 1]))
        assert (np.asarray(reduce(tf.ones(10**5))) == 3).all()
        sent = np.subtract(shoal.world().bytes_sent_to, before) > 10**4
        return (
            list(zip(*results, strict=True)),
            sent.tolist(),
            type(shoal.world().topology).__name__,
        )

    for rank, (results, sent, topology) in enumerate(workers(3).run(work)):
        edges, masks, turns, given, counted, latencies = results
        neighbours = [[2], [2], [0, 1]][rank]
        assert edges[0] == [[0, 2], [2, 1]] and np.flatnonzero(masks[0]).tolist() == neighbours
        assert list(turns) == (neighbours * 4)[:4]
        assert given == (3, 5, 5, 1) and counted == (7, 5, 5, 5)
        assert latencies[0] == [peer != rank for peer in range(3)]
        assert sent == [(peer == 1) != (rank == 1) for peer in range(3)] and topology != "Tree"


@pytest.mark.parametrize(("slowed", "expected"), [([0], False), ([0, 2], True)])
def test_most_workers_must_be_slower_for_interference(workers, slowed, expected):
    def work():
        from kungfu import interference, python

        votes, counts = [], mock.Mock(bytes_sent=0, seconds_transferring=0, seconds_waiting=0)
        with mock.patch.object(interference, "_statistics", interference._Statistics()):
            for seconds in 1, 1.3 if shoal.rank() in slowed else 1.2:
                counts.bytes_sent += 1000
                counts.seconds_waiting += seconds
                with mock.patch.object(shoal, "world", lambda: counts):
                    python.calc_stats()
                votes.append(python.check_interference())
        return votes

    assert workers(3).run(work) == [[False, expected]] * 3

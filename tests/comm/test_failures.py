"""Ranks that disagree or keep each other waiting."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal.native import native
from support.mpi import needs_one_host

ONES = np.ones(6, np.float32)


def switch_then_reduce():
    shoal.set_topology("star")
    shoal.all_reduce(ONES)


@pytest.mark.parametrize(
    ("odd_call", "message"),
    [
        (lambda: shoal.all_reduce(ONES[:5]), "rank 2 called all_reduce(sum) of 5 float32 elements"),
        (lambda: shoal.all_reduce(ONES, "max"), "rank 2 called all_reduce(max)"),
        (lambda: shoal.all_reduce(ONES.astype("i4")), "of 6 int32 elements"),
        (lambda: shoal.all_reduce(ONES.reshape(2, 3)), "with other shapes"),
        (lambda: shoal.all_reduce(np.ones(10**6, "f4")), "of 1000000 float32"),
        (lambda: shoal.broadcast(ONES, 2), "rank 2 called broadcast(root=2)"),
        (shoal.barrier, "rank 2 called barrier"),
        (switch_then_reduce, "on another topology"),
    ],
)
def test_a_mismatch_is_an_error_on_every_rank_that_names_both_sides(own_workers, odd_call, message):
    def attempt():
        with pytest.raises(shoal.CollectiveError) as first:
            odd_call() if shoal.rank() == 2 else shoal.all_reduce(ONES)
        with pytest.raises(shoal.CollectiveError) as later:
            shoal.barrier()
        assert str(later.value) == str(first.value)
        return str(first.value)

    for error in own_workers(3).run(attempt):
        assert "called all_reduce(sum) of 6 float32 elements" in error
        assert message in error


def test_ranks_that_each_think_they_are_the_root_notice(own_workers):
    def attempt():
        with pytest.raises(shoal.CollectiveError, match=r"root=0.*root=1"):
            shoal.broadcast(ONES, shoal.rank())

    own_workers(2).run(attempt)


def test_ranks_that_all_wait_to_receive_notice(own_workers):
    def attempt():
        class StarOnMyself(shoal.Topology):
            def rounds(self, cluster):
                yield [shoal.Add(1 - shoal.rank(), shoal.rank())]
                yield [shoal.Copy(shoal.rank(), 1 - shoal.rank())]

        shoal.set_topology(StarOnMyself())
        with pytest.raises(shoal.CollectiveError, match="on another topology"):
            shoal.all_reduce(ONES)

    own_workers(2).run(attempt)


def test_a_slow_rank_is_waited_for_asleep(workers):
    def processor_time():
        shoal.barrier()  # MPI spins while it starts
        start = time.thread_time()
        if shoal.rank() == 1:
            time.sleep(1)
        assert shoal.all_reduce(1) == 3
        return time.thread_time() - start

    assert max(workers(3).run(processor_time)) < 0.2


def test_ctrl_c_ends_a_wait(own_workers):
    def attempt():
        shoal.world()
        if shoal.rank() == 0:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                shoal.barrier()

    def afterwards():
        with pytest.raises(shoal.CollectiveError, match="rank 0 was interrupted in barrier"):
            # Rank 0 did its part of the first, and that can overtake the news from another host.
            for _ in shoal.world().cluster.members:
                shoal.barrier()

    pool = own_workers(2)
    pool.run(attempt)
    pool.run(afterwards)


def test_a_forked_child_cannot_pose_as_its_worker(own_workers):
    def attempt():
        shoal.barrier()
        if (child := os.fork()) == 0:
            try:
                shoal.barrier()
            except shoal.CollectiveError as error:
                os._exit(7 if "only one process of each worker" in str(error) else 1)
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), shoal.all_reduce(1)

    assert own_workers(2).run(attempt) == [(7, 2)] * 2


@needs_one_host("MPI maps memory of its own")
def test_shared_memory_stays_small_and_out_of_dev_shm(own_workers):
    def mapped():
        x = np.ones(25_000_000, np.float32)
        assert (shoal.all_reduce(x, out=x) == 3).all()
        lines = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        shared = [line for line in lines if line[1].endswith("s") and "gconv" not in line[5]]
        assert [line[5] for line in shared] == ["/memfd:shoal"]
        start, end = (int(address, 16) for address in shared[0][0].split("-"))
        return end - start

    assert max(own_workers(3).run(mapped)) < 7 * 2**20


@pytest.mark.parametrize("padding", ["", "a", "aa"])
def test_a_long_reason_for_a_failure_is_cut_between_characters(padding):
    region, reason = native.Region(size=1, cores=1, timeout=0), padding + "€" * 1000
    region.fail(reason)
    kept, _ = region.failure()
    assert reason.startswith(kept) and len(kept) > 300

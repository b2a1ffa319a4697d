"""Emulated networks: the model's arithmetic, and the least times of real workers."""

import contextlib
import signal
import sys
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shoal
from shoal.comm import conditions
from shoal.comm.emulation import Network
from shoal.native import native
from support.commands import SHOAL, run
from support.mpi import needs_one_host
from support.pool import Pool

one_host = needs_one_host("a network is emulated on one host only")

MB = 10**6
T = 1000.0  # the clock's reading when a network starts


def ranks(size, seed=0, **settings):
    file = native.VirtualNetwork.create_file(size, T)
    return [Network(conditions.check(settings), file, rank, size, seed) for rank in range(size)]


def arrival(network, source, destination, nbytes, ready=0.0, draw=0):
    return network[source].handle.carry(source, destination, nbytes, T + ready, T, draw) - T


def test_a_message_takes_the_latency_and_its_bytes_over_the_bandwidth():
    network = ranks(2, latency="20ms", bandwidth="80Mbit")
    assert arrival(network, 0, 1, 0) == pytest.approx(0.02)
    assert arrival(network, 0, 1, MB) == pytest.approx(0.12)
    assert arrival(network, 0, 1, MB) == pytest.approx(0.22)  # behind the first
    assert arrival(network, 1, 0, MB) == pytest.approx(0.12)
    assert arrival(network, 0, 1, MB, ready=1) == pytest.approx(1.12)


def test_the_workers_of_a_host_share_its_bandwidth_in_each_direction():
    network = ranks(5, bandwidth="10MB/s", hosts=[0, 0, 1, 2, 3])
    assert arrival(network, 0, 1, 100 * MB) == 0
    assert [arrival(network, a, b, MB) for a, b in [(0, 2), (1, 3)]] == pytest.approx([0.1, 0.2])
    assert [arrival(network, a, b, MB) for a, b in [(3, 0), (4, 1)]] == pytest.approx([0.1, 0.2])


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 9)), max_size=80))
def test_a_line_takes_the_earliest_free_time_in_any_order_of_booking(messages):
    network, busy = ranks(2, bandwidth="1B/s"), set()
    for ready, length in messages:
        taken = [second for second in range(ready, 1100) if second not in busy][:length]
        busy.update(taken)
        assert arrival(network, 0, 1, length, ready) == taken[-1] + 1


def test_a_line_loses_no_work_when_its_calendar_overflows():
    network = ranks(2, bandwidth="1B/s")
    for number in range(2000):
        assert arrival(network, 0, 1, 1, ready=1 + 3 * number) == 2 + 3 * number
    assert arrival(network, 0, 1, 5000) == 7000


def test_links_differ_and_change():
    links = [
        {"hosts": [1, 0], "bandwidth": "1MB/s", "after_step": 5, "until_step": 8},
        {"hosts": [0, 2], "bandwidth": "100MB/s", "latency": "1ms"},
        {"hosts": 3, "bandwidth": "2MB/s", "latency": "1s"},
    ]
    network, clock = (
        ranks(4, latency="10ms", bandwidth="10MB/s", links=links),
        iter(range(0, 99, 3)),
    )

    def times():
        pairs = zip([(0, 1), (1, 0), (2, 0), (1, 2), (1, 3)], clock, strict=False)
        return [arrival(network, *pair, MB, ready) - ready for pair, ready in pairs]

    for updates, first in (4, 0.11), (5, 1.01), (8, 0.11):
        for own in network:
            own.advance_to(updates)
        assert times() == pytest.approx([first, first, 0.011, 0.11, 1.5])
    for own in network:
        own.set_link(3)
        own.set_link((2, 1), latency="2s")
    assert times() == pytest.approx([0.11, 0.11, 0.011, 2.1, 0.11])
    with pytest.raises(shoal.ConfigError, match="host 4, but the hosts are 0 to 3"):
        network[0].set_link(4, latency="1s")
    assert times() == pytest.approx([0.11, 0.11, 0.011, 2.1, 0.11])


def test_jitter_is_even_and_follows_the_seed():
    def latencies(seed):
        network = ranks(2, seed, latency="10ms", jitter="4ms")
        return np.array([arrival(network, 0, 1, 0, draw=draw) for draw in range(2000)])

    found = latencies(1)
    assert (found == latencies(1)).all() and (found != latencies(2)).all()
    quantiles = np.quantile(found, [0, 0.25, 0.5, 0.75, 1])
    assert quantiles == pytest.approx([0.006, 0.008, 0.01, 0.012, 0.014], abs=3e-4)


def test_a_slow_worker_lags_by_its_factor():
    network = ranks(3, slow={"workers": [0, 2], "factor": 3})
    assert [own.handle.lag(T + 0.5, T + 3) for own in network] == pytest.approx([5, 0, 5])
    assert network[0].hosts == (0, 0, 0)


def test_one_random_worker_is_slow_in_some_periods():
    def lags(seed):
        network = ranks(4, seed, slow={"factor": 2, "period": "2s", "probability": 0.5})
        starts = T + 2 * np.arange(1000)
        found = np.array([[own.handle.lag(t, t + 2) for own in network] for t in starts])
        assert [own.handle.lag(T, T + 2000) for own in network] == pytest.approx(found.sum(0))
        return found

    found = lags(1)
    assert set(found.ravel()) == set(found.sum(1)) == {0, 2}
    assert (found > 0).mean(0) == pytest.approx([0.125] * 4, abs=0.035)
    assert (found == lags(1)).all() and (found != lags(2)).any()


@pytest.mark.parametrize(
    ("text", "bits"),
    [("1Gbit", 1e9), ("2.5 Mbit/s", 2.5e6), ("100mbps", 1e8), ("1MB/s", 8e6), ("1e3kb/s", 1e6)],
)
def test_a_rate_is_read_in_bits_or_bytes(text, bits):
    assert 8 * conditions.bytes_per_second(text) == bits


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("wann", "There is no network wann .* Give lan, wan or"),
        ("latency=20", "network.latency=20 is not valid. Give a time .* with its unit"),
        ("latency=-1ms", "network.latency=-1ms is not valid"),
        ("bandwidth=100", "network.bandwidth=100 is not valid. Give a positive rate"),
        ("bandwidth=0Gbit", "positive rate"),
        ("jitter=1s", "jitter of 1s is more than the latency, 20ms"),
        ("latncy=1s", "no setting network.latncy. Did you mean latency"),
        ("slow.facter=2", "no setting network.slow.facter. Did you mean factor"),
        ("slow.factor=0.5", "network.slow.factor=0.5 is not valid"),
        ("slow.workers=1", "Say how slow"),
        ("slow={workers: 3, factor: 2}", "ranks from 0 to 2"),
        ("hosts=4", "more than the 3 workers"),
        ("hosts=[0,2,2]", "numbered from 0"),
        ("links=[{hosts: [1,1]}]", "two different hosts"),
        ("links=[{latency: 1s}]", "network.links.0.hosts needs a value"),
        ("links=[", "Cannot read --network links="),
    ],
)
def test_a_bad_setting_is_refused_by_name(argument, message):
    with pytest.raises(shoal.ConfigError, match=message):
        conditions.parse(["wan", argument]).placement(3)


@pytest.fixture
def emulating(routed):
    """`workers`, for a test that emulates a network."""
    pools = []

    def get(size):
        pools.append(routed(size))
        return pools[-1]

    yield get
    for pool in pools:
        if pool.open:
            pool.run(shoal.emulate)


def span(times):
    """From the first rank's start to the last one's end."""
    starts, ends = zip(*times, strict=True)
    return max(ends) - min(starts)


def timed(call, *arguments):
    start = time.monotonic()
    call(*arguments)
    return start, time.monotonic()


@one_host
@pytest.mark.parametrize(("size", "hosts"), [(2, 2), (3, 3), (3, 2)])
def test_an_all_reduce_takes_at_least_its_rounds_and_its_bytes(emulating, size, hosts):
    def check():
        shoal.emulate(latency="30ms", bandwidth="100MB/s", hosts=hosts)
        assert len(shoal.world().cluster.members) == hosts
        used = time.process_time()
        times = [timed(shoal.all_reduce, np.ones(n, np.uint8)) for n in (1, 100_000, 12 * MB)]
        return times, time.process_time() - used

    results = emulating(size).run(check)
    small, medium, large = (span(times[i] for times, _ in results) for i in range(3))
    assert small >= 0.03 and medium >= 0.03 * (hosts - 1)
    assert large >= 0.03 + 0.12 * 2 * (hosts - 1) / hosts
    assert all(used < (small + medium + large) / 2 for _, used in results)  # they slept


@one_host
@pytest.mark.parametrize("topology", ["auto", "ring", "binary_tree"])
def test_results_have_the_same_bits(emulating, topology):
    def check():
        shoal.set_topology(topology)
        x = np.random.default_rng(shoal.rank()).normal(size=900_001).astype(np.float32)

        def results():
            return [
                shoal.all_reduce(x),
                shoal.all_reduce(x[:99], "mean", weight=shoal.rank()),
                shoal.broadcast(x, 1),
                shoal.all_gather(x),
                shoal.mix(x, 1),
            ]

        plain = results()
        shoal.emulate("lan", jitter="50us", slow={"delay": "1ms", "period": "5ms"})
        return all(map(np.array_equal, plain, results()))

    assert emulating(3).run(check) == [True] * 3


@one_host
def test_a_changed_link_slows_a_sub_group_that_uses_it(emulating):
    def check():
        network = shoal.emulate("lan")
        pair = shoal.world().subgroup([2, 0])
        network.set_link([0, 2], latency="100ms")
        assert str(shoal.emulated_network()).endswith("bandwidth 10Gbit, 1 link changed")
        return shoal.rank() != 1 and timed(lambda: shoal.all_reduce(1, group=pair))

    assert span(filter(None, emulating(3).run(check))) >= 0.1


@one_host
def test_a_slow_worker_holds_the_others_up(emulating):
    def check():
        shoal.emulate(slow={"workers": 1, "factor": 3, "delay": "50ms"})
        return timed(lambda: (time.sleep(0.05), shoal.barrier()))

    times = emulating(2).run(check)
    assert times[0][1] - times[1][0] >= 0.2


@one_host
def test_a_slow_workers_local_steps_count_in_the_measured_time(emulating):
    def check():
        from shoal.sync.meter import Meter

        shoal.emulate(slow={"workers": 1, "factor": 5})
        meter = Meter([])
        time.sleep(0.05)
        return meter.read()["seconds"]

    assert min(emulating(2).run(check)) >= 0.25


@one_host
def test_ranks_must_agree_and_a_refusal_changes_nothing(emulating):
    def check():
        with pytest.raises(shoal.ConfigError, match="ranks 0 and 1 emulate different networks"):
            shoal.emulate(latency=f"{1 + shoal.rank()}s")
        return shoal.emulated_network(), shoal.world().cluster.hosts, shoal.all_reduce(1)

    assert emulating(2).run(check) == [(None, (0, 0), 2)] * 2


@one_host
def test_a_signal_ends_every_ranks_wait_for_the_network():
    def check():
        shoal.emulate(latency="1000s")
        if shoal.rank() == 0:
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(shoal.CollectiveError if shoal.rank() else KeyboardInterrupt) as raised:
            shoal.barrier()
        return str(raised.value)

    with contextlib.closing(Pool(2)) as pool:
        assert "rank 0 was interrupted" in pool.run(check)[1]


@one_host
def test_a_fetch_takes_a_round_trip_and_its_bytes(emulating):
    def check():
        import tensorflow as tf

        weights = tf.Variable(np.full(250_000, shoal.rank(), np.float32))
        optimizer = shoal.distribute(tf.keras.optimizers.SGD(0.0), "pair_averaging")
        optimizer.apply([tf.zeros_like(weights)], [weights])
        shoal.emulate(latency="100ms", bandwidth="10MB/s")
        start, end = timed(optimizer.apply, [tf.zeros_like(weights)], [weights])
        return end - start

    assert min(emulating(2).run(check)) >= 0.3


def test_a_script_is_run_on_a_network_from_a_file(tmp_path):
    file = tmp_path / "my network.yaml"
    file.write_bytes("latency: 2 ms\r\nhosts: [0, 1, 0]\r\n".encode("utf-8-sig"))
    program = (
        "import shoal, sys\n"
        "with shoal.timeline(sys.argv[1]): print(shoal.world().cluster.hosts, shoal.all_reduce(1))"
    )
    timeline, text = tmp_path / "timeline.json", "2 hosts, latency 2 ms, bandwidth 1Gbit"
    network = ["--network", file, "--network", "bandwidth=1Gbit"]
    done = run(*SHOAL, "run", "-n", "3", *network, sys.executable, "-c", program, timeline)
    assert done.stdout.count("(0, 1, 0) 3") == 3 and f"emulated network: {text}" in done.stderr
    assert f"rank 2 (emulated: {text})" in timeline.read_text()


def test_real_hosts_refuse_emulation():
    done = run(*SHOAL, "run", "-H", "127.0.0.1:1,127.0.0.2:1", "--network", "wan", "true")
    assert done.returncode == 1 and "emulated on one host, and this job has 2" in done.stderr

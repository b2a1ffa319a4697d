import pytest

import shoal


@pytest.fixture
def routed(workers):
    """`workers`, for a test that changes their topology."""
    pools = []

    def get(size):
        pools.append(workers(size))
        return pools[-1]

    yield get
    for pool in pools:
        if pool.open:
            pool.run(shoal.set_topology, "auto")

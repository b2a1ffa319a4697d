import contextlib
import os
import tempfile

import pytest
from hypothesis import settings

from shoal.startup import collect_rarely
from support import namespaces
from support.pool import Pool

collect_rarely()

# No test may reach W&B, or follow the settings of the shell that runs the tests.
for name in [name for name in os.environ if name.startswith(("WANDB_", "SHOAL_"))]:
    if name != "SHOAL_TEST_MNIST":
        del os.environ[name]
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["WANDB_BASE_URL"] = "http://127.0.0.1:9"
_CACHE = tempfile.TemporaryDirectory()
os.environ["SHOAL_CACHE"] = _CACHE.name

settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def workers():
    """workers(n) is a pool of n processes that lives as long as the tests leave it usable."""
    pools = {}

    def get(size):
        if size not in pools or not pools[size].open:
            pools[size] = Pool(size)
        return pools[size]

    yield get
    for pool in pools.values():
        pool.close()


@pytest.fixture
def own_workers():
    """The same, for a test that breaks its group or needs its own environment."""
    pools = []

    def start(size, **environment):
        pools.append(Pool(size, environment))
        return pools[-1]

    yield start
    for pool in pools:
        pool.close()


@pytest.fixture
def make_hosts():
    """make_hosts(n) gives n hosts made of namespaces."""
    if reason := namespaces.unavailable():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        yield lambda count: stack.enter_context(namespaces.Hosts(count))

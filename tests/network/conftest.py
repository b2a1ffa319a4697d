import pytest

from support.mpi import BOTH_MPIS, on_hosts
from support.pool import Pool


@pytest.fixture(scope="module", params=BOTH_MPIS)
def cluster(request):
    """Three workers, of which rank 1 is on a host of its own."""
    pool = Pool(3, {"TF_NUM_INTEROP_THREADS": "2"}, on_hosts("aba", request.param))
    yield pool
    pool.close()

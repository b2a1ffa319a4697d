"""The environment variables through which the launcher tells a worker about its job."""

import os

RANK = "SHOAL_RANK"
SIZE = "SHOAL_SIZE"
REGION = "SHOAL_REGION"
REPORTS = "SHOAL_REPORTS"
TOPOLOGY = "SHOAL_TOPOLOGY"


def rank() -> int:
    """This worker's number, from 0. Without a launcher there is one worker."""
    return int(os.environ.get(RANK, 0))


def size() -> int:
    """The number of workers."""
    return int(os.environ.get(SIZE, 1))


def local_rank() -> int:
    """This worker's number on its host. A job has one host."""
    return rank()


def local_size() -> int:
    """The number of workers on this host."""
    return size()

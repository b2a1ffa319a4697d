"""Lets the shared workers run an elastic loop."""

import sys

import cloudpickle

import shoal
from shoal import environment
from shoal.resizing.roster import Dismissed
from shoal.sync import living


def run_elastic(pool, function, *arguments):
    """`pool.run`, after which the pool has all its workers again. A spare's result is None."""
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    return pool.run(_and_rejoin, function, *arguments)


def _and_rejoin(function, *arguments):
    everyone, local_size = list(range(shoal.size())), shoal.local_size()
    topology = shoal.world().topology
    living._things.clear()  # earlier tests' models
    try:
        return function(*arguments)
    except Dismissed:
        return None
    finally:
        shoal.world().set_members(everyone, topology)
        environment.set_size(len(everyone), local_size)
        shoal.barrier()

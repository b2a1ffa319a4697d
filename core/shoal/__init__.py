"""Distributed TensorFlow training where the way workers synchronise is a plugin.

Importing this does not import TensorFlow.
"""

from shoal.comm.collectives import (
    all_gather,
    all_reduce,
    barrier,
    blend,
    broadcast,
    start_all_reduce,
)
from shoal.comm.group import Group, set_topology, world
from shoal.comm.topology import Add, Cluster, Copy, Rounds, Topology
from shoal.environment import local_rank, local_size, rank, size
from shoal.errors import CollectiveError, ConfigError, DataError, PluginError, ShoalError
from shoal.launch.reports import watch_exits as _watch_exits

_watch_exits()

"""Distributed TensorFlow training where the way workers synchronise is a plugin.

Importing this does not import TensorFlow.
"""

from shoal.checkpoint.api import restore_checkpoint, save_checkpoint
from shoal.comm.bypass import Bypass
from shoal.comm.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    exchange,
    mix,
    receive,
    reduce_scatter,
    send,
    start_all_reduce,
)
from shoal.comm.emulation import emulate, emulated_network
from shoal.comm.group import Group, set_topology, world
from shoal.comm.kernels import blend, cast, dot, squared_norm
from shoal.comm.links import measure_links, spanning_tree
from shoal.comm.mesh import Mesh, mesh
from shoal.comm.timeline import span, timeline
from shoal.comm.topology import Add, Cluster, Copy, Graphs, Rounds, Topology
from shoal.comm.trees import GraphTopology, set_tree, tree_rounds
from shoal.data.cache import Conversion, Converted, cached
from shoal.data.dataset import Array, Dataset, Split
from shoal.data.download import download
from shoal.environment import is_spare, local_rank, local_size, rank, size
from shoal.errors import (
    CheckpointError,
    CollectiveError,
    ConfigError,
    DataError,
    InstallationError,
    PluginError,
    ShoalError,
)
from shoal.launch.foreign import take_share as _take_share
from shoal.launch.reports import watch_exits as _watch_exits
from shoal.plugins import create
from shoal.policy.policies import adapt
from shoal.policy.policy import Policy
from shoal.resizing.api import elastic, max_workers, resize
from shoal.sync.algorithm import Algorithm, Averaging, Switch, Tensors, Wire
from shoal.sync.api import (
    algorithm_state,
    alone,
    average,
    averaged,
    broadcast_variables,
    bypass_stragglers,
    distribute,
    flush,
    measure,
    restore_algorithm_state,
    whole_weights,
)
from shoal.sync.batch import examples
from shoal.sync.state import PerWorker, Replicated
from shoal.train.model import Model

__all__ = [
    "Add",
    "Algorithm",
    "Array",
    "Averaging",
    "Bypass",
    "CheckpointError",
    "Cluster",
    "CollectiveError",
    "ConfigError",
    "Conversion",
    "Converted",
    "Copy",
    "DataError",
    "Dataset",
    "GraphTopology",
    "Graphs",
    "Group",
    "InstallationError",
    "Mesh",
    "Model",
    "PerWorker",
    "PluginError",
    "Policy",
    "Replicated",
    "Rounds",
    "ShoalError",
    "Split",
    "Switch",
    "Tensors",
    "Topology",
    "Wire",
    "adapt",
    "algorithm_state",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "alone",
    "average",
    "averaged",
    "barrier",
    "blend",
    "broadcast",
    "broadcast_variables",
    "bypass_stragglers",
    "cached",
    "cast",
    "create",
    "distribute",
    "dot",
    "download",
    "elastic",
    "emulate",
    "emulated_network",
    "examples",
    "exchange",
    "flush",
    "is_spare",
    "local_rank",
    "local_size",
    "max_workers",
    "measure",
    "measure_links",
    "mesh",
    "mix",
    "rank",
    "receive",
    "reduce_scatter",
    "resize",
    "restore_algorithm_state",
    "restore_checkpoint",
    "save_checkpoint",
    "send",
    "set_topology",
    "set_tree",
    "size",
    "span",
    "spanning_tree",
    "squared_norm",
    "start_all_reduce",
    "timeline",
    "tree_rounds",
    "whole_weights",
    "world",
]

_watch_exits()
_take_share()

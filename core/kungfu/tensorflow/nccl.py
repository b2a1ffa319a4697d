"""What the NCCL options and ops do. NCCL finds its own hierarchy, and Shoal always fuses a list."""

import copy

import tensorflow as tf

import shoal


def use_nccl() -> None:
    """Hand later sums and means on GPUs to NCCL. Everything else keeps its route."""
    if not tf.config.get_visible_devices("GPU"):
        raise shoal.ConfigError("NCCL needs a GPU, and TensorFlow sees none: leave NCCL out.")
    if not shoal.world().topology.nccl:
        topology = copy.copy(shoal.world().topology)
        topology.nccl = shoal.create("topology", "nccl").nccl
        shoal.set_topology(topology)

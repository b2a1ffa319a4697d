"""Joins the workers under a TensorFlow library. Horovod's environment has only its own."""

import functools
import importlib
import json
import os
import socket
from typing import Any

import tensorflow as tf

tf.get_logger().setLevel("ERROR")  # it mistakes the many cases for retracing


@functools.cache
def join(library: str) -> Any:
    """The library's module, or the strategy."""
    if library == "horovod":
        horovod = importlib.import_module("horovod.tensorflow")
        horovod.init()
        return horovod
    import shoal

    if library == "shoal":
        return shoal
    with socket.create_server(("127.0.0.1", 0)) as free:
        ports = shoal.all_gather(free.getsockname()[1])
    cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
    task = {"type": "worker", "index": shoal.rank()}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def traced(function: Any, interface: str) -> Any:
    return (
        function if interface == "eager" else tf.function(function, jit_compile=interface == "XLA")
    )

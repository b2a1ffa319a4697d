"""Layers whose weights are split along the mesh's model axis. Importing this imports TensorFlow."""

from shoal.parallel.dense import ColumnParallelDense, RowParallelDense

__all__ = ["ColumnParallelDense", "RowParallelDense"]

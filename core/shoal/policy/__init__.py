"""Policies, which adapt a run between its updates. Nothing here imports TensorFlow by itself."""

"""Changing the number of workers between steps. Nothing here imports TensorFlow by itself."""

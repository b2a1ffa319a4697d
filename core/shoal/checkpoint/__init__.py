"""Saves all workers' state in one file, and gives it back to any number of workers.

Only `capture` imports TensorFlow.
"""

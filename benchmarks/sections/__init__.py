"""The parts of scripts/benchmark.py. Each chooses cases and contenders, and prints its tables."""

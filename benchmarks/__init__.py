"""The programs that scripts/benchmark.py runs."""

"""Algorithms, and the adapters that run them inside users' optimizers and models."""

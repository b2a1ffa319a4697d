"""Synchronisation algorithms."""

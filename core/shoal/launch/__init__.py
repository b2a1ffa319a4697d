"""Starts, watches and stops the workers of a job.

The launcher starts a supervisor, and the supervisor starts the workers. The extra process is what
lets a job clean up after its launcher is killed.
"""

"""Starts, watches and stops the workers of a job.

The launcher starts a supervisor on each host, and the supervisor starts that host's workers. The
extra process is what lets a job clean up after its launcher is killed or cut off.
"""

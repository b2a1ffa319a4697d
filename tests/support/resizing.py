"""Lets the shared workers run an elastic loop."""

import shoal
from shoal import environment
from shoal.resizing.roster import Dismissed


def elastically(function, *arguments):
    """On a worker of a pool, which has all its workers again afterwards. A spare gives None."""
    everyone, local_size = list(range(shoal.size())), shoal.local_size()
    topology = shoal.world().topology
    try:
        return function(*arguments)
    except Dismissed:
        return None
    finally:
        shoal.world().set_members(everyone, topology)
        environment.set_size(len(everyone), local_size)
        shoal.barrier()

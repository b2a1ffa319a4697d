"""Cuts the gradients into parts, so that the network carries one while the next is computed."""

import os
from collections.abc import Sequence

from shoal.comm.group import Group
from shoal.errors import ConfigError
from shoal.sync.variables import Variable

OVERLAP = "SHOAL_OVERLAP"

# Each bucket is a collective, with its own round trips.
_LEAST_BYTES = 2 << 20
_MOST_BUCKETS = 8


def plan(variables: Sequence[Variable], group: Group) -> list[range]:
    """The places of each bucket's variables. The backward pass reaches the last ones first.

    It depends on nothing that can differ between ranks, such as whether a step is compiled.
    """
    setting = os.environ.get(OVERLAP) or "1"
    if setting not in ("0", "1"):
        raise ConfigError(f"{OVERLAP} is 0 or 1, not '{setting}'.")
    # On one host a transfer is work for the same cores, so there is nothing to hide.
    if setting == "0" or len(group.widest_cluster.leaders) == 1:
        return [range(len(variables))]
    sizes = [v.shape.num_elements() * v.dtype.base_dtype.size for v in variables]
    least = max(_LEAST_BYTES, sum(sizes) / _MOST_BUCKETS)
    buckets, end, held = [], len(sizes), 0
    for place in reversed(range(len(sizes))):
        held += sizes[place]
        if held >= least or place == 0:
            buckets.append(range(place, end))
            end, held = place, 0
    return buckets

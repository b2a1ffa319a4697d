"""Collectives on small Python values, sent as JSON."""

import json
from typing import Any

import numpy as np

from shoal.comm.collectives import all_gather, all_reduce
from shoal.comm.group import Group


def gather_objects(value: Any, group: Group | None = None) -> list[Any]:
    """Every rank's `value`, in rank order."""
    text = json.dumps(value).encode()
    longest = all_reduce(np.array(len(text)), "max", group=group)
    rows = all_gather(np.frombuffer(text.ljust(int(longest)), np.uint8), group=group)
    return [json.loads(row.tobytes()) for row in rows]

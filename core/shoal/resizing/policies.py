"""Carries the policies of a loop that has no distributed model or optimizer to keep them."""

import json

import numpy as np

from shoal.checkpoint.state import Arrays, WorkerState
from shoal.policy.policies import Policies
from shoal.resizing.roster import Part


class Adapting(Part):
    def __init__(self, policies: Policies) -> None:
        self._policies = policies

    def capture(self) -> WorkerState:
        text = json.dumps(self._policies.state()).encode()
        return WorkerState({"state": np.frombuffer(text, np.uint8)}, {"state": "mean"})

    def restore(self, arrays: Arrays) -> None:
        self._policies.restore(json.loads(arrays["state"].tobytes()))

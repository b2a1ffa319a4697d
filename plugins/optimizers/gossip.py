from typing import Literal

import shoal


class Gossip(shoal.Algorithm):
    """Decentralised SGD: each worker averages with its neighbours in the topology's gossip graph.

        order=mix_first:   x_i <- Opt(sum_j W_ij x_j, g_i)
        order=step_first:  x_i <- sum_j W_ij Opt(x_j, g_j)

    The first is D-PSGD (Lian et al., 2017), and the second adapt-then-combine. Unlike in the paper,
    the graph may change with each update. The trained model is the replicas' mean.
    """

    independent = True

    def __init__(
        self, order: Literal["mix_first", "step_first"] = "mix_first", wire: shoal.Wire = None
    ) -> None:
        self.order, self.wire = order, wire

    def step(self, gradients: shoal.Tensors) -> None:
        worker = self.worker
        if self.order == "step_first":
            worker.descend(gradients)
        worker.mix_weights(wire=self.wire)
        if self.order == "mix_first":
            worker.descend(gradients)

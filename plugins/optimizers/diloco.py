import shoal


class DiLoCo(shoal.Algorithm):
    """DiLoCo: workers step alone for a round, and its mean change is an outer optimizer's gradient.

        x_i <- Opt(x_i, g_i), and after every `period` updates
        d = anchor - mean(x);  m <- momentum m + d;  anchor <- anchor - rate (d + momentum m)
        x_i <- anchor

    The paper (Douillard et al., 2023) has a period of 500 and AdamW inside; here the inner
    optimizer is the one that you wrap. A worker counts by the examples that it has seen in the
    round. After a last partial round, the trained model is the replicas' mean.
    """

    independent = True
    anchor = shoal.Replicated()
    velocity = shoal.Replicated()
    examples = shoal.PerWorker("sum", initial=0.0)

    def __init__(
        self, period: int = 50, rate: float = 0.7, momentum: float = 0.9, wire: shoal.Wire = None
    ) -> None:
        if period < 1 or not rate > 0 or not 0 <= momentum < 1:
            raise ValueError(
                f"need period >= 1, rate > 0 and 0 <= momentum < 1, not {period, rate, momentum}"
            )
        self.period, self.rate, self.momentum, self.wire = period, rate, momentum, wire

    def start(self) -> None:
        self.anchor = self.worker.weights

    def step(self, gradients: shoal.Tensors) -> None:
        self.worker.descend(gradients)
        self.examples += self.worker.examples
        self.worker.every(self.period, self.end_round)

    def end_round(self) -> None:
        worker, blend = self.worker, self.worker.blend
        change = worker.mean(blend(self.anchor, worker.weights, 1, -1), self.examples, self.wire)
        self.velocity = blend(self.velocity, change, self.momentum, 1)
        nesterov = blend(self.velocity, change, self.momentum, 1)
        worker.weights = self.anchor = blend(self.anchor, nesterov, 1, -self.rate)
        self.examples = 0.0

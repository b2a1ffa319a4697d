import shoal


class LocalSGD(shoal.Averaging):
    """Local SGD: workers step alone, and average their weights every few updates.

        x_i <- Opt(x_i, g_i), and after every `period` updates x_i <- mean(x)

    Unlike in the paper (Stich, 2019), a worker counts by the examples that it has seen in the
    round, so one that is out of data holds nobody back. Optimizer state stays local. After a last
    partial round, the trained model is the replicas' mean.
    """

    independent = True
    examples = shoal.PerWorker("sum", initial=0.0)

    def __init__(self, period: int = 8, wire: shoal.Wire = None) -> None:
        if period < 1:
            raise ValueError(f"period must be at least 1, not {period}")
        self.period, self.wire = period, wire

    def step(self, gradients: shoal.Tensors) -> None:
        self.worker.descend(gradients)
        self.examples += self.worker.examples
        self.worker.every(self.period, self.end_round)

    def end_round(self) -> None:
        self.average(weight=self.examples)
        self.examples = 0.0

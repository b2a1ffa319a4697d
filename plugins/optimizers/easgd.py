import shoal


class EASGD(shoal.Algorithm):
    """Elastic averaging: every few updates, the replicas and a centre move towards each other.

        x_i <- Opt(x_i, g_i), and after every `period` updates
        d_i = (beta / n) (x_i - z);  x_i <- x_i - d_i;  z <- z + sum(d)

    This is the synchronous form (Zhang et al., 2015), with d_i taken after the step, where the
    paper takes it before. The trained model is z, which has not seen a last partial round.
    """

    independent = True
    centre = shoal.Replicated()

    def __init__(self, period: int = 10, beta: float = 0.9, wire: shoal.Wire = None) -> None:
        if period < 1:
            raise ValueError(f"period must be at least 1, not {period}")
        self.period, self.beta, self.wire = period, beta, wire
        self.check_workers(shoal.mesh().data.size)

    def check_workers(self, workers: int) -> None:
        limit = 2 * workers / (workers + 1)
        if not 0 < self.beta < limit:
            raise ValueError(f"beta={self.beta} is unstable: keep it between 0 and {limit:.3g}")

    def start(self) -> None:
        self.centre = self.worker.weights

    def step(self, gradients: shoal.Tensors) -> None:
        self.worker.descend(gradients)
        self.worker.every(self.period, self.exchange)

    def exchange(self) -> None:
        worker, blend = self.worker, self.worker.blend
        offsets = blend(worker.weights, self.centre, 1, -1)
        worker.weights = blend(worker.weights, offsets, 1, -self.beta * (1 / worker.size))
        self.centre = blend(self.centre, worker.mean(offsets, wire=self.wire), 1, self.beta)

    def trained(self) -> shoal.Tensors:
        return list(self.centre)

import shoal


class PushSum(shoal.Algorithm):
    """Stochastic gradient push: gossip that also averages correctly on directed, irregular graphs.

        u_i <- sum_j P_ij Opt(u_j, g_j);  w_i <- sum_j P_ij w_j;  x_i = u_i / w_i

    Each worker splits its numerator u and its mass w equally between itself and those it sends to.
    Between updates the model holds the de-biased x, where gradients are taken. Unlike in the paper
    (Assran et al., 2019), messages do not overlap with computation. The trained model is the mean
    of the x_i weighted by their masses, which is the point that they converge to.
    """

    independent = True
    mass = shoal.PerWorker("mean", initial=1.0)  # 1 on average, on any number of workers

    def __init__(self, wire: shoal.Wire = None) -> None:
        self.wire = wire

    def step(self, gradients: shoal.Tensors) -> None:
        worker = self.worker
        worker.weights = self.trained()
        worker.descend(gradients)
        numerators = worker.mix(worker.weights, push=True, wire=self.wire)
        (self.mass,) = worker.mix([self.mass], push=True)
        worker.weights = worker.scale(numerators, 1 / self.mass)

    def trained(self) -> shoal.Tensors:
        return self.worker.scale(self.worker.weights, self.mass)

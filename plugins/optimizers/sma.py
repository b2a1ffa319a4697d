import shoal


class SMA(shoal.Averaging):
    """Synchronous model averaging: each worker moves towards the mean model, then steps alone.

        x_i <- Opt((1 - alpha) x_i + alpha mean(x), g_i)

    This is KungFu's form (Mai et al., 2020). Unlike Crossbow's (Koliousis et al., 2019), it has no
    central model and no momentum. Replicas never become equal: the trained model is their mean.
    """

    def __init__(self, alpha: float = 0.1, wire: shoal.Wire = None) -> None:
        if not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be between 0 and 1, not {alpha}")
        self.alpha, self.wire = alpha, wire

    def step(self, gradients: shoal.Tensors) -> None:
        self.average(self.alpha)
        self.worker.descend(gradients)

import tensorflow as tf

import shoal


class Crossbow(shoal.Algorithm):
    """Crossbow's model averaging: replicas are tied to a central model that has momentum.

        c_i = alpha (x_i - z);  x_i <- Opt(x_i, g_i) - c_i;  v <- momentum v + sum(c);  z <- z + v

    The trained model is z, and `alpha` is 1 / n by default, but at most 1 / 2. The paper
    (Koliousis et al., 2019) sets every x_i to z when the learning rate drops. Here that takes a
    drop of over 5% after an update with no drop, because a smooth decay would keep z still.
    """

    centre = shoal.Replicated()
    velocity = shoal.Replicated()
    rate = shoal.Replicated(initial=0.0)  # of the last update, and negative if it had dropped

    def __init__(
        self, alpha: float | None = None, momentum: float = 0.9, wire: shoal.Wire = None
    ) -> None:
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be at least 0 and below 1, not {momentum}")
        self.alpha, self.momentum, self.wire = alpha, momentum, wire
        self.check_workers(shoal.mesh().data.size)

    def check_workers(self, workers: int) -> None:
        limit = 2 * (1 + self.momentum) / (workers + 1 + self.momentum)
        if self.alpha is not None and not 0 < self.alpha < limit:
            raise ValueError(f"alpha={self.alpha} is unstable: keep it between 0 and {limit:.3g}")

    def start(self) -> None:
        self.centre = self.worker.weights

    def step(self, gradients: shoal.Tensors) -> None:
        worker, blend = self.worker, self.worker.blend
        rate, last = worker.learning_rate, self.rate
        worker.when(rate < 0.95 * last, self.return_to_centre)
        self.rate = tf.where(rate < abs(last), -rate, rate)
        size = tf.cast(worker.size, tf.float64)
        alpha = self.alpha or 1 / tf.maximum(size, 2)
        offsets = blend(worker.weights, self.centre, 1, -1)
        worker.descend(gradients)
        worker.weights = blend(worker.weights, offsets, 1, -alpha)
        mean = worker.mean(offsets, wire=self.wire)
        self.velocity = blend(self.velocity, mean, self.momentum, alpha * size)
        self.centre = blend(self.centre, self.velocity, 1, 1)

    def return_to_centre(self) -> None:
        self.worker.weights = self.centre

    def trained(self) -> shoal.Tensors:
        return list(self.centre)

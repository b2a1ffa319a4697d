import tensorflow as tf

import shoal


class PairAveraging(shoal.Algorithm):
    """Asynchronous pair averaging: each worker averages with one random peer, and never waits.

        x_i <- Opt((x_i + p_j) / 2, g_i), where p_j is what a uniformly chosen j != i published last

    This is KungFu's form of AD-PSGD (Lian et al., 2018). In the paper both workers take the
    average; here the peer is not disturbed, so the mean model is not preserved. Results depend on
    timing.
    """

    asynchronous = True

    def __init__(self, seed: int = 0, wire: shoal.Wire = None) -> None:
        self.seed, self.wire = seed, wire

    def start(self) -> None:
        self.worker.publish(self.wire)
        self.worker.barrier()

    def step(self, gradients: shoal.Tensors) -> None:
        worker = self.worker
        worker.pull(self.peer(), share=0.5, wire=self.wire)
        worker.descend(gradients)
        worker.publish(self.wire)

    def peer(self) -> tf.Tensor:
        """A lone worker gets itself."""
        rank, size = self.worker.rank, self.worker.size
        stream = [self.seed * size + rank, self.worker.updates]
        skip = tf.random.stateless_uniform(
            (), stream, 0, tf.maximum(size - 1, 1), tf.int64, alg="philox"
        )
        return (rank + 1 + skip) % size

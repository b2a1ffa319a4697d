import math

import tensorflow as tf

import shoal


class PowerSGD(shoal.Algorithm):
    """PowerSGD: gradients travel as low-rank factors, and what those miss is kept for later.

        M_i = g_i + e_i;  P = orthonormalise(mean(M_i Q));  Q_i = M_i' P;  Q <- mean(Q_i)
        e_i <- M_i - P Q_i';  x <- Opt(x, P Q')

    A tensor is a matrix with its last axis as the columns. Vectors, and matrices that would not
    shrink by half, travel whole. Unlike the reference code (Vogels et al., 2019), a worker's error
    is taken against its own Q_i, which keeps it bounded and has the same mean; P comes from a QR
    decomposition; and a column of Q that becomes zero keeps its last value. Workers count by their
    examples. For an uncompressed warm-up, switch to it from sync_sgd with adaptive_sgd.
    """

    error = shoal.PerWorker("sum")
    bases = shoal.Replicated(lambda self: self.random_bases())

    def __init__(self, rank: int = 2, seed: int = 0) -> None:
        if rank < 1:
            raise ValueError(f"rank must be at least 1, not {rank}")
        self.rank, self.seed = rank, seed

    def compressed(self) -> dict[int, tf.Tensor]:
        """Zeros for each weight that is worth compressing, by its place."""
        return {
            i: zeros
            for i, zeros in enumerate(self.worker.zeros())
            if len(shape := zeros.shape) > 1
            and 2 * self.rank * (math.prod(shape[:-1]) + shape[-1]) < math.prod(shape)
        }

    def random_bases(self) -> shoal.Tensors:
        return [
            tf.random.stateless_normal((w.shape[-1], self.rank), (self.seed, i), dtype=w.dtype)
            for i, w in self.compressed().items()
        ]

    def step(self, gradients: shoal.Tensors) -> None:
        worker, errors = self.worker, self.worker.zeros()
        totals = worker.blend(self.error, gradients, 1, worker.portion())
        old = dict(zip(self.compressed(), self.bases, strict=True))
        m = {i: tf.reshape(totals[i], (-1, q.shape[0])) for i, q in old.items()}
        means = worker.mean([m[i] @ old[i] if i in m else whole for i, whole in enumerate(totals)])
        p = {i: tf.cast(tf.linalg.qr(tf.cast(means[i], tf.float64)).q, m[i].dtype) for i in m}
        own = {i: tf.matmul(m[i], p[i], transpose_a=True) for i in m}
        q = dict(zip(m, worker.mean(list(own.values())), strict=True))
        for i in m:
            means[i] = tf.reshape(tf.matmul(p[i], q[i], transpose_b=True), totals[i].shape)
            errors[i] = tf.reshape(m[i] - tf.matmul(p[i], own[i], transpose_b=True), means[i].shape)
        self.bases = [tf.where(tf.reduce_max(abs(q[i]), 0) > 0, q[i], old[i]) for i in m]
        self.error = errors
        worker.descend(means)

import tensorflow as tf

import shoal


class Adasum(shoal.Algorithm):
    """Adasum: the workers' updates add where they are orthogonal, and average where parallel.

        d_i = Opt(x, g_i) - x;  x <- x + A(A(d_0, d_1), A(d_2, d_3)), and so on up a binary tree
        A(a, b) = (1 - a.b / 2 a.a) a + (1 - a.b / 2 b.b) b, for each tensor

    The paper (Maleki et al., 2021) needs a power of two of workers. Here a missing worker, or one
    that is out of data, has an update of zero, and A(a, 0) = a. Updates go up the tree whole and
    are broadcast, where the paper halves them at each level. Optimizer state stays local.
    """

    def step(self, gradients: shoal.Tensors) -> None:
        worker = self.worker
        before, active = worker.weights, tf.sign(worker.examples)
        worker.descend(gradients)
        updates = worker.blend(before, worker.weights, -active, active)
        worker.weights = worker.blend(before, worker.fold(updates, self.combine), 1, 1)

    def combine(self, a: shoal.Tensors, b: shoal.Tensors) -> shoal.Tensors:
        worker = self.worker
        overlap = worker.dot(a, b)
        ca, cb = (1 - tf.math.divide_no_nan(overlap, 2 * worker.dot(x, x)) for x in (a, b))
        return [worker.blend([a[i]], [b[i]], ca[i], cb[i])[0] for i in range(len(a))]

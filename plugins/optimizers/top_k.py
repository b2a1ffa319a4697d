import tensorflow as tf

import shoal


class TopK(shoal.Algorithm):
    """Top-k sparsification: workers send their largest entries, and keep the rest for later.

        a_i = g_i + e_i;  s_i = the largest `density` of a_i;  e_i <- a_i - s_i
        x <- Opt(x, mean(s))

    Unlike in the paper (Stich et al., 2018), each tensor has its own k, of at least 1, and the
    memory holds gradients, not updates. Ties go to the lower index, and workers count by their
    examples. It sends less than synchronous SGD only if density < 1 / n.
    """

    error = shoal.PerWorker("sum")

    def __init__(self, density: float = 0.01) -> None:
        if not 0 < density <= 1:
            raise ValueError(f"density must be above 0 and at most 1, not {density}")
        self.density = density

    def step(self, gradients: shoal.Tensors) -> None:
        worker = self.worker
        totals = worker.blend(self.error, gradients, 1, worker.portion())
        values, places, self.error = zip(*map(self.split, totals), strict=True)
        everyone = worker.gather([*values, *places])
        means = []
        for total, sent, where in zip(totals, everyone, everyone[len(totals) :], strict=False):
            share = sent / tf.cast(worker.size, sent.dtype)
            mean = tf.math.unsorted_segment_sum(share, where, total.shape.num_elements())
            means.append(tf.reshape(mean, total.shape))
        worker.descend(means)

    def split(self, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The values to send, their places, and what is left."""
        flat, size = tf.reshape(total, [-1]), total.shape.num_elements()
        places = tf.math.top_k(tf.abs(flat), max(min(1, size), int(self.density * size))).indices
        values = tf.gather(flat, places)
        rest = tf.tensor_scatter_nd_update(flat, places[:, None], tf.zeros_like(values))
        return values, places, tf.reshape(rest, total.shape)

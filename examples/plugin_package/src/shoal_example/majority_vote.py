import tensorflow as tf

import shoal


class MajorityVote(shoal.Algorithm):
    """Workers vote on the sign of each element of the gradient.

        x <- Opt(x, sign(mean(sign(g))))

    This is signSGD with majority vote (Bernstein et al., 2018), but a sign travels as 16 bits.
    """

    def step(self, gradients: shoal.Tensors) -> None:
        votes = self.worker.mean([tf.cast(tf.sign(g), tf.float16) for g in gradients])
        pairs = zip(votes, gradients, strict=True)
        self.worker.descend([tf.cast(tf.sign(vote), g.dtype) for vote, g in pairs])

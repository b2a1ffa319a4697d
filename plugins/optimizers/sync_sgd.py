import shoal


class SyncSGD(shoal.Algorithm):
    """Synchronous SGD: every worker steps along the mean gradient.

        x <- Opt(x, mean(g))

    Workers count by their numbers of examples, so n workers equal one on the joined batch.
    Replicas stay bit-identical.
    """

    def __init__(self, wire: shoal.Wire = None) -> None:
        self.wire = wire

    def step(self, gradients: shoal.Tensors) -> None:
        self.worker.descend(self.worker.mean(gradients, wire=self.wire))

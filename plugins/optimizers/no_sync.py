import shoal


class NoSync(shoal.Algorithm):
    """The control: workers start from the same weights, and never communicate while they train.

        x_i <- Opt(x_i, g_i)

    As under the other algorithms, the model that is evaluated and saved is the replicas' mean.
    """

    asynchronous = True
    exempt = dict.fromkeys(("exercised", "converges", "consensus"), "it never communicates")

    def step(self, gradients: shoal.Tensors) -> None:
        self.worker.descend(gradients)

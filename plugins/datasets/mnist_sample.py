from pathlib import Path

from .mnist import MNIST


class MNISTSample(MNIST):
    """The first 5,000 training and 1,000 test digits of MNIST, shipped with Shoal.

    data/mnist_sample/NOTICE has their credit and licence.
    """

    def __init__(self) -> None:
        super().__init__(Path(__file__).with_name("data") / "mnist_sample")

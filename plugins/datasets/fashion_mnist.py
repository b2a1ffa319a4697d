from collections.abc import Mapping

from .mnist import MNIST


class FashionMNIST(MNIST):
    """60,000 training and 10,000 test pictures of clothes, by Zalando Research (MIT licence).

    `path` is a folder with the four IDX files, gzipped or not. Without it they are downloaded once.
    """

    cache = "fashion_mnist"
    url = "https://storage.googleapis.com/tensorflow/tf-keras-datasets/"
    sha256: Mapping[str, str] = {
        "train-images-idx3-ubyte":
            "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "train-labels-idx1-ubyte":
            "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "t10k-images-idx3-ubyte":
            "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "t10k-labels-idx1-ubyte":
            "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    }  # fmt: skip

import numpy as np
import pytest

import shoal


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("slp", 784 * 10 + 10),
        ("cnn", 320 + (13 * 13 * 32 + 1) * 64 + 650),
        ("convnet", 320 + (9 * 32 + 1) * 64 + (12 * 12 * 64 + 1) * 128 + 1290),
    ],
)
def test_a_model_has_the_size_of_its_architecture(name, parameters):
    model = shoal.create("model", name).build((28, 28, 1), 10)
    assert model.count_params() == parameters
    assert model(np.zeros((3, 28, 28, 1))).shape == (3, 10)

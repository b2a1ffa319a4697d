import numpy as np
import pytest

import shoal
from support.checking import check
from support.commands import write


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("slp", 784 * 10 + 10),
        ("mlp", 785 * 128 + 129 * 128 + 1290),
        ("cnn", 320 + (13 * 13 * 32 + 1) * 64 + 650),
        ("convnet", 320 + (9 * 32 + 1) * 64 + (12 * 12 * 64 + 1) * 128 + 1290),
    ],
)
def test_a_model_has_the_size_of_its_architecture(name, parameters):
    model = shoal.create("model", name).build((28, 28, 1), 10)
    assert model.count_params() == parameters
    assert model(np.zeros((3, 28, 28, 1))).shape == (3, 10)


def test_resnet_20_has_the_published_size():
    model = shoal.create("model", "resnet").build((32, 32, 3), 10)
    projections = (16 + 2) * 32 + (32 + 2) * 64
    assert sum(np.prod(w.shape) for w in model.trainable_weights) == 269_722 + projections


@pytest.mark.parametrize("name", ["cnn", "convnet", "resnet"])
def test_a_picture_model_adapts_or_says_what_it_takes(name):
    recipe = shoal.create("model", name, **{"blocks": 1} if name == "resnet" else {})
    for shape in ((6, 9), (70, 66, 2)):
        assert recipe.build(shape, 3).output_shape == (None, 3)
    for shape, remedy in (((30,), "mlp"), ((2, 2, 3), "mlp"), ((3, 32, 32), "channels last")):
        with pytest.raises(shoal.ConfigError, match=f"model {name} takes pictures.*{remedy}"):
            recipe.build(shape, 3)


def test_a_language_model_that_looks_ahead_fails_its_check(tmp_path):
    source = """
        import keras, shoal
        class Peeking(shoal.Model):
            language = True
            def build(self, input_shape, classes):
                embed = keras.layers.Embedding(classes, 4)
                blur = keras.layers.Conv1D(classes, 3, padding="same")
                return keras.Sequential([keras.Input(input_shape, dtype="int32"), embed, blur])
    """
    write(tmp_path / "models/peeking.py", source)
    verdict = check(None, "model", "peeking", only=["causal"], folder=tmp_path)["causal"]
    assert verdict.status == "FAILED" and "looks at later tokens" in verdict.detail

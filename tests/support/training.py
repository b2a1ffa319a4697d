"""A small problem, and the oracle: stock Keras in one process, on all workers' batches joined."""

import keras
import numpy as np
import tensorflow as tf

FEATURES = 4


def network(seed=0, *middle, outputs=2):
    """Different for each seed. Workers pass their rank, so only a broadcast makes them agree."""
    model = keras.Sequential(
        [
            keras.Input((FEATURES,)),
            keras.layers.Dense(5, "tanh", kernel_regularizer=keras.regularizers.L2(0.01)),
            *middle,
            keras.layers.Dense(outputs),
        ]
    )
    random = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(random.normal(0, 0.5, weight.shape))
    return model


def batch(step, rank, rows=4):
    random = np.random.default_rng([step, rank])
    return random.normal(rank, 1, (rows, FEATURES)).astype("f"), random.normal(
        size=(rows, 2)
    ).astype("f")


def join(batches):
    return tuple(np.concatenate(parts) for parts in zip(*batches, strict=True))


def joined(step, size):
    return join([batch(step, rank) for rank in range(size)])


def dataset(batches):
    """Of a length that Keras cannot know."""
    batches = list(batches)
    specs = tuple(tf.TensorSpec((None, *part.shape[1:]), part.dtype) for part in batches[0])
    options = tf.data.Options()
    options.autotune.enabled = False  # its thread can take many seconds to end
    return tf.data.Dataset.from_generator(
        lambda: iter(batches), output_signature=specs
    ).with_options(options)


def in_mode(mode, function, **options):
    return (
        function if mode == "eager" else tf.function(function, jit_compile=mode == "xla", **options)
    )


def stepper(model, optimizer, mode="graph"):
    def step(x, y):
        with tf.GradientTape() as tape:
            error = tf.cast(model(x, training=True), tf.float32) - y
            loss = sum(model.losses, tf.reduce_mean(tf.square(error)))
            loss = optimizer.scale_loss(loss) if hasattr(optimizer, "scale_loss") else loss
        variables = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    return in_mode(mode, step)


def values(*variables):
    return [np.asarray(variable).copy() for group in variables for variable in group]


def assert_close(ours, expected, tolerance=1e-5):
    for a, b in zip(ours, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def assert_agree(results):
    """Bit for bit, between the lists of arrays that the ranks returned."""
    assert len({b"".join(np.asarray(a).tobytes() for a in arrays) for arrays in results}) == 1


def assert_match(results, expected, tolerance=1e-5):
    assert_agree(results)
    assert_close(results[0], expected, tolerance)

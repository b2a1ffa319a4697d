"""Keras's fit on several workers: shoal run -n 2 python examples/keras_fit.py [ALGORITHM]"""

import sys

import keras
import numpy as np

import shoal

digits = shoal.create("dataset", "mnist_sample")
# Each worker takes its own share of the data, for training and for testing.
train, test = (
    digits.examples(split, np.arange(shoal.rank(), digits.length(split), shoal.size()))
    for split in ("train", "test")
)

model = keras.Sequential(
    [
        keras.layers.Conv2D(16, 3, activation="relu"),
        keras.layers.MaxPooling2D(),
        keras.layers.Flatten(),
        keras.layers.Dropout(0.2),
        keras.layers.Dense(10, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.005), "sparse_categorical_crossentropy", metrics=["accuracy"])
shoal.distribute(model, sys.argv[1] if sys.argv[1:] else "sma")

stop = keras.callbacks.EarlyStopping(patience=1, restore_best_weights=True)
model.fit(*train, epochs=4, validation_data=test, callbacks=[stop], verbose=2)
_, accuracy = model.evaluate(*test, verbose=0)  # over all workers' examples
if shoal.rank() == 0:
    model.save("digits.keras")
    print(f"test accuracy: {accuracy:.3f}")

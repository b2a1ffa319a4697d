"""Writes what the saved model predicts."""

import csv

import keras
import numpy as np
import tensorflow as tf

from shoal.data.dataset import Dataset
from shoal.train import sharding
from shoal.train.folder import RunFolder

_BATCH_SIZE = 250


def predict(folder: RunFolder, dataset: Dataset, count: int) -> None:
    """Classify the first test examples, or each of their positions, with the model as saved."""
    if count == 0:
        return
    model = keras.saving.load_model(folder.model, compile=False)
    place = ["index", "position"] if dataset.label_shape else ["index"]
    with folder.predictions.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*place, "label", "class", *(f"p{c}" for c in range(dataset.classes))])
        for indices in sharding.shard(np.arange(count), _BATCH_SIZE, rank=0, size=1):
            inputs, labels = sharding.examples(dataset, "test", indices)
            probabilities = tf.nn.softmax(tf.cast(model(inputs), tf.float32)).numpy()
            for at, label in np.ndenumerate(labels):
                row = probabilities[at]
                writer.writerow([indices[at[0]], *at[1:], label, row.argmax(), *row])

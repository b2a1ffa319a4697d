"""Each model learns in a real run, on one of the datasets that suit it."""

import csv
import json

import numpy as np
import pytest

from support.commands import SHOAL, succeed

pytestmark = pytest.mark.slow


def train(folder, *overrides):
    succeed(*SHOAL, "train", f"hydra.run.dir={folder}/run", "wandb.mode=disabled", *overrides)
    return json.loads((folder / "run/summary.json").read_text())


def test_the_mlp_learns_a_circle_from_a_table(tmp_path):
    points = np.random.default_rng(0).normal(size=(3000, 2))
    rows = (f"{a:.4f};{b * 900:.1f};{'in' if a * a + b * b < 1.4 else 'out'}" for a, b in points)
    (tmp_path / "a.csv").write_text("a;b;place\n" + "\n".join(rows).replace(".", ","))
    data = ["dataset=csv", f"dataset.path={tmp_path}/a.csv"]
    summary = train(tmp_path, *data, "model=mlp", "train.precision=float16", "workers=3")
    assert summary["test_accuracy"] > 0.96 and summary["class_names"] == ["in", "out"]


def test_the_resnet_learns_digits(tmp_path):
    schedule = ["inner.learning_rate=0.01", "schedule.warmup=10", "schedule.decay=cosine"]
    summary = train(tmp_path, "model=resnet", "model.blocks=1", "train.epochs=2", *schedule)
    assert summary["test_accuracy"] > 0.9


def test_the_transformer_learns_to_copy_and_cannot_see_ahead(tmp_path):
    """Each line is 4 of 8 letters at random, and then the same again."""
    words = ("".join(word) for word in np.random.default_rng(0).choice([*"abcdefgh"], (8000, 4)))
    (tmp_path / "a.txt").write_text("".join(f"{word} {word}\n" for word in words))
    data = ["dataset=text", f"dataset.path={tmp_path}/a.txt", "dataset.context=9"]
    summary = train(tmp_path, *data, "model=transformer", "train.epochs=3", "train.predict=2")
    best = 3 * np.log(8) / 9  # the 3 letters that cannot be known
    assert best - 0.01 < summary["test_loss"] < best + 0.05
    with (tmp_path / "run/predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["position"]) for row in rows] == [*range(9)] * 2
    assert all(row["class"] == row["label"] for row in rows if int(row["position"]) >= 3)

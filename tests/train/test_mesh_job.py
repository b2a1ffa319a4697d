"""The training job with a model axis."""

import json

import keras
import numpy as np
import pytest

from support.commands import SHOAL, run, succeed

SETTINGS = [
    "model=parallel_mlp",
    "model.units=32",
    "model.pairs=2",
    "inner=sgd",
    "+inner.global_clipnorm=0.5",
    "train.global_batch_size=32",
    "wandb.mode=disabled",
]


def train(folder, *overrides):
    succeed(*SHOAL, "train", *overrides, cwd=folder.parent, timeout=180)
    summary = json.loads((folder / "summary.json").read_text())
    return summary, keras.saving.load_model(folder / "model.keras").get_weights()


@pytest.mark.slow
def test_a_resumed_mesh_matches_one_process(tmp_path):
    one, mesh = tmp_path / "one", tmp_path / "mesh"
    expected, whole = train(one, *SETTINGS, f"hydra.run.dir={one}", "workers=1", "train.steps=8")
    shape = ["workers=4", "mesh.model=2"]
    train(mesh, *SETTINGS, f"hydra.run.dir={mesh}", *shape, "train.steps=5")
    summary, joined = train(mesh, f"resume={mesh}", "workers=2", "train.steps=8")
    for ours, theirs in zip(joined, whole, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)
    for key in ("test_loss", "test_examples", "samples"):
        assert summary[key] == pytest.approx(expected[key], abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["workers=3"], "workers=3 must be a multiple of it"),
        pytest.param(["model=slp"], "slp has no split layers", marks=pytest.mark.slow),
    ],
)
def test_a_mesh_that_does_not_suit_the_job_is_refused(tmp_path, overrides, message):
    result = run(*SHOAL, "train", "mesh.model=2", "wandb.mode=disabled", *overrides, cwd=tmp_path)
    assert result.returncode != 0 and message in result.stderr

import json

import keras
import numpy as np
import pytest

from support.commands import SHOAL, succeed


@pytest.mark.slow
def test_the_rates_go_on_after_a_resume_in_each_phase(tmp_path):
    job = ["model=slp", "wandb.mode=disabled", "train.log_every=1", "train.precision=float16"]
    schedule = ["scale=linear", "warmup=4", "decay=cosine", "steps=12"]
    job += [f"schedule.{setting}" for setting in schedule]
    succeed(*SHOAL, "train", f"hydra.run.dir={tmp_path}", *job, "train.steps=2")
    resume = [*SHOAL, "train", f"resume={tmp_path}"]
    succeed(*resume, "train.steps=7", "workers=1", "train.batch_size=64")
    succeed(*resume, "train.steps=12", "workers=3", "train.batch_size=32")

    rows = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    shape = [0.25, 0.5, 0.75, 1, *map(keras.optimizers.schedules.CosineDecay(1.0, 8), range(8))]
    expected = 0.001 * np.array(shape) * ([2] * 7 + [3] * 5)
    np.testing.assert_allclose([row["learning_rate"] for row in rows], expected, rtol=1e-5)
    saved = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert float(saved.learning_rate) == pytest.approx(expected[-1], rel=1e-5)

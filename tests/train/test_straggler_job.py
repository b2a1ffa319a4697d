"""The training job with policy=bypass_stragglers."""

import json

import pytest

from support.commands import SHOAL, succeed
from support.runs import metrics

pytestmark = pytest.mark.slow

SETTINGS = ["policy=bypass_stragglers", "model=slp", "train.log_every=20", "wandb.mode=disabled"]
SLOW = ["network.slow.workers=0", "network.slow.delay=100ms"]


def train(folder, *overrides):
    result = succeed(*SHOAL, "train", *overrides, cwd=folder.parent)
    return json.loads((folder / "summary.json").read_text()), result


def test_a_slow_rank_0_is_bypassed_and_logs_the_same_model(tmp_path):
    folder = tmp_path / "run"
    summary, result = train(folder, *SETTINGS, *SLOW, f"hydra.run.dir={folder}", "train.steps=40")
    rows = metrics(folder)
    assert [(row["step"], row["consensus_distance"]) for row in rows] == [(20, 0), (40, 0)]
    assert 0 < rows[0]["dropped_contributions"] < summary["dropped_contributions"] < 40
    assert "rank 0 is late" in result.stderr


def test_with_nobody_late_a_resumed_job_has_the_bits_of_sync_sgd(tmp_path):
    plain, folder = tmp_path / "plain", tmp_path / "bypass"
    shared = [*SETTINGS[1:], "workers=3", "train.accumulate=2"]
    expected, _ = train(plain, *shared, f"hydra.run.dir={plain}", "train.steps=30")
    patient = [SETTINGS[0], "policy.min_wait=60", f"hydra.run.dir={folder}"]
    train(folder, *shared, *patient, "train.steps=12")
    summary, _ = train(folder, f"resume={folder}", "train.steps=30")
    assert summary["dropped_contributions"] == 0
    assert summary["weights_sha256"] == expected["weights_sha256"]


def test_the_bypass_goes_on_across_resizes(tmp_path):
    folder = tmp_path / "run"
    policies = ["policy=bypass_stragglers+size_schedule", "max_workers=3"]
    schedule = "policy.size_schedule.schedule='2:20,3:20,2:20,3:20'"
    overrides = [*policies, schedule, *SETTINGS[1:], *SLOW, f"hydra.run.dir={folder}"]
    train(folder, *overrides, "train.steps=80")
    rows = metrics(folder)
    assert [row["consensus_distance"] for row in rows] == [0] * 5  # one is at the end of an epoch
    dropped = [row["dropped_contributions"] for row in rows]
    assert dropped == sorted(dropped) and 0 < dropped[0] < dropped[1] < dropped[2] < dropped[-1]

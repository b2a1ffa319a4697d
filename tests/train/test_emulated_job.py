import json

import pytest

from support.commands import SHOAL, succeed


@pytest.mark.wide
def test_a_job_follows_its_links_and_is_marked_as_emulated(tmp_path):
    settings = ["model=slp", "train.steps=4", "train.log_every=1", "wandb.mode=disabled"]
    network = ["network=lan", "network.links=[{hosts:[0,1],latency:100ms,after_step:3}]"]
    done = succeed(*SHOAL, "train", *settings, *network, f"hydra.run.dir={tmp_path / 'run'}")
    rows = list(map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()))
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    text = "2 hosts, latency 0.1ms, bandwidth 10Gbit, 1 link changed"
    assert {row["emulated"] for row in [*rows, summary]} == {text} and text in done.stdout
    assert rows[3]["seconds"] - rows[2]["seconds"] >= 0.2  # the vote and the mean

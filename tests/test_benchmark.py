"""The benchmark's own machinery. No test here looks at a speed."""

from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def in_a_clone(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])


def test_a_lead_is_over_the_fastest_peer_at_its_best_setting(capsys):
    from benchmarks.report import Report

    samples = {"A/slow": [9.0, 9.0], "A/quick": [3.0, 6.0], "B": [4.0, 8.0], "Shoal": [1.0, 2.0]}
    assert Report().compare("Title", "Case", [("one", samples)]) == [3]
    assert "| one | 4,500 ms | 6,000 ms | 1,500 ms | 3.00x |" in capsys.readouterr().out


@pytest.mark.wide
def test_a_crew_takes_turns_and_shows_why_it_failed():
    from benchmarks import crew, peers

    with peers.shoal(3) as own:
        kinds = {kind: (own, {"kind": kind}) for kind in ("all_reduce", "all_to_all")}
        samples = crew.race("arrays:collective", kinds, nbytes=120)
        assert len(samples["all_reduce"]) == len(samples["all_to_all"]) >= crew.LEAST_TURNS
        with pytest.raises(RuntimeError, match="no_such_route"):
            crew.race("arrays:collective", kinds, nbytes=120, topology="no_such_route")

import math

import pytest

from shoal.launch import cores
from support.commands import write


def test_shares_are_disjoint_and_have_equal_threads():
    shares = cores.divide(3, list(range(8)), math.inf)
    assert [list(share.cpus) for share in shares] == [[0, 1], [2, 3, 4], [5, 6, 7]]
    assert {share.threads for share in shares} == {2}


@pytest.mark.parametrize(("sets", "expected"), [(["avx2", "portable"], "1"), (["portable"], None)])
def test_onednn_is_turned_on_only_with_avx2(monkeypatch, sets, expected):
    monkeypatch.setattr(cores.native, "instruction_sets", lambda: sets)
    assert cores.Share([0], 1).environment(False).get("TF_ENABLE_ONEDNN_OPTS") == expected


def test_a_quota_limits_threads_and_pins_nothing():
    assert cores.divide(2, range(64), 4.0) == [cores.Share(range(64), 2)] * 2


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2.5),
        ("0::/", {}, math.inf),
        (
            "3:cpu,cpuacct:/x",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            0.5,
        ),
    ],
)
def test_the_quota_is_the_tightest_of_the_enclosing_cgroups(tmp_path, own, files, expected):
    for name, text in files.items():
        write(tmp_path / name, text + "\n")
    assert cores.cpu_quota(tmp_path, write(tmp_path / "own", own)) == expected

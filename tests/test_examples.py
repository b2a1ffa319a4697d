import re
import sys

import pytest

from support.commands import ROOT, SHOAL, succeed

pytestmark = pytest.mark.wide


@pytest.mark.parametrize(
    ("name", "least"), [("keras_fit", 0.9), ("gradient_tape", 0.88), ("session", 0.85)]
)
def test_an_example_learns(tmp_path, name, least):
    result = succeed(*SHOAL, "run", sys.executable, ROOT / f"examples/{name}.py", cwd=tmp_path)
    (accuracy,) = re.findall(r"test accuracy: (\S+)", result.stdout)
    assert float(accuracy) > least


def run_with_a_straggler(name, folder):
    example = ROOT / f"examples/stragglers/{name}.py"
    return succeed(*SHOAL, "run", "-n", 2, sys.executable, example, cwd=folder)


def test_the_bare_loop_leaves_out_its_straggler(tmp_path):
    result = run_with_a_straggler("all_reduce", tmp_path)
    first, second = re.findall(r"contributors: (.*)", result.stdout)
    assert first == second
    assert (first.split()[0], first.split()[3]) == ("2", "1")
    assert "rank 1 is late" in result.stderr


def test_the_training_loop_ends_with_identical_replicas(tmp_path):
    result = run_with_a_straggler("training", tmp_path)
    first, second = re.findall(r"updates: 150, weights: (\w+), test accuracy: (\S+)", result.stdout)
    assert first == second
    assert float(first[1]) > 0.85
    assert "is late" in result.stderr


@pytest.mark.slow
def test_the_benchmark_reports_each_workers_rate(tmp_path):
    result = run_with_a_straggler("images_per_second", tmp_path)
    assert sorted(re.findall(r"on rank (\d): [1-9]", result.stdout)) == ["0", "1"]

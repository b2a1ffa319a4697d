import re
import sys

import pytest

from support.commands import ROOT, SHOAL, succeed


@pytest.mark.parametrize(
    ("name", "least"), [("keras_fit", 0.9), ("gradient_tape", 0.88), ("session", 0.85)]
)
@pytest.mark.wide
def test_an_example_learns(tmp_path, name, least):
    result = succeed(*SHOAL, "run", sys.executable, ROOT / f"examples/{name}.py", cwd=tmp_path)
    (accuracy,) = re.findall(r"test accuracy: (\S+)", result.stdout)
    assert float(accuracy) > least

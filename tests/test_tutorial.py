"""docs/tutorial.md, followed as it is written, and the example package that it ends with."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.checking import assert_passes, check
from support.commands import ROOT, SHOAL, succeed, write

TUTORIAL = (ROOT / "docs/tutorial.md").read_text()
PACKAGE = ROOT / "examples/plugin_package"
EXAMPLES = {
    "optimizer": "majority_vote",
    "topology": "chain",
    "dataset": "spirals",
    "model": "dense",
}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL, re.DOTALL | re.MULTILINE)


(FILE,) = re.findall(r"Save this as `(.*)`", TUTORIAL)
(SOURCE,) = blocks("python")


def without_figures(text):
    return re.sub(r"\d[\d.e-]*", "N", text)


@pytest.mark.wide
def test_the_tutorial_leads_to_a_checked_and_compared_algorithm(tmp_path):
    write(tmp_path / FILE, SOURCE)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    printed = succeed("bash", "-ec", "".join(blocks("sh")), cwd=tmp_path, PATH=path).stdout
    assert "optimizer.pull=0.5" in printed
    assert without_figures(blocks("text")[0]) in without_figures(printed)
    ours, baseline = (
        json.loads((tmp_path / "runs" / job / "summary.json").read_text()) for job in "01"
    )
    (figure,) = re.findall(r"`(\S+\.png)`", TUTORIAL)
    assert figure in printed and (tmp_path / figure).is_file()
    assert ours["bytes_sent"] / baseline["bytes_sent"] == pytest.approx(1 / 4, abs=0.02)
    assert 0.7 < ours["test_accuracy"] < baseline["test_accuracy"]


@pytest.mark.parametrize(
    ("line", "replacement", "failing"),
    [
        ("anchor = shoal.Replicated()", "", ["modes", "restore"]),
        ("self.worker.mean(self.worker.weights)", "self.worker.weights", ["replicated"]),
    ],
)
def test_the_mistakes_that_it_suggests_are_caught(workers, tmp_path, line, replacement, failing):
    file = write(tmp_path / FILE, SOURCE.replace(line, replacement))
    found = check(workers(2), "optimizer", "anchored", only=failing, folder=file.parents[1])
    for verdict in found.values():
        assert verdict.status == "FAILED" and f"self.anchor ({file}, line " in verdict.detail


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The folder in which the package is installed, with the tutorial's algorithm added."""
    folder = tmp_path_factory.mktemp("package")
    source = shutil.copytree(PACKAGE, folder / "source")
    write(source / "src/shoal_example/anchored.py", SOURCE)
    (entry,) = blocks("toml")
    project = source / "pyproject.toml"
    project.write_text(project.read_text().replace(entry.splitlines(keepends=True)[0], entry))
    install = [
        sys.executable,
        "-m",
        "uv",
        "pip",
        "install",
        "--offline",
        "--no-index",
        "--no-cache",
    ]
    succeed(*install, "--python", sys.executable, "--target", folder / "site", source)
    return folder / "site"


def test_an_installed_package_serves_every_command(installed, tmp_path):
    def shoal(*arguments):
        return succeed(*SHOAL, *arguments, cwd=tmp_path, PYTHONPATH=installed).stdout

    listed = shoal("list")
    assert all(f"\n  {name} " in listed for name in [*EXAMPLES.values(), "anchored"])
    choices = [f"{kind}={name}" for kind, name in EXAMPLES.items()]
    assert "arms: 4" in shoal("train", "--cfg", "job", *choices, "dataset.arms=4")
    program = "import shoal; print(shoal.all_reduce(1), type(shoal.world().topology).__name__)"
    assert "[1] 2 Chain" in shoal("run", "--topology", "chain", sys.executable, "-c", program)


@pytest.mark.parametrize("kind", EXAMPLES)
def test_the_examples_conform(installed, workers, kind):
    pool = workers(2) if kind in ("optimizer", "topology") else None
    assert_passes(pool, kind, EXAMPLES[kind], site=installed)


@pytest.mark.slow
def test_the_examples_train_together(installed, tmp_path):
    choices = [f"{kind}={name}" for kind, name in EXAMPLES.items()]
    script = ROOT / "scripts/train.py"
    succeed(sys.executable, script, *choices, f"hydra.run.dir={tmp_path}", PYTHONPATH=installed)
    assert json.loads((tmp_path / "summary.json").read_text())["test_accuracy"] > 0.95

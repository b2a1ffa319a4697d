"""Each way to install Shoal, in a new environment outside the checkout."""

import json
import sys
import zipfile

import pytest

from support.commands import ROOT, run, succeed

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]

UV = [sys.executable, "-m", "uv"]


def environment(folder, *packages, seed=False):
    succeed(*UV, "venv", "--python", sys.executable, *["--seed"] * seed, folder / "env")
    if packages:
        succeed(
            *UV, "pip", "install", "--python", folder / "env", *packages, cwd=folder, timeout=900
        )
    return folder / "env" / "bin"


def assert_trains(programs, folder):
    """With nothing on PATH: no compiler, no MPI and no CUDA."""
    job = ["train", "optimizer=sma", "topology=ring", "hydra.run.dir=run"]
    succeed(programs / "shoal", *job, cwd=folder, PATH=programs)
    assert json.loads((folder / "run/summary.json").read_text())["test_accuracy"] >= 0.93
    assert "kernels" in succeed(programs / "shoal", "info").stdout
    for name in ("core", "plugins", "conf"):
        assert (
            "No module named" in run(programs / "python", "-c", f"import {name}", cwd=folder).stderr
        )


@pytest.fixture
def clone(tmp_path):
    """Of the last commit."""
    succeed("git", "clone", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


def test_a_wheel_built_from_the_source_archive(tmp_path, clone):
    succeed(*UV, "build", "--python", sys.executable, "--out-dir", tmp_path, clone, timeout=900)
    (wheel,) = tmp_path.glob("*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if "dist-info" not in top} == {"kungfu", "shoal", "shoal_plugins"}
    programs = environment(tmp_path, wheel)
    assert_trains(programs, tmp_path)

    for library, module in [("libshoal_tensorflow.so", "shoal.ops"), ("libshoal_core.so", "shoal")]:
        (file,) = tmp_path.glob(f"env/lib/*/site-packages/shoal/{library}")
        file.unlink()  # first, because it may be a link into uv's cache
        file.write_bytes(b"broken")
        result = run(programs / "python", "-c", f"import {module}", cwd=tmp_path)
        assert result.returncode == 1 and "Rebuild" in result.stderr


def test_a_git_url(tmp_path, clone):
    assert_trains(environment(tmp_path, f"shoal @ git+file://{clone}"), tmp_path)


def test_an_editable_install_with_pip(tmp_path, clone):
    programs = environment(tmp_path, seed=True)
    succeed(programs / "pip", "install", "-e", clone, timeout=1000)
    assert_trains(programs, tmp_path)

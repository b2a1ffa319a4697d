import re
import sys

import pytest

import shoal
from shoal import plugins
from support.commands import SHOAL, succeed, write

CHAIN = '''
    import shoal

    class _Helper: ...

    class Chain(shoal.Topology):
        """A chain.

        More words."""

        def __init__(self, start: int = 0, *, pace=0.5, label="x"):
            self.options = start, pace, label

        def rounds(self, cluster):
            return []
'''


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_PLUGIN_PATH", str(tmp_path))
    return tmp_path / "topologies"


def test_a_file_is_a_plugin_and_its_constructor_is_its_config(folder):
    write(folder / "chain.py", CHAIN)
    description = plugins.describe(plugins.find("topology", "chain"))
    assert (description.summary, description.options) == (
        "A chain.",
        {"start": 0, "pace": 0.5, "label": "x"},
    )
    assert shoal.create("topology", "chain", pace=2).options == (0, 2.0, "x")


def test_a_file_saved_on_windows_is_the_same_plugin(folder):
    path = write(folder / "chain.py", CHAIN)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert shoal.create("topology", "chain", start=1).options == (1, 0.5, "x")


def test_options_come_from_dataclasses_and_from_other_plugins(tmp_path, folder):
    source = """
        import dataclasses
        from shoal_plugins.topologies.ring import Ring
        @dataclasses.dataclass
        class Wide(Ring):
            width: int
            depth: int = 2
    """
    write(folder / "wide.py", source)
    write(
        tmp_path / "optimizers" / "mine.py",
        "from shoal_plugins.optimizers.sma import SMA\nclass Mine(SMA): ...",
    )
    assert shoal.create("topology", "wide", width=3).depth == 2
    assert shoal.create("optimizer", "mine", alpha=0.3).alpha == 0.3
    with pytest.raises(shoal.ConfigError, match="needs a value for its option 'width'"):
        shoal.create("topology", "wide")


@pytest.mark.parametrize(
    ("imports", "base"),
    [
        ("from ._base import Chain as Base", "Base"),
        ("from . import _base", "_base.Chain"),
        ("from .._shared import Chain", "Chain"),
        ("from _base import Chain", "Chain"),
        ("import _base", "_base.Chain"),
    ],
)
def test_a_plugin_imports_the_files_beside_it(tmp_path, folder, imports, base):
    write(folder / "_base.py", CHAIN)
    write(tmp_path / "_shared.py", CHAIN)
    write(folder / "long chain.v2.py", f"{imports}\nclass Long({base}): ...")
    assert shoal.create("topology", "long chain.v2", start=2).options == (2, 0.5, "x")
    assert "_base" not in plugins.names("topology")


def test_each_folder_has_its_own_helpers_and_hides_no_module(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_PLUGIN_PATH", f"{tmp_path}/a:{tmp_path}/b")
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    source = """
        import colorsys, _helper
        from shoal_plugins.topologies.ring import Ring
        class Mine(Ring):
            found = _helper.ROOT, colorsys.ONE_THIRD
    """
    names = {"a": "colorsys", "b": "other"}
    for root, name in names.items():
        write(tmp_path / root / "topologies/_helper.py", f"ROOT = '{root}'")
        write(tmp_path / root / f"topologies/{name}.py", source)
    for root, name in names.items():
        assert shoal.create("topology", name).found == (root, 1 / 3)


def test_a_relative_path_holds_in_workers_that_change_their_folder(tmp_path):
    write(tmp_path / "my plugins/topologies/chain.py", CHAIN)
    program = "import os, shoal; os.chdir('/'); print(shoal.create('topology', 'chain').options)"
    command = [*SHOAL, "run", "-n", 1, sys.executable, "-c", program]
    assert (
        "(0, 0.5, 'x')" in succeed(*command, cwd=tmp_path, SHOAL_PLUGIN_PATH="my plugins/").stdout
    )


def test_a_file_in_the_wrong_folder_is_pointed_out(tmp_path, folder):
    write(tmp_path / "topology/chain.py", CHAIN)
    with pytest.raises(shoal.ConfigError, match=f"Move .*topology/chain.py into {folder}"):
        shoal.create("topology", "chain")


def test_an_installed_package_offers_plugins_through_entry_points(tmp_path, monkeypatch):
    write(tmp_path / "theirs/__init__.py", "from .inner.chain import Chain")
    write(tmp_path / "theirs/inner/chain.py", CHAIN)
    write(tmp_path / "theirs-1.dist-info/METADATA", "Name: theirs\nVersion: 1\n")
    points = """
        [shoal.topologies]
        direct = theirs.inner.chain:Chain
        exported = theirs:Chain
        whole = theirs.inner.chain
        gone = theirs.gone:Chain
        garbled = two words:
        star = theirs:Chain
    """
    write(tmp_path / "theirs-1.dist-info/entry_points.txt", points)
    monkeypatch.syspath_prepend(tmp_path)
    names = ["direct", "exported", "whole"]
    assert {plugins.describe(plugins.find("topology", n)).summary for n in names} == {"A chain."}
    assert "theirs" not in sys.modules  # which might import TensorFlow
    assert [shoal.create("topology", name, start=4).options[0] for name in names] == [4, 4, 4]
    for name in ("gone", "garbled"):
        with pytest.raises(shoal.PluginError, match=f"topology {name}: cannot find"):
            shoal.create("topology", name)
    with pytest.raises(shoal.PluginError, match=r"topologies/star.py and .*theirs/__init__.py"):
        shoal.create("topology", "star")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("smaa", {}, r"no optimizer named 'smaa'. Did you mean sma\?"),
        ("zzz", {}, "Choose from: .*sync_sgd"),
        ("sma", {"alhpa": 1}, r"no option 'alhpa'. Did you mean alpha\?"),
        ("sma", {"alpha": "high"}, "alpha='high' is not valid"),
        ("sma", {"alpha": 2}, "optimizer sma: alpha must be between 0 and 1, not 2"),
    ],
)
def test_a_wrong_name_or_option_says_what_is_right(name, options, message):
    with pytest.raises(shoal.ConfigError, match=message):
        shoal.create("optimizer", name, **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Broken(:", r"broken.py, line 1"),
        ("class Broken:\n def __init__(self, x={1}): ...", "is not a literal number"),
        ("class Broken:\n def __init__(self, name=1): ...", "Rename that option"),
        ("x = 1", "defines no class. If it is a helper"),
        ("\nimport absent\nclass Broken: ...", "broken.py, line 2: ModuleNotFoundError: .*absent"),
        ("c\0l\0a\0s\0s\0", "broken.py.*null bytes"),
        ("from .broken import Base\nclass Broken(Base): ...", "form a circle"),
        ("class Broken: ...", "must derive from shoal.Topology"),
        ("import shoal\nclass Broken(shoal.Topology): ...", "Broken must define rounds"),
        ("class Broken:\n def __init__(self, x=1 / 3): ...", "1 / 3 is not a literal"),
    ],
)
def test_a_broken_plugin_breaks_only_its_own_use(folder, source, message):
    write(folder / "broken.py", source)
    with pytest.raises(shoal.PluginError, match=message):
        shoal.create("topology", "broken")
    assert isinstance(shoal.create("topology", "ring"), shoal.Topology)


def test_a_name_clash_names_both_files(folder):
    write(folder / "ring.py", CHAIN)
    with pytest.raises(shoal.PluginError, match=f"topologies/ring.py and {folder}/ring.py"):
        shoal.create("topology", "ring")


def test_listing_and_composing_do_not_import_tensorflow(tmp_path):
    for module in ("tensorflow", "keras"):
        write(tmp_path / f"{module}.py", "raise SystemExit('imported')")
    write(tmp_path / "topologies/chain.py", f"\n    import tensorflow{CHAIN}")
    write(tmp_path / "models/broken.py", "class Broken(:")
    listed = succeed(*SHOAL, "list", PYTHONPATH=tmp_path, SHOAL_PLUGIN_PATH=tmp_path).stdout
    assert re.search(r"chain +A chain.\n +topology.start=0\n +topology.pace=0.5\n", listed)
    assert re.search(r"broken +BROKEN: .*broken.py, line 1", listed)
    assert "optimizer.alpha=0.1" in listed
    assert "list" in succeed(*SHOAL, "--help", PYTHONPATH=tmp_path).stdout
    composed = succeed(*SHOAL, "train", "--cfg", "job", "model.units=7", PYTHONPATH=tmp_path)
    assert "units: 7" in composed.stdout
    assert "kernels" in succeed(*SHOAL, "info", PYTHONPATH=tmp_path).stdout
    succeed(sys.executable, "-c", "import shoal; shoal.all_reduce(1)", PYTHONPATH=tmp_path)

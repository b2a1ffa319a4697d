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


def test_an_installed_package_offers_plugins_through_entry_points(tmp_path, monkeypatch):
    write(tmp_path / "their_module.py", CHAIN)
    write(tmp_path / "theirs-1.dist-info" / "METADATA", "Name: theirs\nVersion: 1\n")
    write(
        tmp_path / "theirs-1.dist-info" / "entry_points.txt",
        "[shoal.topologies]\nlink = their_module:Chain\n",
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert shoal.create("topology", "link", start=4).options[0] == 4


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
        ("x = 1", "defines no class"),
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
    assert "optimizer.alpha=0.1" in succeed(*SHOAL, "list", PYTHONPATH=tmp_path).stdout
    composed = succeed(*SHOAL, "train", "--cfg", "job", "model.units=7", PYTHONPATH=tmp_path)
    assert "units: 7" in composed.stdout
    assert "kernels" in succeed(*SHOAL, "info", PYTHONPATH=tmp_path).stdout
    succeed(sys.executable, "-c", "import shoal; shoal.all_reduce(1)", PYTHONPATH=tmp_path)

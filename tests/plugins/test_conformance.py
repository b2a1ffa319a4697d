"""Every built-in passes the suite that `shoal check` runs."""

import pytest

from shoal import plugins
from support import samples
from support.checking import assert_passes

# By option. Short periods and warm-ups make for short runs.
NEEDED = {"change_step": 5}
SHORT = {"period": 3, "warmup": 4}


def options(kind, name, values):
    known = plugins.describe(plugins.find(kind, name)).options
    return {option: value for option, value in values.items() if option in known}


@pytest.mark.parametrize("name", plugins.names("optimizer"))
def test_an_algorithm_conforms(workers, name):
    assert_passes(workers(3), "optimizer", name, options("optimizer", name, NEEDED | SHORT))


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("name", plugins.names("optimizer"))
def test_an_algorithm_conforms_with_its_defaults(workers, name, size):
    assert_passes(workers(size), "optimizer", name, options("optimizer", name, NEEDED))


@pytest.mark.slow
@pytest.mark.parametrize("wire", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", plugins.having_option("optimizer", "wire"))
def test_an_algorithm_conforms_with_16_bits_on_the_wire(workers, name, wire):
    chosen = options("optimizer", name, NEEDED | SHORT | {"wire": wire})
    assert_passes(workers(3), "optimizer", name, chosen)


@pytest.mark.parametrize("name", sorted(set(plugins.names("policy")) - {"none"}))
def test_a_policy_conforms(workers, name):
    chosen = options("policy", name, {"schedule": "3:10,5:30,1:5", "every": 4, "largest": 48})
    assert_passes(workers(3), "policy", name, chosen)


@pytest.mark.parametrize("name", plugins.names("topology"))
def test_a_topology_conforms(workers, name):
    assert "for 1 to 64 ranks" in assert_passes(workers(3), "topology", name)["proof"].detail


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, n) for kind in ("dataset", "model") for n in plugins.names(kind)]
)
@pytest.mark.wide
def test_a_dataset_or_a_model_conforms(tmp_path, kind, name):
    small = options(kind, name, {"blocks": 1, "depth": 1})
    assert_passes(None, kind, name, samples.options(name, tmp_path) if kind == "dataset" else small)

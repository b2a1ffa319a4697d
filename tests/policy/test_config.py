import pytest

import shoal
from shoal.train import composing
from shoal.train.config import check


def chosen(folder, *arguments):
    found = []
    composing.for_each_job(
        [f"hydra.run.dir={folder}", *arguments],
        lambda settings, _: found.extend(check(settings).policy.choices),
    )
    return {choice.name: choice.options["every"] for choice in found}


@pytest.mark.parametrize(
    "both", ["auto_topology+noise_scale_batch", "[auto_topology, noise_scale_batch]"]
)
def test_each_of_several_policies_has_its_own_options(tmp_path, both):
    found = chosen(tmp_path, f"policy={both}", "policy.auto_topology.every=3")
    assert found == {"auto_topology": 3, "noise_scale_batch": 20}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("policy.budget=3", "It is an option of policy=auto_topology"),
        ("policy=auto_topology+nois_scale_batch", "Did you mean noise_scale_batch"),
        ("policy=auto_topology+auto_topology", "names a policy twice"),
        ("policy=auto_topology+noise_scale_batch policy.every=2", "policy.auto_topology.every"),
    ],
)
def test_a_mistake_in_choosing_policies_is_explained(tmp_path, arguments, message):
    with pytest.raises(shoal.ConfigError, match=message):
        chosen(tmp_path, *arguments.split())

import re

import pytest

import shoal
from shoal.check import Subject, command
from shoal.check.topology import TopologySuite, parse_cluster
from support.commands import SHOAL, run, write


def test_options_are_read_as_the_training_job_reads_them(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    algorithm, topology, dataset = command.parse(
        [
            "optimizer=adaptive_sgd",
            "optimizer.before_options={alpha:0.2}",
            "+optimizer.after_options.wire=null",
            "topology.parents=[0,0,1]",
            "topology=tree",
            "dataset=mnist",
            "dataset.path=~/my data",
        ]
    )
    assert algorithm.options == {"before_options": {"alpha": 0.2}, "after_options": {"wire": None}}
    assert (
        algorithm.companion("topology", "auto").parents == topology.options["parents"] == [0, 0, 1]
    )
    assert dataset.options == {"path": "/home/me/my data"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sma", "Cannot read sma. Write KIND=NAME"),
        ("algorithm=sma", "The kinds are optimizer, topology"),
        ("optimizer=sma workers=4", "Use --workers 4"),
        ("optimizer=smaa", "Did you mean sma"),
        ("optimizer=sma optimizer=sync_sgd", "one optimizer at a time"),
        ("optimizer.alpha=1", "Say which optimizer"),
        ("optimizer=sma optimizer.alhpa=1", "Did you mean alpha"),
        ("optimizer=sma optimizer.alpha=0,1", "Give one value"),
        ("optimizer=adaptive_sgd", "add optimizer.change_step=VALUE"),
    ],
)
def test_a_wrong_command_is_refused_before_any_worker_starts(arguments, message):
    with pytest.raises(shoal.ConfigError, match=message):
        command.check(arguments.split(), workers=3, timeout=10)


@pytest.mark.wide
def test_a_given_tree_chooses_the_number_of_workers_and_a_failure_sets_the_status(tmp_path):
    source = """
        import time, shoal
        class Stuck(shoal.Dataset):
            classes = 2
            def length(self, split):
                return 5
            def examples(self, split, indices):
                time.sleep(1000)
    """
    file = write(tmp_path / "datasets/stuck.py", source)
    tree = run(*SHOAL, "check", "topology=tree", "topology.parents=[1,1]")
    assert tree.returncode == 0 and ", on 2 workers\n  ok       proof" in tree.stdout, tree.stderr
    stuck = run(*SHOAL, "check", "dataset=stuck", "--timeout=1", SHOAL_PLUGIN_PATH=tmp_path)
    assert stuck.returncode == 1 and f"rank 0 is at {file}, line 8" in stuck.stdout
    assert "has not ended after 1 s" in stuck.stderr

    file.write_text(file.read_text().replace("return 5", "return 0"))
    empty = run(*SHOAL, "check", "dataset=stuck", SHOAL_PLUGIN_PATH=tmp_path)
    assert (empty.returncode, empty.stderr) == (1, "shoal: dataset stuck failed: sizes.\n")
    assert re.findall(r"^  (FAILED|not run)", empty.stdout, re.M) == ["FAILED", *["not run"] * 5]


def test_a_topology_is_planned_for_a_cluster_of_a_thousand_workers():
    suite = TopologySuite(Subject("topology", "auto"))
    # A host sends 2 * 127 of the 128 chunks, two of them to each other host.
    assert suite._plan(parse_cluster("128x8")).endswith(
        "from 256 bytes, 4 rounds (2 on the network) and up to 1.98x the data out of a host, "
        "1.98x into one, 0.0156x from one to another"
    )
    assert parse_cluster("2x1,1X3").hosts == (0, 1, 2, 2, 2)


@pytest.mark.parametrize(
    ("plugin", "cluster", "message"),
    [
        ("topology=auto", "128", "Write HOSTSxWORKERS"),
        ("topology=auto", "0x8", "Write HOSTSxWORKERS"),
        ("topology=auto", "1000x1000", "1000000 workers, and the limit is 4096"),
        ("optimizer=sma", "2x2", "is for a topology"),
    ],
)
def test_a_bad_cluster_is_refused(plugin, cluster, message):
    with pytest.raises(shoal.ConfigError, match=message):
        command.check([plugin], 3, 10, cluster)

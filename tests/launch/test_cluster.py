"""Every way to start on many hosts, and to lose one, on hosts made of namespaces."""

import json
import shutil
import signal
import sys
from pathlib import Path

import pytest

from support.commands import SHOAL, wait_until, write
from support.namespaces import finish

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
WAYS = ["hosts", "mpich", "open_mpi", "kungfu", "tf_config"]
ELEMENTS = 1 << 20

# Like the programs that were written for tf.distribute, it sets TF_CONFIG after its imports.
PREAMBLE = """
import json, os, pathlib, socket, sys, time
import numpy as np
import shoal
if "LATE_TF_CONFIG" in os.environ:
    os.environ["TF_CONFIG"] = os.environ["LATE_TF_CONFIG"]
"""
PLACES = f"""
total = shoal.all_reduce(np.full({ELEMENTS}, shoal.rank() + 1.0))
place = [shoal.rank(), shoal.size(), shoal.local_rank(), shoal.local_size(), socket.gethostname()]
pathlib.Path(f"place{{shoal.rank()}}").write_text(json.dumps([*place, *np.unique(total)]))
"""
FOR_EVER = """
shoal.barrier()
pathlib.Path(f"up{shoal.rank()}").touch()
while True:
    shoal.all_reduce(np.ones(1000))
    time.sleep(0.05)
"""
# Its cache is in /dev/shm, of which each host has its own.
FETCHED = """
import pathlib, socket, time
from shoal_plugins.datasets.mnist_sample import MNISTSample
class Fetched(MNISTSample):
    def __init__(self):
        super().__init__()
        if not pathlib.Path("/dev/shm/fetched").exists():
            print(socket.gethostname(), file=open("downloads", "a"))
            time.sleep(0.5)
            pathlib.Path("/dev/shm/fetched").touch()
"""


def start(way, hosts, slots, folder, command, leave_out=None, tf_variable="LATE_TF_CONFIG", **more):
    """The processes that a user would start, from the first host's to the last's."""
    listed = ",".join(f"{name}:{count}" for name, count in zip(hosts.names, slots, strict=True))
    size = sum(slots)
    if way == "hosts":
        starts = [(0, [*SHOAL, "run", "--hosts", listed], {})]
    elif way == "mpich":
        starts = [(0, [BIN / "mpiexec", "-hosts", listed, "-n", size], {})]
    elif way == "open_mpi":
        if not shutil.which("mpiexec.openmpi"):
            pytest.skip("Open MPI is not installed")
        options = ["--allow-run-as-root", "-H", listed, "-n", size, "--bind-to", "none"]
        options += ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self", "-x", "MPI4PY_LIBMPI"]
        starts = [(0, ["mpiexec.openmpi", *options], {"MPI4PY_LIBMPI": "libmpi.so.40"})]
    elif way == "kungfu":
        listed = ",".join(f"{a}:{n}" for a, n in zip(hosts.addresses, slots, strict=True))
        run = [BIN / "kungfu-run", "-np", size, "-H", listed, "-nic", "eth0"]
        starts = [(k, run, {}) for k in range(len(slots))]
    else:
        tasks = [(k, 2222 + i) for k, count in enumerate(slots) for i in range(count)]
        cluster = {"worker": [f"{hosts.addresses[k]}:{port}" for k, port in tasks]}
        configs = [
            {"cluster": cluster, "task": {"type": "worker", "index": i}} for i in range(size)
        ]
        starts = [(k, [], {tf_variable: json.dumps(configs[i])}) for i, (k, _) in enumerate(tasks)]
    return [
        hosts.start(k, *launcher, *command, cwd=folder, **variables, **more)
        for k, launcher, variables in starts
        if k != leave_out
    ]


def script(folder, source):
    return [sys.executable, write(folder / "script.py", PREAMBLE + source)]


def succeed(processes):
    results = [finish(process, 150) for process in processes]
    assert not any(r.returncode for r in results), "\n".join(r.stderr for r in results)
    return results


def all_up(folder, size):
    return wait_until(lambda: len(list(folder.glob("up*"))) == size, 90)


def nothing_left(hosts, seconds=10):
    return wait_until(lambda: not hosts.processes(), seconds)


@pytest.mark.parametrize("slots", [(2, 2), (1, 3, 2)], ids=str)
@pytest.mark.parametrize("way", WAYS)
def test_every_way_gives_one_job_with_the_right_places(make_hosts, tmp_path, way, slots):
    hosts, size = make_hosts(len(slots)), sum(slots)
    succeed(start(way, hosts, slots, tmp_path, script(tmp_path, PLACES)))
    seats = [(local, count, f"host{k}") for k, count in enumerate(slots) for local in range(count)]
    for rank, seat in enumerate(seats):
        found = json.loads((tmp_path / f"place{rank}").read_text())
        assert found == [rank, size, *seat, size * (size + 1) / 2]
    assert all(min(hosts.traffic(k)) > 8 * ELEMENTS for k in range(len(slots)))
    assert nothing_left(hosts)


@pytest.mark.parametrize("way", ["hosts", "mpich", "tf_config"])
def test_training_makes_one_run_with_no_shared_folder(make_hosts, tmp_path, monkeypatch, way):
    hosts, other = make_hosts(2), int(way != "hosts")
    (tmp_path / "outputs").mkdir()
    assert not hosts.run(other, "mount", "-rt", "tmpfs", "none", tmp_path / "outputs").returncode
    write(tmp_path / "plugins/datasets/fetched.py", FETCHED)
    monkeypatch.setenv("SHOAL_PLUGIN_PATH", str(tmp_path / "plugins"))
    command = [*SHOAL, "train", "model=slp", "dataset=fetched", "train.steps=20"]
    if way == "hosts":  # from the host that is listed last
        processes = [hosts.start(1, *command, "hosts=host0:2,host1:1", cwd=tmp_path)]
    else:
        processes = start(way, hosts, (1, 2), tmp_path, command, tf_variable="TF_CONFIG")
    succeed(processes)
    (folder,) = tmp_path.glob("outputs/*/*")
    summary = json.loads((folder / "summary.json").read_text())
    assert (summary["workers"], summary["steps"]) == (3, 20)
    assert len(list(tmp_path.rglob("offline-run-*"))) == 1
    assert sorted((tmp_path / "downloads").read_text().split()) == hosts.names
    assert nothing_left(hosts)


@pytest.mark.parametrize("way", ["mpich", "tf_config"])
def test_a_run_that_rank_0_refuses_ends_everywhere(make_hosts, tmp_path, way):
    hosts = make_hosts(2)
    command = [*SHOAL, "train", "sed=1"]
    processes = start(way, hosts, (1, 1), tmp_path, command, tf_variable="TF_CONFIG")
    results = [finish(process, 60) for process in processes]
    assert all(result.returncode for result in results)
    assert results[0].stderr.count("Did you mean seed?") == 1
    assert nothing_left(hosts)


def test_the_folder_and_environment_reach_other_hosts_but_no_command_line(make_hosts, tmp_path):
    hosts = make_hosts(3)
    topology = """
        from shoal_plugins.topologies.ring import Ring
        class Mine(Ring):
            pass
    """
    write(tmp_path / "my plugins/topologies/mine.py", topology)
    source = """
import psutil
shoal.barrier()
lines = [" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"])]
token = os.environ["TOKEN"]
topology = type(shoal.world().topology).__name__
print(os.getcwd(), token, any(token in line for line in lines), topology)
print("to stderr", os.getenv("OMP_NUM_THREADS"), os.getenv("NCCL_SOCKET_IFNAME"), file=sys.stderr)
shoal.barrier()
"""
    write(tmp_path / "hosts", "host1 slots=1\nhost2 slots=1\n")
    command = [*SHOAL, "run", "--hostfile", "hosts", "--topology", "mine"]
    variables = {"TOKEN": "s3 $cret'", "SHOAL_PLUGIN_PATH": "my plugins", "OMP_NUM_THREADS": 7}
    (result,) = succeed(
        [hosts.start(0, *command, *script(tmp_path, source), cwd=tmp_path, **variables)]
    )
    assert sorted(result.stdout.splitlines()) == [
        f"[{rank}] {tmp_path} s3 $cret' False Mine" for rank in range(2)
    ]
    assert sorted(result.stderr.splitlines()) == [f"[{rank}] to stderr 7 None" for rank in range(2)]
    assert "cret" not in (hosts.folder / "ssh.log").read_text()


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        ("shoal.barrier(); raise KeyError('lost')", "rank 3 on host1 raised KeyError: 'lost'"),
        ("shoal.barrier(); os.kill(os.getpid(), 9)", "rank 3 on host1 was killed by signal 9"),
        ("sys.exit(0)", "rank 3 on host1 exited early"),
    ],
)
def test_a_failure_on_another_host_is_the_one_shown(make_hosts, tmp_path, fault, verdict):
    hosts = make_hosts(2)
    command = script(tmp_path, f"if shoal.rank() == 3: {fault}\n{FOR_EVER}")
    result = finish(*start("hosts", hosts, (2, 2), tmp_path, command), 60)
    assert result.returncode and f"shoal: {verdict}" in result.stderr
    assert ("[3] Traceback" in result.stderr) == ("raise" in fault)
    assert nothing_left(hosts)


def test_a_failure_reaches_hosts_that_were_started_apart(make_hosts, tmp_path):
    hosts = make_hosts(3)
    command = script(tmp_path, "time.sleep(1 if shoal.rank() == 2 else 100); raise KeyError")
    first, second, third = (
        finish(p, 60) for p in start("kungfu", hosts, [1] * 3, tmp_path, command)
    )
    assert first.returncode == second.returncode == third.returncode == 1
    assert "rank 2 on 10.77.0.3 raised KeyError" in first.stderr
    assert "see the output on host 10.77.0.1" in second.stderr
    assert nothing_left(hosts)


@pytest.mark.parametrize(
    ("way", "missing"),
    [("hosts", 2), ("kungfu", 2), ("kungfu", 0), ("tf_config", 2), ("tf_config", 0)],
)
def test_a_missing_host_is_named(make_hosts, tmp_path, way, missing):
    hosts = make_hosts(3)
    hosts.cut(missing)
    command = script(tmp_path, FOR_EVER)
    processes = start(way, hosts, [1] * 3, tmp_path, command, missing, SHOAL_START_TIMEOUT=8)
    results = [finish(process, 60) for process in processes]
    assert all(result.returncode for result in results)
    name = hosts.names[missing] if way == "hosts" else hosts.addresses[missing]
    assert f"host {name}" in results[0].stderr
    assert nothing_left(hosts)


@pytest.mark.parametrize(
    ("way", "loss"), [("hosts", "cut"), ("hosts", "crash"), ("kungfu", "cut"), ("tf_config", "cut")]
)
def test_a_lost_host_is_named_and_both_sides_end(make_hosts, tmp_path, way, loss):
    hosts = make_hosts(2)
    command = script(tmp_path, FOR_EVER)
    processes = start(way, hosts, (2, 1), tmp_path, command, SHOAL_HOST_TIMEOUT=4)
    assert all_up(tmp_path, 3)
    getattr(hosts, loss)(1)
    results = [finish(process, 30) for process in processes]
    assert all(result.returncode for result in results)
    assert f"host {'host1' if way == 'hosts' else '10.77.0.2'}" in results[0].stderr
    assert nothing_left(hosts)


def test_idle_workers_beyond_a_cut_end_too(make_hosts, tmp_path):
    hosts = make_hosts(2)
    command = script(tmp_path, "pathlib.Path(f'up{shoal.rank()}').touch(); time.sleep(100)")
    (job,) = start("hosts", hosts, (1, 1), tmp_path, command, SHOAL_HOST_TIMEOUT=3)
    assert all_up(tmp_path, 2)
    hosts.cut(1)
    assert "host host1 has been silent for 3 s" in finish(job, 30).stderr
    assert nothing_left(hosts)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_the_launcher_stops_every_host(make_hosts, tmp_path, number):
    hosts = make_hosts(2)
    (job,) = start("hosts", hosts, (1, 2), tmp_path, script(tmp_path, FOR_EVER))
    assert all_up(tmp_path, 3)
    job.send_signal(number)
    assert finish(job, 20).returncode == (130 if number == signal.SIGINT else -9)
    assert nothing_left(hosts)


def test_only_mpiexec_listens_beyond_the_chosen_interface(make_hosts, tmp_path):
    hosts = make_hosts(2)
    start("kungfu", hosts, (1, 1), tmp_path, script(tmp_path, FOR_EVER))
    assert all_up(tmp_path, 2)
    beyond = [
        [port for port in hosts.listeners(k) if not port.startswith(f"{hosts.addresses[k]}:")]
        for k in range(2)
    ]
    assert beyond == [["0.0.0.0:38080"], []]


def test_training_goes_on_without_a_host_that_has_died(make_hosts, tmp_path):
    hosts = make_hosts(3)
    settings = ["model=slp", "train.steps=600", "checkpoint.every=20", "train.global_batch_size=60"]
    command = [*SHOAL, "train", *settings, "hosts=host0,host1,host2", "restarts=1"]
    job = hosts.start(0, *command, "hydra.run.dir=run", cwd=tmp_path, SHOAL_HOST_TIMEOUT=8)
    assert wait_until((tmp_path / "run/checkpoint.zip").exists, 120)
    hosts.crash(1)
    (result,) = succeed([job])
    assert "host host1" in result.stderr and "restart 1 of 1, with 2 workers" in result.stderr
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["workers"], summary["steps"]) == (2, 600)
    assert nothing_left(hosts)

"""Lists of hosts, and a worker's place under each launcher."""

import json
import os
import sys

import pytest

from shoal import ConfigError, environment
from shoal.launch import cores, gpus
from shoal.launch.hosts import Host, fill, parse_hosts, read_hostfile
from support.commands import SHOAL, run, succeed, write

TWO = [Host("a", 4), Host("me@b.example", 2)]
BATCH_SCRIPT = {
    "SLURM_JOB_ID": "7",
    "SLURM_NTASKS": "7",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
    "SLURM_TASKS_PER_NODE": "2(x2),3",
}
STEP = BATCH_SCRIPT | {
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2),3",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
}
MPICH = {"PMI_RANK": "2", "PMI_SIZE": "3", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"}
OPEN_MPI = dict(zip(environment.VARIABLES["Open MPI's mpiexec"], "1412", strict=True))


def tf_config(kind, index, **cluster):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})}


@pytest.mark.parametrize(
    "data",
    [
        b"a:4\nme@b.example:2",
        b"\xef\xbb\xbf# ours\r\n\r\n a\tslots = 4  max_slots=8 # big\r\nme@b.example slots=2\r\n",
        "a:4\r\nme@b.example:2\r\n".encode("utf-16"),
        b"a\na\nme@b.example\na\na\nme@b.example\n",
        b"a 4\rme@b.example\xc2\xa02\r",
        b"a:4, me@b.example:2,\n",
        b"# caf\xe9\na slots=4 public_addr=a.example\nme@b.example:2:public\n",
    ],
)
def test_hostfiles_as_people_save_them(tmp_path, data):
    (tmp_path / "hosts").write_bytes(data)
    assert read_hostfile(str(tmp_path / "hosts")) == TWO


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"# none\n", "lists no host"),
        (b"a\nb slots=many\n", "line 2: 'b:many' is not a host"),
        (b"a:0", "is not a host"),
        (b"node[1-4]", "is not a host"),
        (b"-oProxyCommand", "is not a host"),
        (b"a\n" * 600_000, "larger than 1 MB"),
    ],
    ids=range(6),
)
def test_a_bad_hostfile_is_refused(tmp_path, data, message):
    (tmp_path / "hosts").write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_hostfile(str(tmp_path / "hosts"))


def test_workers_fill_the_hosts_in_order():
    assert parse_hosts("a:4, me@b.example:2") == TWO
    assert fill(TWO, 5) == [TWO[0], Host("me@b.example", 1)]
    assert fill(TWO, 3) == [Host("a", 3)]
    with pytest.raises(ConfigError, match="7 workers are more than the hosts' 6 slots"):
        fill(TWO, 7)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (BATCH_SCRIPT, (None, 0, 1, 0, 1)),
        (STEP | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"}, (None, 0, 1, 0, 1)),
        (STEP | {"PMI_RANK": "5", "PMI_SIZE": "7"}, ("srun", 5, 7, 1, 3)),
        (STEP | MPICH, ("MPICH's mpiexec", 2, 3, 0, 1)),
        (STEP | OPEN_MPI, ("Open MPI's mpiexec", 1, 4, 1, 2)),
        (STEP | MPICH | {"PMI_RANK": "0", "PMI_SIZE": "1"}, (None, 0, 1, 0, 1)),
        (tf_config("worker", 1, worker=["b:1", "a:2"], chief=["a:1"]), ("TF_CONFIG", 2, 3, 1, 2)),
        (
            tf_config("worker", 1, worker=["a:1", "b:1"]) | {"PMI_SIZE": "2"},
            ("TF_CONFIG", 1, 2, 0, 1),
        ),
        (tf_config("evaluator", 0, worker=["a:1", "b:1"]), (None, 0, 1, 0, 1)),
        (tf_config("worker", 0, worker=["a:1"]), (None, 0, 1, 0, 1)),
        ({"TF_CONFIG": ""}, (None, 0, 1, 0, 1)),
    ],
)
def test_a_workers_place_under_each_launcher(variables, expected):
    assert environment.placement(variables) == expected


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, "a launcher that Shoal does not know"),
        ({"TF_CONFIG": "{'cluster': {}}"}, "double quotes"),
        (tf_config("worker", 2, worker=["a:1", "b:1"]), "has no task"),
        (tf_config("worker", 0, worker=["a", "b"]), "'a' is not HOST:PORT"),
        (tf_config("worker", 0, worker=["a:1"], ps=["b:1"]), "no parameter servers"),
    ],
)
def test_an_unclear_place_is_refused(variables, message):
    with pytest.raises(ConfigError, match=message):
        environment.placement(variables)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run -n 2 true", "one of 7 workers of srun, not of 2"),
        ("run --hosts a:7 true", "leave out the list of hosts"),
        ("run --restarts 1 true", "cannot restart"),
        ("train -m seed=1,2", "not a multirun"),
    ],
)
def test_a_rank_of_another_launcher_starts_no_job_of_its_own(arguments, message):
    result = run(*SHOAL, *arguments.split(), **STEP)
    assert result.returncode == 1 and message in result.stderr


@pytest.mark.parametrize("missing", [False, True])
def test_a_rank_that_mpi_does_not_know_never_runs_alone(tmp_path, missing):
    if missing:
        write(tmp_path / "mpi4py.py", "raise ImportError('no mpi4py')")
    source = "import shoal; print(shoal.all_reduce(1))"
    loopback = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo"}
    result = run(sys.executable, "-c", source, cwd=tmp_path, **STEP, **loopback)
    assert result.returncode == 1 and not result.stdout
    assert ("shoal[mpi]" if missing else "rank 5 of 7") in result.stderr


def test_tf_config_after_the_first_collective_is_refused():
    (text,) = tf_config("worker", 0, worker=["127.0.0.1:1", "127.0.0.1:2"]).values()
    source = (
        f"import os, shoal; shoal.barrier(); os.environ['TF_CONFIG'] = '{text}'; shoal.barrier()"
    )
    assert "Set TF_CONFIG before" in run(sys.executable, "-c", source).stderr


def test_a_job_on_one_host_opens_no_socket_even_in_a_batch_script():
    source = """
import psutil, shoal, sys
shoal.barrier()
launcher = psutil.Process().parent().parent()
job = [launcher, *launcher.children(recursive=True)]
sockets = [found for process in job for found in process.net_connections()]
print(shoal.size(), len(job), sockets, "mpi4py" in sys.modules)
shoal.barrier()
"""
    command = [*SHOAL, "run", "--hosts", "localhost:2", sys.executable, "-c", source]
    lines = succeed(*command, **BATCH_SCRIPT).stdout.splitlines()
    assert sorted(lines) == ["[0] 2 4 [] False", "[1] 2 4 [] False"]


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    write(tmp_path / "nvidia-smi", "#!/bin/sh\necho GPU-a; echo GPU-b\n").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    for name in ("CUDA_VISIBLE_DEVICES", "TF_FORCE_GPU_ALLOW_GROWTH", "NCCL_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ["GPU-a", "GPU-b", "GPU-a"]),
        ({"CUDA_VISIBLE_DEVICES": "5, 2,MIG-x,7"}, ["5", "2", "MIG-x"]),
        ({"CUDA_VISIBLE_DEVICES": "1,-1,0"}, ["1", "1", "1"]),
        ({"CUDA_VISIBLE_DEVICES": ""}, [None] * 3),
        ({"SHOAL_ALL_GPUS": "1"}, [None] * 3),
    ],
)
def test_gpus_go_by_local_rank(two_gpus, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert [share.get("CUDA_VISIBLE_DEVICES") for share in gpus.divide(3)] == expected


def test_workers_get_their_gpu_under_any_launcher(two_gpus):
    echo = "echo $CUDA_VISIBLE_DEVICES $TF_FORCE_GPU_ALLOW_GROWTH $NCCL_SOCKET_IFNAME"
    lines = succeed(*SHOAL, "run", "sh", "-c", echo).stdout.splitlines()
    assert sorted(lines) == ["[0] GPU-a true lo", "[1] GPU-b true lo"]
    source = f"import os, shoal; os.system('{echo}')"
    assert succeed(sys.executable, "-c", source, **OPEN_MPI).stdout == "GPU-b true\n"


def test_two_hosts_on_loopback():
    source = "import shoal as s; print(s.local_rank(), s.local_size(), s.all_reduce(s.rank()))"
    command = [*SHOAL, "run", "--hosts", "127.0.0.1:2,127.0.0.2", sys.executable, "-c", source]
    assert sorted(succeed(*command).stdout.splitlines()) == ["[0] 0 2 3", "[1] 1 2 3", "[2] 0 1 3"]


@pytest.mark.parametrize("bound", [False, True])
def test_a_worker_of_another_launcher_takes_its_cores_unless_it_is_bound(bound):
    cpus = cores.usable_cpus()[:2]
    if len(cpus) < 2 or cores.cpu_quota() < 2:
        pytest.skip("needs two cores")
    source = (
        "import os, shoal; print(os.environ['TF_NUM_INTRAOP_THREADS'], *os.sched_getaffinity(0))"
    )
    launcher = ["taskset", "-c", f"{cpus[0]},{cpus[1]}", "timeout", "60"]
    binding = ["taskset", "-c", cpus[0]] if bound else []
    place = ["env", "-u", "TF_NUM_INTRAOP_THREADS", *map("=".join, OPEN_MPI.items())]
    result = succeed(*launcher, *place, *binding, sys.executable, "-c", source)
    assert result.stdout == f"1 {cpus[0] if bound else cpus[1]}\n"

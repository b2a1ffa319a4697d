"""The batch example, on a Slurm of its own whose nodes are namespaces."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from support.commands import ROOT, wait_until, write

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("slurmd"), reason="Slurm is not installed"),
]


@pytest.fixture
def slurm(make_hosts, tmp_path):
    """Runs a command on the first of two nodes."""
    hosts, folder = make_hosts(2), tmp_path / "slurm"
    plugins = next(Path(shutil.which("slurmd")).parents[1].glob("lib*/**/auth_none.so")).parent
    settings = f"""
        ClusterName=test
        SlurmctldHost=host0
        AuthType=auth/none
        CredType=cred/none
        SlurmUser=root
        PluginDir={plugins}
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        SelectTypeParameters=CR_CPU
        SlurmdParameters=config_overrides
        StateSaveLocation={folder}
        SlurmdSpoolDir={folder}/%n
        SlurmctldPidFile={folder}/controller.pid
        SlurmdPidFile={folder}/%n.pid
        SlurmctldLogFile={folder}/controller.log
        SlurmdLogFile={folder}/%n.log
        NodeName=host[0-1] CPUs=2
        PartitionName=all Nodes=ALL Default=YES
    """
    conf = write(folder / "slurm.conf", settings)
    write(folder / "cgroup.conf", "CgroupPlugin=cgroup/v1\n")  # which is then never used
    assert hosts.run(0, "slurmctld", SLURM_CONF=conf).returncode == 0
    for node in range(2):
        hosts.run(node, "slurmd", "-d", shutil.which("slurmstepd"), SLURM_CONF=conf)

    def run(*command):
        return hosts.run(0, *command, cwd=tmp_path, timeout=120, SLURM_CONF=conf)

    assert wait_until(lambda: run("sinfo", "-ho", "%D %t").stdout == "2 idle\n", 30)
    return run


def test_srun_gives_one_job_or_says_why_not(slurm):
    source = "import shoal as s; print(s.rank(), s.local_rank(), s.local_size(), s.all_reduce(1))"
    tasks = ["-N2", "-n3", "--kill-on-bad-exit", sys.executable, "-c", source]
    result = slurm("srun", "--mpi=pmi2", *tasks)
    assert sorted(result.stdout.splitlines()) == ["0 0 2 3", "1 1 2 3", "2 0 1 3"], result.stderr
    result = slurm("srun", "--mpi=none", *tasks)
    assert result.returncode and not result.stdout and "pmi2 for MPICH" in result.stderr


def test_the_batch_example_saves_when_told_to_stop_and_continues(slurm, tmp_path):
    settings = ["model=slp", "train.epochs=1000", "wandb.mode=offline"]
    job = slurm("sbatch", "--parsable", ROOT / "examples/train.sbatch", *settings).stdout.strip()
    folder, log = tmp_path / f"outputs/slurm-{job}", tmp_path / f"slurm-{job}.out"
    assert wait_until((folder / "metrics.jsonl").exists, 120), log.read_text()
    slurm("scancel", "--signal=TERM", job)
    assert wait_until(lambda: not slurm("squeue", "-h").stdout, 60)
    assert (folder / "checkpoint.zip").exists(), log.read_text()
    assert json.loads((folder / "status.json").read_text())["state"] == "stopped"
    assert "workers: 4" in (folder / "config.yaml").read_text()
    assert list(tmp_path.glob("outputs/*")) == [folder]

    # Slurm holds a requeued job back for two minutes, so the next job stands in for it.
    folder = folder.rename(folder.with_name(f"slurm-{int(job) + 1}"))
    before = (folder / "metrics.jsonl").read_text()
    slurm("sbatch", "--ntasks-per-node=1", ROOT / "examples/train.sbatch")
    assert wait_until(lambda: (folder / "metrics.jsonl").stat().st_size > len(before), 120)
    assert (folder / "metrics.jsonl").read_text().startswith(before.rpartition("\n{")[0])
    assert "workers: 2" in (folder / "config.yaml").read_text()

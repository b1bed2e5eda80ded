"""A private Slurm of two nodes, with a partition whose jobs preempt the other's, and one that has a third node."""

import os
import re
import subprocess
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.cluster.conftest import ROOT
from tests.support.waiting import until

# The version that unpack-slurm.sh provides.
RECENT = "24.11"
CONFIG = """\
ClusterName=tests
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
KillWait=15
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1
TaskPlugin=task/affinity
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=n[1-3] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[17001-17003] CPUs=2 RealMemory=8 Gres=gpu:2
PartitionName=low Nodes=n[1-2] Default=YES PriorityTier=1 GraceTime=20
PartitionName=high Nodes=n[1-2] PriorityTier=2 PreemptMode=OFF
PartitionName=cancel Nodes=n[1-2] PriorityTier=1 PreemptMode=CANCEL
PartitionName=wide Nodes=ALL PriorityTier=1
PrivateData=nodes
"""


class Slurm:
    def __init__(self, folder, unpacked):
        self.environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        self._daemons = {}
        self._node_options = []
        if unpacked:
            self.environment["PATH"] = f"{unpacked}/bin:{os.environ['PATH']}"
            self._node_options = ["-d", f"{unpacked}/bin/slurmstepd"]

    def start(self, name, *command):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
        self._daemons[name] = psutil.Popen(command, env=self.environment, **quiet)

    def start_node(self, node):
        self.start(node, "slurmd", "-D", *self._node_options, "-N", node)

    def kill(self, name):
        daemon = self._daemons.pop(name)
        daemon.kill()
        daemon.wait()

    def shut_down(self):
        for name in list(reversed(self._daemons)):
            self.kill(name)

    def wait_until_idle(self):
        states = partial(self.call, "sinfo", "--noheader", "--partition=wide", "--format=%D %t")
        until(lambda: states().strip() == "3 idle", 30, states)

    def call(self, *command, cwd=ROOT):
        result = subprocess.run([*map(str, command)], env=self.environment, cwd=cwd, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def submit(self, folder, *arguments):
        return self.sbatch(folder, "--gpus-per-node=1", *arguments)

    def sbatch(self, folder, *arguments):
        number = self.call("sbatch", "--parsable", f"--output={folder}/%j.out", *arguments).strip()
        return Job(self, number, folder / f"{number}.out")

    @property
    def version(self):
        return self.call("srun", "--version").split()[-1]

    @property
    def state_after_grace(self):
        """What a job that has once been in GraceTime is recorded as when it succeeds."""
        return "PREEMPTED" if self.version >= "24.05" else "COMPLETED"

    def lose_node(self, job, node):
        """Kill a node's slurmd and all that the job runs there, and have Slurm find the node down.

        A dead node reports nothing, so its slurmstepds go first, and no process sees another die.
        """
        tasks = [process for process in psutil.process_iter() if _place(process) == (job.number, node)]
        assert tasks
        reporters = {parent for task in tasks if (parent := task.parent()) and "slurmstepd" in parent.name()}
        for process in [*reporters, *tasks]:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        for process in [*reporters, *tasks]:
            with suppress(psutil.NoSuchProcess):  # it died with its parent
                process.kill()
        self.kill(node)
        self.call("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    def restore_node(self, node):
        self.start_node(node)
        self.call("scontrol", "update", f"NodeName={node}", "State=RESUME")

    def clear(self):
        self.call("scancel", "--user=root")
        until(lambda: not self.call("squeue", "--noheader"))
        for node in set(self.call("sinfo", "--noheader", "--Node", "--states=down", "--format=%N").split()):
            self.restore_node(node)
        self.wait_until_idle()  # or a job with a range of nodes could start on fewer


def _place(process):
    with suppress(psutil.Error):
        variables = process.environ()
        return variables.get("SLURM_JOB_ID"), variables.get("SLURMD_NODENAME")


class Job:
    def __init__(self, slurm, number, log):
        self._slurm, self.number, self._log = slurm, number, log

    def __getitem__(self, field):
        return re.search(
            rf"\b{field}=(.*?)(?: \w+=|$)", self._slurm.call("scontrol", "show", "job", self.number), re.M
        )[1]

    def log(self):
        return self._log.read_text() if self._log.exists() else ""

    def until(self, condition):
        return until(condition, 180, self.log)

    def end(self):
        """Its state and how often it was requeued, once it has left the queue."""
        self.until(lambda: self["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED"))
        return self["JobState"], int(self["Restarts"])


def training(job, run, attempt):
    """Wait until that attempt has taken two steps of its own."""
    job.until(lambda: len(run.events("ready")) >= attempt)
    step = run.dir.status().step
    job.until(lambda: run.dir.status().step >= step + 2)


def unpacked_slurm(version):
    """The folder that holds a version of Slurm, or None for the installed one. TEST_SLURM overrides the version."""
    asked = os.environ.get("TEST_SLURM")
    version = asked or version
    if version == "installed":
        return None
    folder = Path(f"/opt/slurm-{version}")
    if not folder.exists():
        give_up = pytest.fail if asked else pytest.skip
        give_up(f"{folder} is missing. tests/cluster/unpack-slurm.sh provides {RECENT}.")
    return folder


@contextmanager
def slurm_cluster(folder: Path, version="installed"):
    unpacked = unpacked_slurm(version)
    config = CONFIG.format(folder=folder)
    cgroups = "cgroup/v1"  # v2 would ask the host's systemd about our pids
    if unpacked:
        config += f"PluginDir={unpacked}/plugins\n"
        cgroups = "disabled"
    (folder / "slurm.conf").write_text(config)
    (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")  # counted, never used
    (folder / "cgroup.conf").write_text(f"CgroupPlugin={cgroups}\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    slurm = Slurm(folder, unpacked)
    try:
        files = {"socket": "sock", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{name}={folder}/munge.{end}" for name, end in files.items()]
        slurm.start("munge", "munged", "--foreground", "--force", *options)
        until((folder / "munge.sock").exists)
        slurm.start("controller", "slurmctld", "-D")
        for node in ("n1", "n2", "n3"):
            slurm.start_node(node)
        slurm.wait_until_idle()
        assert not unpacked or slurm.version.startswith(unpacked.name.removeprefix("slurm-"))
        yield slurm
        slurm.clear()
    finally:
        slurm.shut_down()

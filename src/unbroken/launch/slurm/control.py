"""Asks Slurm's controller, through its own commands."""

import os
import re
import socket
import subprocess
from typing import NamedTuple

import tenacity

from unbroken.errors import RunFailed, UserError

_TRIES = 4


class Denied(RunFailed):
    """The site does not allow this user the request."""


@tenacity.retry(
    retry=tenacity.retry_if_exception(lambda error: type(error) is RunFailed),
    wait=tenacity.wait_exponential(),
    stop=tenacity.stop_after_attempt(_TRIES),
    reraise=True,
)
def ask(*command: str) -> str:
    """Run one of Slurm's commands and return its output. A busy controller times out, so it gets a few tries."""
    return _ask_once(*command)


def _ask_once(*command: str) -> str:
    environment = os.environ | {"SLURM_TIME_FORMAT": "%s"}
    try:
        answer = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise UserError(f"Slurm's {command[0]} is not on the PATH of this node.") from None
    if answer.returncode == 0:
        return answer.stdout
    failure = f"`{' '.join(command)}` failed: {answer.stderr.strip()}"
    if "permission denied" in answer.stderr.lower():
        raise Denied(failure)
    raise RunFailed(failure)


def fields(record: str) -> dict[str, str]:
    """Parse what `scontrol show` prints. A field's first value counts, since free text comes late in a record."""
    pairs = re.findall(r"(?:^|\s)([\w/:]+)=(\S*)", record)
    return dict(reversed(pairs))


def job_record(job_id: str) -> dict[str, str]:
    """Return a job's fields, without its name, which is free text. Times are in seconds since the epoch."""
    # One task of an array has the array's own id, for which scontrol prints every task.
    records = re.split(r"(?m)^(?=JobId=)", ask("scontrol", "show", "job", job_id))
    for record in records:
        if record.startswith(f"JobId={job_id} "):
            return fields(re.sub(r"JobName=.*", "", record))
    raise RunFailed(f"`scontrol show job {job_id}` does not list that job.")


def kill_wait() -> int:
    """Return the seconds that Slurm leaves between SIGTERM and SIGKILL."""
    setting = re.search(r"(?m)^KillWait\s*= (\d+)", ask("scontrol", "show", "config"))
    if not setting:
        raise RunFailed("`scontrol show config` does not list KillWait.")
    return int(setting[1])


def hostnames(nodes: str) -> list[str]:
    """Expand a list such as gpu[01-08]."""
    return ask("scontrol", "show", "hostnames", nodes).split()


def first_address(nodes: str) -> str:
    """Return where the first of a list such as gpu[01-08] listens.

    A node's name need not resolve, so names are used only where `PrivateData=nodes` hides the addresses.
    """
    name = hostnames(nodes)[0]
    try:
        return fields(ask("scontrol", "show", "node", name)).get("NodeAddr", name)
    except Denied:
        if name == os.environ.get("SLURMD_NODENAME"):
            return socket.gethostname()
        return name


class Node(NamedTuple):
    """Its `state` is plain `idle` only if it is not drained, reserved, out of reach or powered down."""

    name: str
    state: str
    cpus: int
    mib: int
    resources: str


def nodes_in(partitions: str | None) -> list[Node]:
    """List the nodes of these partitions, or of the default one."""
    options = [f"--partition={partitions}"] if partitions else []
    table = _ask_once("sinfo", "--noheader", "--Node", "--exact", "--format=%P %N %t %c %m %G", *options)
    nodes = {}
    for partition, name, state, cpus, mib, resources in map(str.split, table.splitlines()):
        if partitions or partition.endswith("*"):
            nodes[name] = Node(name, state, int(cpus), int(mib), resources)
    return list(nodes.values())

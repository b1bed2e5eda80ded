"""Asks Slurm's controller, through its own commands."""

import re
import subprocess
import time

from unbroken.errors import RunFailed, UserError

_TRIES = 4


def scontrol(*arguments: str) -> str:
    """A busy controller times requests out, so each is made a few times."""
    for number in range(_TRIES):
        time.sleep(2**number - 1)
        try:
            answer = subprocess.run(["scontrol", *arguments], capture_output=True, text=True, errors="replace")
        except FileNotFoundError:
            raise UserError("Slurm's scontrol is not on the PATH of this node.") from None
        if answer.returncode == 0:
            return answer.stdout
    raise RunFailed(f"`scontrol {' '.join(arguments)}` failed: {answer.stderr.strip()}")


def show(kind: str, name: str) -> dict[str, str]:
    """The fields of a job or a node. The line that holds a job's own name is left out, since that is free text."""
    lines = [line for line in scontrol("show", kind, name).splitlines() if not line.startswith("JobId=")]
    return dict(re.findall(r"(?:^|\s)(\w+)=(\S*)", "\n".join(lines))[::-1])


def first_address(nodes: str) -> str:
    """Where the first of a list such as gpu[01-08] listens. Its name need not resolve."""
    name = scontrol("show", "hostnames", nodes).split()[0]
    return show("node", name).get("NodeAddr", name)

"""Machines that run `unbroken node`. Each has its own address, name and process ids, and they share only a bridge."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil

from tests.support.waiting import until

STORE = "10.78.0.254"
SECRET = "the secret of the tests"
_NOBODY = "02:00:00:00:00:00"
# The first process of a machine waits for its network, and passes SIGTERM on.
_BOOT = 'hostname "$0"; echo booted; read -r _; "$@" & trap "kill $!" TERM; wait $!; code=$?; '
_BOOT += "[ $code -gt 128 ] && { wait $!; code=$?; }; exit $code"


def _ip(command, inside=None):
    enter = ["nsenter", "--target", str(inside.process.pid), "--net"] if inside else []
    subprocess.run([*enter, "ip", *command.split()], check=True)


class Host:
    def __init__(self, number, folder, arguments, environment):
        self.name, self.address = f"host{number}", f"10.78.0.{number}"
        self._log = folder / f"{self.name}.log"
        alone = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--fork", "--kill-child"]
        command = [*alone, "sh", "-c", _BOOT, self.name, sys.executable, "-m", "unbroken", "node", *map(str, arguments)]
        with self._log.open("w") as log:
            self.process = psutil.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=log, stderr=log)
        until(lambda: "booted" in self.log(), 30, self.log)
        _ip(f"link add name {self.name} type veth peer name eth0 netns {self.process.pid}")
        _ip(f"link set dev {self.name} master hosts up")
        for each in ("link set dev lo up", f"address add {self.address}/24 dev eth0", "link set dev eth0 up"):
            _ip(each, self)
        self.process.stdin.write(b"\n")
        self.process.stdin.close()

    def log(self):
        return self._log.read_text()

    @property
    def exit_code(self):
        return self.process.poll()

    def kill(self):
        """As a power cut does: no connection is closed."""
        if self.exit_code is None:
            with suppress(subprocess.CalledProcessError):  # it has just ended
                _ip(f"link set dev {self.name} down")
            self.process.kill()
            self.process.wait()

    def warn(self):
        self.process.children()[0].terminate()

    def listening(self):
        table = ["nsenter", "--target", str(self.process.pid), "--net", "ss", "--no-header", "--listening", "-nt"]
        return [line.split()[3] for line in subprocess.check_output(table, text=True).splitlines()]

    @contextmanager
    def frozen(self):
        processes = self.process.children(recursive=True)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        yield
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


class Hosts:
    """`arguments` are those of `unbroken node`."""

    def __init__(self, folder, arguments):
        self.folder, self.arguments = folder, arguments
        self.all = []

    def start(self, *arguments, secret=SECRET):
        environment = os.environ | {"UNBROKEN_SECRET": secret, "PYTHONUNBUFFERED": "1"}
        del environment["GLOO_SOCKET_IFNAME"]
        self.all.append(Host(len(self.all) + 1, self.folder, [*self.arguments, *arguments], environment))
        return self.all[-1]

    def living(self):
        return [host for host in self.all if host.exit_code is None]

    def named(self, node):
        return next(host for host in self.all if node.partition("-")[0] == host.name)

    def logs(self):
        return "".join(f"\n--- {host.name} ({host.exit_code})\n{host.log()[-3000:]}" for host in self.all)

    def until(self, condition, seconds=240):
        return until(condition, seconds, self.logs)

    @contextmanager
    def partitioned(self, side):
        """Drop all that these hosts and the others send to each other. Both sides still reach the store."""
        pairs = [(a, b) for a in self.living() for b in self.living() if (a in side) != (b in side)]
        for sender, receiver in pairs:
            _ip(f"neighbour replace {receiver.address} lladdr {_NOBODY} dev eth0", sender)
        yield
        for sender, receiver in pairs:
            _ip(f"neighbour delete {receiver.address} dev eth0", sender)


@contextmanager
def bridge():
    _ip("link add name hosts address 02:00:00:00:00:fe type bridge")
    _ip(f"address add {STORE}/24 dev hosts")
    _ip("link set dev hosts up")
    try:
        yield
    finally:
        _ip("link delete dev hosts")


@contextmanager
def hosts_of(folder, *arguments):
    hosts = Hosts(folder, arguments)
    try:
        yield hosts
    finally:
        for host in hosts.all:
            host.kill()
        until(lambda: not any(name.startswith("host") and name != "hosts" for name in psutil.net_if_addrs()))

"""The line between the controller and each of its agents: JSON messages, once both ends have proved the secret."""

import ipaddress
import json
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection as Framing
from multiprocessing.connection import answer_challenge, deliver_challenge
from typing import Any, Self

from unbroken.errors import RunFailed

# The variables that tell an agent where the controller listens, and the secret of this start of the job.
ADDRESS = "UNBROKEN_CONTROLLER_ADDRESS"
SECRET = "UNBROKEN_CONTROLLER_SECRET"
# Is set for ranks whose MASTER_ADDR is an address of rank 0's own machine, and not a name or a translation of one.
ONLY_ON_MASTER_ADDR = "UNBROKEN_ONLY_ON_MASTER_ADDR"
SECONDS_BETWEEN_BEATS = 1.0
# Where the processes of a job on one node listen.
LOOPBACK = "127.0.0.1"
# Debian gives a machine's own name this address, though other machines know it by another.
OWN_NAME_ADDRESS = "127.0.1.1"
_KEEPALIVE = {socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 2, socket.TCP_KEEPCNT: 5}

Message = dict[str, Any]


class Connection:
    """One end. `peer` is the other's address. Any thread may send."""

    def __init__(self, line: socket.socket) -> None:
        line.settimeout(None)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel answers these, so they find a machine that has gone even while slow work excuses its silence.
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            line.setsockopt(socket.IPPROTO_TCP, option, value)
        self.peer: str = line.getpeername()[0]
        self._line = line
        self._connection = Framing(line.dup().detach())
        self._sending = threading.Lock()

    @classmethod
    def to(cls, address: str, secret: str, seconds: float = 60, source: str | None = None) -> Self:
        """Call the controller from the address `source`, and wait so many seconds for it to answer."""
        host, _, port = address.rpartition(":")
        try:
            link = cls(socket.create_connection((host, int(port)), seconds, (source, 0) if source else None))
            if not link.has_news(seconds):
                link.hang_up()
                raise TimeoutError("it does not answer")
            answer_challenge(link._connection, secret.encode())
            deliver_challenge(link._connection, secret.encode())
        except (OSError, EOFError) as error:
            raise RunFailed(f"Cannot reach the launcher at {address} ({error}). Every node must be able to.") from error
        return link

    def admits(self, secret: str) -> bool:
        try:
            deliver_challenge(self._connection, secret.encode())
            answer_challenge(self._connection, secret.encode())
        except (AuthenticationError, AssertionError, EOFError, OSError):
            return False
        return True

    def send(self, kind: str, **details: Any) -> None:
        with self._sending, suppress(OSError):  # `receive` tells of a broken line
            self._connection.send_bytes(json.dumps({"kind": kind, **details}).encode())

    def has_news(self, seconds: float = 0) -> bool:
        return self._connection.poll(seconds)

    def receive(self) -> Message:
        """Wait for a message. Its kind is `gone` if the line is broken."""
        try:
            return json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            return {"kind": "gone"}

    def hang_up(self) -> None:
        with suppress(OSError):  # the other end has done so
            self._line.shutdown(socket.SHUT_RDWR)


class RpcServer:
    """Listens at `host`, and calls `deliver` on other threads with each message of each agent, the last `gone`.

    It answers a message that asks for an `echo` by itself, however busy its owner is.
    """

    def __init__(self, host: str, secret: str, deliver: Callable[[Connection, Message], None], port: int = 0) -> None:
        family, _, _, _, (address, *_) = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        if ipaddress.ip_address(address) == ipaddress.ip_address(OWN_NAME_ADDRESS):
            address = ""
        self._server = socket.create_server((str(address), port), family=family, backlog=socket.SOMAXCONN)
        self._secret = secret
        self._deliver = deliver
        self._links: set[Connection] = set()
        self._is_closed = False
        self.address = f"{host}:{self._server.getsockname()[1]}"
        threading.Thread(target=self._accept, name="rpc server", daemon=True).start()

    def close(self) -> None:
        self._is_closed = True
        with suppress(OSError):
            self._server.shutdown(socket.SHUT_RDWR)  # which wakes the thread that accepts
        self._server.close()
        for link in list(self._links):
            link.hang_up()

    def _accept(self) -> None:
        while not self._is_closed:
            with suppress(OSError):  # a caller that has hung up already
                link = Connection(self._server.accept()[0])
                threading.Thread(target=self._serve, args=(link,), name="agent", daemon=True).start()

    def _serve(self, link: Connection) -> None:
        self._links.add(link)
        is_open = not self._is_closed and link.admits(self._secret)
        while is_open:
            message = link.receive()
            if message.get("echo"):
                link.send("echo")
            self._deliver(link, message)
            is_open = message["kind"] != "gone"
        link.hang_up()
        self._links.discard(link)

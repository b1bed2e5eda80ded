import random
import socket
import time
from contextlib import suppress


def until(condition, seconds=120, detail=lambda: ""):
    """The condition's value, once it is true."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s\n{detail()}"
        time.sleep(0.1)
    return value


def answers(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def free_port():
    """One below those that the kernel hands out, so that no other socket gets it while a server starts."""
    while True:
        port = random.SystemRandom().randrange(10_000, 30_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port

"""The one address that a node listens on."""

import ipaddress
import socket
from contextlib import suppress

import psutil

from unbroken.errors import UserError
from unbroken.launch.rpc import OWN_NAME_ADDRESS

# Reserved for documentation, so only a default route leads there. Choosing a route sends nothing.
_ANYWHERE_ELSE = ("192.0.2.1", 9)


def own_address(named: str | None) -> tuple[str, str]:
    """Return the address that the user has `named`, or else the usual one, with the name of its interface."""
    interfaces = {
        each.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET
    }
    address = _resolved(named) if named else _usual(list(interfaces))
    if address != OWN_NAME_ADDRESS and ipaddress.ip_address(address).is_loopback:
        return address, "lo"
    if address not in interfaces:
        raise UserError(f"--address: {named} is {address}, but this machine's addresses are {', '.join(interfaces)}.")
    return address, interfaces[address]


def _resolved(name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError) as error:
        raise UserError(f"--address: cannot find an IPv4 address for {name}: {error}.") from error


def _usual(addresses: list[str]) -> str:
    """Return the address of the default route, or without one the machine's only address."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect(_ANYWHERE_ELSE)
        return probe.getsockname()[0]
    outer = [address for address in addresses if not ipaddress.ip_address(address).is_loopback] or addresses
    if len(outer) != 1:
        raise UserError(f"--address: name the one that the other nodes reach, of {', '.join(outer) or 'none'}.")
    return outer[0]

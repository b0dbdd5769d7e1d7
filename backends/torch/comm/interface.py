"""Chooses the network interface on which gloo listens.

Left alone, gloo takes the address of the machine's host name. Debian maps that to 127.0.1.1, where no other machine can
reach it.
"""

import ipaddress
import os
import socket
from typing import Any

import psutil

from equishard.errors import EquishardError

_VARIABLE = "GLOO_SOCKET_IFNAME"
_ARRIVED = "equishard/interface/arrived"
_ALL_ARRIVED = "equishard/interface/all arrived"
_REMOTE = "equishard/interface/remote"


def choose_interface(store: Any, master: str, ranks: int) -> None:
    """Set GLOO_SOCKET_IFNAME, unless the user has, to the interface that reaches `master`. Collective over `store`.

    On the master's own machine that may be loopback. If other machines take part, it is the one that reaches them.
    """
    own = None if _VARIABLE in os.environ else source_address(master)
    if own is not None and not _is_loopback(own):
        store.compare_set(_REMOTE, "", own)
    if store.add(_ARRIVED, 1) == ranks:
        store.set(_ALL_ARRIVED, "")
    if own is None:
        return
    if _is_loopback(own):
        store.wait([_ALL_ARRIVED])
        if store.check([_REMOTE]):
            own = source_address(store.get(_REMOTE).decode())
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in addresses):
            os.environ[_VARIABLE] = name


def source_address(host: str) -> str:
    """This machine's address on the route to `host`. Connecting a datagram socket sends nothing."""
    try:
        routes = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)
        family, kind, _, _, target = min(routes, key=lambda route: route[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError as error:
        raise EquishardError(
            f"This machine has no route to {host} ({error}). Set MASTER_ADDR to an address of the first machine that "
            f"all others can reach, or name the network interface in {_VARIABLE}."
        ) from error


def interface_advice() -> str:
    """For an error about ranks that cannot connect."""
    chosen = os.environ.get(_VARIABLE)
    where = f"the interface {chosen}" if chosen else "the address of this machine's host name"
    return (
        f"Gloo listens on {where}. If the other machines cannot reach that, set {_VARIABLE} to one that they can: "
        f"this machine has {', '.join(psutil.net_if_addrs())}."
    )


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback

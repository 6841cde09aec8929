"""The network interface of a job's collectives.

Left alone, gloo listens wherever the host's name points, which the other hosts may not reach.
"""

import os
import socket
from ipaddress import ip_address

import psutil

from tunefork._devices import Device
from tunefork._devices.masks import interface_variables


def pinned_to(address: str | None, device: Device, is_one_host: bool) -> dict[str, str]:
    """The variables that name the interface with this address, apart from those that the user has set."""
    for interface, addresses in psutil.net_if_addrs().items():
        if any(own.address.partition("%")[0] == address for own in addresses):
            return {name: interface for name in interface_variables(device, is_one_host) if name not in os.environ}
    return {}


def own_address_towards(host: str) -> str | None:
    """As that host reaches this one. None where its name does not tell."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # For a datagram socket this only looks up the route, and sends nothing.
            address: str = probe.getsockname()[0]
    except OSError:
        return None  # Joining the ranks then says that the host cannot be reached.
    # A host's own name often means loopback to itself alone.
    is_alias = ip_address(address).is_loopback and host not in (target[0], "localhost")
    return None if is_alias else address

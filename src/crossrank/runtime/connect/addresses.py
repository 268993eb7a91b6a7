"""The address at which other hosts reach this one."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from crossrank.runtime import settings

_SIOCGIFFLAGS, _SIOCGIFADDR, _IFF_UP = 0x8913, 0x8915, 1
_INWARD = ("lo", "docker", "virbr", "br-")  # interfaces that seldom lead to another host


class Interface(NamedTuple):
    name: str
    address: str


LOOPBACK = Interface("lo", "127.0.0.1")


def interfaces() -> list[Interface]:
    """Those that are up, with their IPv4 addresses and then their global IPv6 ones."""
    found, up = [], set()
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            request = struct.pack("40s", name.encode())
            with contextlib.suppress(OSError):
                if struct.unpack_from("H", fcntl.ioctl(probe, _SIOCGIFFLAGS, request), 16)[0] & _IFF_UP:
                    up.add(name)
                    found.append(Interface(name, socket.inet_ntoa(fcntl.ioctl(probe, _SIOCGIFADDR, request)[20:24])))
    with contextlib.suppress(OSError):
        for digits, _, _, scope, _, name in map(str.split, Path("/proc/net/if_inet6").read_text().splitlines()):
            if name in up and scope == "00":
                found.append(Interface(name, str(ipaddress.IPv6Address(int(digits, 16)))))
    return found


def named() -> Interface | None:
    """The first interface that SOCKET_IFNAME allows: a list of prefixes, negated by ^, or of exact names after =."""
    variable, value = settings.lookup("SOCKET_IFNAME")
    if not value or (len(value) == 1 and not settings.is_ours(variable)):  # NCCL ignores a single character
        return None
    listed = value.lower().removeprefix("^")
    # NCCL's lists may give a name a port, which it ignores for sockets.
    patterns = [name for entry in listed.removeprefix("=").split(",") if (name := entry.partition(":")[0].strip())]

    def matches(interface: Interface, pattern: str) -> bool:
        return interface.name.lower() == pattern if listed[0] == "=" else interface.name.lower().startswith(pattern)

    present = _outward_first()
    if value[0] == "^":
        allowed = [each for each in present if not any(matches(each, pattern) for pattern in patterns)]
    else:
        allowed = [each for pattern in patterns for each in present if matches(each, pattern)]
    if not allowed:
        names = ", ".join(dict.fromkeys(each.name for each in present))
        problem = f"{variable}={value} matches no interface that is up and has an address (those are: {names})"
        settings.reject(variable, problem, "crossrank chooses one itself")
        return None
    return allowed[0]


def towards(hosts: Iterable[str]) -> Interface | None:
    """The interface of the route to the first of `hosts` that isn't this host's loopback. No packet is sent to it."""
    for host in hosts:
        with contextlib.suppress(OSError):
            family, kind, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                address = probe.getsockname()[0]
            if not ipaddress.ip_address(address).is_loopback:
                return next((each for each in interfaces() if each.address == address), Interface("", address))
    return None


def first_outward() -> Interface:
    return next(iter(_outward_first()), LOOPBACK)


def network_identity() -> str:
    """Equal for processes that share a loopback interface, whatever their hosts are called."""
    marks = [each.address for each in interfaces()]
    with contextlib.suppress(OSError):
        marks.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        marks.append(str(os.stat("/proc/self/ns/net").st_ino))
    return " ".join(marks)


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _outward_first() -> list[Interface]:
    return sorted(interfaces(), key=lambda each: (each.name == "lo", each.name.startswith(_INWARD)))

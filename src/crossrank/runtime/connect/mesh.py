"""Connects every pair of a group's ranks: by a Unix socket where that works, which shows a shared host, else by TCP."""

import contextlib
import hmac
import os
import secrets
import select
import socket
import struct
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

from crossrank.runtime import logs
from crossrank.runtime.connect import addresses
from crossrank.runtime.connect.control import Control
from crossrank.runtime.health import failures

Rendezvous = Callable[[Any], list[Any]]  # takes this rank's JSON value and returns every rank's

SET_UP = "the group's set-up"
_HELLO = struct.Struct("32sI")  # the listener's token and the caller's rank
_LONGEST_SILENCE = 60.0  # seconds after which a host that doesn't answer counts as lost


@runtime_checkable
class _Watchful(Protocol):
    """A rendezvous that can tell of a lost peer to which there is no connection yet."""

    def check(self) -> None: ...


def connect(control: Control, rendezvous: Rendezvous, host: str) -> None:
    """Fill `control.sockets`. Each rank calls the ranks below it, and no listener outlives the set-up."""
    token, name, named = secrets.token_hex(16), f"crossrank-{secrets.token_hex(12)}", addresses.named()
    check = rendezvous.check if isinstance(rendezvous, _Watchful) else None
    with listen_locally(name) as listener:
        cards = rendezvous({"host": host, "name": name, "token": token, "network": addresses.network_identity()})
        for peer, card in enumerate(cards[: control.rank]):
            if card["host"] == host:
                with contextlib.suppress(OSError):
                    call(control, peer, f"\0{card['name']}", card["token"])
        reached = rendezvous(list(control.sockets))
        admit(control, listener, token, {peer for peer, peers in enumerate(reached) if control.rank in peers}, check)
    if len({card["network"] for card in cards}) > 1:
        control.interface = _choose_interface(named, rendezvous, [card["network"] for card in cards], control.rank)
    if all(len(peers) == rank for rank, peers in enumerate(reached)):
        return
    address = control.interface.address
    logs.info("NET", "rank %d uses %s:%s", control.rank, *control.interface)
    with socket.create_server((address, 0), family=addresses.family_of(address), backlog=socket.SOMAXCONN) as listener:
        places = rendezvous(listener.getsockname()[:2])
        for peer in sorted(set(range(control.rank)) - set(control.sockets)):
            try:
                call(control, peer, tuple(places[peer]), cards[peer]["token"])
            except OSError as error:
                reason = f"{error} at {places[peer][0]}. CROSSRANK_SOCKET_IFNAME chooses the interface that a rank uses"
                raise failures.cut_off(peer, control.rank, SET_UP, reason) from None
        admit(control, listener, token, set(range(control.rank + 1, control.size)) - set(control.sockets), check)


def listen_locally(name: str) -> socket.socket:
    """An abstract Unix socket, which leaves no file behind."""
    return socket.create_server(f"\0{name}", family=socket.AF_UNIX, backlog=socket.SOMAXCONN)


def call(control: Control, peer: int, address: str | tuple[Any, ...], token: str) -> None:
    family = socket.AF_UNIX if isinstance(address, str) else addresses.family_of(address[0])
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(family))
        connection.settimeout(min(control.timeout, _LONGEST_SILENCE))
        connection.connect(address)
        if not _is_trusted(connection):
            raise PermissionError(f"rank {peer}'s socket belongs to another user")
        connection.sendall(_HELLO.pack(token.encode(), control.rank))
        _keep(control, peer, connection)
        on_failure.pop_all()


def admit(
    control: Control, listener: socket.socket, token: str, expected: set[int], check: Callable[[], None] | None = None
) -> None:
    """Accept the expected ranks. A stranger, silent or not, is told nothing and holds nobody up."""
    patience = failures.Patience(control.rank, SET_UP, control.timeout)
    callers: dict[int, tuple[socket.socket, bytes]] = {}
    poll = select.poll()
    poll.register(listener, select.POLLIN)
    try:
        while missing := expected - set(control.sockets):
            patience.keep_waiting(sorted(missing))
            control.read(0)
            control.require(lambda: list(control.sockets), SET_UP)
            if not (ready := poll.poll(100)) and check:
                check()
            for descriptor, _ in ready:
                if descriptor == listener.fileno():
                    connection = listener.accept()[0]
                    if _is_trusted(connection):
                        callers[connection.fileno()] = connection, b""
                        poll.register(connection, select.POLLIN)
                    else:
                        connection.close()
                    continue
                connection, hello = callers.pop(descriptor)
                part = b""
                with contextlib.suppress(OSError):
                    part = connection.recv(_HELLO.size - len(hello))
                if part and len(hello + part) < _HELLO.size:
                    callers[descriptor] = connection, hello + part
                    continue
                poll.unregister(descriptor)
                shown, peer = _HELLO.unpack((hello + part).ljust(_HELLO.size, b"\xff"))
                if hmac.compare_digest(shown, token.encode()) and peer in expected and peer not in control.sockets:
                    _keep(control, peer, connection)
                else:
                    connection.close()
    finally:
        for connection, _ in callers.values():
            connection.close()


def _choose_interface(
    named: addresses.Interface | None, rendezvous: Rendezvous, networks: list[str], rank: int
) -> addresses.Interface:
    """The one named, else the way to the master. The master itself may only know the way to a host that has chosen."""
    own = named or addresses.towards(filter(None, [os.environ.get("MASTER_ADDR")]))
    chosen = zip(networks, rendezvous(own and own.address), strict=True)
    elsewhere = (address for network, address in chosen if address and network != networks[rank])
    return own or addresses.towards(elsewhere) or addresses.first_outward()


def _keep(control: Control, peer: int, connection: socket.socket) -> None:
    """The heartbeats are TCP's own, so they go on while a rank is busy, and a stopped rank is stalled and not lost."""
    connection.settimeout(control.timeout)
    if connection.family != socket.AF_UNIX:
        silence = max(1.0, min(control.timeout / 2, _LONGEST_SILENCE))
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_NODELAY, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            connection.setsockopt(socket.IPPROTO_TCP, option, 1)
        with contextlib.suppress(OSError):  # some sandboxes' kernels lack it, and the timeout still holds
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(silence * 1000))
    control.sockets[peer] = connection


def _is_trusted(connection: socket.socket) -> bool:
    """The network between hosts is trusted; other local users aren't."""
    if connection.family != socket.AF_UNIX:
        return True
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == os.geteuid())

"""The socket, and uvicorn on it."""

import contextlib
import logging
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn

from crossrank.engine.client import Client
from crossrank.server.app import Settings, make_app


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use shows at once. Connections are refused until `serve`."""
    if not 0 <= port < 1 << 16:
        raise ValueError(f"the port must be from 0 to 65535, not {port}")
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with contextlib.ExitStack() as undo:
            bound = undo.enter_context(socket.socket(family, kind, protocol))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
            undo.pop_all()
    except OSError as error:
        raise OSError(f"can't listen on port {port} of {host}: {error.strerror}") from None
    return bound


def url_of(bound: socket.socket) -> str:
    host, port, *_ = bound.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    """At SIGTERM or Ctrl-C it takes no more connections, and gives the open requests `drain_seconds` to finish."""

    def __init__(self, client: Client, settings: Settings, drain_seconds: int, on_ready: Callable[[], object]) -> None:
        config = uvicorn.Config(
            make_app(client, settings),
            log_level="warning",
            lifespan="off",
            ws="none",
            timeout_keep_alive=75,  # longer than clients keep a connection, so that none is closed as it is reused
            timeout_graceful_shutdown=drain_seconds,
        )
        super().__init__(config)
        self._client, self._on_ready, self._has_failed = client, on_ready, False

    async def on_tick(self, counter: int) -> bool:
        self._on_ready()
        self._on_ready = lambda: None
        if self._client.failure and not self._has_failed:
            self._has_failed = True
            logging.getLogger("uvicorn.error").error("the model's ranks have ended: %s", self._client.failure)
        return await super().on_tick(counter)


@contextlib.contextmanager
def surviving_sigterm(client: Client) -> Iterator[None]:
    """A supervisor may signal the ranks too, and uvicorn raises the signal again once it has drained."""
    client.ranks.call(lambda group, core: bool(signal.signal(signal.SIGTERM, signal.SIG_IGN)))
    handler = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)

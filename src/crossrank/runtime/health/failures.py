"""The wording of a group's errors, and their form between ranks."""

import json
import logging
import time
from collections.abc import Iterable

from crossrank.errors import Error, MismatchError, NoTransportError, PeerLostError, RoutingError, StallError
from crossrank.runtime.health import status

_PLAIN = {kind.__name__: kind for kind in (Error, NoTransportError, RoutingError)}
_LONGEST_CALL = 500


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank{'s' if len(numbers) > 1 else ''} {', '.join(numbers)}"


def lost(peer: int, waiter: int, call: str) -> PeerLostError:
    return PeerLostError(peer, f"rank {peer} has left the group while rank {waiter} was waiting for it in {call}")


def cut_off(peer: int, waiter: int, call: str, reason: str) -> PeerLostError:
    return PeerLostError(peer, f"rank {waiter} has lost its connection to rank {peer} in {call}: {reason}")


def interrupted(rank: int, call: str) -> PeerLostError:
    return PeerLostError(rank, f"rank {rank} was interrupted in {call}")


def stalled(peers: list[int], waiter: int, call: str, timeout: float) -> StallError:
    return StallError(peers, f"rank {waiter} gave up after {timeout:g} s of waiting for {name_ranks(peers)} in {call}")


def warn_of_wait(peers: Iterable[int], waiter: int, call: str) -> None:
    logging.getLogger("crossrank").warning("rank %d has waited 10 s for %s in %s", waiter, name_ranks(peers), call)


class Patience:
    """The clock of one wait on the host."""

    def __init__(self, waiter: int, call: str, timeout: float) -> None:
        self._waiter, self._call, self._timeout = waiter, call, timeout
        self._start, self._warned = time.monotonic(), False

    def keep_waiting(self, peers: list[int]) -> None:
        """Warn once of a long wait, and raise after the timeout."""
        waited = time.monotonic() - self._start
        if waited > self._timeout:
            raise stalled(peers, self._waiter, self._call, self._timeout)
        if waited * 1e9 > status.LONG_WAIT_NS and not self._warned:
            self._warned = True
            warn_of_wait(peers, self._waiter, self._call)


def encode(error: Error) -> bytes:
    fields: dict[str, object] = {"kind": type(error).__name__, "message": str(error)[:16384]}
    if isinstance(error, MismatchError):
        fields = {"calls": [(rank, call[:_LONGEST_CALL]) for rank, call in error.calls.items()]}
    elif isinstance(error, PeerLostError):
        fields["rank"] = error.rank
    elif isinstance(error, StallError):
        fields["ranks"] = error.ranks
    return json.dumps(fields).encode()


def decode(text: bytes | str) -> Error:
    fields = json.loads(text)
    if "calls" in fields:
        return MismatchError(dict(fields["calls"]))
    if "rank" in fields:
        return PeerLostError(fields["rank"], fields["message"])
    if "ranks" in fields:
        return StallError(fields["ranks"], fields["message"])
    return _PLAIN.get(fields["kind"], Error)(fields["message"])

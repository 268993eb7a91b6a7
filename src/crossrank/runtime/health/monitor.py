"""Turns what the status block holds into the group's error, and an error found in Python into the group's."""

import contextlib
import copy
import os
from collections.abc import Collection, Iterator
from typing import NoReturn, Protocol

from crossrank.errors import Error, MismatchError, RoutingError
from crossrank.runtime.connect.control import Control
from crossrank.runtime.health import failures, status
from crossrank.runtime.health.naming import Naming
from crossrank.runtime.health.status import StatusBlock
from crossrank.runtime.network import workers

_HEAD_START_SECONDS = 0.3


class NetworkWatch(Protocol):
    def look(self) -> None: ...

    def complete(self, error: MismatchError, signatures: Collection[int]) -> MismatchError: ...


class Health:
    def __init__(self, block: StatusBlock, members: list[int], control: Control) -> None:
        self.block, self.members = block, members
        self.raised = self.closed = False
        self._control, self._naming, self._owner = control, Naming(control, control.job_ranks), os.getpid()
        self._error: Error | None = None  # as the ranks tell it to each other
        self._worded: Error | None = None
        self.follow(None)
        control.check = self.check

    @property
    def timeout(self) -> float:
        return self._control.timeout

    @property
    def patience(self) -> float:
        """Of a wait within the island. The peer may itself be waiting for the network, whose watch knows for whom."""
        return self.timeout + _HEAD_START_SECONDS * (len(self.members) < self._control.size)

    def check(self) -> None:
        """Raise the group's error, if it has one. This doesn't wait."""
        if self.closed:
            if os.getpid() != self._owner:
                raise ValueError(f"the group belongs to process {self._owner}; a fork of it can't make its calls")
            raise self._word(self._error) if self._error else ValueError("the group is closed")
        if error := self.error():
            self._note_raised()
            raise self._word(error)

    def error(self) -> Error | None:
        if self._error is None and self._control.error is not None:
            self._publish(self._control.error)
        if self._error is None and self.block.words[status.ABORT]:
            self._error = self._decode()
            self._control.announce(self._error)
        return self._error

    def fail(self, error: Error) -> NoReturn:
        """Close the group on every rank, and raise its first error."""
        self.abort(error)
        self._note_raised()
        raise self._word(self.error() or error) from None

    def abort(self, error: Error) -> None:
        if self.error() is None:
            self._publish(error)

    @contextlib.contextmanager
    def guard(self, call: str) -> Iterator[None]:
        """Around the part of a call that peers wait for: leaving it by any exception closes the group."""
        try:
            yield
        except Error as error:
            self.fail(error)
        except BaseException:
            self.interrupt(call)
            raise

    def interrupt(self, call: str) -> None:
        """End every kernel that waits for this rank, or in it, because an exception is on its way."""
        if not self.closed:
            self.abort(failures.interrupted(self._control.rank, call))
            self._note_raised()

    def release(self) -> None:
        """Give back the status block, once no kernel or thread can touch it."""
        self.block.close()

    def departed(self) -> list[int]:
        return [peer for peer in range(self.block.size) if self.block.words[status.DEPARTED + peer]]

    def mismatch(self, signatures: dict[int, int]) -> MismatchError:
        error = MismatchError({self.members[r]: self.block.describe(r, s) for r, s in signatures.items()})
        return network.complete(error, signatures.values()) if (network := self._network) else error

    def warn_of_wait(self, peers: list[int], signature: int) -> None:
        call = self.block.describe(self.block.rank, signature)
        failures.warn_of_wait([self.members[peer] for peer in peers], self._control.rank, call)

    def follow(self, network: NetworkWatch | None, seconds: float = 0.1) -> None:
        """`seconds` is how often the reporter thread calls `look_around`."""
        self._network, self.look_seconds = network, seconds

    def look_around(self) -> None:
        """Tell other islands of a failure that a kernel found, and log a kernel's long wait."""
        if network := self._network:
            network.look()
        record = self.block.record(self.block.rank)
        if self.error() is None and record[status.AWAITED]:
            peers, record[status.AWAITED] = self._peers(record[status.AWAITED]), 0
            self.warn_of_wait(peers, record[status.AWAITED_CALL])

    def _word(self, error: Error) -> Error:
        self._worded = self._worded or self._naming.word(error)
        return copy.copy(self._worded)

    def _note_raised(self) -> None:
        """`close` raises an error that the program hasn't seen, and what a worker sees doesn't count."""
        self.raised |= not workers.is_current()

    def _publish(self, error: Error) -> None:
        # No kept error has frames. They hold the group's memory, in circles through Gloo that no collector can see.
        self._error = copy.copy(error)
        self.block.report(failures.encode(error))
        self._control.announce(error)

    def _peers(self, mask: int) -> list[int]:
        return [peer for peer in range(self.block.size) if mask >> peer & 1]

    def _decode(self) -> Error:
        """Causes come before their consequences, so that ranks which fail at once name the same thing."""
        block, members = self.block, self.members

        def first(word: int) -> Iterator[tuple[int, memoryview]]:
            return ((rank, block.record(rank)) for rank in range(block.size) if block.record(rank)[word])

        for _, record in first(status.MISMATCHED):
            calls = enumerate(record[status.CALLS : status.CALLS + block.size])
            return self.mismatch({peer: signature for peer, signature in calls if signature})
        for rank, record in first(status.MISROUTED):
            return RoutingError(block.describe(rank, record[status.MISROUTED]).format(record[status.VALUE]))
        for rank, _ in first(status.REPORTED):
            return failures.decode(block.reported(rank))
        for rank, record in first(status.LOST):
            call = block.describe(rank, record[status.FAILED_CALL])
            return failures.lost(members[self._peers(record[status.LOST])[0]], members[rank], call)
        for rank, record in first(status.STALLED):
            peers = [members[peer] for peer in self._peers(record[status.STALLED])]
            call = block.describe(rank, record[status.FAILED_CALL])
            return failures.stalled(peers, members[rank], call, self.timeout)
        for rank, record in first(status.INTERRUPTED):
            return failures.interrupted(members[rank], block.describe(rank, record[status.INTERRUPTED]))
        return Error("the launcher has ended the job")

"""The host's side of the CPU signals: the words that kernels start from, and what a troubled wait does."""

import ctypes
import threading

from crossrank.runtime.connect.mesh import SET_UP
from crossrank.runtime.cpu import signals
from crossrank.runtime.health import failures, status
from crossrank.runtime.health.monitor import Health
from crossrank.runtime.memory.heap import Heap
from crossrank.runtime.resources.cores import Crowding

_SPINS = 1000
_ALWAYS_ABORTED = (ctypes.c_int64 * 1)(1)  # the status block of a closed group, whose scratch is gone


class CpuLink:
    def __init__(self, heap: Heap, health: Health, crowding: Crowding) -> None:
        """Among crowded ranks, spinning only keeps the awaited one from running. Yielding uses up a quota as well."""
        self.heap, self.health, self.crowded = heap, health, any(crowding)
        self.rank, self.size = heap.rank, len(health.members)
        self._scratch = heap.allocate(signals.MAILBOXES + self.size * signals.MAILBOX_BYTES, SET_UP)
        self._callback = self._on_trouble
        self._wait = threading.local()
        spins = signals.SLEEP_AT_ONCE if crowding.quota else 0 if crowding.cores else _SPINS
        fields = heap.base, heap.stride, self.rank, self.size, health.block.address, spins, id(self._callback)
        self._words = (ctypes.c_int64 * 16)(*fields)
        self.address = ctypes.addressof(self._words)

    def barrier(self, signature: int) -> None:
        signals.barrier(self.address, signature)

    def catch_up(self) -> None:
        """There is no stream."""

    def synchronize(self) -> None:
        """CPU calls have ended when they return."""

    def skip_to(self, count: int) -> None:
        """For tests: go on as if `count` steps had been made. Collective, with barriers around it."""
        self._words[signals.STEP // 8] += (count - self._words[signals.STEP // 8]) // 2 * 2

    def disown(self) -> None:
        """From now on every kernel raises before it touches the scratch."""
        self._words[signals.STATUS // 8] = ctypes.addressof(_ALWAYS_ABORTED)

    def close(self) -> None:
        self.disown()
        del self._scratch

    def _header(self, peer: int, step: int) -> ctypes.Array:
        return (ctypes.c_int64 * 2).from_address(signals.header(self.address, peer, step))

    def _on_trouble(self, reason: int, signature: int, step: int, peer: int, waited_ns: int) -> None:
        health = self.health
        health.check()
        if reason == signals.DISAGREED:
            self._disagree(signature, step, peer, waited_ns)
        # A departure counts only if the signal is absent afterwards; the kernel has checked that for ~peer.
        departed, gone, missing = health.departed(), [~peer] if peer < 0 else [], [max(peer, ~peer)]
        if step:
            missing = [rank for rank in range(self.size) if self._header(rank, step)[0] < step]
            gone = [rank for rank in missing if rank in departed]
        if not waited_ns:
            self._wait.warned = False
        me = health.members[self.rank]
        if gone:
            health.fail(failures.lost(health.members[gone[0]], me, health.block.describe(self.rank, signature)))
        if missing and waited_ns > health.patience * 1e9:
            call = health.block.describe(self.rank, signature)
            health.fail(failures.stalled([health.members[rank] for rank in missing], me, call, health.timeout))
        if missing and waited_ns > status.LONG_WAIT_NS and not self._wait.warned:
            self._wait.warned = True
            health.warn_of_wait(missing, signature)

    def _disagree(self, signature: int, step: int, peer: int, word: int) -> None:
        """In a step, each rank's call is `word` words behind its signature. Outside one, `word` is `peer`'s call."""
        if not step:
            self.health.fail(self.health.mismatch({self.rank: signature, peer: word}))
        calls = {rank: signals.header(self.address, rank, step) + 8 + 8 * word for rank in range(self.size)}
        self.health.fail(self.health.mismatch({r: ctypes.c_int64.from_address(at).value for r, at in calls.items()}))

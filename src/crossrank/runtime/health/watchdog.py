"""Two threads that look after a group while its rank is busy or stuck.

The watchdog writes departures into the status block and never needs the GIL. The reporter does what needs Python.
"""

import ctypes
import os
import select
import struct
import threading

from crossrank.runtime.connect.control import Control
from crossrank.runtime.cpu.machine import SYS_PPOLL, load, store, store_release, syscall
from crossrank.runtime.health import lifeline, status
from crossrank.runtime.health.monitor import Health
from crossrank.toolchain.cpu.jit import jit


@jit
def watch(entries: int, words: int, count: int) -> None:
    """Set `words[i]` when poll entry i hangs up, until entry 0 has an event."""
    while True:
        if syscall((SYS_PPOLL, entries, count, 0, 0, 0)) <= 0:
            continue
        for i in range(count):
            if load(entries + 8 * i) >> 48:
                if i == 0:
                    return
                store_release(load(words + 8 * i), 1)
                store(entries + 8 * i, 0xFFFFFFFF)  # poll skips a negative descriptor


def prepare() -> None:
    watch.compile("int64, int64, int64")


class Watchdog:
    def __init__(self, health: Health, control: Control) -> None:
        prepare()
        self._stop, self._stopped = os.eventfd(0), threading.Event()
        watched = {self._stop: 0}
        for peer, member in enumerate(health.members):
            if member != control.rank:
                watched[control.sockets[member].fileno()] = status.DEPARTED + peer
        if lifeline.descriptor is not None:
            watched[lifeline.descriptor] = status.ABORT
        events = (select.POLLIN if descriptor == self._stop else select.POLLRDHUP for descriptor in watched)
        entries = b"".join(struct.pack("ihh", *pair, 0) for pair in zip(watched, events, strict=True))
        self._entries = ctypes.create_string_buffer(entries)
        self._words = (ctypes.c_int64 * len(watched))(*(health.block.address + 8 * word for word in watched.values()))
        arguments = ctypes.addressof(self._entries), ctypes.addressof(self._words), len(watched)
        self._threads = [
            threading.Thread(target=watch, args=arguments, name="crossrank watchdog", daemon=True),
            threading.Thread(target=self._report, args=(health, control), name="crossrank reporter", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        self._stopped.set()
        os.eventfd_write(self._stop, 1)
        for thread in self._threads:
            thread.join()
        os.close(self._stop)

    def _report(self, health: Health, control: Control) -> None:
        while not self._stopped.wait(health.look_seconds):
            control.read(0)
            health.look_around()

"""Runs a series of jobs, a few batches at a time, and gives their outputs in order."""

import contextlib
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator

from crossrank.engine.client import Client
from crossrank.engine.handle import Handle, Reader, watching
from crossrank.engine.outputs import Output
from crossrank.engine.request import Job

OnText = Callable[[int, str], object] | None


def in_order(client: Client, jobs: Iterator[Job], on_text: OnText = None) -> Iterator[Output]:
    """An error, also a ValueError or TypeError from `jobs`, is raised in its turn. Leaving early cancels the rest."""
    refusals: list[Exception] = []
    numbered, next_index = enumerate(_until_refused(jobs, refusals)), 0
    running: dict[int, tuple[Handle, Reader, contextlib.ExitStack]] = {}
    early: dict[int, Handle] = {}
    changes, changed = deque[int](), threading.Event()

    def note(index: int, handle: Handle) -> None:
        if on_text or handle.done():
            changes.append(index)
            changed.set()

    try:
        while (new := dict(itertools.islice(numbered, 2 * client.max_running - len(running)))) or running:
            handles = client.submit(list(new.values()), live=on_text is not None) if new else []
            for index, handle in zip(new, handles, strict=True):
                running[index] = handle, Reader(handle), (watch := contextlib.ExitStack())
                watch.enter_context(watching(handle, functools.partial(note, index, handle)))
                note(index, handle)  # it may have changed before it was watched
            client.wait(changed)
            changed.clear()
            for index in sorted({changes.popleft() for _ in range(len(changes))} & running.keys()):
                handle, reader, watch = running[index]
                is_done = handle.done()
                if on_text and (piece := reader.read()):
                    on_text(index, str(piece))
                if is_done:
                    watch.close()
                    early[index] = running.pop(index)[0]
            while next_index in early:
                yield early.pop(next_index).result()
                next_index += 1
    finally:
        for handle, _, watch in running.values():
            watch.close()
            handle.cancel()
    if refusals:
        raise refusals[0]


def _until_refused(jobs: Iterator[Job], refusals: list[Exception]) -> Iterator[Job]:
    try:
        yield from jobs
    except (TypeError, ValueError) as error:
        refusals.append(error)

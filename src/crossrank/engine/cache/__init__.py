"""One server's cache: which request holds which pages and seat, and what is kept for later prompts to reuse.

`Cache` only keeps the books, and every rank keeps those of every server. The tensors are in `storage`.

A prefix of whole pages is known by a key, the hash of its tokens. It can be reused if all its pages are still there,
for a model with recurrent layers also a snapshot of their states at its end, and for layers with a window the pages
seen from there. Steps run in order, so what a planned step will write already counts as there.
"""

import array
import hashlib

from crossrank.engine.cache.pages import Pages
from crossrank.engine.cache.snapshots import Snapshots
from crossrank.engine.cache.window import WindowPages
from crossrank.engine.request import Request
from crossrank.models.batch import Capacity


class Cache:
    def __init__(self, capacity: Capacity) -> None:
        self.pages = Pages(capacity.num_pages)
        self.window = WindowPages(capacity) if capacity.window else None
        self.seats = list(reversed(range(capacity.num_seats)))  # the free ones
        self._page_size, self.reuses = capacity.page_size, capacity.prefix_cache
        self._snapshots = Snapshots(capacity.num_seats, capacity.num_snapshots) if capacity.num_snapshots else None
        self._num_published: dict[Request, int] = {}
        self._landmarks: dict[Request, tuple[int, int]] = {}  # the positions at which later prompts may resume

    def reusable(self, request: Request) -> int:
        """How many of the request's tokens needn't be computed."""
        return self._match(request)[1] * self._page_size

    def is_about_to_have(self, request: Request) -> bool:
        """Whether the snapshot that the request would start from is still to be taken, after the step being planned."""
        count = self._match(request)[1] if self._snapshots else 0
        return bool(count and self._snapshots and self._snapshots.is_pending(request.keys[count - 1]))

    def admit(self, request: Request) -> bool:
        """Give it a seat and the pages for the tokens that it has, if there are enough."""
        if not self.seats:
            return False
        found, count = self._match(request)
        num_fresh = -(-len(request.tokens) // self._page_size) - count
        if num_fresh > self.pages.num_free(found[:count]) or self.window and not self.window.admit(request, count):
            return False
        pages = self.pages.take(num_fresh, shared=found[:count]) or []
        request.seat, request.pages, request.num_fed = self.seats.pop(), pages, count * self._page_size
        self._num_published[request] = count
        if self._snapshots and count:
            self._snapshots.restore(request.keys[count - 1], request.seat)
        # Where it parts from an earlier prompt, as the next may too, and its own last page.
        last = (len(request.tokens) - 1) // self._page_size
        self._landmarks[request] = len(found) * self._page_size, last * self._page_size
        return True

    def grow(self, request: Request) -> bool:
        """Make room for one more token."""
        if self.window and self.window.extend(request, request.num_fed + 1) == request.num_fed:
            return False
        if request.num_fed < len(request.pages) * self._page_size:
            return True
        request.pages += (page := self.pages.take(1)) or []
        return page is not None

    def chunk_end(self, request: Request, stop: int) -> int:
        """Where a prefill pauses on its way to `stop`. It then has all the pages to get there."""
        if self._snapshots:  # a state can be saved only between steps
            stop = min([stop, *(mark for mark in self._landmarks[request] if mark > request.num_fed)])
        return self.window.extend(request, stop) if self.window else stop

    def slide(self, request: Request) -> None:
        """Before a step is planned: take back the pages that the request's window has passed."""
        if self.window:
            self.window.slide(request, self._landmarks[request])

    def note_fed(self, request: Request) -> None:
        """The step being planned feeds the request up to `num_fed`."""
        if self._snapshots and request.num_fed % self._page_size == 0:
            self._snapshots.save(request, lasting=request.num_fed in self._landmarks[request])
        self.publish(request)

    def publish(self, request: Request) -> None:
        """Offer its full pages to others. A decoded token is known only a step after it was planned."""
        count = min(request.num_fed, len(request.tokens)) // self._page_size
        if self.reuses and count > self._num_published[request]:
            keys = self._keys(request, count)
            for index in range(self._num_published[request], count):
                self.pages.name(request.pages[index], keys[index])
                if self.window:
                    self.window.name(request, index)
            self._num_published[request] = count
            if self._snapshots:
                self._snapshots.name(request, keys[count - 1])

    def release(self, request: Request) -> None:
        self.publish(request)
        self.pages.give_back(request.pages)
        self.seats.append(request.seat)
        request.seat, request.pages = -1, []
        del self._num_published[request], self._landmarks[request]
        if self.window:
            self.window.release(request)
        if self._snapshots:
            self._snapshots.forget(request)

    def take_copies(self) -> tuple[dict[int, int], dict[int, int]]:
        """The states to copy before and after the step that has just been planned."""
        return self._snapshots.take_copies() if self._snapshots else ({}, {})

    def _match(self, request: Request) -> tuple[list[int], int]:
        """The pages that hold the request's first tokens, and how many of them it can start after."""
        if not self.reuses:
            return [], 0
        # The last token is always computed, for its logits, and so is whatever must still be scored.
        most = (request.unscored.start if request.unscored else len(request.tokens) - 1) // self._page_size
        keys = self._keys(request, most)[:most]
        count = len(found := self.pages.find(keys))
        while count and not self._can_resume(keys, count):
            count -= 1
        return found, count

    def _can_resume(self, keys: list[bytes], count: int) -> bool:
        if self._snapshots and not self._snapshots.has(keys[count - 1]):
            return False
        return not self.window or self.window.can_resume(keys, count)

    def _keys(self, request: Request, count: int) -> list[bytes]:
        keys = request.keys
        for start in range(len(keys) * self._page_size, count * self._page_size, self._page_size):
            tokens = array.array("i", request.tokens[start : start + self._page_size]).tobytes()
            keys.append(hashlib.blake2b((keys[-1] if keys else b"") + tokens, digest_size=20).digest())
        return keys

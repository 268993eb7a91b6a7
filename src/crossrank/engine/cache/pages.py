"""Counts each page's users. A page that has a key outlives its last user, until its room is needed."""

import itertools
from collections import OrderedDict
from collections.abc import Iterable, Sequence


class Pages:
    def __init__(self, count: int) -> None:
        self._num_users = [0] * count
        # Freed pages are taken again first, so the memory of the others is never touched.
        self._empty = list(reversed(range(count)))
        self._idle = OrderedDict[int, None]()  # those with a key and no user, from the longest unused
        self._pages: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def num_used(self) -> int:
        return len(self._num_users) - len(self._empty) - len(self._idle)

    def num_free(self, shared: Sequence[int] = ()) -> int:
        """How many fresh pages could be taken beside the `shared` ones."""
        return len(self._empty) + len(self._idle) - sum(page in self._idle for page in shared)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of these keys, up to the first that is missing."""
        return [self._pages[key] for key in itertools.takewhile(self._pages.__contains__, keys)]

    def take(self, count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """The `shared` pages and then `count` fresh ones, or None if there are too few."""
        if count > self.num_free(shared):
            return None
        for page in shared:
            self._idle.pop(page, None)
        pages = [*shared, *(self._empty.pop() if self._empty else self._evict() for _ in range(count))]
        for page in pages:
            self._num_users[page] += 1
        return pages

    def give_back(self, pages: Sequence[int], *, lasting: bool = True) -> None:
        """From the last, so that a prefix is evicted from its end. One that isn't `lasting` is the next to go."""
        for page in reversed(pages):
            self._num_users[page] -= 1
            if self._num_users[page]:
                continue
            if page in self._keys:
                self._idle[page] = None
                self._idle.move_to_end(page, last=lasting)
            else:
                self._empty.append(page)

    def name(self, page: int, key: bytes) -> None:
        """An older page of the same tokens loses the key."""
        if (older := self._pages.get(key)) is not None:
            del self._keys[older]
            if older in self._idle:
                del self._idle[older]
                self._empty.append(older)
        self._pages[key], self._keys[page] = page, key

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        del self._pages[self._keys.pop(page)]
        return page

"""The pages of the layers that see only a window. A sequence takes them a chunk at a time, and gives back those passed.

A page is passed once no token that is still to be fed can see it. Steps run in order, so the step being planned may
write to it, even while the one before is still to read it.
"""

from collections.abc import Sequence

from crossrank.engine.cache.pages import Pages
from crossrank.engine.request import Request
from crossrank.models.batch import Capacity

_PASSED = -1


def pages_in_sight(window: int, page_size: int) -> int:
    """The most that one token sees. With this many, a sequence of any length can go on."""
    return -(-(window - 1) // page_size) + 1


class WindowPages:
    def __init__(self, capacity: Capacity) -> None:
        self.pages = Pages(capacity.num_window_pages)
        self._window, self._page_size = capacity.window, capacity.page_size

    def can_resume(self, keys: Sequence[bytes], count: int) -> bool:
        """Whether the token after the first `count` pages would find all that it sees."""
        needed = keys[self._first_seen(count * self._page_size) : count]
        return len(self.pages.find(reversed(needed))) == len(needed)

    def admit(self, request: Request, count: int) -> bool:
        """To start after `count` pages. It takes a whole window's worth, or it would soon be preempted again."""
        first = self._first_seen(count * self._page_size)
        end = min(-(-len(request.tokens) // self._page_size), first + pages_in_sight(self._window, self._page_size))
        pages = self.pages.take(end - count, shared=self.pages.find(request.keys[first:count]))
        if pages is not None:
            request.window_pages = [_PASSED] * first + pages
        return pages is not None

    def extend(self, request: Request, stop: int) -> int:
        """Make room for the positions up to `stop`, or as far as the free pages go. Returns how far that is."""
        if (num_missing := -(-stop // self._page_size) - len(request.window_pages)) > 0:
            request.window_pages += self.pages.take(min(num_missing, self.pages.num_free())) or []
        return min(stop, len(request.window_pages) * self._page_size)

    def slide(self, request: Request, landmarks: Sequence[int]) -> None:
        """Later prompts are likely to resume at the `landmarks`, so the pages seen from there outlast the others."""
        pages, end = request.window_pages, self._first_seen(request.num_fed)
        first = end
        while first and pages[first - 1] != _PASSED:
            first -= 1
        for index in range(first, end):
            lasting = any(self._first_seen(mark) <= index < mark // self._page_size for mark in landmarks)
            self.pages.give_back([pages[index]], lasting=lasting)
            pages[index] = _PASSED

    def name(self, request: Request, index: int) -> None:
        if (page := request.window_pages[index]) != _PASSED:
            self.pages.name(page, request.keys[index])

    def release(self, request: Request) -> None:
        self.pages.give_back([page for page in request.window_pages if page != _PASSED])
        request.window_pages = []

    def _first_seen(self, position: int) -> int:
        """The index of the first page that the token at this position sees."""
        return max(position + 1 - self._window, 0) // self._page_size

"""Copies of a sequence's recurrent states at the end of a page, kept in spare rows after the seats."""

from collections import OrderedDict

from crossrank.engine.request import Request


class Snapshots:
    """A snapshot is `save`d when its step is planned, and gets its `name` once the page's last token is known.

    One that isn't `lasting` gives way to its request's next, so that a long answer doesn't flush the others.
    """

    def __init__(self, first_row: int, count: int) -> None:
        self._empty = list(reversed(range(first_row, first_row + count)))
        self._rows = OrderedDict[bytes, int]()  # from the longest unused
        self._unnamed: dict[Request, tuple[int, bool]] = {}
        self._passing: dict[Request, bytes] = {}
        self._restores: dict[int, int] = {}
        self._saves: dict[int, int] = {}

    def has(self, key: bytes) -> bool:
        return key in self._rows

    def is_pending(self, key: bytes) -> bool:
        return self._rows[key] in self._saves

    def restore(self, key: bytes, seat: int) -> None:
        self._rows.move_to_end(key)
        self._restores[seat] = self._rows[key]

    def save(self, request: Request, lasting: bool) -> None:
        self._drop(self._passing.pop(request, b""))
        if self._empty or self._rows:
            row = self._empty.pop() if self._empty else self._rows.popitem(last=False)[1]
            self._saves[row], self._unnamed[request] = request.seat, (row, lasting)

    def name(self, request: Request, key: bytes) -> None:
        if request in self._unnamed:
            is_new = not self.has(key)
            self._drop(key)
            self._rows[key], lasting = self._unnamed.pop(request)
            if is_new and not lasting:
                self._passing[request] = key

    def forget(self, request: Request) -> None:
        self._passing.pop(request, None)
        if request in self._unnamed:
            self._empty.append(self._unnamed.pop(request)[0])

    def take_copies(self) -> tuple[dict[int, int], dict[int, int]]:
        copies, self._restores, self._saves = (self._restores, self._saves), {}, {}
        return copies

    def _drop(self, key: bytes) -> None:
        if key in self._rows:
            self._empty.append(self._rows.pop(key))

"""Words an error for the user: with the job's ranks beside a subgroup's, and with the rank that was lost first."""

import copy
import re
import weakref

from crossrank.errors import Error, PeerLostError
from crossrank.runtime.connect.control import Control

_CAUSES = "causes"
_RANKS = re.compile(r"\b([Rr]anks?) (\d+(?:, \d+)*)")


class Naming:
    def __init__(self, control: Control, job_ranks: list[int]) -> None:
        self._control, self._job_ranks = control, job_ranks
        _open.add(self)

    def word(self, error: Error) -> Error:
        """Also tells the peers in this process's other groups of a lost rank, in case this one leaves because of it."""
        error, first_lost = copy.copy(error), None
        if isinstance(error, PeerLostError):
            error, first_lost = self._trace(error)
            error.job_rank = self._job_ranks[error.rank]
            for other in list(_open):
                if other is not self:
                    other._tell(error.job_rank if first_lost is None else first_lost)
        text = str(error)
        if self._job_ranks != list(range(len(self._job_ranks))):
            text = _RANKS.sub(self._with_job_ranks, text)
        error.args = (text if first_lost is None else f"rank {first_lost} of the job was lost, and then {text}",)
        return error

    def _trace(self, error: PeerLostError) -> tuple[PeerLostError, int | None]:
        """The error with the rank that left first. If that one isn't in this group, its number in the job."""
        control = self._control
        control.read(0)
        if not (causes := [c for c in list(control.inbox(error.rank, _CAUSES)) if c != self._job_ranks[error.rank]]):
            return error, None
        if causes[0] not in self._job_ranks:
            return error, causes[0]
        if not control.has_left(first := self._job_ranks.index(causes[0])):
            return error, None
        return PeerLostError(first, f"rank {first} has left the job, and then {error}"), None

    def _tell(self, job_rank: int) -> None:
        for peer in list(self._control.sockets):
            self._control.send(peer, job_rank, channel=_CAUSES)

    def _with_job_ranks(self, found: re.Match[str]) -> str:
        ranks = [int(number) for number in found[2].split(", ")]
        if max(ranks) >= len(self._job_ranks):
            return found[0]
        return f"{found[0]} ({found[1].lower()} {', '.join(str(self._job_ranks[rank]) for rank in ranks)} of the job)"


_open: "weakref.WeakSet[Naming]" = weakref.WeakSet()

"""Who is still there. The first group's control connections outlive it, and its survivors agree over them.

Each rank tells all the others its *view*, and tells them again whenever that changes:

    members     only ever shrink: by a rank that has hung up, has been silent for too long, or is missing from a
                member's view. A rank that is missing from a member's view gives up.
    round       goes up after each attempt to form a group, and to that of any member.
    ended       only ever grow: by the ranks that can't be part of another group, because they hung up in order while
                this rank was still one of their members, or because a group was formed without them.

A rank tries to form the group once every member has shown the same members and round. Forming takes them all, so two
groups that share a rank contain one another. `_may_go_on` rules out two that share none. See proofs/regroup.pml.
"""

import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, TypeVar

from crossrank.errors import Error, PeerLostError, RegroupError, StallError
from crossrank.runtime.connect.control import POLL_SECONDS, Control
from crossrank.runtime.connect.mesh import Rendezvous
from crossrank.runtime.health import failures

Formed = TypeVar("Formed")

CALL = "regroup()"
_VIEWS = "views"
_GRACE_SECONDS = 2.0  # for a rank that has already been awaited in vain, and for news of ranks that have ended
_MOST_ATTEMPTS = 3  # with the same members


class _View(NamedTuple):
    round: int
    members: list[int]
    ended: list[int]


class Membership:
    """Ranks are numbered as in the first group, except in arguments and errors, which count within the latest."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self.ranks = list(range(control.size))  # of the latest group that this rank has formed
        self.round = 0
        self._members, self._ended = set(self.ranks), set[int]()
        self._views: dict[int, _View] = {}  # each rank's latest, and this one's as it was last told
        self._suspects: set[int] = set()
        self._is_regrouping = False

    def release(self, control: Control) -> None:
        """The group that used `control` has closed, or has failed to form."""
        if control is not self._control:
            control.close()
        if not self._is_regrouping:
            self._control.close()

    def regroup(
        self,
        cause: Error | None,
        timeout: float,
        close: Callable[[], None],
        form: Callable[[list[int], Rendezvous], Formed],
    ) -> Formed:
        """`close` the latest group, and `form` the next from those of its ranks that are left."""
        self._is_regrouping, attempts = True, []
        try:
            try:
                self._next_round(cause, self.ranks)  # first, since closing can take seconds
            finally:
                close()
            while True:
                attempts.append(members := self._agree(timeout))
                try:
                    formed = form([self.ranks.index(member) for member in members], _Meeting(self, members, timeout))
                    break
                except (PeerLostError, StallError) as error:
                    if attempts.count(members) == _MOST_ATTEMPTS:
                        raise RegroupError(f"the ranks that are left can't form a group: {error}") from None
                    self._next_round(error, members)
        except BaseException:
            self._control.close()
            raise
        finally:
            self._is_regrouping = False
        self._ended.update(set(self.ranks) - set(members))
        self.ranks = members
        self._control.narrow(members, _VIEWS)
        return formed

    def _next_round(self, cause: Error | None, members: list[int]) -> None:
        self.round += 1
        self._suspects = {members[rank] for rank in cause.ranks} if isinstance(cause, StallError) else set()
        self._tell()

    def _agree(self, timeout: float) -> list[int]:
        control, clock, grace = self._control, time.monotonic(), min(timeout, _GRACE_SECONDS)
        silence, ready, outnumbered = dict.fromkeys(self._members, 0.0), 0.0, 0.0
        while True:
            # A rank that was itself stopped mustn't count that time against the others.
            before, clock = clock, time.monotonic()
            elapsed = min(clock - before, 10 * POLL_SECONDS)
            gone = {peer for peer in self._members if not control.can_reach(peer)}  # first: their views are then in
            for peer in self._hear():
                silence[peer] = 0.0
                self._follow(peer)
            self._members -= gone
            self._ended.update(self._seen_to_have_ended())
            for peer in (dissenters := self._dissenters()):
                silence[peer] += elapsed
            if self._may_go_on(self._members.difference(dissenters)):  # till then, a suspect keeps nobody waiting
                ready += elapsed
            overdue = self._suspects if ready > grace else ()
            late = {peer for peer in dissenters if silence[peer] > timeout or peer in overdue}
            if self._may_go_on(self._members - late):
                self._members -= late
            elif any(silence[peer] > timeout for peer in late):  # a view that can't win mustn't make others give up
                raise self._outnumbered(self._members - late)
            self._tell()
            if not self._dissenters():
                if self._may_go_on(self._members):
                    return sorted(self._members)
                if (outnumbered := outnumbered + elapsed) > grace:
                    raise self._outnumbered(self._members)
            control.read(POLL_SECONDS)

    def _hear(self) -> list[int]:
        """Take in the views that have been read, and return whose they are."""
        peers = [peer for peer in self.ranks if self._control.inbox(peer, _VIEWS)]
        for peer in peers:
            while inbox := self._control.inbox(peer, _VIEWS):
                self._views[peer] = _View(*inbox.popleft())
        return peers

    def _follow(self, peer: int) -> None:
        if peer not in self._members:
            return
        view = self._views[peer]
        if self._control.rank not in view.members:
            raise RegroupError(f"{self._name([self._control.rank])} has been left out by {self._name([peer])}")
        self._members &= set(view.members)
        self._ended.update(view.ended)
        self.round = max(self.round, view.round)
        if view.round == self.round:
            self._suspects.discard(peer)

    def _dissenters(self) -> list[int]:
        own, others = (self.round, sorted(self._members)), self._members - {self._control.rank}
        return [peer for peer in others if peer not in self._views or self._views[peer][:2] != own]

    def _seen_to_have_ended(self) -> list[int]:
        control = self._control
        closed = [peer for peer in self.ranks if control.has_hung_up(peer) and not control.inbox(peer, _VIEWS)]
        return [peer for peer in closed if peer not in self._views or control.rank in self._views[peer].members]

    def _tell(self) -> None:
        control = self._control
        if (view := _View(self.round, sorted(self._members), sorted(self._ended))) == self._views.get(control.rank):
            return
        self._views[control.rank] = view
        for peer in self.ranks:
            control.send(peer, view, channel=_VIEWS)
        # Such a rank would later see this one hang up, without having heard that it was left out.
        if deaf := [peer for peer in self.ranks if control.is_clogged(peer)]:
            raise RegroupError(f"the connection to {self._name(deaf)} takes no more messages")

    def _absent(self, members: set[int]) -> set[int]:
        return set(self.ranks) - members - self._ended

    def _may_go_on(self, members: set[int]) -> bool:
        """Any other group's ranks are among the absent, so at most one of two passes this."""
        absent = self._absent(members)
        return not absent or (len(members), -min(members)) > (len(absent), -min(absent))

    def _outnumbered(self, members: set[int]) -> RegroupError:
        return RegroupError(
            f"{self._name(members)} can't go on without {self._name(self._absent(members))}, which may still be "
            "running: a new group must outnumber those that are out of reach and not known to have ended"
        )

    def _name(self, ranks: Collection[int]) -> str:
        return failures.name_ranks(self.ranks.index(rank) for rank in ranks)


class _Meeting:
    """The rendezvous of one attempt. A rank makes at most one attempt in a round."""

    def __init__(self, membership: Membership, members: list[int], timeout: float) -> None:
        self._membership, self._control, self._members = membership, membership._control, members
        self._timeout, self._channel = timeout, f"meeting {membership.round}"
        self._rank = members.index(self._control.rank)

    def __call__(self, value: Any) -> list[Any]:
        control, patience = self._control, failures.Patience(self._rank, CALL, self._timeout)
        inboxes = [control.inbox(member, self._channel) for member in self._members]
        inboxes[self._rank].append(value)
        for member in self._members:
            control.send(member, value, channel=self._channel)
        while True:
            missing = [rank for rank, inbox in enumerate(inboxes) if not inbox]
            self.check()  # after that, since a value for other members would follow a view that says so
            if not missing:
                return [inbox.popleft() for inbox in inboxes]
            patience.keep_waiting(missing)
            control.read(POLL_SECONDS)

    def check(self) -> None:
        """Raise if a member has left, or has moved on. Its views stay for `_agree` to take."""
        self._control.read(0)
        agreed = [self._membership.round, self._members]
        for rank, member in enumerate(self._members):
            views = list(self._control.inbox(member, _VIEWS))
            if not self._control.can_reach(member) or any(view[:2] != agreed for view in views):
                raise failures.lost(rank, self._rank, CALL)

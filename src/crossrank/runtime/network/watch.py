"""Finds out why a call between islands has come to a halt. It runs on the group's reporter thread, beside the calls.

A rank whose step has stood still from one look to the next asks its peers how far they are, and their watches answer:

    all are in this call, but with different marks       MismatchError
    one has left without finishing this step             PeerLostError
    after the timeout, some haven't begun the call       StallError, also for those whose watch no longer answers
"""

import collections
import threading
import time
from collections.abc import Callable, Collection
from typing import NamedTuple, NoReturn

from crossrank.errors import Error, MismatchError
from crossrank.runtime.connect.control import POLL_SECONDS, Control
from crossrank.runtime.health import failures, status
from crossrank.runtime.island import Island
from crossrank.runtime.network.engines import Transfer

OTHER_BATCH = "the same call, but for another batch"

_CHANNEL = "progress"
_GRACE_SECONDS = 0.4  # for what a peer sent just before it vanished
_EXPLAIN_SECONDS, _LEAVE_SECONDS = 0.5, 2.0
_MOST_UNANSWERED = 16  # so that questions never fill the connection to a rank that is stopped
_VALUE = (1 << status.SIGNATURE_BITS) - 1
_ASKING, _ANSWERING, _LEAVING = "asking", "answering", "leaving"


class _Progress(NamedTuple):
    call: int  # its number's low bits
    posted: int  # marks and steps
    finished: int  # the same count, as of the last step that ended
    signature: int
    balance: int
    detail: int
    subject: int


class _News(NamedTuple):
    progress: _Progress
    text: str
    detail: str
    kind: str
    time: float


class Watch:
    def __init__(self, control: Control, island: Island, abort_engine: Callable[[], object]) -> None:
        self._control, self._island, self._health = control, island, island.health
        self._peers = [peer for peer in range(control.size) if peer != control.rank]
        self._abort_engine: Callable[[], object] | None = abort_engine
        # What the calling thread knows, where it waits on the host.
        self.timeout, self._is_broken = control.timeout, False
        self.transfer: Transfer | None = None
        self._news: dict[int, _News] = {}
        self._gone_since: dict[int, float] = {}
        self._unanswered = collections.Counter[int]()
        self._last: _Progress | None = None
        self._since = self._asked = 0.0
        self._warned, self._hearing = False, threading.RLock()

    def look(self) -> None:
        if self._health.error() is None:
            self._follow(time.monotonic())
        if self._health.error() is not None and (abort := self._abort_engine):
            self._abort_engine = None
            abort()

    def explain(self, reason: str, peer: int) -> NoReturn:
        """For the caller whose engine has failed. That names ports, and often a consequence, so wait for the cause."""
        self._is_broken, end = True, time.monotonic() + _EXPLAIN_SECONDS
        while time.monotonic() < end:
            self._health.check()
            time.sleep(0.002)
        call = self._describe(self._last.signature) if self._last else "a call"
        raise failures.cut_off(peer, self._control.rank, call, reason)

    def complete(self, error: MismatchError, signatures: Collection[int]) -> MismatchError:
        """Add the other islands' calls to a mismatch that this one has found, as far as they are made in a moment."""
        own, start = self._read(), time.monotonic()
        if own is None or own.posted == own.finished or own.signature not in signatures:
            return error
        while (now := time.monotonic()) < start + _EXPLAIN_SECONDS and self._control.error is None:
            self._hear(own, now)
            if not (unknown := set(self._peers) - error.calls.keys() - self._in_call(own, start).keys()):
                break
            self._tell(sorted(unknown), own, _ASKING)
            self._control.read(POLL_SECONDS)
        if isinstance(self._control.error, MismatchError):
            return self._control.error
        return MismatchError({peer: news.text for peer, news in self._in_call(own, start).items()} | error.calls)

    def take_leave(self, *, until_received: bool) -> None:
        """Tell the peers what this rank has finished. NCCL's kernel may end before its proxy has sent everything."""
        if (own := self._read()) is None:
            return
        end = time.monotonic() + _LEAVE_SECONDS * until_received
        while (behind := self._behind(own.finished)) and time.monotonic() < end and self._health.error() is None:
            self._tell(behind, own, _ASKING)
            time.sleep(POLL_SECONDS)
        self._tell(self._peers, own, _LEAVING)

    def _behind(self, finished: int) -> list[int]:
        present = (peer for peer in self._peers if not self._control.has_left(peer))
        return [
            peer for peer in present if (self._news[peer].progress.finished if peer in self._news else 0) < finished
        ]

    def _follow(self, now: float) -> None:
        gone = [peer for peer in self._peers if self._control.has_left(peer)]  # first: its last news is then in
        if (own := self._read()) is None:
            return
        self._hear(own, now)
        if own != self._last or own.posted == own.finished:
            self._last, self._since, self._asked, self._warned = own, now, 0.0, False
            self._gone_since.clear()
            return
        if now - self._asked > self._interval:
            self._asked = now
            self._tell(self._peers, own, _ASKING)
        if (error := self._judge(own, gone, now)) and self._read() == own:
            self._health.abort(error)

    def _hear(self, own: _Progress, now: float) -> None:
        with self._hearing:
            for peer in self._peers:
                inbox = self._control.inbox(peer, _CHANNEL)
                while inbox:
                    progress, text, detail, kind = inbox.popleft()
                    self._unanswered[peer] = 0
                    if peer not in self._news or self._news[peer].kind != _LEAVING:
                        self._news[peer] = _News(_Progress(*progress), text, detail, kind, now)
                    if kind == _ASKING:
                        self._tell([peer], own, _ANSWERING)

    @property
    def _interval(self) -> float:
        return min(1.0, self.timeout / 8)

    def _judge(self, own: _Progress, gone: list[int], now: float) -> Error | None:
        rank, waited = self._control.rank, now - self._since
        missing = [peer for peer in self._peers if not self._has_begun(peer, own, now)]
        if not missing and (mismatch := self._compare(own)):
            return mismatch
        for peer in gone:
            if self._is_lost(peer, own, bool(set(missing) - set(gone)), now):
                return self._control.loss_of(peer, self._describe(own.signature))
        late = self._culprits([peer for peer in missing if peer not in gone], now)
        if waited > self.timeout:
            remote = [peer for peer in self._peers if peer not in self._island.members]
            awaited = late or (transfer.awaited if (transfer := self.transfer) else remote)
            return failures.stalled(awaited, rank, self._describe(own.signature), self.timeout)
        if waited * 1e9 > status.LONG_WAIT_NS and not self._warned and not set(late) <= set(self._island.members):
            self._warned = True
            failures.warn_of_wait(late, rank, self._describe(own.signature))
        return None

    def _compare(self, own: _Progress) -> MismatchError | None:
        """Ranks that have no step with the odd one may have gone on, if only their batches differ."""
        everyone = self._in_call(own, self._since)
        mine = _News(own, self._describe(own.signature), self._describe(own.detail), _ASKING, 0.0)
        everyone[self._control.rank] = mine
        if len({news.progress.signature for news in everyone.values()}) > 1:
            return MismatchError({rank: news.text for rank, news in everyone.items()})
        if len(everyone) == self._control.size and sum(news.progress.balance for news in everyone.values()) & _VALUE:
            return MismatchError({rank: news.detail for rank, news in everyone.items()})
        subject = everyone[min(everyone)].progress.subject
        calls = {
            rank: mine.text if news.progress.subject == subject else OTHER_BATCH for rank, news in everyone.items()
        }
        return MismatchError(calls) if OTHER_BATCH in calls.values() else None

    def _in_call(self, own: _Progress, since: float) -> dict[int, _News]:
        return {
            peer: news
            for peer, news in list(self._news.items())
            if news.time >= since and news.progress.call == own.call
        }

    def _answers(self, peer: int, now: float) -> bool:
        return peer in self._news and now - self._news[peer].time < 3 * self._interval + 5 * POLL_SECONDS

    def _has_begun(self, peer: int, own: _Progress, now: float) -> bool:
        return self._answers(peer, now) and (self._news[peer].progress.call - own.call) & status.CALL_TAGS < 1 << 14

    def _culprits(self, late: list[int], now: float) -> list[int]:
        """A rank that answers and is itself waiting, in an earlier call, is not the cause."""
        waiting = [
            p
            for p in late
            if self._answers(p, now) and self._news[p].progress.posted != self._news[p].progress.finished
        ]
        return [peer for peer in late if peer not in waiting] or late

    def _is_lost(self, peer: int, own: _Progress, others_missing: bool, now: float) -> bool:
        """A peer may leave right after its last call, while this rank is still waiting in that call for another."""
        if (news := self._news.get(peer)) and news.kind == _LEAVING:
            return news.progress.finished < own.posted
        if self._is_broken:
            return True
        if (transfer := self.transfer) and peer not in transfer.awaited and not others_missing:
            self._gone_since.pop(peer, None)
            return False
        return now - self._gone_since.setdefault(peer, now) > _GRACE_SECONDS

    def _read(self) -> _Progress | None:
        """None while a mark is half written."""
        record = self._health.block.record(self._island.rank)
        finished, posted, words = record[status.FINISHED], record[status.POSTED], record[status.MARK : status.MARK + 4]
        mark = words.tolist()
        if len(calls := {word >> status.SIGNATURE_BITS for word in mark}) > 1:
            return None
        return _Progress(calls.pop(), posted, finished, *(word & _VALUE for word in mark))

    def _tell(self, peers: list[int], own: _Progress, kind: str) -> None:
        message = own, self._describe(own.signature), self._describe(own.detail), kind
        for peer in peers:
            self._unanswered[peer] += kind == _ASKING
            if kind != _ASKING or self._unanswered[peer] <= _MOST_UNANSWERED:
                self._control.send(peer, message, channel=_CHANNEL)

    def _describe(self, signature: int) -> str:
        return self._health.block.describe(self._island.rank, signature) if signature else ""

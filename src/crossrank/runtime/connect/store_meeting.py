"""A rendezvous through a store that may hold the keys of earlier attempts at the job.

torchrun keeps its store when it restarts workers, and no number that it gives them is the same on every node. So:

    crossrank/ticket/RANK           a random ticket, which a rank writes over its predecessor's on arriving
    crossrank/DIGEST/ROUND/RANK     the rank's value, under the digest of all the tickets as it has read them

A rank's own ticket is in its digest, so no key under that digest is older than the rank. While a stale ticket stands,
nobody answers for it. Once it is replaced, ranks in the first round move to the new digest, and those past it have
lost a peer.
"""

import hashlib
import json
import operator
import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch.distributed as dist

from crossrank.runtime.connect.mesh import SET_UP
from crossrank.runtime.health import failures

_POLL_SECONDS = 0.005


class StoreMeeting:
    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: float, bounded: Callable[..., Any] = operator.call
    ) -> None:
        """`bounded(function, *arguments)` makes a call that may never return."""
        self._set, self._has, self._get = (partial(bounded, ask) for ask in (store.set, store.check, store.multi_get))
        self._rank, self._timeout = rank, timeout
        self._ticket_keys = [f"crossrank/ticket/{peer}" for peer in range(size)]
        self._tickets: list[bytes] = []
        self._round = 0
        self._set(self._ticket_keys[rank], secrets.token_hex(16))

    def __call__(self, value: Any) -> list[Any]:
        patience = failures.Patience(self._rank, SET_UP, self._timeout)
        if not self._tickets:
            while missing := self._missing(self._ticket_keys):
                self._pause(patience, missing)
            self._tickets = self._read_tickets()
        keys = self._post(value)
        while True:
            tickets = self._read_tickets()  # first, because a peer may begin its next meeting once this round is full
            if not (missing := self._missing(keys)):
                self._round += 1
                return [json.loads(text) for text in self._get(keys)]
            if self._round == 0 and tickets != self._tickets:
                self._tickets = tickets
                keys = self._post(value)
            self._require(tickets)
            self._pause(patience, missing)

    def check(self) -> None:
        """Raise if a peer has started over since the first round."""
        self._require(self._read_tickets())

    def _require(self, tickets: list[bytes]) -> None:
        for peer, (now, before) in enumerate(zip(tickets, self._tickets, strict=True)):
            if now != before:
                raise failures.lost(peer, self._rank, SET_UP)

    def _post(self, value: Any) -> list[str]:
        digest = hashlib.sha256(b"".join(self._tickets)).hexdigest()[:32]
        keys = [f"crossrank/{digest}/{self._round}/{peer}" for peer in range(len(self._tickets))]
        self._set(keys[self._rank], json.dumps(value))
        return keys

    def _read_tickets(self) -> list[bytes]:
        return self._get(self._ticket_keys)

    def _missing(self, keys: list[str]) -> list[int]:
        return [] if self._has(keys) else [r for r, key in enumerate(keys) if not self._has([key])]

    @staticmethod
    def _pause(patience: failures.Patience, missing: list[int]) -> None:
        patience.keep_waiting(missing)
        time.sleep(_POLL_SECONDS)

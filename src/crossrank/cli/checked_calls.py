"""Calls of every kind with checked results, for `crossrank doctor` and the soak.

Every rank draws the same choices and can work out every rank's input, so checking needs no communication. Wrong
elements are counted on the device, and calls follow each other with no wait for the host.
"""

import collections
import functools
import random
import time
from collections.abc import Callable

import torch
from torch import Tensor

from crossrank import collectives, fused
from crossrank.collectives.choice import ALGORITHMS
from crossrank.ep import ExpertParallel
from crossrank.runtime.group import Group

_SHIFTS = 1 << 12
_USUAL_COUNTS = (5, 256, 3001)
_HIDDEN, _TOP_K, _MAX_TOKENS = 256, 2, 16


class CheckedCalls:
    def __init__(self, group: Group, most_elements: int, *, usual: float = 0.5, seed: int = 0) -> None:
        """Collective. `usual` is the share of calls of a few small sizes, which are quick and so follow closely."""
        self._usual = usual
        self.group, self._most = group, max(most_elements, _MAX_TOKENS * _HIDDEN * group.size)
        self._choices, self._pauses = random.Random(seed), random.Random(seed + 1 + group.rank)
        values = torch.randn(self._most + _SHIFTS, generator=torch.Generator().manual_seed(seed)).to(group.device)
        self._tables = {dtype: values.to(dtype) for dtype in (torch.float32, torch.bfloat16)}
        self._shared = group.empty(self._most, torch.float32)
        self.kinds: dict[str, Callable[[], tuple[Tensor, Tensor]]] = {
            f"all_reduce, {name or 'default'}": functools.partial(self._all_reduce, name)
            for name in (None, *ALGORITHMS)
            if name != "nvls_packet" or self._has_multicast()
        }
        simple = "reduce_scatter reduce all_gather broadcast gather scatter all_to_all sendrecv"
        for name in f"{simple} matmul_all_reduce matmul_reduce_scatter all_gather_matmul all_reduce_rms_norm".split():
            self.kinds[name] = getattr(self, f"_{name}")
        for mode in ("low_latency", "high_throughput"):
            sizes = {"num_experts": 2 * group.size, "hidden": _HIDDEN, "top_k": _TOP_K, "max_tokens": _MAX_TOKENS}
            self.kinds[f"dispatch and combine, {mode}"] = functools.partial(
                self._round_trip,
                ExpertParallel(group, mode=mode, dtype=torch.float32, **sizes),  # type: ignore[arg-type]
            )
        self.calls: collections.Counter[str] = collections.Counter()
        self._wrong = {kind: torch.zeros((), dtype=torch.int64, device=group.device) for kind in self.kinds}

    def make(self, kind: str | None = None) -> None:
        """One call, by default of a random kind. Now and then a rank is late for it."""
        kind = kind or self._choices.choice(list(self.kinds))
        if self._pauses.random() < 0.01:
            time.sleep(self._pauses.random() ** 4 * 0.005)
        got, wanted = self.kinds[kind]()
        self.calls[kind] += 1
        if got.is_cuda or not torch.equal(got, wanted):
            self._wrong[kind] += (got != wanted).sum()

    def wrong(self) -> dict[str, int]:
        """This rank's wrong elements so far, by kind."""
        self.group.synchronize()
        return {kind: int(count) for kind, count in self._wrong.items()}

    def _inputs(self, multiple: int = 1, count: int | None = None, dtype: torch.dtype | None = None) -> list[Tensor]:
        """Every rank's input: a different stretch of one table."""
        choices = self._choices
        if count is None:
            is_usual = choices.random() < self._usual
            count = choices.choice(_USUAL_COUNTS) if is_usual else int(self._most ** choices.random())
            count -= count % multiple
        table = self._tables[dtype or choices.choice(list(self._tables))]
        starts = [choices.randrange(_SHIFTS) for _ in range(self.group.size)]
        return [table[start : start + count] for start in starts]

    def _sum(self, xs: list[Tensor]) -> Tensor:
        partials = [
            functools.reduce(torch.add, (xs[rank].float() for rank in host))
            for host in self.group.internals.topology.hosts
        ]
        return functools.reduce(torch.add, partials).to(xs[0].dtype)

    def _root(self) -> int:
        return self._choices.randrange(self.group.size)

    def _all_reduce(self, algorithm: str | None) -> tuple[Tensor, Tensor]:
        xs = self._inputs()
        x = xs[self.group.rank]
        x = self._shared.view(x.dtype)[: len(x)].copy_(x) if self._choices.random() < 0.5 else x.clone()
        return collectives.all_reduce(x, self.group, algorithm=algorithm), self._sum(xs)

    def _reduce_scatter(self) -> tuple[Tensor, Tensor]:
        xs, group = self._inputs(self.group.size), self.group
        return collectives.reduce_scatter(xs[group.rank], group), self._share(self._sum(xs))

    def _reduce(self) -> tuple[Tensor, Tensor]:
        xs, root, rank = self._inputs(), self._root(), self.group.rank
        return collectives.reduce(xs[rank].clone(), self.group, root), self._sum(xs) if rank == root else xs[rank]

    def _all_gather(self) -> tuple[Tensor, Tensor]:
        xs = self._inputs()
        return collectives.all_gather(xs[self.group.rank], self.group), torch.cat(xs)

    def _broadcast(self) -> tuple[Tensor, Tensor]:
        xs, root = self._inputs(), self._root()
        return collectives.broadcast(xs[self.group.rank].clone(), self.group, root), xs[root]

    def _gather(self) -> tuple[Tensor, Tensor]:
        xs = self._inputs()
        got = collectives.gather(xs[self.group.rank], self.group, self._root())
        return (xs[0][:0], xs[0][:0]) if got is None else (got, torch.cat(xs))

    def _scatter(self) -> tuple[Tensor, Tensor]:
        x, root = self._inputs(self.group.size)[0], self._root()
        return collectives.scatter(x, self.group, root, out=torch.zeros_like(self._share(x))), self._share(x)

    def _all_to_all(self) -> tuple[Tensor, Tensor]:
        xs, rank, size = self._inputs(), self.group.rank, self.group.size
        pieces = [x.tensor_split(sorted(self._choices.randint(0, len(x)) for _ in range(size - 1))) for x in xs]
        theirs = [sent[rank] for sent in pieces]
        got = collectives.all_to_all(xs[rank], self.group, list(map(len, pieces[rank])), list(map(len, theirs)))
        return got, torch.cat(theirs)

    def _sendrecv(self) -> tuple[Tensor, Tensor]:
        xs, step, rank, size = self._inputs(), self._root(), self.group.rank, self.group.size
        dst, src = (rank + step) % size, (rank - step) % size
        return collectives.sendrecv(xs[rank], torch.zeros_like(xs[rank]), self.group, dst, src), xs[src]

    def _factors(self) -> tuple[list[Tensor], Tensor]:
        """Each rank's left factor and a common right one, of signs, so that any order of adding gives the same bits."""
        lefts = [x.sign().view(-1, 16) for x in self._inputs(16, dtype=torch.bfloat16)]
        return lefts, self._inputs(count=16 * 64, dtype=torch.bfloat16)[0].sign().view(16, 64)

    def _matmul_all_reduce(self) -> tuple[Tensor, Tensor]:
        lefts, right = self._factors()
        got = fused.matmul_all_reduce(lefts[self.group.rank], right, self.group, algorithm="fused")
        return got, self._sum([a @ right for a in lefts])

    def _matmul_reduce_scatter(self) -> tuple[Tensor, Tensor]:
        lefts, right = self._factors()
        got = fused.matmul_reduce_scatter(lefts[self.group.rank], right, self.group, algorithm="fused")
        return got, self._share(self._sum([a @ right for a in lefts]))

    def _all_gather_matmul(self) -> tuple[Tensor, Tensor]:
        lefts, right = self._factors()
        got = fused.all_gather_matmul(lefts[self.group.rank], right, self.group, algorithm="fused")
        return got, torch.cat(lefts) @ right

    def _all_reduce_rms_norm(self) -> tuple[Tensor, Tensor]:
        """The new residual is what has passed between the ranks."""
        xs = [x.view(-1, _HIDDEN) for x in self._inputs(_HIDDEN, dtype=torch.bfloat16)]
        weight = self._tables[torch.bfloat16][:_HIDDEN]
        _, residual = fused.all_reduce_rms_norm(xs[self.group.rank], xs[0], weight, 1e-6, self.group, algorithm="fused")
        return residual, self._sum(xs) + xs[0]

    def _round_trip(self, ep: ExpertParallel) -> tuple[Tensor, Tensor]:
        """Each rank's experts scale their tokens by a power of two, and a token's two experts have one parity each."""
        rank, choices = self.group.rank, self._choices
        count = [choices.randint(0, _MAX_TOKENS) for _ in range(self.group.size)][rank]
        x = self._inputs(count=count * _HIDDEN, dtype=torch.float32)[rank].view(count, _HIDDEN)
        draws = self._inputs(count=count * _TOP_K, dtype=torch.float32)[rank].view(count, _TOP_K)
        holders = draws.view(torch.int32) % self.group.size
        ids = 2 * holders + torch.arange(_TOP_K, device=x.device)
        batch = ep.dispatch(x, ids, torch.ones_like(draws), zero_copy=choices.random() < 0.5)
        got, terms = ep.combine(batch.tokens.mul_(1 << rank % 8), batch), 1 << holders % 8
        once = (holders[:, :1] == holders[:, 1:]) & (ep.mode == "high_throughput")
        return got, x * terms[:, :1] + x * terms[:, 1:].where(~once, 0)

    def _share(self, x: Tensor) -> Tensor:
        return x.tensor_split(self.group.size)[self.group.rank]

    def _has_multicast(self) -> bool:
        try:
            collectives.all_reduce(self._shared[:1], self.group, algorithm="nvls_packet")
        except ValueError:
            return False
        return True

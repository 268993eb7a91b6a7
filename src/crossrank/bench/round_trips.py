"""A batch that goes to its experts and back, by our dispatch and combine and by the peers' means."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from crossrank.bench import timing
from crossrank.ep import ExpertParallel
from crossrank.ep.runs import Runs
from crossrank.runtime.group import Group
from crossrank.runtime.health.status import MAX_RANKS

AllToAll = Callable[[Tensor, Tensor, list[int], list[int]], None]


class Shape(NamedTuple):
    num_experts: int
    top_k: int
    hidden: int

    def __str__(self) -> str:
        return f"hidden {self.hidden}, top-{self.top_k} of {self.num_experts} experts, bfloat16"


class Workload:
    """One rank's random batch, through experts that return their tokens unchanged."""

    def __init__(self, group: Group, num_tokens: int, mode: str, shape: Shape, max_tokens: int = 0) -> None:
        num_experts, top_k, hidden = shape
        self.group, self.by_slot = group, mode == "low_latency"
        self.ep = ExpertParallel(
            group, num_experts=num_experts, hidden=hidden, top_k=top_k, max_tokens=max_tokens or num_tokens, mode=mode
        )
        generator = torch.Generator(group.device).manual_seed(group.rank)
        random = functools.partial(torch.rand, generator=generator, device=group.device)
        self.x = (random(num_tokens, hidden) - 0.5).bfloat16()
        self.weights, ids = random(num_tokens, num_experts).topk(top_k)
        self.ids, self.out = ids.int(), torch.empty_like(self.x)
        self.owner_of = torch.tensor(Runs.even(num_experts, group.size).table(), device=group.device) % MAX_RANKS
        self.owners = self.owner_of[ids]
        self.goes_to = torch.zeros(num_tokens, group.size, device=group.device).scatter_(1, self.owners, 1).bool()
        self.name = f"{num_tokens} token{'s' * (num_tokens > 1)}, {mode.replace('_', ' ')}"

    def round_trip(self, zero_copy: bool = True) -> Tensor:
        batch = self.ep.dispatch(self.x, self.ids, self.weights, zero_copy=zero_copy)
        result: Tensor = self.ep.combine(batch.tokens, batch, out=self.out)
        return result

    def dispatch(self, fp8: bool) -> None:
        self.ep.dispatch(self.x, self.ids, self.weights, zero_copy=True, fp8=fp8).release()

    def check(self, result: Tensor) -> None:
        factors = self.weights if self.by_slot else self.goes_to
        torch.testing.assert_close(result, (self.x * factors.float().sum(1, keepdim=True)).bfloat16())

    def traffic(self) -> tuple[int, int]:
        """Bytes read plus bytes written by the layout, with a token staged once for each rank; and bytes that cross."""
        tokens, slots, copies = len(self.x), self.ids.numel(), int(self.goes_to.sum())
        remote_copies = copies - int(self.goes_to[:, self.group.rank].sum())
        remote_terms = int((self.owners != self.group.rank).sum()) if self.by_slot else remote_copies
        # With a row for each token and rank, the staged copy is the final one.
        rows = 2 * tokens + 2 * copies + (2 * slots if self.by_slot else 0)
        return rows * self.x[0].nbytes, (remote_copies + remote_terms) * self.x[0].nbytes

    def describe(self) -> tuple[int, str]:
        """Collective: the bytes of all ranks' floor, and a note."""
        self.ep.expert_load.zero_()
        self.check(self.round_trip())
        moved, crossing, load = zip(
            *timing.gather([*self.traffic(), int(self.ep.expert_load.sum())], self.group), strict=True
        )
        sizes = f"{sum(crossing) / 1e6:,.2f} MB cross ranks; buffers {self.ep.buffer_bytes / 1e6:,.0f} MB a rank"
        return sum(moved), f"{sizes}; slots by rank {list(load)}"


class TorchExchange:
    """The same round trip from PyTorch's sort and gather around an all-to-all, with large buffers allocated once."""

    def __init__(self, work: Workload, all_to_all: AllToAll) -> None:
        self._work, self._all_to_all, size = work, all_to_all, work.group.size
        most = work.ids.numel() if work.by_slot else work.goes_to.numel()
        self._sent, self._received, self._sorted = (
            work.x.new_empty(n * most, work.x.shape[1]) for n in (1, size, size)
        )
        self._owner = work.owner_of

    def __call__(self) -> Tensor:
        return self._by_slot() if self._work.by_slot else self._by_rank()

    def _swap(self, src: Tensor, dst: Tensor, sends: list[int], receives: list[int]) -> Tensor:
        dst = dst[: sum(receives)]
        self._all_to_all(src, dst, sends, receives)
        return dst

    def _swap_counts(self, counts: Tensor) -> tuple[list[int], list[int]]:
        ones = [1] * len(counts)
        return counts.tolist(), self._swap(counts, torch.empty_like(counts), ones, ones).tolist()

    def _by_slot(self) -> Tensor:
        work = self._work
        ids, order = work.ids.flatten().sort(stable=True)
        sends, receives = self._swap_counts(self._owner[ids].bincount(minlength=work.group.size))
        rows = torch.index_select(work.x, 0, order // work.ep.top_k, out=self._sent)
        received = self._swap(rows, self._received, sends, receives)
        by_expert = self._swap(ids, ids.new_empty(len(received)), sends, receives).argsort(stable=True)
        tokens = torch.index_select(received, 0, by_expert, out=self._sorted[: len(received)])
        torch.index_select(tokens, 0, by_expert.argsort(), out=received)
        rows = self._swap(received, self._sent, receives, sends)
        terms = torch.index_select(rows, 0, order.argsort(), out=self._sorted[: len(rows)]).view(
            len(work.x), work.ep.top_k, -1
        )
        return torch.bmm(work.weights[:, None].bfloat16(), terms, out=work.out[:, None])[:, 0]

    def _by_rank(self) -> Tensor:
        work = self._work
        goes_to = torch.zeros(work.group.size, len(work.x), dtype=torch.bool).scatter_(0, self._owner[work.ids].T, True)
        sends, receives = self._swap_counts(goes_to.sum(1))
        tokens = goes_to.nonzero()[:, 1]
        slots = torch.cat([work.ids, work.weights.view(torch.int32)], 1)[tokens]
        self._swap(slots, slots.new_empty(sum(receives), 2 * work.ep.top_k), sends, receives)
        rows = torch.index_select(work.x, 0, tokens, out=self._sent[: len(tokens)])
        rows = self._swap(self._swap(rows, self._received, sends, receives), rows, receives, sends)
        work.out.zero_()
        for some_tokens, their_rows in zip(tokens.split(sends), rows.split(sends), strict=True):
            work.out.index_add_(0, some_tokens, their_rows)
        return work.out


def through_torch(src: Tensor, dst: Tensor, sends: list[int], receives: list[int]) -> None:
    dist.all_to_all_single(dst, src, receives, sends)


class DeepEpExchange:
    """DeepEP's high-throughput kernels for one host, over torch.distributed's default group."""

    def __init__(self, deep_ep: Any, work: Workload, multiprocessors: int) -> None:
        kind, size = deep_ep.Buffer, work.group.size
        kind.set_num_sms(multiprocessors // 2 * 2)
        configs = kind.get_dispatch_config(size), kind.get_combine_config(size)
        nbytes = max(config.get_nvl_buffer_size_hint(work.x[0].nbytes, size) for config in configs)
        self._buffer = kind(dist.group.WORLD, nbytes, 0, explicitly_destroy=True)
        self._work, self._ids = work, work.ids.long()

    def __call__(self) -> Tensor:
        work, buffer = self._work, self._buffer
        by_rank, _, by_expert, goes_to, _ = buffer.get_dispatch_layout(self._ids, work.ep.num_experts)
        tokens, _, _, _, handle, _ = buffer.dispatch(
            work.x, topk_idx=self._ids, topk_weights=work.weights,
            num_tokens_per_rank=by_rank, is_token_in_rank=goes_to, num_tokens_per_expert=by_expert,
        )  # fmt: skip
        result: Tensor = buffer.combine(tokens, handle)[0]
        return result

    def close(self) -> None:
        self._buffer.destroy()

"""All-reduce calls whose results are checked before they are timed."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from crossrank.bench import timing
from crossrank.bench.perf.patterns import Pattern
from crossrank.collectives import all_reduce
from crossrank.numerics.formats import FLOAT32, Format, rule_for
from crossrank.runtime.group import Group


def buffers(group: Group, num_bytes: int) -> dict[str, torch.Tensor]:
    """Bytes to cut tensors from, by the name of their kind."""
    return {
        "ordinary": torch.empty(num_bytes, dtype=torch.uint8, device=group.device),
        "group.empty": group.empty(num_bytes, torch.uint8),
    }


def cut(buffer: torch.Tensor, num_bytes: int, format: Format = FLOAT32) -> list[torch.Tensor]:
    """Tensors to call in rotation. On the CPU there is one, in the cache, as after the computation that made it."""
    count = min(len(buffer) // num_bytes, 32 if buffer.is_cuda else 1)
    return list(buffer[: count * num_bytes].view(format.dtype).view(count, -1))


def ours(
    tensors: list[torch.Tensor], group: Group, format: Format = FLOAT32, algorithm: str | None = None
) -> list[timing.Call]:
    named: dict[str, Any] = {"format": format.name} if format.is_fp8 else {}
    named |= {"algorithm": algorithm} if algorithm else {}
    calls: list[timing.Call] = [functools.partial(all_reduce, x, group, **named) for x in tensors]
    for x in tensors:
        _input(format, group.rank).write(x)
    calls[0]()
    group.synchronize()
    if wrong := _sum(format, group.size).count_wrong(tensors[0]):
        raise AssertionError(f"all_reduce got {wrong} of {len(tensors[0])} {format} elements wrong")
    return calls


def theirs(
    tensors: list[torch.Tensor], group: Group, call: Callable[[torch.Tensor], torch.Tensor]
) -> list[timing.Call]:
    """A peer's float32 sum, which may round in any order."""
    for x in tensors:
        _input(FLOAT32, group.rank).write(x)
    expected = torch.empty_like(tensors[0])
    _sum(FLOAT32, group.size).write(expected)
    if not (error := float(expected.sub_(call(tensors[0])).abs_().max())) < 1e-6 * group.size**2:
        raise AssertionError(f"the peer's all-reduce is off by {error}")
    return [functools.partial(call, x) for x in tensors]


def conditions(group: Group) -> str:
    """What a reader must know of figures from CUDA ranks."""
    if not hasattr(link := group.internals.island.link, "num_blocks"):
        return ""
    sharing = "The ranks share a GPU, so this shows the protocol's cost and not a link's. "
    sharing *= group.internals.topology.shares_a_gpu()
    return f"{sharing}In CUDA graphs, on at most {link.num_blocks} blocks a rank."


@functools.cache
def _input(format: Format, rank: int) -> Pattern:
    return Pattern.of_rank(format, rank, run=0)


@functools.cache
def _sum(format: Format, size: int) -> Pattern:
    rule = rule_for(format.dtype, "sum", format=format.name if format.is_fp8 else None)
    return Pattern.folded([_input(format, rank) for rank in range(size)], rule, [range(size)])

"""Moves experts' weights from one placement to another, in place.

An expert may be needed elsewhere and be overwritten here in the same move. So a stack [L, ...] is cut across its
experts into *slabs*, which hold the same few elements of each, and all ranks move one slab at a time: copy out what
leaves, exchange it, and only then write what came.
"""

import collections
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from crossrank.checks import check_writable
from crossrank.collectives import all_to_all
from crossrank.ep.placement import Placement
from crossrank.ep.replicas import Directory
from crossrank.kernels import Weight
from crossrank.runtime import devices
from crossrank.runtime.group import Group
from crossrank.toolchain.cpu import tape

STAGING_BYTES = 16 << 20  # for what leaves, and as much for what comes


class Move(NamedTuple):
    src_rank: int
    dst_rank: int
    src: int  # local ids
    dst: int


def rebalance(group: Group, directory: Directory, placement: Placement, weights: Iterable[Tensor | Weight]) -> None:
    """Collective. Whatever can refuse the call comes before the first write."""
    if devices.is_capturing(group.device) or tape.recording() or torch.compiler.is_compiling():
        raise ValueError("rebalance() waits for the host, so it can't be captured, recorded or compiled")
    stacks, forms = _checked(weights, len(placement.experts(group.rank)), group.device)
    moves = plan(directory.placement, placement, group.internals.topology.hosts)
    ends = collections.Counter(end for move in moves for end in (("src", move.src_rank), ("dst", move.dst_rank)))
    slab_bytes = STAGING_BYTES // max(ends.values(), default=1)  # of one expert
    buffers = [torch.empty(STAGING_BYTES, dtype=torch.uint8, device=group.device) for _ in range(2) if moves]
    digest = hashlib.blake2b(repr(forms).encode(), digest_size=8).hexdigest()
    call = f"rebalance({placement!r}, {len(stacks)} tensors of forms {digest}) from {directory.placement!r}"
    group.internals.turn.run(group.internals.agree, call)
    leaving = [move for move in moves if move.src_rank == group.rank]
    coming = [move for move in moves if move.dst_rank == group.rank]
    try:
        for stack in stacks if moves else ():
            for slab in _slabs(stack, slab_bytes):
                _move_slab(group, slab, leaving, coming, buffers)
        directory.follow(placement)
        group.synchronize()  # a graph may be replayed on any stream
    except BaseException:
        group.internals.health.interrupt("rebalance()")  # experts that are half moved must serve no token
        raise


def plan(old: Placement, new: Placement, hosts: list[list[int]]) -> list[Move]:
    """Sorted. An expert comes from the nearest rank that has it, and of those from the one that sends the fewest."""
    host_of = {rank: host for host, ranks in enumerate(hosts) for rank in ranks}
    holders, num_sent, moves = collections.defaultdict(list), [0] * old.num_ranks, []
    for rank, experts in enumerate(old.table):
        for local, expert in enumerate(experts):
            holders[expert].append((rank, local))
    for dst_rank, (before, after) in enumerate(zip(old.table, new.table, strict=True)):
        for dst, expert in enumerate(after):
            if expert != before[dst]:
                *_, src_rank, src = min(
                    (rank != dst_rank, host_of[rank] != host_of[dst_rank], num_sent[rank], rank, local)
                    for rank, local in holders[expert]
                )
                num_sent[src_rank] += 1
                moves.append(Move(src_rank, dst_rank, src, dst))
    return sorted(moves)


def _checked(weights: Iterable[Tensor | Weight], count: int, device: torch.device) -> tuple[list[Tensor], list[object]]:
    """The tensors that hold the weights, and what the ranks must agree on about them."""
    if isinstance(weights, Tensor | Weight) or not isinstance(weights, Iterable):
        raise TypeError(f"weights must be a list of tensors and Weights, not a {type(weights).__name__}")
    named: list[tuple[str, Tensor]] = []
    forms: list[object] = []
    for index, weight in enumerate(weights):
        name = f"weights[{index}]"
        if not isinstance(weight, Tensor | Weight):
            raise TypeError(f"{name} must be a tensor or a Weight, not {type(weight).__name__}")
        if isinstance(weight, Tensor):
            check_writable(name, weight, None, (weight.dtype,))
        if weight.shape[0] != count or isinstance(weight, Weight) and weight.ndim != 3:
            raise ValueError(f"{name} must be a stack of this rank's {count} experts, not {list(weight.shape)}")
        if weight.device != device:
            raise ValueError(f"{name} is on {weight.device}, but the group is on {device}")
        tensors = [weight.detach()] if isinstance(weight, Tensor) else weight.internals.codes.tensors
        named += [(name, tensor) for tensor in tensors]
        forms.append(None if isinstance(weight, Tensor) else (weight.internals.codes.scheme, weight.shape[1:]))
        forms += [(tensor.dtype, tensor.shape[1:]) for tensor in tensors]
    spans = sorted(
        (tensor.data_ptr(), tensor.nbytes if tensor.is_contiguous() else 1, name)
        for name, tensor in named
        if tensor.numel()
    )
    for (start, length, name), (next_start, _, other) in itertools.pairwise(spans):
        if next_start < start + length:
            raise ValueError(f"{name} and {other} share memory, which would be moved twice")
    return [tensor for _, tensor in named], forms


def _slabs(stack: Tensor, most_bytes: int) -> Iterator[Tensor]:
    """Views that cover a stack, with at most this much of each expert. They follow from its shape alone."""
    if not (nbytes := math.prod(stack.shape[1:]) * stack.itemsize):
        return
    if nbytes <= most_bytes or stack.ndim == 1:
        yield stack
    elif step := most_bytes // (nbytes // stack.shape[1]):
        yield from stack.split(step, 1)
    else:
        for part in stack.unbind(1):
            yield from _slabs(part, most_bytes)


def _move_slab(group: Group, slab: Tensor, leaving: list[Move], coming: list[Move], buffers: list[Tensor]) -> None:
    shape = slab.shape[1:]
    width = math.prod(shape) * slab.itemsize
    sent, received = (
        buffer[: len(moves) * width].view(len(moves), width)
        for buffer, moves in zip(buffers, (leaving, coming), strict=True)
    )
    for row, move in zip(sent, leaving, strict=True):
        row.view(slab.dtype).view(shape).copy_(slab[move.src])
    send_counts = [sum(move.dst_rank == rank for move in leaving) for rank in range(group.size)]
    recv_counts = [sum(move.src_rank == rank for move in coming) for rank in range(group.size)]
    all_to_all(sent, group, send_counts, recv_counts, out=received)
    with torch.inference_mode():  # which may write any tensor
        for row, move in zip(received, coming, strict=True):
            slab[move.dst].copy_(row.view(slab.dtype).view(shape))

"""Inputs for DeepEP's calls, and what its documentation says that they return."""

import contextlib
from typing import NamedTuple

import torch
import torch.distributed as dist

from crossrank.bench.peers import process_group

NUM_EXPERTS, TOP_K, HIDDEN, MAX_TOKENS, SIZES = 6, 3, 512, 8, [7, 3, 0]


class Inputs(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor

    def to(self, device):
        return Inputs(*(each.to(device) for each in self))


def inputs(rank, seed=0, count=None, hidden=HIDDEN):
    """Small integers and quarters, whose sums are exact."""
    generator, count = torch.Generator().manual_seed(10 * seed + rank), SIZES[rank] if count is None else count
    ids = torch.rand(count, NUM_EXPERTS, generator=generator).argsort(1)[:, :TOP_K].contiguous()
    ids[torch.rand(ids.shape, generator=generator) < 0.2] = -1
    x = torch.randint(-2, 3, (count, hidden), generator=generator).bfloat16()
    return Inputs(x, ids, torch.randint(1, 4, ids.shape, generator=generator) / 4)


def arriving(group, every=None):
    """In the order of source rank and token: the rows, their local ids in slot order, and their weights."""
    x, ids, weights = map(torch.cat, zip(*every or map(inputs, range(group.size)), strict=True))
    num_local = NUM_EXPERTS // group.size
    mine = (ids >= 0) & (ids // num_local == group.rank)
    return Inputs(*(each[mine.any(1)] for each in (x, (ids % num_local).where(mine, -1), weights * mine)))


def counts_of(group, ids):
    return [int((ids == expert).sum()) for expert in range(NUM_EXPERTS // group.size)]


def experts(x, ids, weights, first=0):
    """Expert e multiplies by e + 1."""
    return (x.float() * ((ids + first + 1) * weights * (ids >= 0)).sum(1, keepdim=True)).bfloat16()


def first_expert(group):
    return group.rank * NUM_EXPERTS // group.size


def quantized(x):
    """Exact, with a different scale for each 128 channels."""
    scales = (2.0 ** -torch.arange(x.shape[1] // 128, device=x.device)).expand(len(x), -1).contiguous()
    return (x.float() / scales.repeat_interleave(128, -1)).to(torch.float8_e4m3fn), scales


def restored(x):
    if not isinstance(x, tuple):
        return x
    return (x[0].float() * x[1].repeat_interleave(128, -1)).bfloat16()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@contextlib.contextmanager
def buffer_on(group, kind, *args, **kwargs):
    """On a Gloo group, whatever the tensors' device."""
    with process_group(group):
        buffer = kind(dist.group.WORLD, *args, **kwargs)
        try:
            yield buffer
        finally:
            buffer.destroy()

"""Splits a step in which many sequences decode beside a few prompts, so that each kind gets its own kernels.

The split is made on the device, since a recorded step serves any number of each.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from crossrank.engine.request import Chunk
from crossrank.models.batch import Batch

_LEAST_DECODES = 8
_MOST_PROMPTS = 8


def suits_split(chunks: Sequence[Chunk]) -> bool:
    num_decodes = len(list(itertools.takewhile(lambda chunk: chunk.decodes, chunks)))
    return num_decodes >= _LEAST_DECODES and len(chunks) - num_decodes <= _MOST_PROMPTS


def split(batch: Batch, tokens: Tensor) -> Batch:
    """`tokens` are -1 where a sequence decodes. One that does so after a prompt in the batch counts as a prompt."""
    assert batch.starts is not None and batch.fresh is not None
    size = len(batch.lengths)
    is_decode = (tokens[:size] >= 0).cumsum(0) == 0
    decodes = replace(
        batch, lengths=batch.lengths * is_decode, state_seats=batch.state_seats.where(is_decode, -1),
        starts=None, fresh=None,
    )  # fmt: skip
    bounds = (torch.arange(_MOST_PROMPTS + 1, device=tokens.device) + is_decode.sum()).clamp(max=size)
    rows, exists = bounds[:-1].clamp(max=size - 1), bounds[:-1] < size
    prompts = replace(
        batch, lengths=batch.lengths[rows] * exists, state_seats=batch.state_seats[rows].where(exists, -1),
        page_table=batch.page_table[rows], starts=batch.starts[bounds], fresh=batch.fresh[rows],
        window_table=None if batch.window_table is None else batch.window_table[rows],
    )  # fmt: skip
    return replace(batch, split=(decodes, prompts))

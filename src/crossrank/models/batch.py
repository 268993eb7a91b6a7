"""What the layers need to know about the sequences that they serve."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

DECODE_PADDING = 8  # a decode step may be padded up to a multiple of this


@dataclass(frozen=True)
class Capacity:
    """What one rank makes room for."""

    num_seats: int  # sequences that run at once
    num_pages: int
    page_size: int
    prefill_chunk: int  # prompt tokens in a step
    context: int  # tokens in the longest sequence
    prefix_cache: bool = False
    num_snapshots: int = 0  # recurrent states that are kept for prefixes
    window: int = 0  # the widest of the layers that have one
    num_window_pages: int = 0  # those layers have pages of their own

    @property
    def step_tokens(self) -> int:
        """The most in any step: the other seats may decode beside a prompt's chunk."""
        return self.prefill_chunk + self.num_seats - 1


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class CacheSpec(NamedTuple):
    """What a layer keeps for each token and for each sequence. The engine owns the storage.

    The layer is handed a tensor for each form, in this order: [pages, page size, *shape], then [seats, *shape].
    With a `window` it reads no more than that many tokens, the newest included, and older pages are taken back.
    """

    token: tuple[Form, ...] = ()
    sequence: tuple[Form, ...] = ()
    window: int | None = None

    @property
    def token_bytes(self) -> int:
        return sum(form.nbytes for form in self.token)

    @property
    def sequence_bytes(self) -> int:
        return sum(form.nbytes for form in self.sequence)


@dataclass(frozen=True)
class Batch:
    """A step's T tokens, of B sequences. Positions and cache locations are int64, and other integers int32.

    Padding has locations and seats of -1. A padding sequence has length 0, and in a prefill step no tokens.
    """

    positions: Tensor  # [T]
    cache_locations: Tensor  # [T]: page · page size + place in the page
    lengths: Tensor  # [B], these tokens included
    state_seats: Tensor  # [B]
    page_table: Tensor  # [B, pages]
    # A decode step has one token a sequence, and none of these:
    starts: Tensor | None = None  # [B + 1]: each sequence's first token
    fresh: Tensor | None = None  # [B]: true where a sequence begins, so its state seat counts as zeros
    outputs: Tensor | None = None  # the tokens whose hidden states are wanted
    # The same two for the layers with a window, if there are any. The table has -1 for pages that were taken back.
    window_locations: Tensor | None = None
    window_table: Tensor | None = None
    # The same sequences as a decode step over the first B tokens, and as a prefill step with the others. The first has
    # padding where the second has tokens, so a layer that uses them must write their results in this order.
    split: "tuple[Batch, Batch] | None" = None

    @property
    def parts(self) -> "tuple[Batch, ...]":
        return self.split or (self,)

    def paging(self, spec: CacheSpec) -> tuple[Tensor, Tensor]:
        """The locations and the page table of a layer that keeps `spec`."""
        if spec.window is None:
            return self.cache_locations, self.page_table
        assert self.window_locations is not None and self.window_table is not None
        return self.window_locations, self.window_table

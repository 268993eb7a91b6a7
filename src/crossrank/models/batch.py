"""What the layers need to know about the sequences that they serve."""

from dataclasses import dataclass

from torch import Tensor

DECODE_PADDING = 8  # a decode step may be padded up to a multiple of this


@dataclass(frozen=True)
class Capacity:
    """What one rank makes room for."""

    num_seats: int  # sequences that run at once
    num_pages: int
    page_size: int
    prefill_chunk: int  # tokens in a prefill step
    context: int  # tokens in the longest sequence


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
    outputs: Tensor | None = None  # the tokens whose logits are wanted

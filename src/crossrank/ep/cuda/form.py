"""The constants for which a kernel of dispatch or combine is compiled."""

from dataclasses import dataclass
from typing import Any

from crossrank.toolchain.cuda.jit import Constants


@dataclass(frozen=True, repr=False)
class Form(Constants):
    """Each kernel is given only those that it reads, so that it is compiled no more often than it must be."""

    # The routing.
    slots: int = 0  # of a token
    terms: int = 0  # the most rows that combine adds for a token
    low_latency: bool = False
    by_expert: bool = False
    layout: str = ""
    id_dtype: Any = None  # None for a cached dispatch
    sources: int = 0  # ranks, rounded up to a power of two
    experts: int = 0  # of a rank, likewise

    # How many of each a program routes in one step.
    token_tile: int = 0
    expert_tile: int = 0
    slot_tile: int = 0

    # The rows.
    dtype: Any = None
    width: int = 0
    aligned: bool = False
    block: int = 0  # elements that a program moves at a time
    num_scales: int = 0

    # The kind of job.
    stage: str = ""  # what a dispatch's send does with its tokens: "copy", "quantize" or "nothing"
    quantize: bool = False
    enters: bool = False  # whether this kernel makes the group's call
    fence: bool = False
    holds_view: bool = False
    weighted: bool = False
    is_wide: bool = False  # whether sums stay float32

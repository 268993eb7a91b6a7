"""Tile sizes of the fused products. All are bound by the weights' bytes."""

from typing import NamedTuple

from crossrank.runtime.connect.interconnect import Interconnect
from crossrank.toolchain import target
from crossrank.toolchain.cuda.cards import Limits


class Tile(NamedTuple):
    """Weight rows and depth of one step."""

    n: int
    k: int
    num_warps: int
    num_stages: int


class Choice(NamedTuple):
    most_rows: float  # that an expert is expected to get
    rows: int
    tile: Tile


# Rows that an expert may expect. Past 56 the arithmetic counts, and the grouped product's large tiles are better. Each
# block of columns reads its tokens again, and no L2 holds a peer's memory, so over links only a few rows pay.
MOST_ROWS = {Interconnect.SAME_GPU: 56, Interconnect.NVLINK: 4, Interconnect.PCIE: 0}
CHOICES = (
    Choice(10, 16, Tile(64, 128, 4, 4)),
    Choice(20, 32, Tile(64, 128, 4, 4)),
    Choice(56, 64, Tile(128, 64, 4, 4)),
)
PROGRAMS = 2, 12  # the fewest and the most for each multiprocessor; peers may send more than this rank expects


def for_products(rows_an_expert: float, limits: Limits) -> tuple[int, Tile]:
    """A tile's rows, and the rest of it. With less shared memory than Hopper's it loses a stage."""
    _, rows, tile = next(choice for choice in CHOICES if rows_an_expert <= choice.most_rows)
    return rows, tile if limits.has_large_shared_memory else tile._replace(num_stages=3)


def num_programs(expected_jobs: int, limits: Limits) -> int:
    fewest, most = (count * limits.multiprocessors for count in PROGRAMS)
    return 2 if target.INTERPRETED else min(max(expected_jobs, fewest), most)

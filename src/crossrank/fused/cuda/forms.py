"""The constants for which a fused kernel is compiled."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from crossrank.runtime.cuda import layout
from crossrank.toolchain.cuda.jit import Constants
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    num_warps: int
    num_stages: int


@dataclass(frozen=True, repr=False)
class Form(Constants):
    """What shapes the exchange of a tile, and so is equal on all ranks."""

    block_m: int
    block_n: int
    num_ranks: int
    dtype: Any
    partials: Any

    @property
    def word_lanes(self) -> int:
        return 64 // self.partials.primitive_bitwidth

    @property
    def block_words(self) -> int:
        return self.block_n // self.word_lanes

    @property
    def stripe(self) -> int:
        return self.block_m // self.num_ranks

    @property
    def stripe_block(self) -> int:
        return next_power_of_2(self.stripe)

    @property
    def cells_bytes(self) -> int:
        return self.block_m * self.block_n * self.partials.primitive_bitwidth // 8


@dataclass(frozen=True, repr=False)
class ProductForm(Form):
    """The last three fields follow each rank's own tensors, so they decide nothing about the exchange."""

    block_k: int
    num_threads: int
    b_by_columns: bool
    aligned_inputs: bool  # their addresses are multiples of 16, and their strides and contiguous lengths of 8
    aligned_out: bool

    @property
    def transposed(self) -> bool:
        """Hopper's asynchronous matrix instructions take 64 rows or more, but as few as 8 columns."""
        return self.block_m < 64 <= self.block_n

    @property
    def stage_elements(self) -> int:
        return layout.STAGE_BYTES * 8 // self.dtype.primitive_bitwidth

    @property
    def copied_at_once(self) -> int:
        return self.num_threads * (64 if self.aligned_inputs else 16)


@dataclass(frozen=True, repr=False)
class NormForm(Form):
    """Every tensor starts at a multiple of 16 bytes, so that all ranks add up a row's squares in one order."""

    width: int
    weight_dtype: Any

    @property
    def row_words(self) -> int:
        return cdiv(self.width, self.word_lanes)

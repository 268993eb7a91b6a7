"""The lookup on the CPU. It decodes the row's whole panel, and keeps one lane."""

import functools
from typing import Any

from numba import types
from numba.extending import intrinsic
from torch import Tensor

from crossrank.kernels.cpu.rows import Rows, Scratch, row_at, scratch_of, share
from crossrank.kernels.weight.cpu.decoders import Decoder
from crossrank.kernels.weight.cpu.products import Panels
from crossrank.kernels.weight.storage import Storage
from crossrank.numerics.pointers import Place, clear, float32s, floats, int32s, lowering
from crossrank.numerics.quantized import CHUNK
from crossrank.toolchain.cpu import tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES


def look_up(ids: Tensor, table: Storage, scale: float, out: Tensor) -> None:
    format, _, _, has_zeros = table.codes.scheme
    num_parts = threads.num_parts(out.numel() * LANES)
    threads.run(
        _kernel(Decoder(format, has_zeros)), num_parts, tape.address(ids), len(ids), Panels.of(table), *table.shape,
        scale, Rows.of(out), Scratch.of("decoded chunk", num_parts, 4 * CHUNK * LANES),
    )  # fmt: skip


@functools.cache
def _kernel(decoder: Decoder) -> Any:
    chunk_bytes = decoder.chunk_bytes

    def emit(out: Place, chunk: Any, scales: Place, zeros: Any, index: Any) -> None:
        scale, zero = decoder.scale(scales, index), decoder.zero(out.builder, zeros, index)
        for quad in range(CHUNK // 4):
            for column, values in enumerate(decoder.columns(out.builder, chunk, quad, zero), 4 * quad):
                (out + column * LANES).write(values * scale)

    @intrinsic
    def decode(typing_context: Any, out: Any, chunk: Any, scales: Any, zeros: Any, index: Any) -> Any:
        return types.none(out, chunk, scales, zeros, index), lowering(emit)

    @jit(variant=decoder)
    def look_up(
        part: int, num_parts: int, ids_ptr: int, count: int, panels: Panels, height: int, width: int, scale: float,
        outs: Rows, scratch: Scratch,
    ) -> None:  # fmt: skip
        decoded = float32s(scratch_of(scratch, part))
        for token in range(*share(count, part, num_parts)):
            row, out = int32s(ids_ptr)[token], row_at(outs, 0, token)
            if not 0 <= row < height:
                clear(out, width)
                continue
            for chunk in range(panels.num_chunks):
                address = panels.data + (row // LANES * panels.num_chunks + chunk) * chunk_bytes
                block = row // LANES * panels.num_blocks + chunk // panels.block_chunks
                decode(decoded, address, floats(panels.scales), panels.zeros, block * LANES)
                for column in range(min(width - chunk * CHUNK, CHUNK)):
                    out[chunk * CHUNK + column] = decoded[column * LANES + row % LANES] * scale

    return look_up

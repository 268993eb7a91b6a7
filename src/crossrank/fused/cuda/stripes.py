"""Many rows in two shots, tile by tile, while later tiles are computed.

Rank r owns a share of the output's rows, and every tile holds a *stripe* of each owner's. Block b takes the same
tiles on every rank. Its step s, for its tile i:

1. multiplies tile i, without touching a stage, which gives step s - 1 the time to arrive;
2. awaits step s - 1;
3. writes each stripe of tile i into its owner's stage of step s, in the cell that belongs to this source;
4. folds the cells of tile i - 1 from its own stage of s - 1, and writes the sums to its output and, for an all-reduce,
   behind the cells of every peer's stage of s, in the place that belongs to this owner;
5. copies the peers' sums of tile i - 2 from its own stage of s - 1 to its output;
6. arrives at s.

A twin arrives at s - 1 after it has read its stage of s - 2, which is the half that 3 and 4 write. A block ends having
awaited its last step, so the same holds from kernel to kernel. A block that has failed writes to no stage.
"""

import triton
import triton.language as tl

from crossrank.fused.cuda.blocks import multiply, spoil_unless, store_tile, tile_place, whole
from crossrank.numerics.cuda import narrow, widen
from crossrank.runtime.cuda import signals
from crossrank.runtime.cuda.machine import await_previous, pointer
from crossrank.toolchain.cuda.jit import device_function


@triton.jit
def product_in_stripes(link, signature, a, b, out, m, n, k, F: tl.constexpr, SCATTER: tl.constexpr):
    num_row_tiles, grid = _num_row_tiles(m, F), tl.num_programs(0)
    num_tiles = num_row_tiles * tl.cdiv(n, F.block_n).to(tl.int32)
    end, columns = num_tiles + (1 if SCATTER else 2) * grid, tl.arange(0, F.block_n)[None, :]
    await_previous()
    call = signals.enter(link, signature)
    ok, step = call.alive, signals.last_step(call)
    first_mine, num_mine = _share(m, call.rank, F)
    for tile in range(tl.program_id(0), end, grid):
        if tile < num_tiles:
            row_tile, first_column = tile_place(tile, num_row_tiles, n, F)
            rows, live = _rows_of_tile(row_tile, m, F)
            partial = narrow(multiply(a, b, rows, live, first_column, n, k, F), F.partials)
            if tile >= grid:
                ok = signals.await_step(call, step, ok)
            _send_stripes(call, step + 1, partial, live & ok, F)
        else:
            ok = signals.await_step(call, step, ok)
        if ok & (tile >= grid) & (tile - grid < num_tiles):
            row_tile, first_column = tile_place(tile - grid, num_row_tiles, n, F)
            mine, folded = _rows_of_stripe(row_tile, num_mine, F)
            sums = _fold_cells(call, step, folded, F)
            if not SCATTER:
                _send_sums(call, step + 1, sums, folded, 1, F)
                mine += first_mine
            store_tile(out, mine, folded, first_column + columns, n, sums, F)
        if not SCATTER:
            if ok & (tile >= 2 * grid):
                row_tile, first_column = tile_place(tile - 2 * grid, num_row_tiles, n, F)
                rows, live = _rows_of_tile(row_tile, m, F)
                live &= tl.arange(0, F.block_m)[:, None] // F.stripe != call.rank
                store_tile(out, rows, live, first_column + columns, n, _load_sums(call, step, live, F), F)
        if tile + grid < end:
            step += 1
            signals.arrive(call, step, ok)
    ok = signals.agree(call, ok)
    signals.leave(call)
    spoil_unless(ok, out, (num_mine if SCATTER else m) * n, F.dtype)


@triton.jit
def norm_in_stripes(link, signature, x, residual, weight, normed, total, m, eps, offset, F: tl.constexpr):
    """A tile is whole rows of x. An owner sends its sums to itself too, and the norm takes the place of the copy."""
    num_tiles, grid, columns = _num_row_tiles(m, F), tl.num_programs(0), tl.arange(0, F.block_n)[None, :]
    end, present = num_tiles + 2 * grid, columns < F.width
    await_previous()
    call = signals.enter(link, signature)
    ok, step = call.alive, signals.last_step(call)
    for tile in range(tl.program_id(0), end, grid):
        if tile < num_tiles:
            rows, live = _rows_of_tile(tile, m, F)
            partial = tl.load(pointer(x, F.dtype) + rows * F.width + columns, live & present)
            if tile >= grid:
                ok = signals.await_step(call, step, ok)
            _send_stripes(call, step + 1, partial, live & present & ok, F)
        else:
            ok = signals.await_step(call, step, ok)
        if ok & (tile >= grid) & (tile - grid < num_tiles):
            folded = _rows_of_stripe(tile - grid, _share(m, call.rank, F)[1], F)[1] & present
            _send_sums(call, step + 1, _fold_cells(call, step, folded, F), folded, 0, F)
        if ok & (tile >= 2 * grid):
            rows, live = _rows_of_tile(tile - 2 * grid, m, F)
            element, inside = rows * F.width + columns, live & present
            before = tl.load(pointer(residual, F.dtype) + element, inside, 0.0)
            after = narrow(widen(_load_sums(call, step, inside, F)) + widen(before), F.dtype)
            tl.store(pointer(total, F.dtype) + element, after, inside)
            values, factor = widen(after), widen(tl.load(pointer(weight, F.weight_dtype) + columns, present)) + offset
            scales = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) * (1.0 / F.width) + eps)
            tl.store(pointer(normed, F.dtype) + element, narrow(values * scales * factor, F.dtype), inside)
        if tile + grid < end:
            step += 1
            signals.arrive(call, step, ok)
    ok = signals.agree(call, ok)
    signals.leave(call)
    spoil_unless(ok, normed, m * F.width, F.dtype)
    spoil_unless(ok, total, m * F.width, F.dtype)


@device_function
def _num_row_tiles(m, F: tl.constexpr):
    return tl.cdiv(tl.cdiv(m, F.num_ranks), F.stripe).to(tl.int32)


@device_function
def _share(m, owner, F: tl.constexpr):
    """An owner's first row and its number of rows."""
    each, rest = m // F.num_ranks, m % F.num_ranks
    return owner * each + tl.minimum(owner, rest), each + (owner < rest)


@device_function
def _rows_of_tile(row_tile, m, F: tl.constexpr):
    """Their numbers in the whole matrix, and which exist."""
    index = tl.arange(0, F.block_m)[:, None]
    owner, local = index // F.stripe, row_tile * F.stripe + index % F.stripe
    first, count = _share(m, owner, F)
    return first + local, (owner < F.num_ranks) & (local < count)


@device_function
def _rows_of_stripe(row_tile, count, F: tl.constexpr):
    """Their numbers among the owner's `count` rows, and which exist."""
    index = tl.arange(0, F.stripe_block)[:, None]
    local = row_tile * F.stripe + index.to(tl.int64)
    return local, (index < F.stripe) & (local < count)


@device_function
def _send_stripes(call, step, partial, mask, F: tl.constexpr):
    index = tl.arange(0, F.block_m)[:, None]
    window = whole(call.stride // (F.partials.primitive_bitwidth // 8), True)
    cell_rows = index // F.stripe * window + (call.rank * F.stripe + index % F.stripe) * F.block_n
    cells = pointer(signals.stage(call, 0, step), F.partials)
    tl.store(cells + cell_rows + tl.arange(0, F.block_n)[None, :], partial, mask)


@device_function
def _fold_cells(call, step, mask, F: tl.constexpr):
    cells = pointer(signals.stage(call, call.rank, step), F.partials) + _offsets(F.stripe_block, F.block_n)
    total = widen(tl.load(cells, mask, cache_modifier=".cg"))
    for source in tl.static_range(1, tl.constexpr(F.num_ranks)):
        total += widen(tl.load(cells + source * F.stripe * F.block_n, mask, cache_modifier=".cg"))
    return narrow(total, F.dtype)


@device_function
def _send_sums(call, step, sums, mask, NEAREST: tl.constexpr, F: tl.constexpr):
    """To the ranks from NEAREST after this one on."""
    place = call.rank * F.stripe * F.block_n + _offsets(F.stripe_block, F.block_n)
    for distance in range(NEAREST, F.num_ranks):
        tl.store(_sums(call, (call.rank + distance) % F.num_ranks, step, F) + place, sums, mask)


@device_function
def _load_sums(call, step, mask, F: tl.constexpr):
    return tl.load(_sums(call, call.rank, step, F) + _offsets(F.block_m, F.block_n), mask, 0.0, cache_modifier=".cg")


@device_function
def _sums(call, peer, step, F: tl.constexpr):
    return pointer(signals.stage(call, peer, step) + F.cells_bytes, F.dtype)


@device_function
def _offsets(HEIGHT: tl.constexpr, WIDTH: tl.constexpr):
    return tl.arange(0, HEIGHT)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]

"""The kernels on either side of NCCL's. Each is one block, and they run in turn, so they share their counts freely."""

import triton
import triton.language as tl

from crossrank.runtime.cuda import signals
from crossrank.runtime.cuda.machine import lanes, pointer, store_relaxed, words_at
from crossrank.runtime.health import status
from crossrank.toolchain.cuda.jit import device_function

NUM_COUNTS = 3
_CALLS, _POSTED, _SUBJECT = map(tl.constexpr, range(NUM_COUNTS))
_COPY_WORDS = tl.constexpr(4096)


@triton.jit
def stamp_kernel(link, signature, counts, balance, detail, subject, table, num_peers, num_copies, cells, src):
    """Marks a call, unless `subject` is 0: it is an int32's address, or 1 for none. Then stamps a step, if any."""
    call, thread, counts_ptr = signals.attach(link, signature), lanes(), words_at(counts)
    num_calls, posted, about = (
        tl.load(counts_ptr + _CALLS),
        tl.load(counts_ptr + _POSTED),
        tl.load(counts_ptr + _SUBJECT),
    )
    tl.debug_barrier()
    if subject != 0:
        about = tl.load(subject.to(tl.pointer_type(tl.uint32)), subject != 1, other=0).to(tl.int64)
        words = tl.where(thread == 0, signature, tl.where(thread == 1, balance, tl.where(thread == 2, detail, about)))
        tag = ((num_calls + 1) & status.CALL_TAGS) << status.SIGNATURE_BITS
        store_relaxed(signals.record(call) + (status.MARK + thread) * 8, tag | words, call.alive & (thread < 4))
        tl.store(counts_ptr + _CALLS, num_calls + 1)
        tl.store(counts_ptr + _SUBJECT, about)
        posted += 1
    posted += (num_peers != 0).to(tl.int64)
    tl.store(counts_ptr + _POSTED, posted)
    store_relaxed(
        signals.record(call) + status.POSTED * 8 + thread * 0, posted + thread * 0, call.alive & (thread == 0)
    )
    listed, rows_ptr = thread < num_peers, words_at(table) + 3 * thread
    header_ptr = words_at(cells + tl.load(rows_ptr, listed, other=0))
    tl.store(header_ptr, tl.where(call.alive, posted, 0), listed)  # what a failed kernel wrote isn't accepted
    tl.store(header_ptr + 1, signature + tl.load(rows_ptr + 1, listed, other=0) + about * 0x1E3779B1, listed)
    for row in range(num_peers, num_peers + num_copies):
        row_ptr = words_at(table) + 3 * row
        _copy(cells + tl.load(row_ptr), src + tl.load(row_ptr + 1), tl.load(row_ptr + 2))


@triton.jit
def check_kernel(link, signature, counts, table, num_peers, num_out, num_copies, outgoing, incoming, dst):
    """The watch sets the abort word before it ends NCCL's kernels, which may then have moved a header but no piece."""
    call, thread = signals.attach(link, signature), lanes()
    listed = thread < num_peers
    cells = tl.load(words_at(table) + 3 * thread, listed, other=0)
    wrong = signals.is_aborted(call)
    for word in tl.static_range(2):
        sent = tl.load(words_at(outgoing + cells) + word, listed, other=0)
        wrong |= tl.load(words_at(incoming + cells) + word, listed, other=0) != sent
    if call.alive:
        if tl.max(wrong.to(tl.int32), 0) == 0:
            posted = tl.load(words_at(counts) + _POSTED)
            store_relaxed(signals.record(call) + status.FINISHED * 8 + thread * 0, posted + thread * 0, thread == 0)
            for row in range(num_peers + num_out, num_peers + num_out + num_copies):
                row_ptr = words_at(table) + 3 * row
                _copy(dst + tl.load(row_ptr + 1), incoming + tl.load(row_ptr), tl.load(row_ptr + 2))
        else:
            signals.await_verdict(call)


@device_function
def _copy(dst, src, nbytes):
    if (dst | src | nbytes) & 15 == 0:
        for start in range(0, nbytes // 16 * 2, _COPY_WORDS):
            index = start + tl.arange(0, _COPY_WORDS)
            inside = index < nbytes // 16 * 2
            tl.store(pointer(dst, tl.int64) + index, tl.load(pointer(src, tl.int64) + index, inside), inside)
    else:
        for first in range(0, nbytes, _COPY_WORDS):
            places = first + tl.arange(0, _COPY_WORDS)
            values = tl.load(src.to(tl.pointer_type(tl.int8)) + places, places < nbytes)
            tl.store(dst.to(tl.pointer_type(tl.int8)) + places, values, places < nbytes)

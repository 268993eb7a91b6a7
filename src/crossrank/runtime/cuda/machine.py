"""Ordered memory access for Triton, all at system scope. Each piece of PTX has a plain twin for the interpreter.

Addresses are int64 values. The accesses take tensors of addresses, since every thread would repeat a scalar one.
"""

import time

import triton
import triton.language as tl

from crossrank.toolchain import target
from crossrank.toolchain.cuda.jit import INTERPRETED, device_function
from crossrank.toolchain.triton_private import cuda_capability_geq

if target.INTERPRETED:

    def clock_ns():
        return tl.full([], time.monotonic_ns(), tl.int64)

    def pause():
        time.sleep(0.0005)

    def lanes():
        return tl.arange(0, 64)

    def everyone(condition):
        return condition

else:

    @triton.jit
    def clock_ns():
        return tl.extra.cuda.globaltimer()

    @triton.jit
    def pause():
        pass

    @triton.jit
    def lanes():
        """0, 1, ... up to at least 64, and no number on two threads, so a reduction gives all of them one answer."""
        return tl.arange(0, max(64, tl.extra.cuda.num_threads()))

    @triton.jit
    def everyone(condition):
        """A barrier, and whether a scalar holds on all threads. Each loads a scalar for itself, so they may differ."""
        ptx: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $1, 0; bar.red.and.pred p, 0, p; selp.b32 $0, 1, 0, p; }"
        return tl.inline_asm_elementwise(ptx, "=r,r", [condition.to(tl.int32)], tl.int32, False, 1) != 0


@device_function
def fence():
    if not INTERPRETED:
        tl.inline_asm_elementwise("fence.acq_rel.sys; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@device_function
def await_previous():
    """Under `launch_pdl`, wait until the kernel ahead has ended. Only prefetches may come before."""
    if not INTERPRETED:
        if cuda_capability_geq(9, 0):
            tl.extra.cuda.gdc_wait()


@device_function
def admit_next():
    """Let the next kernel be scheduled. Before the last wait, it could take the multiprocessors that a peer needs."""
    if not INTERPRETED:
        if cuda_capability_geq(9, 0):
            tl.extra.cuda.gdc_launch_dependents()


@device_function
def words_at(address):
    return address.to(tl.pointer_type(tl.int64))


@device_function
def pointer(address, dtype: tl.constexpr):
    """A scalar address that is a multiple of 16. Without the hint, accesses through it would stay scalar.

    The mask changes nothing. It keeps Triton 3.9 from moving a constant term past the cast, which drops the hint.
    """
    return tl.multiple_of((address & -16).to(tl.pointer_type(dtype)), 16)


@device_function
def _load(addresses, mask, INSTRUCTION: tl.constexpr):
    if INTERPRETED:
        return tl.load(words_at(addresses), mask, other=0)
    else:
        ptx: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; mov.b64 $0, 0; @p " + INSTRUCTION + " $0, [$1]; }"
        return tl.inline_asm_elementwise(ptx, "=&l,l,r", [addresses, mask.to(tl.int32)], tl.int64, False, 1)


@device_function
def _store(addresses, values, mask, INSTRUCTION: tl.constexpr):
    if INTERPRETED:
        tl.store(words_at(addresses), values, mask)
    else:
        ptx: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; mov.b32 $0, 0; @p " + INSTRUCTION + " [$1], $2; }"
        tl.inline_asm_elementwise(ptx, "=&r,l,l,r", [addresses, values, mask.to(tl.int32)], tl.int32, False, 1)


@device_function
def load_acquire(addresses, mask):
    """Words, and 0 where masked."""
    return _load(addresses, mask, "ld.acquire.sys.global.b64")


@device_function
def load_relaxed(addresses, mask):
    return _load(addresses, mask, "ld.relaxed.sys.global.b64")


@device_function
def store_release(addresses, values, mask):
    _store(addresses, tl.cast(values, tl.int64), mask, "st.release.sys.global.b64")


@device_function
def store_relaxed(addresses, values, mask):
    _store(addresses, tl.cast(values, tl.int64), mask, "st.relaxed.sys.global.b64")


@device_function
def load_pair(addresses, mask):
    """Two neighbouring words in one relaxed access. Each word is read whole, though the pair may not be."""
    if INTERPRETED:
        return load_relaxed(addresses, mask), load_relaxed(addresses + 8, mask)
    else:
        ptx: tl.constexpr = """{ .reg .pred p; setp.ne.b32 p, $3, 0; mov.b64 $0, 0; mov.b64 $1, 0;
            @p ld.relaxed.sys.global.v2.b64 {$0, $1}, [$2]; }"""
        operands = [addresses, mask.to(tl.int32)]
        return tl.inline_asm_elementwise(ptx, "=&l,=&l,l,r", operands, (tl.int64, tl.int64), False, 1)


@device_function
def store_pair(addresses, first, second, mask):
    if INTERPRETED:
        store_relaxed(addresses, first, mask)
        store_relaxed(addresses + 8, second, mask)
    else:
        ptx: tl.constexpr = """{ .reg .pred p; setp.ne.b32 p, $4, 0; mov.b32 $0, 0;
            @p st.relaxed.sys.global.v2.b64 [$1], {$2, $3}; }"""
        tl.inline_asm_elementwise(ptx, "=&r,l,l,l,r", [addresses, first, second, mask.to(tl.int32)], tl.int32, False, 1)


@device_function
def multicast(addresses, values, mask):
    """A word to every rank, through a multicast address. The interpreter has nothing to stand for it."""
    _store(addresses, values, mask, "multimem.st.relaxed.sys.global.b64")


@device_function
def elements(address, dtype: tl.constexpr, ALIGNED: tl.constexpr):
    """A `pointer` if ALIGNED, else one of which nothing is assumed."""
    if ALIGNED:
        return pointer(address, dtype)
    else:
        return address.to(tl.pointer_type(dtype))

import torch
import triton
import triton.language as tl

from crossrank.numerics.cuda import combine, decode, divide, dst_format, encode, src_format, to_accumulator
from crossrank.toolchain.cuda.jit import device_function
from crossrank.toolchain.cuda.sizes import cdiv

BLOCK = 2048


def fold(tensors, out, rule, divisor):
    srcs = tuple(x.view(-1).view(rule.src.bits_dtype) for x in tensors)
    dst, grid = out.view(-1).view(rule.dst.bits_dtype), (cdiv(out.numel(), BLOCK),)
    with torch.cuda.device(out.get_device()):
        _fold[grid](srcs, dst, out.numel(), divisor, rule.code, BLOCK, enable_fp_fusion=False)


@triton.jit(do_not_specialize=["divisor"])
def _fold(src_ptrs, dst_ptr, count, divisor, RULE: tl.constexpr, BLOCK: tl.constexpr):
    fold_block(src_ptrs, dst_ptr, count, divisor, RULE, BLOCK)


@device_function
def fold_block(src_ptrs, dst_ptr, count, divisor, RULE: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    acc = to_accumulator(decode(tl.load(src_ptrs[0] + index, mask), src_format(RULE)), RULE)
    for source in tl.static_range(1, len(src_ptrs)):
        value = decode(tl.load(src_ptrs[source] + index, mask), src_format(RULE))
        acc = combine(acc, to_accumulator(value, RULE), RULE)
    tl.store(dst_ptr + index, encode(divide(acc, divisor, RULE), dst_format(RULE)), mask)

"""A causal depthwise convolution of width 4, then silu. weight is [C, 4], newest input last.

state [seats, C, 3] holds each sequence's last 3 inputs, oldest first, and is updated in place. It may have any strides;
the transpose of a dense [seats, 3, C] is fastest. Sequence b uses `slots[b]`, which no other sequence may use, and
starts from zeros where `fresh[b]`. A negative seat gives zeros and changes nothing. One past the end is a ValueError on
the CPU, and gives NaN on CUDA. A token's bits are the same in a step and in a sequence, wherever that is cut.
"""

from torch import Tensor

from crossrank.checks import as_int32, check, check_writable, output
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.conv import reference
from crossrank.kernels.sequences import checked_seats, count_sequences

_causal_conv_step = kernel(reference.causal_conv_step, "state", "out", any_strides=("state",))
_causal_conv = kernel(reference.causal_conv, "state", "out", any_strides=("state",))


def causal_conv_step(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    *,
    slots: Tensor | None = None,
    fresh: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """One token of each sequence: x [B, C]."""
    out = _check_call(x, weight, state, out)
    slots = checked_seats(slots, state, len(x), fresh)
    if out.numel():
        _causal_conv_step(x, weight.contiguous(), state, slots, fresh, out)
    return out


def causal_conv(
    x: Tensor,
    weight: Tensor,
    state: Tensor,
    starts: Tensor,
    *,
    slots: Tensor | None = None,
    fresh: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Rows `starts[b]` up to `starts[b + 1]` of x [T, C] are sequence b's next tokens. `out` must not overlap x."""
    out = _check_call(x, weight, state, out)
    slots = checked_seats(slots, state, count_sequences(starts), fresh)
    if out is x:
        raise ValueError("out can't be x, since each token's output depends on the inputs before it")
    if out.numel() and len(slots):
        _causal_conv(x, weight.contiguous(), state, slots, as_int32(starts), fresh, out)
    return out


def _check_call(x: Tensor, weight: Tensor, state: Tensor, out: Tensor | None) -> Tensor:
    shape = check("x", x, (None, None))
    check("weight", weight, (shape[1], 4))
    check_writable("state", state, (None, shape[1], 3), (x.dtype,))
    return output(out, x, shape, x.dtype)

"""The definitions. The state is [seats, channels, 3], oldest input first."""

import torch
from torch import Tensor


def causal_conv_step(
    x: Tensor, weight: Tensor, state: Tensor, slots: Tensor, fresh: Tensor | None, out: Tensor
) -> None:
    causal_conv(x, weight, state, slots, torch.arange(len(x) + 1), fresh, out)


def causal_conv(
    x: Tensor, weight: Tensor, state: Tensor, slots: Tensor, starts: Tensor, fresh: Tensor | None, out: Tensor
) -> None:
    for sequence, seat in enumerate(slots.tolist()):
        start, end = starts[sequence : sequence + 2].tolist()
        if seat < 0 or start == end:
            out[start:end] = 0
            continue
        past = torch.zeros_like(state[seat]) if fresh is not None and fresh[sequence] else state[seat]
        inputs = torch.cat([past.T.float(), x[start:end].float()])
        out[start:end] = torch.nn.functional.silu((inputs.unfold(0, 4, 1) * weight.float()).sum(-1))
        state[seat] = inputs[-3:].T

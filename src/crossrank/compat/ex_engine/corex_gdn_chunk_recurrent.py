"""The gated delta rule over a batch of sequences of one length."""

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["torch_chunk_gated_delta_rule"]


@checking_memory
def torch_chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 64,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Inputs are [B, T, heads, ·], with g = log α. Returns the output and, if asked for, a new state [B, heads, K, V].

    The result doesn't depend on `chunk_size`, so the kernel keeps its own.
    """
    num_sequences, length, num_heads, value_size = v.shape
    if initial_state is None:
        state = v.new_zeros(num_sequences, num_heads, k.shape[-1], value_size, dtype=torch.float32)
    else:
        state = initial_state.to(torch.float32, copy=True)
    starts = torch.arange(num_sequences + 1, dtype=torch.int32, device=v.device) * length
    q, k, values, beta, g = (x.flatten(0, 1) for x in (q, k, v, beta, g))
    out = kernels.delta_rule(q, k, values, beta, g, state, starts, normalize=use_qk_l2norm_in_kernel)
    return out.view(v.shape), state if output_final_state else None

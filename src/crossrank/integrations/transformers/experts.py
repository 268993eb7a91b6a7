"""The forward pass of any experts module of transformers, on the module's own weights."""

from typing import Any

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.integrations.transformers.activations import activation_of


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Under expert parallelism the slots of other ranks have the id `num_experts`, which the kernels skip."""
    name = "gate_up_proj" if getattr(self, "has_gate", True) else "up_proj"
    up, down, x = getattr(self, name), self.down_proj, hidden_states
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        up, down = up.to(dtype), down.to(dtype)
    if self.is_transposed:
        up, down = up.mT, down.mT
    # Most of a rank's slots are then empty, and a backward pass would keep rows for them all.
    compact = getattr(self, "_is_expert_parallel", False) and torch.is_grad_enabled() and self.training
    y = kernels.expert_mlp(
        x if x.dtype == up.dtype else x.to(up.dtype),
        up,
        down,
        top_k_index,
        top_k_weights.float(),
        up_bias=getattr(self, f"{name}_bias") if self.has_bias else None,
        down_bias=self.down_proj_bias if self.has_bias else None,
        activation=activation_of(self),
        finish=self._apply_post_expert_norm if getattr(self, "has_post_expert_norm", False) else None,
        compact=compact and top_k_index.shape[1] > 1 and not torch.compiler.is_compiling(),
    )
    return y if y.dtype == x.dtype else y.to(x.dtype)

"""vLLM's Triton kernel for experts, with the tiles that it chooses for the card.

Only its two products are timed. Its sort, activation and sum are compiled code, and are done here beforehand.
"""

from types import ModuleType

import torch
import triton.language as tl
from torch import Tensor


class Products:
    """A call runs both products for one routing. `result` is the whole layer's, to check them by."""

    def __init__(self, vllm: ModuleType, w13: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> None:
        self._launch, self._weights = vllm.invoke_fused_moe_triton_kernel, weights
        self._config = vllm.try_get_optimal_moe_config(w13.shape, w2.shape, ids.shape[1], None, len(x))
        self._blocks = _blocks(ids.flatten(), len(w2), self._config["BLOCK_SIZE_M"])
        wide, rows = (x.new_empty(*ids.shape, weight.shape[1]) for weight in (w13, w2))
        self._up = x, w13, wide, False, ids.shape[1]
        self._multiply(*self._up)
        gate, up = wide.flatten(0, 1).float().chunk(2, 1)
        self._down = (torch.nn.functional.silu(gate) * up).to(x.dtype), w2, rows, True, 1
        self._multiply(*self._down)
        self.result = rows.sum(1)

    def __call__(self) -> None:
        self._multiply(*self._up)
        self._multiply(*self._down)

    def _multiply(self, x: Tensor, weight: Tensor, out: Tensor, weighted: bool, top_k: int) -> None:
        self._launch(
            x, weight, out, None, None, self._weights, *self._blocks, weighted, top_k, self._config, tl.bfloat16,
            use_fp8_w8a8=False, use_int8_w8a8=False, use_int8_w8a16=False, use_int4_w4a16=False,
            per_channel_quant=False,
        )  # fmt: skip


def _blocks(ids: Tensor, num_experts: int, block: int) -> tuple[Tensor | None, Tensor, Tensor]:
    """The slots in expert order, each expert's padded to whole blocks; each block's expert; and the padded length."""
    if 4 * len(ids) <= num_experts:  # vLLM then gives each slot a block, and doesn't sort
        return None, ids, ids.new_tensor([len(ids) * block])
    experts, slots = ids.long().sort(stable=True)
    sizes = torch.bincount(experts, minlength=num_experts)
    num_blocks = (sizes + block - 1) // block
    padding = num_blocks * block - sizes
    padded = ids.new_full((int(num_blocks.sum()) * block,), len(ids))
    padded[torch.arange(len(ids), device=ids.device) + (padding.cumsum(0) - padding)[experts]] = slots.int()
    return padded, torch.repeat_interleave(num_blocks).int(), ids.new_tensor([len(padded)])

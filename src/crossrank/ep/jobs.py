"""One dispatch or combine as an Exchange sees it: checked, contiguous tensors on the group's device."""

from dataclasses import dataclass

from torch import Tensor

from crossrank.ep.routing import Routing


@dataclass(slots=True)
class Dispatch:
    routing: Routing  # filled in by this dispatch, unless `ids` is None
    x: Tensor  # [B, H]
    scales: Tensor | None  # [B, scales a token], if x is quantised already
    ids: Tensor | None  # int32 or int64 [B, K]; None for a cached dispatch
    weights: Tensor | None  # [B, K]
    quantize: bool
    round_scales: bool
    limit: int  # the rows that `tokens` has: in all, or in the padded layout for each expert
    # Outputs. Where sizes follow the routing, the first two are None until the routing has been received.
    tokens: Tensor | None = None
    token_scales: Tensor | None = None
    token_weights: Tensor | None = None  # the weights, at `routing.spots`; without it they don't travel
    kept_weights: Tensor | None = None  # a copy of `weights`
    zeroed: bool = False  # rows without a token must be zeros
    zero_copy: bool = False  # `tokens` and `token_scales` are the lane's view
    wait: bool = True
    lane: int = 0
    signature: int = 0

    @property
    def is_fp8(self) -> bool:
        return self.quantize or self.scales is not None


@dataclass(slots=True)
class Combine:
    routing: Routing
    y: Tensor | None  # shaped like the batch's tokens; None where only values travel
    out: Tensor | None  # [B, H]
    weights: Tensor | None  # [B, K], for low-latency mode; None for a plain sum
    row_weights: Tensor | None  # at `routing.spots`, for high-throughput mode's packed layout
    values: Tensor | None  # float32, at `routing.spots`
    out_values: Tensor | None  # float32 [B, K]
    limit: int  # the rows that `y` and `values` have, counted as for a dispatch
    holds_view: bool = False  # the batch still holds the lane that it was dispatched into
    wait: bool = True
    lane: int = 0
    signature: int = 0
    is_sent: bool = False  # fused experts have written the terms into their sources' halves, so there is no `y`
    # For a relay between islands, whose `out` may be float32.
    keeps_terms: bool = False  # `out` is [B, K · H], and takes each term as it is
    first_terms: int = 0  # on the CPU, the address of int32 [B]: each token's first row of `out`, or -1 to skip it

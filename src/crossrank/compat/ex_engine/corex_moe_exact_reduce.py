"""Sums [1, H] of rows [k, H] times weights [k], each product rounded to float16, in three fixed orders."""

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["serial_float", "serial_half", "tree_float"]


@checking_memory
def serial_float(rows: Tensor, weights: Tensor) -> Tensor:
    """In order, in float32."""
    ones = torch.ones(1, len(rows), dtype=torch.float32, device=rows.device)
    return kernels.combine_rows(_products(rows, weights).float(), None, ones).to(rows.dtype)


@checking_memory
def tree_float(rows: Tensor, weights: Tensor) -> Tensor:
    """Neighbours pairwise, in float32. An odd one out moves up a level."""
    terms = _products(rows, weights).float()
    while len(terms) > 1:
        paired = len(terms) // 2 * 2
        terms = torch.cat([terms[0:paired:2] + terms[1:paired:2], terms[paired:]])
    return terms.sum(0, keepdim=True).to(rows.dtype)


@checking_memory
def serial_half(rows: Tensor, weights: Tensor) -> Tensor:
    """In order, in float16."""
    products = _products(rows, weights)
    return sum(products, products.new_zeros(1, rows.shape[1])).to(rows.dtype)


def _products(rows: Tensor, weights: Tensor) -> Tensor:
    if rows.ndim != 2 or weights.numel() != len(rows):
        raise ValueError(f"rows must be [k, H] and weights [k], not {list(rows.shape)} and {list(weights.shape)}")
    return (rows.float() * weights.float().reshape(-1, 1)).half()

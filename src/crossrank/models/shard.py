"""One rank's part of a model, and the exchanges that put the parts together."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from crossrank import kernels
from crossrank.collectives import all_gather, all_reduce
from crossrank.ep.placement import Placement, most_redundant
from crossrank.fused import all_reduce_rms_norm
from crossrank.models.layers.plain import Norm
from crossrank.numerics.quantized import CHUNK
from crossrank.runtime.group import Group

PARALLEL_MODES = "tensor", "data"


@dataclass
class Shard:
    """In tensor mode every layer is cut into `num_parts`. In data mode only the experts are, and the rest is whole.

    An `invariant` shard adds nothing up across ranks. Where a product's input is split, the ranks gather that input,
    each computes some columns of the result in full, and they gather those.
    """

    parallel: str
    rank: int
    size: int
    group: Group | None = None  # None where a model is only checked and measured
    invariant: bool = False
    redundant_experts: int | None = None  # in data mode, further replicas in each layer; None if experts never move

    def __post_init__(self) -> None:
        if self.parallel not in PARALLEL_MODES:
            raise ValueError(f"parallel must be 'tensor' or 'data', not {self.parallel!r}")
        self.part, self.num_parts = (self.rank, self.size) if self.parallel == "tensor" else (0, 1)

    def heads(self, count: int, kind: str, *, shared: bool = False) -> slice:
        """This rank's heads. `shared` ones serve several query heads, and are replicated when ranks outnumber them."""
        if count % self.num_parts and not (shared and self.num_parts % count == 0):
            raise ValueError(
                f"{self.size} ranks don't divide the model's {count} {kind} heads, as tensor mode needs; "
                "use another number of ranks, or data mode"
            )
        first = self.part * count // self.num_parts
        return slice(first, first + max(1, count // self.num_parts))

    def columns(self, width: int, quantized: bool) -> slice:
        """This rank's part of a hidden width: in whole chunks of codes, or in whole vectors where there are enough."""
        unit = CHUNK if quantized else 16 if width % 16 == 0 and width >= 16 * self.num_parts else 1
        first, last = (-(-width // unit) * part // self.num_parts * unit for part in (self.part, self.part + 1))
        return slice(first, min(last, width))

    def placement(self, num_experts: int) -> Placement:
        """Where a layer's experts are loaded in data mode. No rank holds one twice, however many are redundant."""
        num_redundant = min(self.redundant_experts or 0, most_redundant(num_experts, self.size))
        return Placement.contiguous(num_experts, self.size, num_redundant)

    def experts(self, num_experts: int) -> range:
        """Those that this rank loads."""
        if self.parallel == "tensor":
            return range(num_experts)
        own = self.placement(num_experts).experts(self.rank)
        return range(own[0], own[-1] + 1) if own else range(0)

    def equal_part(self, width: int) -> tuple[slice, int]:
        """For `join`: this rank's columns, and the size to which every rank pads its own."""
        size = -(-width // (16 * self.num_parts)) * 16 if self.num_parts > 1 else width
        return slice(min(self.part * size, width), min((self.part + 1) * size, width)), size

    def join(self, part: Tensor, width: int) -> Tensor:
        """The first `width` columns of the ranks' parts [T, size], side by side."""
        if self.num_parts == 1:
            return part
        parts = self.stack(part).transpose(0, 1)
        if len(part) > 1 and part.is_cpu:  # a tape would go through Python for PyTorch's copy
            parts = kernels.gather_weights(parts, _count_to(len(part)))
        return parts.flatten(1)[:, :width]

    def sum(self, partial: Tensor) -> Tensor:
        return all_reduce(partial, self.peers) if self.num_parts > 1 else partial

    def stack(self, part: Tensor) -> Tensor:
        """[parts, ...]"""
        return all_gather(part[None], self.peers) if self.num_parts > 1 else part[None]

    def add_and_norm(self, partial: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """Adds the sum of the ranks' partial results to the residual. Returns its norm, and the new residual."""
        if self.num_parts > 1 and not self.invariant:
            return all_reduce_rms_norm(partial, residual, norm.weight, norm.eps, self.peers, offset=norm.offset)
        return kernels.add_rms_norm(partial, residual, norm.weight, norm.eps, offset=norm.offset), residual

    @property
    def peers(self) -> Group:
        assert self.group is not None
        return self.group


def _count_to(count: int) -> Tensor:
    """Made outside PyTorch, so that a tape keeps it and doesn't make it again."""
    return torch.from_numpy(np.arange(count, dtype=np.int32))

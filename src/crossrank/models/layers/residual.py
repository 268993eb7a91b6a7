"""The residual stream. A sum and its norm wait for the product that reads them, which may then do all three."""

import torch
from torch import Tensor

from crossrank.kernels import Weight
from crossrank.kernels.projection import AddedNorm, can_project, project
from crossrank.models.layers.plain import Linear, Norm
from crossrank.models.shard import Shard


class Residual:
    """After `add`, call `normed` or `through` once, before the next `add`."""

    def __init__(self, shard: Shard, embedded: Tensor, norm: Norm) -> None:
        self._shard, self._total, self._norm = shard, embedded, norm
        self._partial: Tensor | None = None
        self._normed: Tensor | None = None

    def add(self, partial: Tensor, norm: Norm) -> None:
        """A rank's term of a layer's result, and the norm through which the next layer reads the sum."""
        self._partial, self._norm, self._normed = partial, norm, None

    def keep(self, tokens: Tensor) -> None:
        self._total = self._total[tokens]

    def normed(self) -> Tensor:
        if self._normed is None and self._partial is not None:
            self._normed, self._total = self._shard.add_and_norm(self._partial, self._total, self._norm)
        elif self._normed is None:
            self._normed = self._norm(self._total)
        return self._normed

    def through(self, linear: Linear) -> Tensor:
        """A wide product has many programs, and loses more by repeating the norm than it saves, unless invariant."""
        return self.project(linear) if linear.invariant and self.can_project(linear) else linear(self.normed())

    def can_project(self, linear: Linear) -> bool:
        """The ranks' terms must need no adding up."""
        if self._partial is None or self._normed is not None or not linear.is_one_product:
            return False
        is_whole = self._shard.num_parts == 1 or self._shard.invariant
        return is_whole and can_project(self._partial, linear.weights[0], linear.invariant)

    def project(
        self, linear: Linear, *, upcoming: Tensor | Weight | None = None, out_dtype: torch.dtype | None = None
    ) -> Tensor:
        """The sum, the norm and the product in one launch. `normed` then costs nothing."""
        assert self._partial is not None
        total, normed = torch.empty_like(self._total), torch.empty_like(self._total)
        norm = AddedNorm(self._total, self._norm.weight, self._norm.eps, self._norm.offset, total, normed)
        self._total, self._normed = total, normed
        return project(
            self._partial, linear.weights[0], linear.bias,
            norm=norm, upcoming=upcoming, out_dtype=out_dtype, invariant=linear.invariant,
        )  # fmt: skip

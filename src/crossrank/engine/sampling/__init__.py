"""Chooses each next token on the device.

A token's mass is an integer, exp(logit - best) · MASS_OF_BEST, so sums are the same in any order. A draw picks the
token at its share of the running total. Top-p needs no sort: a pick stands if the tokens heavier than it hold less than
top_p of the mass, and otherwise the next draw picks again among those. Tied tokens are kept or left out together.
"""

import hashlib
import math
from dataclasses import dataclass
from numbers import Real

from torch import Tensor

from crossrank.toolchain import target

DRAW_BITS = 31
MASS_OF_BEST = 2.0**30
REDRAW_FACTOR, REDRAW_TERM = 1103515245, 12345  # a linear congruence modulo 2^31 gives a row's further draws


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.temperature, Real) or not 0 <= self.temperature < math.inf:
            raise ValueError(f"temperature must be 0 or more, not {self.temperature!r}")
        if not isinstance(self.top_p, Real) or not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        if not isinstance(self.seed, int):
            raise TypeError(f"seed must be an integer, not {self.seed!r}")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def draw(self, request: int, position: int) -> int:
        """Random bits that don't depend on the batch, the step or the rank that a token is computed in."""
        if self.greedy:
            return 0
        digest = hashlib.blake2b(f"{self.seed} {request} {position}".encode(), digest_size=4).digest()
        return int.from_bytes(digest) >> 32 - DRAW_BITS

    def choose(self, logits: Tensor, logit_scale: float, draws: Tensor, seats: Tensor, tokens: Tensor) -> None:
        """Sets tokens[seats[i]] from row i of the float32 logits · logit_scale, or to -1 if that row has overflowed."""
        device = target.implementation(__name__, logits.device)
        if self.greedy:
            device.choose_best(logits, seats, tokens)
        else:
            sharpness = min(max(logit_scale / self.temperature, 1e-30), 1e30)
            device.sample(logits, sharpness, max(float(self.top_p), 1e-30), draws, seats, tokens)

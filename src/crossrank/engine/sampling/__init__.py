"""Chooses each next token on the device.

A token's mass is an integer, exp(logit - best) · MASS_OF_BEST, so sums are the same in any order. A draw picks the
token at its share of the running total. Top-p needs no sort: a pick stands if the tokens heavier than it hold less than
top_p of the mass, and otherwise the next draw picks again among those. Tied tokens are kept or left out together.
"""

import hashlib

from torch import Tensor

from crossrank.engine.params import SamplingParams
from crossrank.toolchain import target

DRAW_BITS = 31
MASS_OF_BEST = 2.0**30
REDRAW_FACTOR, REDRAW_TERM = 1103515245, 12345  # a linear congruence modulo 2^31 gives a row's further draws


def draw(seed: int, sample: int, position: int) -> int:
    """Random bits that don't depend on the batch, the step or the rank that a token is computed in."""
    digest = hashlib.blake2b(f"{seed} {sample} {position}".encode(), digest_size=4).digest()
    return int.from_bytes(digest) >> 32 - DRAW_BITS


def settings(params: SamplingParams, logit_scale: float) -> tuple[float, float]:
    """A row's sharpness, which multiplies its logits and is 0 if it is greedy, and its top-p."""
    sharpness = min(max(logit_scale / params.temperature, 1e-30), 1e30) if params.temperature else 0.0
    return sharpness, max(params.top_p, 1e-30)


def choose_best(logits: Tensor, seats: Tensor, tokens: Tensor) -> None:
    """Sets tokens[seats[i]] from row i of the float32 logits, or to -1 if that row has overflowed."""
    target.implementation(__name__, logits.device).choose_best(logits, seats, tokens)


def sample(logits: Tensor, settings: Tensor, draws: Tensor, seats: Tensor, tokens: Tensor) -> None:
    """Likewise, with each row's float32 `settings` [rows, 2] and its int32 draw."""
    target.implementation(__name__, logits.device).sample(logits, settings, draws, seats, tokens)

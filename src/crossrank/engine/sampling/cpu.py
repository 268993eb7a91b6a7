"""In NumPy, whose argmax is vectorised where PyTorch's isn't."""

import numpy as np
from torch import Tensor

from crossrank.engine.sampling import DRAW_BITS, MASS_OF_BEST, REDRAW_FACTOR, REDRAW_TERM


def choose_best(logits: Tensor, seats: Tensor, tokens: Tensor) -> None:
    chosen = tokens.numpy()
    for row, seat in zip(logits.numpy(), seats.tolist(), strict=True):
        best = row.argmax()  # the first NaN, if there is one
        chosen[seat] = best if np.isfinite(row[best]) else -1


def sample(logits: Tensor, sharpness: float, top_p: float, draws: Tensor, seats: Tensor, tokens: Tensor) -> None:
    chosen = tokens.numpy()
    for row, draw, seat in zip(logits.numpy(), draws.tolist(), seats.tolist(), strict=True):
        best = row.max()
        with np.errstate(all="ignore"):
            masses = (np.exp((row - best) * np.float32(sharpness)) * np.float32(MASS_OF_BEST)).astype(np.int32)
        chosen[seat] = _pick(masses, top_p, draw) if np.isfinite(best) else -1


def _pick(masses: np.ndarray, top_p: float, draw: int) -> int:
    totals = masses.cumsum(dtype=np.int64)
    enough = float(np.float32(top_p)) * int(totals[-1])
    while True:
        token = int(totals.searchsorted(int(totals[-1] * (draw * 2.0**-DRAW_BITS)), side="right"))
        if top_p == 1:
            return token
        masses = masses * (masses > masses[token])
        totals = masses.cumsum(dtype=np.int64)
        if totals[-1] < enough:
            return token
        draw = (draw * REDRAW_FACTOR + REDRAW_TERM) % (1 << DRAW_BITS)

"""In NumPy, whose argmax is vectorised where PyTorch's isn't."""

import numpy as np
from torch import Tensor

from crossrank.engine.sampling import DRAW_BITS, MASS_OF_BEST, REDRAW_FACTOR, REDRAW_TERM


def choose_best(logits: Tensor, seats: Tensor, tokens: Tensor) -> None:
    chosen = tokens.numpy()
    for row, seat in zip(logits.numpy(), seats.tolist(), strict=True):
        best = row.argmax()  # the first NaN, if there is one
        chosen[seat] = best if np.isfinite(row[best]) else -1


def sample(logits: Tensor, settings: Tensor, draws: Tensor, seats: Tensor, tokens: Tensor) -> None:
    chosen = tokens.numpy()
    rows = zip(logits.numpy(), settings.tolist(), draws.tolist(), seats.tolist(), strict=True)
    for row, (sharpness, top_p), draw, seat in rows:
        token = row.argmax()
        if sharpness and np.isfinite(best := row[token]):
            with np.errstate(all="ignore"):
                masses = (np.exp((row - best) * np.float32(sharpness)) * np.float32(MASS_OF_BEST)).astype(np.int32)
            token = _pick(masses, top_p, draw)
        chosen[seat] = token if np.isfinite(row[token]) else -1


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

"""What the operations on batches of sequences share: ragged rows, and a state seat for each sequence."""

import torch
from torch import Tensor

from crossrank.checks import INTEGERS, as_int32, check


def checked_seats(slots: Tensor | None, state: Tensor, num_sequences: int, fresh: Tensor | None) -> Tensor:
    """The seats as int32. Without them, sequence b has seat b."""
    if fresh is not None:
        check("fresh", fresh, (num_sequences,), (torch.bool,))
    if slots is None:
        if len(state) != num_sequences:
            raise ValueError(f"without slots, state needs one for each of {num_sequences} sequences, not {len(state)}")
        return torch.arange(num_sequences, dtype=torch.int32, device=state.device)
    check("slots", slots, (num_sequences,), INTEGERS)
    return as_int32(slots)


def count_sequences(starts: Tensor) -> int:
    if not check("starts", starts, (None,), INTEGERS)[0]:
        raise ValueError("starts needs one entry more than there are sequences, but it is empty")
    return len(starts) - 1

"""The tensors behind a rank's cache, made from each layer's `CacheSpec`."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from crossrank.models.batch import CacheSpec, Capacity, Form


class Storage:
    def __init__(self, specs: Sequence[CacheSpec], capacity: Capacity, device: torch.device) -> None:
        # States of one form share a tensor [layers, rows, ...], so that one copy moves a sequence's in all layers.
        num_rows, counts = capacity.num_seats + capacity.num_snapshots, Counter(f for s in specs for f in s.sequence)
        self._states = [torch.empty(n, num_rows, *f.shape, dtype=f.dtype, device=device) for f, n in counts.items()]
        unused = {form: iter(states.unbind()) for form, states in zip(counts, self._states, strict=True)}

        def pages(spec: CacheSpec, form: Form) -> torch.Tensor:
            count = capacity.num_window_pages if spec.window else capacity.num_pages
            return torch.empty(count, capacity.page_size, *form.shape, dtype=form.dtype, device=device)

        self.layers = [
            (*(pages(spec, form) for form in spec.token), *(next(unused[form]) for form in spec.sequence))
            for spec in specs
        ]

    def copy_states(self, copies: Mapping[int, int]) -> None:
        for dst_row, src_row in copies.items():
            for states in self._states:
                states[:, dst_row].copy_(states[:, src_row])

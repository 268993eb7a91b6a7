"""What a batch remembers of its routing: one int32 tensor on the device, in named parts.

An *entry* is a token that has reached this rank, however many of its slots did. Entries are numbered by source rank,
then token, so in the ranked layout an entry's number is its row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from crossrank.ep.settings import Settings

# Words of the header.
SERIAL = 0  # which of the ExpertParallel's dispatches made this routing
NUM_ENTRIES = 1
NUM_TOKENS = 2  # rows that hold a token
EXTENT = 3  # rows that a tensor needs: in all, or in the padded layout for each expert

# Bits of `sent`.
SLOT_FILLED = 1
TERM_PRESENT = 2


class Parts(NamedTuple):
    """Offsets or addresses. L local experts, at most N entries, B tokens of this rank's own, K slots."""

    header: int
    counts: int  # [L]
    offsets: int  # [L + 1]: each expert's first row
    origins: int  # [N]: the token's number at its source · 64 + the source
    terms: int  # [N]: in high-throughput mode, how many lower ranks the token also went to
    spots: int  # [N, K]: each slot's row; in the ranked layout its index in `ids`; -1 if its expert isn't here
    ids: int  # [N, K], in the ranked layout only: local ids, ascending
    sent: int  # [B, K]: at [t, k], whether slot k of own token t has an expert, and whether its sum has a term k


class Routing:
    def __init__(
        self,
        settings: Settings,
        num_sent: int,
        num_slots: int,
        max_entries: int,
        device: torch.device,
        table: Tensor | None = None,
    ) -> None:
        self.num_sent, self.num_slots, self.max_entries = num_sent, num_slots, max_entries
        self._num_local = settings.num_local
        experts, entries = (settings.num_local + 4) // 4 * 4, (max_entries + 3) // 4 * 4  # parts start on 16 bytes
        origins = 4 + 2 * experts
        spots = origins + 2 * entries
        ids = spots + entries * num_slots
        sent = ids if settings.by_expert else ids + entries * num_slots
        self._starts = 0, 4, 4 + experts, origins, origins + entries, spots, ids, sent
        # Across islands `sent` is about the batch that this rank relays, and its own tokens' ids follow.
        self._own_ids = sent + max_entries * num_slots * settings.across_islands
        self.capacity = 0  # across islands, the tokens that every rank's batch was padded to, if that is known
        self._length, self._device = self._own_ids + num_sent * num_slots, device
        self.table = self._new_table() if table is None else table
        self._addresses: Parts | None = None

    def addresses(self) -> Parts:
        if self._addresses is None:
            base = self.table.data_ptr()
            self._addresses = Parts._make([base + 4 * start for start in self._starts])
        return self._addresses

    def anew(self, *, allocate: bool = True) -> "Routing":
        """Of the same sizes. One made without `allocate` has no table, and only serves to make others."""
        other = Routing.__new__(Routing)
        vars(other).update(vars(self), table=self._new_table() if allocate else None, _addresses=None)
        return other

    def own_ids_address(self) -> int:
        return self.addresses().header + 4 * self._own_ids

    def relayed(self, num_tokens: int) -> "Routing":
        """The same table, as the routing of the batch that this rank dispatches within its island."""
        within = Routing.__new__(Routing)
        vars(within).update(vars(self), num_sent=num_tokens, _addresses=self.addresses())
        return within

    def _new_table(self) -> Tensor:
        return torch.empty(self._length, dtype=torch.int32, device=self._device)

    def word(self, index: int) -> Tensor:
        return self.table[index]

    def counts(self) -> Tensor:
        return self.table.narrow(0, self._starts[1], self._num_local)

    def offsets(self) -> Tensor:
        return self.table.narrow(0, self._starts[2], self._num_local + 1)

    def ids(self, num_rows: int) -> Tensor:
        return self.table.narrow(0, self._starts[6], num_rows * self.num_slots).view(num_rows, self.num_slots)

"""The network's step of a dispatch or a combine of one form, and the relay's tensors for it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from crossrank.ep.network.geography import Geography
from crossrank.ep.settings import Settings
from crossrank.runtime.network.link import Network
from crossrank.runtime.network.steps import Span, Step


class Outward(NamedTuple):
    step: Step
    widths: list[int]  # the bytes that a token takes in each of an island's pieces
    x: Tensor
    scales: Tensor | None
    ids: Tensor
    weights: Tensor | None


class Homeward(NamedTuple):
    step: Step
    widths: list[int]  # of a term, and of a token's values; 0 for what doesn't travel
    terms: Tensor | None
    values: Tensor | None


class Trips:
    def __init__(self, network: Network, geography: Geography, settings: Settings, memory: Tensor) -> None:
        self._network, self._geography, self._settings, self._memory = network, geography, settings, memory
        members = geography.islands[geography.own]
        # Each island with this rank's relay there, and each section with its source, where that is on another island.
        self.relays = [(i, geography.islands[i][geography.relay_of(settings.rank, i)[0]]) for i in geography.remote]
        self.sources = [(section, rank) for section, rank in enumerate(geography.relayed) if rank not in members]

    def outward(self, capacity: int, num_slots: int, is_fp8: bool, with_weights: bool) -> Outward:
        geography, settings = self._geography, self._settings
        dtype = torch.float8_e4m3fn if is_fp8 else settings.dtype
        widths = [4 * num_slots, 4 * num_slots * with_weights, 4 * settings.num_scales * is_fp8]
        widths.append(settings.hidden * dtype.itemsize)
        sends = [
            Span(relay, offset, capacity * width)
            for island, relay in self.relays
            for offset, width in zip(geography.leaving[island], widths, strict=True)
        ]
        arrays, tensor = geography.arriving, self._tensors(capacity)
        return Outward(
            self._network.prepare(sends, self._sections(arrays, widths, capacity)),
            [width for width in widths if width],
            tensor(arrays.rows, settings.hidden, dtype),
            tensor(arrays.scales, settings.num_scales, torch.float32) if is_fp8 else None,
            tensor(arrays.ids, num_slots, torch.int32),
            tensor(arrays.weights, num_slots, torch.float32) if with_weights else None,
        )

    def homeward(self, capacity: int, num_slots: int, with_rows: bool, with_values: bool) -> Homeward:
        geography, settings, own = self._geography, self._settings, self._geography.own

        def widths(island: int) -> tuple[int, int]:
            terms = geography.num_terms(num_slots) * geography.term_bytes(island)
            return terms * with_rows, 4 * num_slots * with_values

        receives = [
            Span(relay, offset, capacity * width)
            for island, relay in self.relays
            for offset, width in zip(geography.returned[island], widths(island), strict=True)
        ]
        arrays, tensor = geography.returning, self._tensors(capacity)
        width, dtype = settings.hidden * geography.num_terms(num_slots), settings.dtype
        return Homeward(
            self._network.prepare(self._sections(arrays, widths(own), capacity), receives),
            [geography.term_bytes(own) * with_rows, widths(own)[1]],
            tensor(arrays.terms, width, torch.float32 if geography.is_wide(own) else dtype) if with_rows else None,
            tensor(arrays.values, num_slots, torch.float32) if with_values else None,
        )

    def _sections(self, arrays: tuple[int, ...], widths: list[int] | tuple[int, ...], capacity: int) -> list[Span]:
        return [
            Span(source, offset + section * capacity * width, capacity * width)
            for section, source in self.sources
            for offset, width in zip(arrays, widths, strict=True)
        ]

    def _tensors(self, capacity: int) -> Callable[[int, int, torch.dtype], Tensor]:
        def tensor(offset: int, width: int, dtype: torch.dtype) -> Tensor:
            shape = len(self._geography.relayed) * capacity, width
            return self._memory[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)

        return tensor

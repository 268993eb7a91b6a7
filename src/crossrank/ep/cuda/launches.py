"""Each kernel with its constants and its grid, made once for each kind of job."""

import functools
from typing import Any

import torch
import triton.language as tl

from crossrank.ep.cuda import announce, combine, context, routes, tiles, tokens
from crossrank.ep.cuda.form import Form
from crossrank.ep.settings import Settings
from crossrank.kernels.cuda import early_start
from crossrank.toolchain.cuda.launch import Launch
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

ID_TYPES = {None: None, torch.int32: tl.int32, torch.int64: tl.int64}
_MOST_KEPT = 512


class Launches:
    """`aligned` says whether the caller's tensor starts on 16 bytes."""

    def __init__(self, link: Any, settings: Settings, max_tokens: int) -> None:
        self._link, self._settings, self._max_tokens = link, settings, max_tokens
        self._options = early_start(torch.empty(0, device=link.device))
        self.post = self._launch(context.post_kernel, 1, 1)
        self.meet, self.spoiling_meet = (self._launch(context.meet_kernel, 1, warps) for warps in (1, 8))
        for name in ("announce", "number", "recall", "fetch", "deliver", "send", "add"):
            setattr(self, name, functools.lru_cache(_MOST_KEPT)(getattr(self, name)))

    def announce(
        self, num_tokens: int, num_slots: int, ids: torch.dtype | None, stage: str, dtype: torch.dtype, aligned: bool
    ) -> tuple[Launch, int]:
        """Also returns how many of its programs route."""
        settings, tile = self._settings, tiles.route_tile(tiles.ANNOUNCE_TILES, num_tokens, num_slots)
        quantize = stage == "quantize"
        aligned &= not quantize or settings.hidden % 16 == 0  # the codes' rows too
        rows = tiles.rows_of(dtype, settings.hidden, aligned, as_bits=not quantize)
        rows["block"] = tile.warps * 32 * (8 if quantize else 16)
        num_routers = 0 if ids is None else settings.size + cdiv(settings.num_experts, tile.experts)
        work = num_tokens * (8 * num_slots if stage == "nothing" else rows["width"])
        num_copiers = min(cdiv(work, rows["block"]) + 1, tiles.most_blocks(self._link, 64 // tile.warps))
        launch = self._launch(
            announce.announce_kernel, num_routers + num_copiers + 1, tile.warps,
            id_dtype=ID_TYPES[ids], slots=num_slots, low_latency=settings.low_latency, by_expert=settings.by_expert,
            token_tile=tile.slots // next_power_of_2(num_slots), expert_tile=tile.experts, slot_tile=tile.slots,
            stage=stage, num_scales=settings.num_scales, **rows,
        )  # fmt: skip
        return launch, num_routers

    def number(self, num_tokens: int, num_slots: int, enters: bool) -> Launch:
        sources, experts = map(next_power_of_2, (self._settings.size, self._settings.most_local))
        return self._route(routes.number_kernel, num_tokens, num_slots, enters, sources=sources, experts=experts)

    def recall(self, num_tokens: int, num_slots: int, enters: bool) -> Launch:
        return self._route(routes.recall_kernel, num_tokens, num_slots, enters)

    def fetch(self, num_tokens: int, num_slots: int, dtype: torch.dtype, aligned: bool) -> Launch:
        constants = {"slots": num_slots, "by_expert": self._settings.by_expert, **self._bits("fetch", dtype, aligned)}
        return self._over_entries(tokens.fetch_kernel, "fetch", num_tokens, constants)

    def deliver(self, num_tokens: int, num_slots: int, dtype: torch.dtype, aligned: bool, quantize: bool) -> Launch:
        settings, name = self._settings, "quantize" if quantize else "deliver"
        if quantize:
            rows = self._floats(name, aligned and settings.hidden % 16 == 0) | {"num_scales": settings.num_scales}
        else:
            rows = self._bits(name, dtype, aligned)
        constants = {"quantize": quantize, **self._slots(num_slots), **rows}
        return self._over_rows(tokens.deliver_kernel, name, num_tokens, constants)

    def send(self, num_tokens: int, num_slots: int, aligned: bool) -> Launch:
        kind = {"low_latency": self._settings.low_latency, "by_expert": self._settings.by_expert}
        constants = {**self._slots(num_slots), **kind, **self._floats("send", aligned)}
        return self._over_entries(combine.send_kernel, "send", num_tokens, constants)

    def add(
        self,
        num_tokens: int,
        num_slots: int,
        aligned: bool,
        is_wide: bool,
        waits: bool,
        holds_view: bool,
        weighted: bool,
        fence: bool,
    ) -> tuple[Launch, bool]:
        """Also returns whether it makes the call itself, as a grid within this rank's share of the GPU may."""
        rows = self._floats("add", aligned)
        enters = waits and num_tokens * cdiv(rows["width"], rows["block"]) <= self._link.num_blocks
        kind = {"enters": enters, "fence": enters and fence, "holds_view": holds_view, "weighted": weighted}
        kind |= {"is_wide": is_wide}
        return self._over_rows(
            combine.add_kernel, "add", num_tokens, {**kind, **self._slots(num_slots), **rows}
        ), enters

    def _launch(self, kernel: Any, num_blocks: int, num_warps: int, **constants: Any) -> Launch:
        return Launch(kernel, num_blocks, num_warps, **self._options, **({"F": Form(**constants)} if constants else {}))

    def _route(self, kernel: Any, num_tokens: int, num_slots: int, enters: bool, **constants: Any) -> Launch:
        settings, expected = self._settings, self._expected(num_tokens)
        tile = tiles.route_tile(tiles.NUMBER_TILES, expected, num_slots)
        num_blocks = min(settings.size * cdiv(self._max_tokens * num_slots, tile.slots), self._link.num_blocks)
        kind = {
            "enters": enters,
            "low_latency": settings.low_latency,
            "layout": settings.layout,
            "slot_tile": tile.slots,
        }
        return self._launch(kernel, num_blocks, tile.warps, **self._slots(num_slots), **kind, **constants)

    def _over_rows(self, kernel: Any, name: str, num_rows: int, constants: dict[str, Any], least: int = 1) -> Launch:
        tile = self._tile(name)
        wanted = max(num_rows * cdiv(constants["width"], constants["block"]), least)
        return self._launch(kernel, min(wanted, tiles.most_blocks(self._link, tile.blocks)), tile.warps, **constants)

    def _over_entries(self, kernel: Any, name: str, num_tokens: int, constants: dict[str, Any]) -> Launch:
        num_entries = self._settings.size * self._expected(num_tokens)
        return self._over_rows(kernel, name, num_entries, constants, least=tiles.most_blocks(self._link, 2))

    def _expected(self, num_tokens: int) -> int:
        """The host can't know its peers' batches. A decode step expects them like its own, since idle blocks cost."""
        return num_tokens if self._settings.low_latency else self._max_tokens

    def _tile(self, name: str) -> tiles.RowTile:
        return tiles.ROW_TILES[name][not self._settings.low_latency]

    def _slots(self, num_slots: int) -> dict[str, int]:
        return {"slots": num_slots, "terms": self._settings.num_terms(num_slots)}

    def _bits(self, name: str, dtype: torch.dtype, aligned: bool) -> dict[str, Any]:
        rows = tiles.rows_of(dtype, self._settings.hidden, aligned, as_bits=True, nbytes=self._tile(name).nbytes)
        return rows | {"num_scales": self._settings.num_scales if dtype == torch.float8_e4m3fn else 0}

    def _floats(self, name: str, aligned: bool) -> dict[str, Any]:
        settings = self._settings
        return tiles.rows_of(settings.dtype, settings.hidden, aligned, as_bits=False, nbytes=self._tile(name).nbytes)

"""The table of cosines and sines that all of a model's layers share."""

import torch

from crossrank.models.loading.config import SCALED_ROTARIES, Config


class Rotary:
    def __init__(self, config: Config, size: int) -> None:
        if size % 2 or size == 0:
            raise ValueError(f"config.json implies a rotary embedding of {size} dimensions, which can't be paired")
        rotary = config.section("rope_parameters")
        if (kind := rotary.text("rope_type", "default")) == "default":
            self._frequencies = 1.0 / rotary.number("rope_theta") ** (torch.arange(0, size, 2).float() / size)
        elif kind in SCALED_ROTARIES:
            self._frequencies = torch.tensor(rotary.items("frequencies", float), dtype=torch.float32)
        else:
            known = ", ".join(("default", *SCALED_ROTARIES))
            raise ValueError(f"config.json sets rope_type to {kind!r}, and crossrank supports only {known}")
        if len(self._frequencies) != size // 2:
            raise ValueError("config.json sets a partial_rotary_factor, which this family doesn't have")
        self._amplitude = 1.0 if kind == "default" else rotary.number("amplitude")
        self.table = torch.empty(0, size)

    def extend(self, context: int, device: torch.device) -> None:
        if len(self.table) != context:
            angles = torch.arange(context, device=device)[:, None] * self._frequencies.to(device)
            self.table = torch.cat([angles.cos(), angles.sin()], dim=1).mul_(self._amplitude)

"""Benchmarks of crossrank beside its peers.

A suite is a module here whose `run(options)` yields `report.Table`s. It checks results before it times them.
"""

from dataclasses import dataclass

import torch

SUITES = ("collectives", "ep", "hosts", "kernels", "fused", "backend", "generate")


@dataclass(frozen=True)
class Options:
    device: torch.device
    ranks: tuple[int, ...] = ()  # empty for the suite's own choice
    only: tuple[str, ...] = ()
    quick: bool = False  # small cases and few samples: shows that a suite runs, not how fast
    mps: bool = False
    model: str | None = None
    revision: str | None = None

    def wants(self, section: str, *, by_default: bool = True) -> bool:
        """Whether to run the section of this name."""
        return any(word in section for word in self.only) if self.only else by_default

    @property
    def seconds(self) -> float:
        """How long to spend on one comparison."""
        return 0.01 if self.quick else 0.3 if self.device.type == "cpu" else 0.03

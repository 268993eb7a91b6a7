"""One comparison of a kernel with its peers."""

import functools
import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from crossrank.bench import Options, timing
from crossrank.bench.report import Row

_MODULES = {
    "FlashInfer": "flashinfer",
    "fla": "fla.ops.gated_delta_rule",
    "Liger": "liger_kernel.ops.fused_moe",
    "vLLM": "vllm.model_executor.layers.fused_moe.fused_moe",
}


@dataclass
class Case:
    """A candidate takes one of `inputs`, which are used in rotation, and returns its result."""

    name: str
    inputs: Sequence[Sequence[Tensor]]
    ours: Callable[..., Tensor]
    reference: Callable[..., Tensor]  # may return just the first rows, where the whole would take long
    num_bytes: float
    flops: float = 0
    peers: dict[str, Callable[..., Tensor]] = field(default_factory=dict)
    # Peers that are set up for each of `inputs` beforehand: their calls, and their result for the first.
    prepared: dict[str, tuple[Sequence[timing.Call], Tensor]] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    graph: bool = True  # false where a peer waits for the host

    def library(self, name: str) -> ModuleType | None:
        """A CUDA peer's module. Where it isn't installed, the case's row says so."""
        if not self.inputs[0][0].is_cuda:
            return None
        try:
            return importlib.import_module(_MODULES[name])
        except ImportError as error:
            self.missing.append(f"{name} is missing ({error})")
            return None

    def measure(self, options: Options) -> Row:
        self.check()
        candidates: dict[str, Sequence[timing.Call]] = {
            name: [functools.partial(function, *inputs) for inputs in self.inputs]
            for name, function in {"ours": self.ours, **self.peers}.items()
        }
        candidates |= {name: calls for name, (calls, _) in self.prepared.items()}
        times = timing.compare(candidates, options.device, seconds=options.seconds, graph=self.graph)
        floor = None if options.quick else timing.floor(options.device, self.num_bytes, self.flops)
        return Row.of(self.name, times, floor, "; ".join(self.missing))

    def check(self) -> None:
        """Each candidate gets copies, since some work in place. The tests hold the tight bounds."""
        expected, ours = self._result(self.reference), self._result(self.ours)
        self._compare("crossrank", ours[: len(expected)], "the reference", expected)
        for name, peer in self.peers.items():
            self._compare(name, self._result(peer).reshape(ours.shape), "crossrank", ours)
        for name, (_, result) in self.prepared.items():
            self._compare(name, result.float(), "crossrank", ours)

    def _result(self, function: Callable[..., Tensor]) -> Tensor:
        return function(*(tensor.clone() for tensor in self.inputs[0])).float()

    def _compare(self, name: str, actual: Tensor, other: str, expected: Tensor) -> None:
        error = ((actual - expected).norm(dim=-1) / (expected.norm(dim=-1) + 0.01 * expected.std())).max()
        if not error < 0.05:
            raise RuntimeError(f"{self.name}: in some row, {name} differs from {other} by {error:.1%}")


def sizes(options: Options, cuda: Sequence[Any], cpu: Sequence[Any], quick: Sequence[Any]) -> Sequence[Any]:
    return quick if options.quick else cuda if options.device.type == "cuda" else cpu


def normal(options: Options, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=options.device)


def rotation(options: Options, make: Callable[[], Sequence[Tensor]], num_bytes: int) -> list[Sequence[Tensor]]:
    return [make()] if options.quick else timing.rotation(make, num_bytes, options.device)

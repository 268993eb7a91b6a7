"""Measures where each of `choice.Thresholds` belongs on a group's links, for `crossrank doctor --tune`."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

import torch

from crossrank import collectives, fused
from crossrank.bench import timing
from crossrank.collectives import choice
from crossrank.collectives.choice import NEVER
from crossrank.runtime.group import Group

_WIDTH = 2048
_ROW_BYTES = _WIDTH * torch.bfloat16.itemsize


class Tuned(NamedTuple):
    setting: str
    in_use: int
    measured: int
    gain: float  # the largest, over the sizes whose method would change


def measure(group: Group, seconds: float = 0.02, most_bytes: int = 16 << 20) -> Iterator[Tuned]:
    """Collective, on one island's Triton kernels. Each call is timed with its threshold forced to either side."""
    link: Any = group.internals.island.link
    in_use, chosen = asdict(choice.thresholds(link)), link.threshold_settings
    weight = torch.zeros(_WIDTH, _WIDTH, dtype=torch.bfloat16, device=group.device)
    # For each threshold: a call that it governs, and the most bytes at which both methods can serve it.
    calls: dict[str, tuple[Callable[[torch.Tensor], object], int]] = {
        "one_shot": (lambda x: collectives.all_reduce(x, group), 1 << 20),
        "packet": (lambda x: collectives.all_reduce(x, group), 4 << 20),
        "fused_packet": (lambda x: fused.matmul_all_reduce(x, weight.T, group), 64 * _ROW_BYTES),
        "ring": (lambda x: fused.all_gather_matmul(x, weight.T, group), most_bytes),
    }
    if group.size > 2:
        calls["relay"] = lambda x: collectives.broadcast(x, group, 0), most_bytes
    measured: dict[str, int] = {}

    def time(setting: str, threshold: int, call: timing.Call) -> float:
        link.threshold_settings = {**chosen, **measured, setting: threshold}
        group.internals.plans.clear()
        return timing.compare({"": call}, group, seconds=seconds, samples=5)[""]

    try:
        for name, (call, most) in calls.items():
            setting = f"{name.upper()}_BYTES"
            sizes = [_ROW_BYTES << i for i in range((min(most, most_bytes) // _ROW_BYTES).bit_length())]
            xs = [functools.partial(call, weight.new_zeros(size // _ROW_BYTES, _WIDTH)) for size in sizes]
            times = {size: [time(setting, side, x) for side in (NEVER, 1)] for size, x in zip(sizes, xs, strict=True)}
            measured[setting], gain = best_threshold(times, in_use[name])
            yield Tuned(f"CROSSRANK_{setting}", in_use[name], measured[setting], gain)
    finally:
        link.threshold_settings = chosen
        group.internals.plans.clear()


def best_threshold(times: Mapping[int, Sequence[float]], in_use: int) -> tuple[int, float]:
    """From the times of the methods below and above it, by size: the threshold, and its largest gain over `in_use`.

    `in_use` stays unless another is clearly better, so that noise changes nothing.
    """

    def at(threshold: int) -> list[float]:
        return [pair[size > threshold] for size, pair in times.items()]

    def loss(threshold: int) -> float:
        return sum(time / min(pair) for time, pair in zip(at(threshold), times.values(), strict=True))

    best = min(itertools.chain([in_use, 1], times), key=loss)
    gain = max(before / after for before, after in zip(at(in_use), at(best), strict=True))
    return (best, gain) if gain > 1.05 else (in_use, 1.0)

"""What a sweep measures, and what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from crossrank.bench.perf.variables import Split

ON_SIGNED_KERNELS = ("uint32", "uint64")  # the reductions take no wide unsigned types; see `spare_bits`
TYPES = {
    "int8": torch.int8,
    "uint8": torch.uint8,
    "int32": torch.int32,
    "uint32": torch.int32,
    "int64": torch.int64,
    "uint64": torch.int64,
    "half": torch.float16,
    "float": torch.float32,
    "double": torch.float64,
    "bfloat16": torch.bfloat16,
    "f8e4m3": torch.float8_e4m3fn,
    "f8e5m2": torch.float8_e5m2,
}


def spare_bits(type: str, op: str) -> int:
    """How many leading bits of the data are 0, so that the signed result is the unsigned one.

    Sums and products have the same bits anyway. Seven bits keep the sum of 64 ranks positive.
    """
    return 7 if type in ON_SIGNED_KERNELS and op in ("min", "max", "avg") else 0


@dataclass(frozen=True)
class Settings:
    name: str
    sizes: Sequence[int]
    types: Sequence[str]
    ops: Sequence[str]
    root: int | None  # None for each rank in turn
    warmup_iterations: int
    iterations: int
    operations: int  # in an iteration
    cycles: int  # 0 for no end
    checks: int
    average: int  # 0 rank 0's time, 1 the mean, 2 the least, 3 the most
    blocking: int  # 1 waits for all ranks after each operation, 2 for the device, 3 as 2 with untimed barriers
    per_iteration: bool
    host_time: bool
    shift: int
    graph_replays: int
    algorithm: str | None
    accum: str | None
    shared: bool
    skipped: int  # first iterations that a `Spread` leaves out
    timestamps: bool
    split: Split | None
    least_bandwidth: float | None


@dataclass(frozen=True)
class Spread:
    """Of the iterations' times for one operation, in µs. `cv` is in percent."""

    min: float
    max: float
    p99: float
    cv: float


@dataclass(frozen=True)
class Measurement:
    time: float  # µs
    host_time: float
    algbw: float  # GB/s
    busbw: float
    wrong: int | None
    spread: Spread | None


@dataclass(frozen=True)
class Result:
    size: int
    count: int
    type: str
    redop: str
    root: int
    out_of_place: Measurement
    in_place: Measurement

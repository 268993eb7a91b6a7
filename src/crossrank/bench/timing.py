"""Interleaved timing, and the machine's ceilings."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch

from crossrank.runtime import devices
from crossrank.runtime.group import Group
from crossrank.toolchain.cuda.streams import stream_for

Call = Callable[[], object]
Item = TypeVar("Item")

_CPU_CACHE_BYTES = 64 << 20
_GRAPH_SECONDS = 300e-6  # long enough to hide a graph's launch


def compare(
    candidates: Mapping[str, Call | Sequence[Call]],
    where: torch.device | Group,
    *,
    seconds: float = 0.3,
    samples: int = 9,
    graph: bool = True,
) -> dict[str, float]:
    """Each candidate's median time for one call, in µs, from samples taken in turn for about `seconds` in all.

    A candidate is a function, or several that do the same work on different buffers and are called in rotation.
    Given a group, every rank calls this, and a sample is the slowest rank's. On CUDA the calls are replayed from a
    graph unless `graph` is false, and are timed with events.
    """
    group, device = (where, where.device) if isinstance(where, Group) else (None, where)
    share = seconds / samples / len(candidates)
    with devices.current(device):  # events and graphs belong to the current one
        samplers = {
            name: _sampler([calls] if callable(calls) else calls, device, group, share, graph and device.type == "cuda")
            for name, calls in candidates.items()
        }
        rounds = [[sample() for sample in samplers.values()] for _ in range(samples)]
    slowest = torch.tensor(gather(rounds, group), dtype=torch.float64).amax(0)
    return {name: statistics.median(times) * 1e6 for name, times in zip(samplers, slowest.T.tolist(), strict=True)}


def rotation(make: Callable[[], Item], num_bytes: int, device: torch.device) -> list[Item]:
    """Results of `make()`, each of `num_bytes`: enough to overflow the cache twice, but at most 32."""
    cache = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else _CPU_CACHE_BYTES
    return [make() for _ in range(min(32, math.ceil(2 * cache / max(num_bytes, 1))))]


def gather(value: Any, group: Group | None) -> list[Any]:
    """Every rank's value, which JSON must be able to hold."""
    if group is None:
        return [value]
    group.synchronize()
    return group.internals.control.gather(value, "a benchmark's exchange of results")


def capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    """The calls as a graph. They must have run before, so that nothing is compiled or loaded meanwhile."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    # `torch.cuda.graph` would also collect garbage and empty the allocator, which takes longer than most timings.
    with torch.cuda.stream(stream_for("timing", torch.device("cuda", torch.cuda.current_device()))):
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            for call in calls:
                call()
        finally:
            graph.capture_end()
    return graph


@functools.cache
def copy_rate(device: torch.device) -> float:
    """Bytes read plus bytes written in a µs, by a copy that fits no cache."""
    src = torch.ones(1 << 30 if device.type == "cuda" else 1 << 27, dtype=torch.uint8, device=device)
    return 2 * len(src) / _time(functools.partial(torch.empty_like(src).copy_, src), device)


@functools.cache
def update_rate(device: torch.device) -> float:
    """Bytes read plus bytes written in a µs, in place. A CPU's copy is slower: it also reads what it overwrites."""
    x = torch.ones(1 << 28 if device.type == "cuda" else 1 << 26, device=device)
    return 2 * x.nbytes / _time(x.neg_, device)


@functools.cache
def read_rate(device: torch.device) -> float:
    """Bytes read in a µs, by a sum that fits no cache."""
    src = torch.ones(1 << 28 if device.type == "cuda" else 1 << 26, device=device)
    return src.nbytes / _time(src.sum, device)


@functools.cache
def matmul_rate(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> float:
    """Floating-point operations in a µs, by PyTorch's product of large square matrices."""
    size = 8192 if device.type == "cuda" else 1536
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    rate = 2 * size**3 / _time(lambda: torch.mm(a, b.T, out=out), device)
    # A processor without instructions for a narrow type does better to widen it.
    return max(rate, matmul_rate(device, torch.float32)) if device.type == "cpu" and dtype != torch.float32 else rate


def floor(device: torch.device, num_bytes: float, flops: float = 0, dtype: torch.dtype = torch.bfloat16) -> float:
    """The least time in µs to move these bytes through memory and to do these operations on the matrix units."""
    memory = num_bytes / max(copy_rate(device), read_rate(device))
    return max(memory, flops / matmul_rate(device, dtype)) if flops else memory


def _time(call: Call, device: torch.device) -> float:
    return compare({"": call}, device, seconds=0.005, samples=5, graph=False)[""]


def _sampler(
    calls: Sequence[Call], device: torch.device, group: Group | None, seconds: float, graph: bool
) -> Callable[[], float]:
    """A function that runs the calls for about `seconds`, and returns the seconds that one took."""

    def repeats(calls: Sequence[Call], seconds: float, most: int) -> int:
        once = min(min(gather(_elapsed(calls, device, group), group)) for _ in range(2))
        return max(1, min(most, round(seconds / once)))

    for call in calls:
        call()
    num_calls = len(calls)
    if graph:
        repeat = max(1, min(64 // num_calls, 8 * repeats(calls, _GRAPH_SECONDS, 64)))
        calls, num_calls = [capture([*calls] * repeat).replay], num_calls * repeat
    else:
        # A first estimate includes the ranks' skew, which can dwarf one call.
        repeat = repeats(calls, seconds / 4, 256)
        calls, num_calls = [*calls] * repeat, num_calls * repeat
    repeat = repeats(calls, seconds, 256)
    return lambda: _elapsed([*calls] * repeat, device, group) / (num_calls * repeat)


def _elapsed(calls: Sequence[Call], device: torch.device, group: Group | None) -> float:
    """Where an untimed call comes first, it brings the ranks into step, and lets the host get ahead of the GPU."""
    gather(None, group)
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        calls[-1]()
        start.record()
        for call in calls:
            call()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3
    if group and len(calls) > 1:
        calls[-1]()
    begin = time.perf_counter()
    for call in calls:
        call()
    return time.perf_counter() - begin

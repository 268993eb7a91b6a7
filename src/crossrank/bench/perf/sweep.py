"""What each rank does."""

import collections
import contextlib
import itertools
import os
import socket
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch

from crossrank import collectives
from crossrank.bench import timing
from crossrank.bench.perf import output
from crossrank.bench.perf.cases import COLLECTIVES, Case, Setting
from crossrank.bench.perf.settings import TYPES, Measurement, Result, Settings, Spread, spare_bits
from crossrank.numerics.formats import Rule, rule_for
from crossrank.runtime.group import Group

_COMBINE: list[Callable[[list[float]], float]] = [lambda times: times[0], statistics.fmean, min, max]


def sweep(group: Group, settings: Settings) -> list[Result]:
    """Rank 0 prints the table as it goes. Every rank returns the same results."""

    def show(text: str) -> None:
        if group.rank == 0:
            print(text, flush=True)

    check_ranks(settings, group.size)
    name = torch.cuda.get_device_name(group.device) if group.device.type == "cuda" else "CPU"
    where = f"Pid {os.getpid():7} on {socket.gethostname()} device {group.device} {name}"
    show(output.header(settings, timing.gather(where, group)))
    results = []
    with contextlib.ExitStack() as stack:
        part = group.split(settings.split.color(group.rank)) if settings.split else None
        for result in _results(group, stack.enter_context(part) if part else group, settings):
            show(output.row(result, settings))
            if settings.cycles:
                results.append(result)
    show(output.footer(results, settings))
    return results


def check_ranks(settings: Settings, size: int) -> None:
    if settings.split:
        size, *others = sorted(set(collections.Counter(map(settings.split.color, range(size))).values()))
        if others:
            raise ValueError(f"NCCL_TESTS_SPLIT makes groups of {size} and {others[-1]} ranks, which share no table")
    if settings.root is not None and settings.root >= size:
        raise ValueError(f"-r must be a rank from 0 to {size - 1}, or all, not {settings.root}")


def rules(settings: Settings) -> list[tuple[str, Rule]]:
    ops = settings.ops if COLLECTIVES[settings.name].reduces else ["sum"]
    accum = TYPES[settings.accum] if settings.accum else None
    return [(type, rule_for(TYPES[type], op, accum)) for type in settings.types for op in ops]


def _results(world: Group, group: Group, settings: Settings) -> Iterator[Result]:
    """The collective runs in `group`, and the figures are those of all the ranks of `world`."""
    collective, runs = COLLECTIVES[settings.name], itertools.count()
    roots = [-1] if not collective.rooted else range(group.size) if settings.root is None else [settings.root]
    shares = group.size if collective.in_shares else 1
    buffers = [_allocate(group, settings.sizes[-1] // 8 + 1 + settings.shift, settings.shared) for _ in range(2)]
    kinds = list(itertools.product(rules(settings), roots))
    for (type, rule), root in itertools.islice(itertools.cycle(kinds), settings.cycles * len(kinds) or None):
        spare = spare_bits(type, rule.op)
        for size in settings.sizes:
            count = size // rule.src.itemsize // shares
            src, dst = (buffer.view(rule.src.dtype)[settings.shift :][: count * shares] for buffer in buffers)
            places = [Setting(group, src, out, rule, root, settings.algorithm, spare) for out in (dst, src)]
            measurements = [_measure(world, place, settings, runs) for place in places]
            yield Result(src.nbytes, count, type, rule.op if collective.reduces else "none", root, *measurements)


def _allocate(group: Group, num_words: int, shared: bool) -> torch.Tensor:
    if shared:
        return group.empty(num_words, torch.int64)
    try:
        return torch.empty(num_words, dtype=torch.int64, device=group.device)
    except RuntimeError:
        raise ValueError(f"{group.device} has no room for a buffer of {8 * num_words:,} bytes") from None


def _measure(world: Group, setting: Setting, settings: Settings, runs: Iterator[int]) -> Measurement:
    collective, group = COLLECTIVES[settings.name], setting.group
    case = collective.case(setting)
    setting.input_of(group.rank, next(runs)).write(case.input)
    figures = timing.gather(_time(case, world, group, settings), world)
    elapsed, host_time, *spread = (_COMBINE[settings.average](list(column)) for column in zip(*figures, strict=True))
    wrong = None
    if settings.checks and not (settings.name == "sendrecv" and setting.dst is setting.src):
        wrong = sum(timing.gather(sum(_check(case, setting, next(runs)) for _ in range(settings.checks)), world))
    algbw = setting.src.nbytes / elapsed / 1e3
    busbw = algbw * collective.bus_factor(group.size)
    return Measurement(elapsed, host_time, algbw, busbw, wrong, Spread(*spread) if spread else None)


def _time(case: Case, world: Group, group: Group, settings: Settings) -> list[float]:
    """This rank's µs for one operation, the host's part of them and, if asked for, the fields of a `Spread`."""

    def meet() -> None:
        collectives.barrier(world)
        world.synchronize()

    def blocking_call() -> None:
        case.call()
        group.synchronize()
        if settings.blocking == 1:
            meet()

    calls = [blocking_call if settings.blocking else case.call] * settings.operations
    # One more than asked for, since the first call compiles.
    for call in [case.call, *calls * settings.warmup_iterations]:
        call()
    num_operations, num_steps = len(calls) * settings.iterations, settings.graph_replays or settings.iterations
    if settings.graph_replays:
        group.synchronize()
        calls, num_operations = [timing.capture(calls * settings.iterations).replay], num_operations * num_steps
        calls[0]()
    clock, pauses, paused = _Clock(group.device), settings.blocking == 3, 0.0
    group.synchronize()
    timing.gather(None, world)
    meet()
    start = time.perf_counter()
    for _ in range(num_steps):
        if settings.per_iteration:
            clock.mark()
        for call in calls:
            call()
        if pauses:
            if settings.per_iteration:
                clock.mark()
            paused -= time.perf_counter()
            meet()
            paused += time.perf_counter()
    if settings.per_iteration:
        clock.mark()
    issued = time.perf_counter()
    if group.device.type == "cuda":
        group.synchronize()
    figures = [(moment - start - paused) / num_operations for moment in (time.perf_counter(), issued)]
    if not settings.per_iteration:
        return [figure * 1e6 for figure in figures]
    times = clock.intervals()[:: 1 + pauses][settings.skipped :] * num_steps / num_operations
    figures += [times.min(), times.max(), np.percentile(times, 99, method="inverted_cdf")]
    return [*(figure * 1e6 for figure in figures), times.std() / times.mean() * 100]


def _check(case: Case, setting: Setting, run: int) -> int:
    """The number of wrong elements on this rank. Until the call, each one that isn't an input is wrong."""
    inputs = [setting.input_of(rank, run) for rank in range(setting.group.size)]
    expected = case.expected(inputs)
    for out, pattern in expected:
        pattern.inverted().write(out)
    inputs[setting.group.rank].write(case.input)
    case.call()
    setting.group.synchronize()
    return sum(pattern.count_wrong(out) for out, pattern in expected)


class _Clock:
    """Moments on the device's own timeline."""

    def __init__(self, device: torch.device) -> None:
        self._on_cuda = device.type == "cuda"
        self._events: list[torch.cuda.Event] = []
        self._seconds: list[float] = []

    def mark(self) -> None:
        if self._on_cuda:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record()
        else:
            self._seconds.append(time.perf_counter())

    def intervals(self) -> np.ndarray:
        if self._events:
            self._events[-1].synchronize()
        return np.diff(self._seconds or [self._events[0].elapsed_time(event) / 1e3 for event in self._events])

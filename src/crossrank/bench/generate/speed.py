"""Prefill and decode speed."""

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from crossrank.bench import Options, timing
from crossrank.bench.generate import llama_cpp, probes
from crossrank.bench.generate.loads import load, random_prompts, timed, title
from crossrank.bench.generate.peers import Peer, load_peers
from crossrank.bench.generate.work import Work
from crossrank.bench.report import Row, Table
from crossrank.engine import LLM
from crossrank.engine.setup import Setup

_CHECK_PROMPT = "Explain what a mixture-of-experts model is."
DECODE_PROMPT_LENGTH = 16


class _Shapes(NamedTuple):
    batch_sizes: tuple[int, ...]
    context: int  # of each decoding sequence
    length: int  # of the prefill


def beside_peers(options: Options, setup: Setup, scratch: Path) -> Iterator[Table]:
    """One sequence on the CPU. Every candidate has all the cores, and they take turns."""
    length, num_steps, num_samples = (32, 4, 1) if options.quick else (min(512, setup.context), 32, 3)
    [long], [short] = random_prompts(setup, 1, length), random_prompts(setup, 1, DECODE_PROMPT_LENGTH)
    with contextlib.ExitStack() as stack:
        ours = {
            _layout(size, parallel): stack.enter_context(load(options, setup, size, parallel))
            for size, parallel in _layouts(options.ranks or (2,))
        }
        peers, file = load_peers(setup, scratch)
        _check_agreement(setup, ours, peers)
        runs: dict[str, Callable[[], tuple[float, float]]] = {}
        runs |= {name: functools.partial(time_ours, llm, long, short, num_steps) for name, llm in ours.items()}
        runs |= {name: functools.partial(time_peer, peer, long, short, num_steps) for name, peer in peers.items()}
        if file and llama_cpp.has_ik_bench():
            runs["ik_llama.cpp"] = functools.partial(llama_cpp.time_ik_bench, file, length, num_steps)
        for name in ours:  # compiles; whatever a peer's first sample loses doesn't reach the median
            runs[name]()
        samples = torch.tensor([[run() for run in runs.values()] for _ in range(num_samples)])
        weights = {name: probes.call(llm, probes.weight_bytes) for name, llm in ours.items()}

    work, rows = Work(setup), []
    prefill_floor = timing.floor(options.device, work.weight_bytes, work.prefill_flops(length), setup.dtype)
    decode_floor = timing.floor(options.device, work.decode_bytes(1, len(short) + num_steps // 2, work.top_k))
    phases = (f"prefill of {length}", length, prefill_floor / 1e6), ("decode", 1, decode_floor / 1e6)
    for (phase, num_tokens, floor), seconds in zip(phases, samples.median(0).values.T, strict=True):
        rates = dict(zip(runs, (num_tokens / seconds).tolist(), strict=True))
        theirs = {name: rate for name, rate in rates.items() if name not in ours}
        rows += [Row(f"{phase}, {name}", rates[name], theirs, num_tokens / floor) for name in ours]
    stored = sum(file.stat().st_size for file in setup.checkpoint.weight_files())
    held = "; ".join(f"{name}: {size / stored:.2f}×" for name, size in weights.items())
    yield Table(
        title(setup), rows, f"All ranks' weights over the checkpoint's {stored / 1e9:.2f} GB. {held}.", "tokens/s"
    )


def beside_the_floor(options: Options, setup: Setup, sizes: tuple[int, ...] = ()) -> Iterator[Table]:
    """The floor is one device's. Ranks that share it show what splitting costs, not what more devices would gain."""
    large = options.device.type == "cuda" and not options.quick
    shapes = _Shapes((1, 64), 128, 8192) if large else _Shapes((1, 8), 16, 64 if options.quick else 512)
    num_steps, num_samples = (4, 1) if options.quick else (32, 3)
    work, times, experts, notes = Work(setup), dict[str, list[float]](), dict[int, float](), []
    sizes = sizes or options.ranks or ((1, 2) if options.mps or options.device.type == "cpu" else (1,))
    for size, parallel in _layouts(sizes):
        max_batch = -(-shapes.batch_sizes[-1] // (size if parallel == "data" else 1))
        limits = {"max_batch": max_batch, "cache_tokens": max(shapes.length, max_batch * 256)}
        try:
            with load(options, setup, size, parallel, **limits) as llm:
                times[_layout(size, parallel)] = _time_steps(llm, setup, shapes, num_steps, num_samples)
                for batch_size in () if experts else shapes.batch_sizes:
                    prompts = random_prompts(setup, batch_size, shapes.context)
                    experts[batch_size] = probes.call(llm, probes.experts_used, prompts, 4)
        except (MemoryError, torch.OutOfMemoryError):
            if not experts:
                raise
            notes.append(f"The model doesn't fit the memory on {_layout(size, parallel)}.")

    # The ceilings are measured last, since this process then keeps memory of the device's.
    cases = []
    for batch_size, used in experts.items():
        num_bytes = work.decode_bytes(batch_size, shapes.context + num_steps // 2, used)
        cases.append((f"decode step, batch {batch_size}", timing.floor(options.device, num_bytes)))
        notes.append(f"Batch {batch_size} moves {num_bytes / 1e9:.2f} GB.")
        if work.num_experts:
            even = work.num_experts * (1 - (1 - work.top_k / work.num_experts) ** batch_size)
            notes.append(f"A layer uses {used:.0f} experts ({even:.0f} if routing were uniform).")
    flops = work.prefill_flops(shapes.length)
    cases.append((f"prefill of {shapes.length}", timing.floor(options.device, 0, flops, setup.dtype)))
    rows, first = [], next(iter(times))
    for column, (case, floor) in enumerate(cases):
        for name, seconds in times.items():
            note = f"{seconds[column] * 1e6 / floor:.2f}× the floor"
            note += f", {seconds[column] / times[first][column]:.2f}× {first}" if name != first else ""
            rows.append(Row(f"{case}, {name}", seconds[column] * 1e6, floor=floor, note=note))
    yield Table(title(setup), rows, " ".join(notes))


def _time_steps(llm: LLM, setup: Setup, shapes: _Shapes, num_steps: int, num_samples: int) -> list[float]:
    """Seconds for a decode step at each batch size, then for the long prefill."""
    seconds = []
    for batch_size in shapes.batch_sizes:
        prompts = random_prompts(setup, batch_size, shapes.context)
        timed(llm, prompts, 2)
        seconds.append(
            statistics.median(timed(llm, prompts, num_steps).decode_seconds for _ in range(num_samples)) / num_steps
        )
    usages = [timed(llm, random_prompts(setup, 1, shapes.length), 0) for _ in range(1 + num_samples)]
    return [*seconds, statistics.median(usage.prefill_seconds for usage in usages[1:])]


def _layouts(sizes: tuple[int, ...]) -> list[tuple[int, str]]:
    return [(size, parallel) for size in sizes for parallel in ("tensor", "data") if size > 1 or parallel == "tensor"]


def _layout(size: int, parallel: str) -> str:
    return f"{size} ranks in {parallel} mode" if size > 1 else "1 rank"


def _check_agreement(setup: Setup, ours: dict[str, LLM], peers: dict[str, Peer]) -> None:
    """Rounding may reorder near ties, so each of our greedy tokens need only be among each peer's best three."""
    prompt = setup.codec.encode(_CHECK_PROMPT) if setup.codec.has_tokenizer else random_prompts(setup, 1, 8)[0]
    for layout, llm in ours.items():
        tokens = llm.generate([prompt], 8, ignore_eos=True)[0].token_ids
        for name, peer in peers.items():
            for step, token in enumerate(tokens):
                if token not in (peer.feed(tokens[step - 1]) if step else peer.start(prompt)).topk(3).indices:
                    raise ValueError(f"new token {step} on {layout} isn't among the best three of {name}")


def time_ours(llm: LLM, long: list[int], short: list[int], num_steps: int) -> tuple[float, float]:
    """By the caller's clock, as for the peers."""
    start = time.perf_counter()
    timed(llm, [long], 0)
    middle = time.perf_counter()
    usage = timed(llm, [short], num_steps)
    return middle - start, (time.perf_counter() - middle - usage.prefill_seconds) / num_steps


def time_peer(peer: Peer, long: list[int], short: list[int], num_steps: int) -> tuple[float, float]:
    start = time.perf_counter()
    peer.start(long)
    prefill = time.perf_counter() - start
    logits = peer.start(short)
    start = time.perf_counter()
    for _ in range(num_steps):
        logits = peer.feed(int(logits.argmax()))
    return prefill, (time.perf_counter() - start) / num_steps

"""What going through the server costs, and what the prefix cache saves."""

import contextlib
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from crossrank.bench import Options
from crossrank.bench.generate.loads import load, title
from crossrank.bench.report import Row, Table
from crossrank.bench.serve import Load, measure
from crossrank.engine.setup import Setup


def serving(options: Options, setup: Setup) -> Iterator[Table]:
    """The two take turns, each with its own defaults and on prompts that neither has seen. Both hold the weights."""
    on_gpu, rng = options.device.type == "cuda", random.Random(0)
    batch, length, num_tokens, history = (2, 8, 4, 128) if options.quick else (16, 24, 24, 2000)
    if on_gpu and not options.quick:
        batch, length, num_tokens = 64, 128, 128
    num_rounds, history = 1 if options.quick else 3, min(history, setup.context - 32)
    size = options.ranks[0] if options.ranks else 1 if on_gpu else 2
    limits = {"max_batch": batch, "cache_tokens": max(batch * (length + num_tokens + 64), 2 * history)}

    def prompts(count: int, length: int) -> list[list[int]]:
        return [rng.choices(range(setup.codec.vocab_size), k=length) for _ in range(count)]

    def first_token(prompt: list[int]) -> float:
        return measure(Load(url, max_tokens=1), [prompt])["milliseconds"]["time_to_first_token"]["mean"]

    with server(options, setup, size, limits) as url:
        with load(options, setup, size, "tensor", **limits) as llm:
            rates = []
            for _ in range(1 + 2 * on_gpu + num_rounds):  # the first rounds compile and record
                start = time.perf_counter()
                llm.generate(prompts(2 * batch, length), num_tokens, ignore_eos=True)
                direct = 2 * batch * num_tokens / (time.perf_counter() - start)
                figures = measure(Load(url, concurrency=2 * batch, max_tokens=num_tokens), prompts(2 * batch, length))
                if figures["failed"]:
                    raise ValueError(f"a request failed: {figures['first_error']}")
                rates.append((figures["output_tokens_per_second"], direct))
        served, direct = map(statistics.median, zip(*rates[-num_rounds:], strict=True))
        case = f"{2 * batch} streams of {length} + {num_tokens} tokens, {batch} at a time"
        yield Table(f"Served: {title(setup)}", [Row(case, served, {"generate": direct})], unit="output tokens/s")
        turns = [(first_token(p[:history]), first_token(p)) for p in prompts(3 if on_gpu else 1, history + 24)]
    case, (first, second) = f"24 more tokens after {history:,}", turns[-1]
    yield Table(f"A second turn's first token: {title(setup)}", [Row(case, second, {"first turn": first})], unit="ms")


@contextlib.contextmanager
def server(options: Options, setup: Setup, size: int, limits: dict[str, int]) -> Iterator[str]:
    command = [sys.executable, "-m", "crossrank", "serve", os.fspath(setup.checkpoint), "--port=0", f"--ranks={size}"]
    command += [f"--device={options.device}", *(f"--{name.replace('_', '-')}={n}" for name, n in limits.items())]
    command += ["--random-weights"] * setup.random_weights + ["--mps"] * (options.mps and size > 1)
    command += [f"--quantize={setup.quantize}"] if setup.quantize else []
    environment = {name: value for name, value in os.environ.items() if name != "CROSSRANK_API_KEY"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            if not (ready := process.stdout and process.stdout.readline()):
                raise OSError("the server didn't start")
            yield ready.split()[-1]
        finally:
            process.terminate()

"""A server's steady throughput, with as many long requests at once as its memory holds.

Each client sends its next request when the last has ended. Equal requests that began together would stay in waves, so
the first are cut to be partway through their answers, with evenly spread ends. When the cache is full, the server's
own counters are read at two of those ends. Of the rates of prompt and output tokens, the one that lags is reported.
"""

import asyncio
import random
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from crossrank.bench import Options
from crossrank.bench.generate.loads import title
from crossrank.bench.generate.serving import server
from crossrank.bench.report import Row, Table
from crossrank.engine.memory import GPU_SEATS, PAGE_SIZE
from crossrank.engine.setup import Setup
from crossrank.errors import require_extra


class _Traffic(NamedTuple):
    prompt: int  # tokens
    answer: int
    chunk: int  # prompt tokens in a step
    seats: int
    num_skipped: int  # requests that end before the clock starts
    num_timed: int


def saturated(options: Options, setup: Setup) -> Iterator[Table]:
    is_large = options.device.type == "cuda" and not options.quick
    traffic = _Traffic(8192, 1024, 2048, GPU_SEATS, 6, 24) if is_large else _Traffic(64, 32, 32, 4, 2, 4)
    size = options.ranks[0] if options.ranks else 1
    with server(options, setup, size, {"max_batch": traffic.seats, "prefill_chunk": traffic.chunk}) as url:
        count, change = asyncio.run(_drive(url, traffic, setup.codec.vocab_size))
    if change["preemptions_total"]:
        raise ValueError("requests were preempted, so some tokens were computed twice")
    seconds, prefilled, decoded = change["seconds"], change["prefill_tokens_total"], change["decode_tokens_total"]
    requests = min(prefilled / traffic.prompt, decoded / (traffic.answer - 1))
    note = f"{prefilled / seconds:,.0f} prompt and {decoded / seconds:,.0f} output tokens/s over {seconds:.1f} s"
    case = f"{traffic.prompt} in and {traffic.answer} out, {count} at a time"
    rate = requests * (traffic.prompt + traffic.answer) / seconds
    yield Table(f"Saturated: {title(setup)}", [Row(case, rate, note=note)], unit="tokens/s")


async def _drive(url: str, traffic: _Traffic, vocab_size: int) -> tuple[int, dict[str, float]]:
    """How many requests ran at once, and the change in the server's counters while they were timed."""
    http, rng, ends = require_extra("aiohttp", "serve"), random.Random(0), asyncio.Queue[Exception | None]()
    length = traffic.prompt + traffic.answer

    async def counters() -> dict[str, float]:
        async with session.get(f"{url.removesuffix('/v1')}/metrics") as response:
            lines = [line.rpartition(" ") for line in (await response.text()).splitlines() if line[0] != "#"]
        values = {name.removeprefix("crossrank_"): float(value) for name, _, value in lines}
        return values | {"seconds": time.perf_counter()}

    async def send(num_tokens: int) -> Any:
        body = {"model": model, "prompt": rng.choices(range(vocab_size), k=length - num_tokens), "temperature": 0}
        body |= {"max_tokens": num_tokens, "ignore_eos": True, "stream": True}
        return await session.post(f"{url}/completions", json=body)

    async def client(response: Any) -> None:
        try:
            while True:
                if b'"error"' in (events := await response.read()):
                    raise ValueError(f"a request failed: {events[-300:]!r}")
                ends.put_nowait(None)
                response = await send(traffic.answer)
        except (http.ClientError, TimeoutError, ValueError) as error:
            ends.put_nowait(error)

    async def after(num_ends: int) -> dict[str, float]:
        for _ in range(num_ends):
            if error := await ends.get():
                raise OSError(str(error) or type(error).__name__)
        return await counters()

    options = {"connector": http.TCPConnector(limit=0), "timeout": http.ClientTimeout(600), "raise_for_status": True}
    async with http.ClientSession(**options) as session:
        model = (await (await session.get(f"{url}/models")).json())["data"][0]["id"]
        count = max(1, min(traffic.seats, int((await counters())["cache_pages"]) // -(-length // PAGE_SIZE)))
        clients = []
        for index in range(count):  # one by one, so that they are admitted in this order
            steps_to_fill = (count - 1 - index) * traffic.prompt // traffic.chunk
            num_tokens = min(traffic.answer, steps_to_fill + traffic.answer * (index + 1) // count)
            clients.append(asyncio.create_task(client(await send(num_tokens))))
        try:
            first, last = await after(traffic.num_skipped), await after(traffic.num_timed)
        finally:
            for task in clients:
                task.cancel()
    return count, {name: last[name] - value for name, value in first.items()}

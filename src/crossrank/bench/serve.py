"""Load on any server with OpenAI's interface: throughput, time to first token, and time between tokens."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from crossrank.errors import require_extra

_WORDS = "time way day man world life hand part child eye place work week case point group fact water room book".split()


@dataclass(frozen=True)
class Load:
    url: str  # up to and including /v1
    model: str | None = None  # None for the first that the server lists
    api_key: str | None = None
    num_requests: int = 64
    concurrency: int = 16
    rate: float | None = None  # arrivals a second, at random; None sends each request as soon as there is room
    prompt_words: int = 128
    max_tokens: int = 64
    chat: bool = False
    ignore_eos: bool = True
    seed: int | None = None
    timeout: float = 600.0  # for each request


@dataclass
class _Timing:
    start: float
    arrivals: list[float] = field(default_factory=list)  # of the events that carried output
    usage: dict[str, Any] | None = None
    error: str | None = None


def measure(load: Load, prompts: list[Any] | None = None) -> dict[str, Any]:
    """The figures. Unless `prompts` are given, each is random common words, which are mostly one token each."""
    rng = random.Random(load.seed)
    prompts = prompts or [" ".join(rng.choices(_WORDS, k=load.prompt_words)) for _ in range(load.num_requests)]
    return _summarise(*asyncio.run(_send_all(load, prompts, rng)))


def describe(figures: dict[str, Any]) -> str:
    lines = [
        f"{figures['completed']:,} requests in {figures['seconds']:.2f} s, and {figures['failed']:,} that failed",
        f"{figures['prompt_tokens']:,} prompt tokens ({figures['cached_tokens']:,} cached), "
        f"{figures['output_tokens']:,} output tokens",
        f"throughput: {figures['requests_per_second']:,.2f} requests/s, "
        f"{figures['output_tokens_per_second']:,.1f} output tokens/s, "
        f"{figures['tokens_per_second']:,.1f} tokens/s in all",
        f"\n{'ms':<22}" + "".join(f"{name:>10}" for name in ("mean", "median", "p99", "max")),
    ]
    for name, spread in figures["milliseconds"].items():
        lines.append(f"{name.replace('_', ' '):<22}" + "".join(f"{value:>10,.1f}" for value in spread.values()))
    return "\n".join(lines)


async def _send_all(load: Load, prompts: list[Any], rng: random.Random) -> tuple[list[_Timing], float]:
    http = require_extra("aiohttp", "serve")
    url, room = load.url.rstrip("/"), asyncio.Semaphore(load.concurrency)
    headers = {"Authorization": f"Bearer {load.api_key}"} if load.api_key else {}
    options = {"connector": http.TCPConnector(limit=0), "timeout": http.ClientTimeout(load.timeout)}
    failures = http.ClientError, TimeoutError, ValueError, LookupError, TypeError, AttributeError

    async def send(prompt: Any) -> _Timing:
        body = {"model": model, "max_tokens": load.max_tokens, "temperature": 0, "stream": True}
        body |= {"stream_options": {"include_usage": True}} | ({"ignore_eos": True} if load.ignore_eos else {})
        body |= {"messages": [{"role": "user", "content": prompt}]} if load.chat else {"prompt": prompt}
        async with room:
            timing = _Timing(time.perf_counter())
            try:
                async with session.post(f"{url}/{'chat/' * load.chat}completions", json=body) as response:
                    await _follow(await _checked(response), timing)
            except failures as error:
                timing.error = str(error) or type(error).__name__
        return timing

    async with http.ClientSession(headers=headers, **options) as session:
        try:
            model = load.model or (await (await _checked(await session.get(f"{url}/models"))).json())["data"][0]["id"]
        except failures as error:
            raise OSError(f"{url}/models names no model: {str(error) or type(error).__name__}") from None
        start, tasks = time.perf_counter(), list[asyncio.Task[_Timing]]()
        for prompt in prompts:
            if load.rate and tasks:
                await asyncio.sleep(rng.expovariate(load.rate))
            tasks.append(asyncio.create_task(send(prompt)))
        return await asyncio.gather(*tasks), time.perf_counter() - start


async def _checked(response: Any) -> Any:
    if response.status != 200:
        raise ValueError(f"status {response.status}: {(await response.text(errors='replace'))[:300]!r}")
    return response


async def _follow(response: Any, timing: _Timing) -> None:
    async for event in _events(response):
        if event.get("error"):
            raise ValueError(repr(event["error"])[:300])
        timing.usage = event.get("usage") or timing.usage
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            has_output = any(value for name, value in delta.items() if name != "role")
            if has_output or choice.get("text") or not choice.get("finish_reason") and "text" in choice:
                timing.arrivals.append(time.perf_counter())
    if not timing.usage or not {"prompt_tokens", "completion_tokens"} <= timing.usage.keys():
        raise ValueError("the stream ended without its usage, so its tokens can't be counted")
    timing.arrivals = timing.arrivals or [time.perf_counter()]


async def _events(response: Any) -> AsyncIterator[dict[str, Any]]:
    async for line in response.content:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            yield json.loads(data)


def _summarise(timings: list[_Timing], seconds: float) -> dict[str, Any]:
    done = [(timing, timing.usage) for timing in timings if timing.usage and not timing.error]
    errors = [timing.error for timing in timings if timing.error]
    if not done:
        raise OSError(f"every request failed; the first: {errors[0]}")
    num_prompt, num_output = (sum(usage[f"{kind}_tokens"] for _, usage in done) for kind in ("prompt", "completion"))
    samples = {
        "time_to_first_token": [timing.arrivals[0] - timing.start for timing, _ in done],
        # An event may carry several tokens, so the gaps that a reader sees can be longer than the time for each.
        "time_between_tokens": [gap for timing, _ in done for gap in np.diff(timing.arrivals)],
        "time_per_output_token": [
            (timing.arrivals[-1] - timing.arrivals[0]) / (usage["completion_tokens"] - 1)
            for timing, usage in done
            if usage["completion_tokens"] > 1
        ],
    }
    return {
        "completed": len(done),
        "failed": len(errors),
        "first_error": errors[0] if errors else None,
        "seconds": seconds,
        "prompt_tokens": num_prompt,
        "cached_tokens": sum((usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0 for _, usage in done),
        "output_tokens": num_output,
        "requests_per_second": len(done) / seconds,
        "output_tokens_per_second": num_output / seconds,
        "tokens_per_second": (num_prompt + num_output) / seconds,
        "milliseconds": {name: _spread(1000 * np.array(values)) for name, values in samples.items() if values},
    }


def _spread(values: np.ndarray) -> dict[str, float]:
    median, p99, most = np.percentile(values, [50, 99, 100]).tolist()
    return {"mean": float(values.mean()), "median": median, "p99": p99, "max": most}

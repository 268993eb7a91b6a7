"""`crossrank serve` as a process: signals, dying ranks, and a crowd."""

import asyncio
import json
import os
import random
import re
import signal
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.checkpoints import random_prompts, tiny_chat_model
from support.disposable import assert_all_end
from support.serving import await_metric, client_of, command, metrics

from crossrank.cli import main

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # what openai says of /v1/completions

LONG = {"model": "tiny", "prompt": [5], "extra_body": {"ignore_eos": True}}


def children(pid):
    return [int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()]


def ranks_of(process):
    return [rank for supervisor in children(process.pid) for rank in children(supervisor)]


@pytest.mark.slow
def test_sigterm_drains():
    with command(tiny_chat_model(16384).folder, "--device", "cpu", "--ranks", 2) as (process, url):
        assert url.startswith("http://127.0.0.1:")
        client, pids = client_of(url), ranks_of(process)
        stream = client.completions.create(**LONG, max_tokens=3000, stream=True, stream_options={"include_usage": True})
        next(stream)
        os.killpg(process.pid, signal.SIGTERM)
        assert [*stream][-1].usage.completion_tokens == 3000 and process.wait(30) == 0
        with pytest.raises(openai.APIConnectionError):
            client.models.list()
        assert_all_end(pids)


@pytest.mark.fault
@pytest.mark.slow
@pytest.mark.parametrize("is_busy", [True, False])
def test_a_dead_rank_fails_every_request_and_the_health(is_busy):
    options = "--device", "cpu", "--ranks", 2, "--max-batch", 1
    with command(tiny_chat_model(16384).folder, *options) as (process, url), ThreadPoolExecutor(2) as threads:
        client = client_of(url)
        calls = [lambda s=s: [*client.completions.create(**LONG, max_tokens=10**6, stream=s)] for s in (True, False)]
        answers = [threads.submit(call) for call in calls * is_busy]
        await_metric(url, "requests_waiting", is_busy)
        os.kill(ranks_of(process)[1], signal.SIGKILL)
        await_metric(url, "healthy", 0)
        for call in *(answer.result for answer in answers), *calls:
            with pytest.raises(openai.APIError, match="rank 1") as caught:
                call()
            assert caught.value.type == "server_error"
        with pytest.raises(urllib.error.HTTPError, match="503"):
            urllib.request.urlopen(url.removesuffix("v1") + "health")
        process.terminate()
        assert process.wait(30) == 1


def test_a_port_in_use_shows_before_the_model_loads(capsys):
    pytest.importorskip("fastapi")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "absent", "--port", str(taken.getsockname()[1])]) == 1
    assert "Address already in use" in capsys.readouterr().err


@pytest.mark.slow
def test_200_clients_of_which_a_third_disconnect():
    model, rng = tiny_chat_model(16384), random.Random(0)
    prompts = random_prompts(*range(1, 200, 10))
    expected = [model.greedy(prompt, 24) for prompt in prompts]

    async def stay(client, number, count, stream):
        options = {"prompt": prompts[number], "max_tokens": count, "temperature": 0, "stream": stream}
        answer = await client.completions.create(**LONG | options)
        choices = [chunk.choices[0] async for chunk in answer] if stream else answer.choices
        assert "".join(choice.text for choice in choices) == model.tokenizer.decode(expected[number][:count])
        assert choices[-1].finish_reason == "length"

    async def leave(client, number, count, stream):
        options = {"prompt": prompts[number], "max_tokens": 10**6, "stream": True}
        async with await client.completions.create(**LONG | options) as answer:
            for _ in range(count // 4 * stream):
                await anext(answer)

    async def crowd(url, num_each):
        async def visit(behave):
            for _ in range(num_each):
                await behave(client, rng.randrange(20), rng.randint(1, 24), rng.random() < 0.5)

        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            await asyncio.gather(*(visit(stay if number % 3 else leave) for number in range(200)))

    def megabytes(pid):
        return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) >> 10

    options = "--device", "cpu", "--ranks", 2, "--max-batch", 16, "--cache-tokens", 2048
    with command(model.folder, *options) as (process, url):
        sizes = []
        for _ in range(5):
            asyncio.run(crowd(url, 2))
            await_metric(url, "cache_pages_used", 0)
            sizes.append([megabytes(pid) for pid in (process.pid, *ranks_of(process))])
        await_metric(url, "requests_total cancelled", 670)
        counts = metrics(url)
    print("MiB of the server and its ranks after each 400 requests:", json.dumps(sizes))
    assert counts["requests_total length"] == 1330 and "requests_total error" not in counts
    assert all(last - early < 8 for early, last in zip(sizes[1], sizes[-1], strict=True))

"""Servers on loopback: in a thread of the test's process, or as the command."""

import contextlib
import subprocess
import sys
import threading
import time
import urllib.request

import pytest


@contextlib.contextmanager
def served(llm, **settings):
    """The URL, up to /v1, of a server whose model is called "tiny"."""
    for module in "fastapi", "prometheus_client", "uvicorn":
        pytest.importorskip(module)
    from crossrank.server import listener
    from crossrank.server.app import Settings

    server = listener.Server(llm.internals.client, Settings("tiny", **settings), 5, (ready := threading.Event()).set)
    with listener.bind("127.0.0.1", 0) as bound:
        (thread := threading.Thread(target=server.run, args=([bound],))).start()
        try:
            assert ready.wait(30)
            yield listener.url_of(bound) + "/v1"
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def command(model, *words):
    """The process and its URL."""
    pytest.importorskip("fastapi")
    start = [sys.executable, "-m", "crossrank", "serve", model, "--port", 0, "--served-model-name", "tiny", *words]
    with subprocess.Popen(list(map(str, start)), stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def client_of(url, key="none"):
    return pytest.importorskip("openai").OpenAI(base_url=url, api_key=key, max_retries=0, timeout=120)


def metrics(url):
    """By each sample's name and the values of its labels."""
    from prometheus_client.parser import text_string_to_metric_families

    with urllib.request.urlopen(url.removesuffix("v1") + "metrics") as response:
        families = list(text_string_to_metric_families(response.read().decode()))
    return {
        " ".join([s.name.removeprefix("crossrank_"), *s.labels.values()]): s.value for f in families for s in f.samples
    }


def await_metric(url, name, value):
    deadline = time.monotonic() + 30
    while (actual := metrics(url).get(name)) != value:
        assert time.monotonic() < deadline, f"{name} is {actual}, not {value}"
        time.sleep(0.02)

"""crossrank serve"""

import argparse
import ipaddress
import os
import sys

from crossrank.cli import model_options
from crossrank.engine import LLM, SamplingParams
from crossrank.engine.progress import show_progress
from crossrank.engine.setup import check_positive
from crossrank.errors import require_extra
from crossrank.runtime import devices
from crossrank.runtime.connect.join import under_launcher

# Every stream waits for a step's prompt tokens, so there are fewer of them than `generate` takes.
_PREFILL_CHUNKS = {"cpu": 256, "cuda": 2048}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_model(parser)
    server = parser.add_argument_group("server")
    server.add_argument("--host", default="127.0.0.1", help="default: %(default)s, which only this machine reaches")
    server.add_argument("--port", type=int, default=8000, help="default: %(default)s; 0 takes any that is free")
    server.add_argument("--api-key", metavar="KEY", help="clients must send it; default: $CROSSRANK_API_KEY, or none")
    server.add_argument("--served-model-name", metavar="NAME", help="what clients call the model; default: MODEL")
    server.add_argument("--max-queue", type=int, default=1024, metavar="N", help="sequences that may wait; %(default)s")
    server.add_argument("--max-body-bytes", type=int, default=8 << 20, metavar="N", help="default: 8 MiB")
    server.add_argument(
        "--drain-seconds", type=int, default=60, metavar="N", help="after SIGTERM; default: %(default)s"
    )
    model = model_options.add_ranks_and_memory(parser)
    model.add_argument(
        "--no-prefix-cache", dest="prefix_cache", action="store_false", help="compute every prompt whole"
    )


def run(args: argparse.Namespace) -> int:
    for module in "fastapi", "prometheus_client", "uvicorn":
        require_extra(module, "serve")
    from crossrank.server import listener
    from crossrank.server.app import Settings

    key = os.environ.get("CROSSRANK_API_KEY") if args.api_key is None else args.api_key
    if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
        raise ValueError("the API key must be printable ASCII, and not empty")
    check_positive("--max-body-bytes", args.max_body_bytes)
    if min(args.max_queue, args.drain_seconds) < 0:
        raise ValueError("--max-queue and --drain-seconds can't be negative")
    if under_launcher():
        raise ValueError("crossrank serve starts its own ranks, so run it once, without a launcher, and give --ranks")
    if args.prefill_chunk is None:
        args.prefill_chunk = _PREFILL_CHUNKS[devices.resolve(args.device).type]
    settings = Settings(args.served_model_name or args.model, key, args.max_body_bytes, args.max_queue)
    size, options = 1 if args.ranks is None else args.ranks, model_options.for_llm(args)
    with (
        listener.bind(args.host, args.port) as bound,
        LLM(args.model, size, args.device, revision=args.revision, progress=True, **options) as llm,
    ):
        if key is None and not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
            print(f"crossrank: without an API key, anyone who reaches {args.host} can use the model", file=sys.stderr)
        with show_progress("compiling the kernels, which is slow only the first time", None, "", True):
            _warm_up(llm)
        client, ready = llm.internals.client, f"serving {settings.model} at {listener.url_of(bound)}/v1"
        with listener.surviving_sigterm(client):
            listener.Server(client, settings, args.drain_seconds, lambda: print(ready, flush=True)).run([bound])
        return 1 if client.failure else 0


def _warm_up(llm: LLM) -> None:
    """Prefill and decode of one sequence and of several, greedy and sampled. No page fills, so none is cached."""
    prompt = [0] * min(48, llm.internals.client.codec.context)
    for count, temperature in (1, 0.0), (3, 1.0):
        llm.generate([prompt] * count, params=SamplingParams(4, temperature, ignore_eos=True))

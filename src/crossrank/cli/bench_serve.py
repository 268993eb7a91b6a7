"""`crossrank bench serve`: put load on a running server."""

import argparse
import dataclasses
import json
import math
import os
import sys
from urllib.parse import urlsplit

from crossrank.bench.serve import Load, describe, measure

_MOST = {"num_requests": 1 << 20, "concurrency": 1 << 14, "prompt_words": 1 << 20, "max_tokens": 1 << 20}
_MOST_WORDS = 1 << 28


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def count(name: str, meaning: str) -> None:
        default = getattr(Load, name.replace("-", "_"))
        parser.add_argument(f"--{name}", type=int, default=default, metavar="N", help=f"{meaning}; default: {default}")

    parser.add_argument("--url", default="http://127.0.0.1:8000/v1", help="default: %(default)s")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--api-key", metavar="KEY", help="default: $CROSSRANK_API_KEY, or none")
    count("num-requests", "in all")
    count("concurrency", "the most requests that are open at once")
    count("prompt-words", "random words in each prompt")
    count("max-tokens", "to generate for each request")
    parser.add_argument("--rate", type=float, metavar="R", help="arrivals a second, at random; default: all at once")
    parser.add_argument("--chat", action="store_true", help="use /chat/completions instead of /completions")
    parser.add_argument("--allow-eos", dest="ignore_eos", action="store_false", help="don't send ignore_eos")
    parser.add_argument("--seed", type=int, metavar="N", help="repeats the prompts, which a server may have cached")
    parser.add_argument("--timeout", type=float, default=Load.timeout, metavar="SECONDS", help="for each request")
    parser.add_argument("--json", action="store_true", help="print the figures as one JSON object")


def run(args: argparse.Namespace) -> int:
    if (url := urlsplit(args.url)).scheme not in ("http", "https") or not url.hostname:
        raise ValueError(f"--url must be like http://127.0.0.1:8000/v1, not {args.url!r}")
    for name, most in _MOST.items():
        if not 1 <= getattr(args, name) <= most:
            raise ValueError(f"--{name.replace('_', '-')} must be from 1 to {most:,}")
    if args.num_requests * args.prompt_words > _MOST_WORDS:
        raise ValueError(f"the prompts may have {_MOST_WORDS:,} words in all")
    if not all(value is None or 0 < value < math.inf for value in (args.rate, args.timeout)):
        raise ValueError("--rate and --timeout must be above 0")
    args.url += "" if url.path.strip("/") else "/v1".removeprefix(url.path)
    args.api_key = args.api_key or os.environ.get("CROSSRANK_API_KEY")
    figures = measure(Load(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Load)}))
    print(json.dumps(figures) if args.json else describe(figures))
    if figures["failed"]:
        print(f"crossrank: {figures['failed']:,} requests failed; the first: {figures['first_error']}", file=sys.stderr)
    return 1 if figures["failed"] else 0

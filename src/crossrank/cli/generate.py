"""crossrank generate"""

import argparse
import contextlib
import dataclasses
import io
import itertools
import json
import os
import secrets
import sys
from collections.abc import Iterator
from typing import Any, TextIO

from crossrank.cli import model_options
from crossrank.cli.prompt_file import PromptFile, chat_options_of, params_of
from crossrank.engine import LLM, Output, SamplingParams
from crossrank.engine.grammar import for_schema
from crossrank.engine.progress import show_progress
from crossrank.engine.request import Job
from crossrank.engine.setup import Setup, check_positive, open_checkpoint
from crossrank.engine.stats import Usage
from crossrank.engine.text import Codec
from crossrank.runtime import devices
from crossrank.runtime.connect.join import init, under_launcher

_WARM_UP_TOKENS = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_options.add_model(parser)

    prompts = parser.add_argument_group("prompts and results")
    source = prompts.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", action="append", metavar="TEXT", help="repeat it for a batch")
    source.add_argument("--prompt-ids", action="append", dest="prompt", type=_ids, metavar="IDS", help="such as 5,17,2")
    source.add_argument("--prompts", metavar="FILE", help="a prompt a line, or JSON Lines; - is standard input")
    prompts.add_argument("--raw", action="store_true", help="skip the model's chat template")
    prompts.add_argument("--json", action="store_true", help="print one JSON object; --prompts prints JSON Lines")
    prompts.add_argument("--quiet", action="store_true", help="show no progress or speeds on standard error")

    sampling = parser.add_argument_group("sampling")
    sampling.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="default: %(default)s")
    sampling.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    sampling.add_argument("--top-p", type=float, default=1.0, metavar="P", help="sample from this share of the mass")
    sampling.add_argument("--seed", type=int, metavar="N", help="repeats a sampled result")
    sampling.add_argument("--ignore-eos", action="store_true", help="go on past the end token")

    model = model_options.add_ranks_and_memory(parser)
    model.add_argument("--prefix-cache", action="store_true", help="reuse what prompts have in common at their start")


def run(args: argparse.Namespace) -> int:
    check_positive("--max-new-tokens", args.max_new_tokens)
    params = SamplingParams(
        args.max_new_tokens, args.temperature, top_p=args.top_p, seed=args.seed, ignore_eos=args.ignore_eos
    )
    devices.resolve(args.device)
    if args.mps and under_launcher():
        raise ValueError("under a launcher --mps can't be used; start MPS before the launcher")
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(contextlib.closing(PromptFile(args.prompts))) if args.prompts is not None else None
        group = stack.enter_context(init(args.device, args.timeout)) if under_launcher() else None
        if group and args.ranks not in (None, group.size):
            raise ValueError(f"--ranks is {args.ranks}, and the launcher started {group.size} processes")
        size = group.size if group else 1 if args.ranks is None else args.ranks
        checkpoint = open_checkpoint(args.model, args.revision, group)
        setup = Setup(checkpoint, size, args.parallel, args.dtype, args.random_weights, args.quantize)
        longest = max(_checked(args, file, setup, params), key=len)

        out = stack.enter_context(open(os.devnull, "w")) if group and group.rank else sys.stdout
        verbose = out is sys.stdout and not args.quiet
        if file and out is sys.stdout:
            for key, number in file.unknown_keys.items():
                print(
                    f"crossrank: {file.name}, line {number}: the unknown key {key[:80]!r} is ignored", file=sys.stderr
                )
        place = {"group": group} if group else {"ranks": size, "device": args.device}
        llm = stack.enter_context(LLM(checkpoint, **place, **model_options.for_llm(args), progress=verbose))
        if len(longest) > (context := llm.internals.client.codec.context):
            raise ValueError(f"a prompt has {len(longest):,} tokens, and the cache holds {context:,}")
        with show_progress("compiling the kernels, which is slow only the first time", None, "", verbose):
            llm.generate([longest[:_WARM_UP_TOKENS][::-1]], 3, args.temperature, ignore_eos=True)
        _generate(args, file, llm, params, out, verbose)
        if verbose:
            print(_describe(llm.internals.usage), file=sys.stderr)
    return 0


def _generate(
    args: argparse.Namespace, file: PromptFile | None, llm: LLM, params: SamplingParams, out: TextIO, verbose: bool
) -> None:
    as_json = args.json or file is not None
    if isinstance(out, io.TextIOWrapper):
        out.reconfigure(encoding="utf-8" if as_json else None, errors="backslashreplace")
    printer = None if as_json else _Printer(out)
    outputs = llm.internals.run(_jobs(args, file, llm, params), printer.write if printer else None)
    pairs = enumerate(zip(_records(args, file), outputs, strict=True))
    results = ({"index": index, **_identity(record), **_fields(output)} for index, ((_, record), output) in pairs)
    if printer:
        for result in results:
            printer.finish("" if llm.internals.client.codec.has_tokenizer else ",".join(map(str, result["token_ids"])))
    elif file is None:
        print(json.dumps({"outputs": list(results), **_figures(llm.internals.usage)}, ensure_ascii=False), file=out)
    else:
        with show_progress(
            f"generating for {file.count:,} prompts", file.count, "", verbose and not out.isatty()
        ) as bar:
            for done, result in enumerate(results, 1):
                print(json.dumps(result, ensure_ascii=False), file=out, flush=True)
                if bar:
                    bar(done)


class _Printer:
    """Streams one output at a time, in order, and holds back the text of later ones."""

    def __init__(self, out: TextIO) -> None:
        self._out, self._current = out, 0
        self._held: dict[int, str] = {}

    def write(self, index: int, piece: str) -> None:
        self._held[index] = self._held.get(index, "\n" if index else "") + piece
        if index == self._current:
            print(self._held[index], end="", file=self._out, flush=True)
            self._held[index] = ""

    def finish(self, last_piece: str) -> None:
        self.write(self._current, last_piece + "\n")
        self._current += 1


def _records(args: argparse.Namespace, file: PromptFile | None) -> Iterator[tuple[int, dict[str, Any]]]:
    return file.records() if file else zip(itertools.count(1), ({"prompt": prompt} for prompt in args.prompt))


def _encode(record: dict[str, Any], codec: Codec, raw: bool) -> list[int]:
    prompt = record.get("messages") or record["prompt"]
    return codec.encode(prompt, raw=record.get("raw", raw), chat=chat_options_of(record))


def _jobs(args: argparse.Namespace, file: PromptFile | None, llm: LLM, params: SamplingParams) -> Iterator[Job]:
    """Under the command's seed each prompt is a sample of its own. A line's own seed gives the same on any line."""
    client = llm.internals.client
    if params.seed is None:
        params = dataclasses.replace(params, seed=client.ranks.agree_on(secrets.randbits(62)))
    for index, (_, record) in enumerate(_records(args, file)):
        ids = _encode(record, client.codec, args.raw)
        yield client.make_job(ids, params_of(record, params), 0 if "seed" in record else index)


def _identity(record: dict[str, Any]) -> dict[str, Any]:
    return {key: record[key] for key in ("id", "prompt", "messages") if key in record}


def _fields(output: Output) -> dict[str, Any]:
    return {name: value for name, value in dataclasses.asdict(output).items() if value is not None}


def _checked(
    args: argparse.Namespace, file: PromptFile | None, setup: Setup, params: SamplingParams
) -> Iterator[list[int]]:
    """Each prompt's ids, once it and its settings have passed all that can be checked before the model loads."""
    for number, record in _records(args, file):
        try:
            setup.codec.check_settings(own := params_of(record, params))
            if own.json_schema is not None:
                for_schema(own.json_schema, setup.lexicon)
            yield _encode(record, setup.codec, args.raw)
            if file:
                unused = setup.codec.unused_variables(chat_options_of(record))
                file.note_unknown([f"chat_template_kwargs.{name}" for name in unused], number)
        except ValueError as error:
            if file:
                raise file.error(number, error) from None
            raise ValueError(f"prompt {number}: {error}" if len(args.prompt) > 1 else error) from None


def _ids(text: str) -> list[int]:
    try:
        return [int(word) for word in text.strip("[] ").replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} isn't a list of token ids such as 5,17,2") from None


def _figures(usage: Usage) -> dict[str, float | None]:
    figures: dict[str, Any] = usage._asdict()
    for phase in "prefill", "decode":
        tokens, seconds = figures[f"{phase}_tokens"], figures[f"{phase}_seconds"]
        figures[f"{phase}_tokens_per_second"] = tokens / seconds if tokens else None
    return figures


def _describe(usage: Usage) -> str:
    figures = _figures(usage)
    return "; ".join(
        f"{phase}: {figures[f'{phase}_tokens']:,} tokens at {figures[f'{phase}_tokens_per_second']:,.1f} tokens/s"
        for phase in ("prefill", "decode")
        if figures[f"{phase}_tokens"]
    )

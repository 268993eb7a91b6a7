"""Quantised weights: a real model on the CPU beside llama.cpp's formats, and any other beside its plain weights."""

import contextlib
import functools
import pydoc_data.topics
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from crossrank.bench import Options
from crossrank.bench.generate import llama_cpp, probes, speed
from crossrank.bench.generate.loads import load, random_prompts, title
from crossrank.bench.generate.peers import Transformers
from crossrank.bench.report import Row, Table
from crossrank.engine.setup import Setup

_THEIR_FORMATS = {"int8": "Q8_0", "int4": "Q4_K_M"}


def beside_plain_weights(options: Options, setup: Setup) -> Iterator[Table]:
    """FP8 and the checkpoint's own dtype, one after the other on one rank."""
    in_fp8 = Setup(setup.checkpoint, 1, random_weights=setup.random_weights, quantize="fp8")
    [plain], [packed] = (speed.beside_the_floor(options, each, sizes=(1,)) for each in (setup, in_fp8))
    rows = [
        Row(ours.case, ours.ours, {"plain": theirs.ours}, ours.floor, f"{ours.ours / theirs.ours:.3f} of its time")
        for ours, theirs in zip(packed.rows, plain.rows, strict=True)
    ]
    yield Table(packed.title, rows, f"{packed.note} Plain: {plain.note}")


def beside_llama_cpp(options: Options, setup: Setup, scratch: Path) -> Iterator[Table]:
    """Every candidate has all the cores, and they take turns."""
    length, num_steps, num_samples, num_passages = (
        (32, 4, 1, 1) if options.quick else (min(512, setup.context), 32, 5, 8)
    )
    [long], [short] = random_prompts(setup, 1, length), random_prompts(setup, 1, speed.DECODE_PROMPT_LENGTH)
    texts, reference = passages(setup, num_passages, length), Transformers(setup)
    expected = [reference.all_logits(passage) for passage in texts]
    plain_file = llama_cpp.convert(setup, reference.model.state_dict(), scratch)
    del reference

    def divergence(all_logits: Callable[[list[int]], Tensor]) -> float:
        return 1000 * sum(map(_divergence, expected, map(all_logits, texts))) / len(texts)

    rates, sizes, divergences = [], [], []
    for format, theirs in _THEIR_FORMATS.items():
        with contextlib.ExitStack() as stack:
            counts, converted = options.ranks or (1, 2), Setup(setup.checkpoint, 1, quantize=format)
            ours = {
                f"{format}, {n} rank{'s' * (n > 1)}": stack.enter_context(load(options, converted, n)) for n in counts
            }
            runs: dict[str, Callable[[], tuple[float, float]]] = {
                name: functools.partial(speed.time_ours, llm, long, short, num_steps) for name, llm in ours.items()
            }
            their_size, their_divergence = {}, {}
            if plain_file:
                file = llama_cpp.quantize(plain_file, theirs)
                peer = stack.enter_context(contextlib.closing(llama_cpp.LlamaCpp(file, setup)))
                their_size["llama.cpp"], their_divergence["llama.cpp"] = (
                    file.stat().st_size / 1e6,
                    divergence(peer.all_logits),
                )
                runs["llama.cpp"] = functools.partial(speed.time_peer, peer, long, short, num_steps)
                if llama_cpp.has_ik_bench():
                    runs["ik_llama.cpp"] = functools.partial(llama_cpp.time_ik_bench, file, length, num_steps)
            for name in ours:  # compiles
                runs[name]()
            samples = torch.tensor([[run() for run in runs.values()] for _ in range(num_samples)]).median(0).values
            first, case = next(iter(ours.values())), f"{format}, beside {theirs}"
            sizes.append(Row(case, probes.call(first, probes.weight_bytes) / 1e6, their_size))
            divergences.append(
                Row(case, divergence(functools.partial(probes.call, first, probes.all_logits)), their_divergence)
            )
        for (phase, num_tokens), seconds in zip(
            ((f"prefill of {length}", length), ("decode", 1)), samples.T, strict=True
        ):
            each = dict(zip(runs, (num_tokens / seconds).tolist(), strict=True))
            peers = {name: rate for name, rate in each.items() if name not in ours}
            rates += [Row(f"{phase}, {name}", each[name], peers) for name in ours]
    yield Table(title(setup), rates, "The peers run Q8_0 beside int8, and Q4_K_M beside int4.", "tokens/s")
    yield Table("Size of the weights", sizes, unit="MB")
    note = f"From transformers on the plain weights, as the mean over {num_passages} passages of {length} tokens."
    yield Table("KL divergence", divergences, note, "millinats")


def passages(setup: Setup, count: int, length: int) -> list[list[int]]:
    """The openings of the longest topics of Python's language reference, which every installation has."""
    if not setup.codec.has_tokenizer:
        return random_prompts(setup, count, length)
    texts = sorted(set(pydoc_data.topics.topics.values()), key=len)[-count:]
    return [setup.codec.encode(text[: 8 * length], raw=True)[:length] for text in texts]


def _divergence(expected: Tensor, actual: Tensor) -> float:
    """Of a passage, less its last token."""
    first, second = (logits[: len(expected) - 1].float().log_softmax(-1) for logits in (expected, actual))
    return float((first.exp() * (first - second)).sum(-1).mean())

"""PyTorch programs on the crossrank backend, beside the native call and the same programs on Gloo. CPU only."""

import contextlib
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from crossrank.bench import Options, peers, timing
from crossrank.bench.report import Row, Table, byte_size
from crossrank.collectives import all_reduce
from crossrank.errors import require_extra
from crossrank.launch.pool import RankPool, launch
from crossrank.runtime.group import Group

_NUM_TOKENS = 8
_MODEL = {"vocab_size": 1200, "hidden_size": 384, "intermediate_size": 1152, "num_hidden_layers": 4}


def run(options: Options) -> Iterator[Table]:
    if options.device.type != "cpu":
        return
    for size in options.ranks or (2,):
        if options.wants("all_reduce"):
            rows = launch(_all_reduce, size, options, device="cpu")[0]
            yield Table(f"torch.distributed.all_reduce, float32, {size} CPU ranks", rows)
        if options.wants("decode"):
            note = "A random Llama of 4 layers and hidden size 384, float32, batch 1."
            yield Table(f"transformers' tensor-parallel decode, {size} CPU ranks", [_decode(size, options)], note)


def _all_reduce(group: Group, options: Options) -> list[Row]:
    with peers.process_group(group, "crossrank"):
        gloo = dist.new_group(backend="gloo")
        return [
            _time_all_reduce(group, gloo, nbytes, options) for nbytes in (4 << 10, (1 if options.quick else 64) << 20)
        ]


def _time_all_reduce(group: Group, gloo: Any, nbytes: int, options: Options) -> Row:
    x = torch.empty(nbytes // 4)
    calls = {
        "ours": lambda: dist.all_reduce(x),
        "native call": lambda: all_reduce(x, group),
        "Gloo": lambda: dist.all_reduce(x, group=gloo),
    }
    for name, call in calls.items():
        x.fill_(group.rank)
        call()
        if not (x == sum(range(group.size))).all():
            raise RuntimeError(f"{name} gave a wrong sum")
    times = timing.compare(calls, group, seconds=3 * options.seconds)
    note = f"the native call takes {times.pop('native call'):,.1f}"
    return Row.of(byte_size(nbytes), times, note=note)


def _decode(size: int, options: Options) -> Row:
    """transformers shards over the default group, so each backend has its own ranks, and they take turns."""
    transformers = require_extra("transformers", "bench")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**_MODEL, num_attention_heads=12, eos_token_id=None)
    with tempfile.TemporaryDirectory() as folder, RankPool(size, "cpu") as ours, RankPool(size, "cpu") as gloo:
        transformers.logging.disable_progress_bar()
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
        for pool, backend in ((ours, "crossrank"), (gloo, "gloo")):
            pool.run(_load, folder, backend)
        rounds = [[pool.run(_generate)[0] for pool in (ours, gloo)] for _ in range(2 if options.quick else 10)]
        for pool in (ours, gloo):
            pool.run(lambda group: group.internals.state["default group"].close())
    if len({tokens for samples in rounds for tokens, _ in samples}) > 1:
        raise RuntimeError("the two backends gave different tokens")
    our_time, gloo_time = (statistics.median(samples[side][1] for samples in rounds[1:]) for side in (0, 1))
    return Row("a token", our_time, {"Gloo": gloo_time})


def _load(group: Group, folder: str, backend: str) -> None:
    transformers = require_extra("transformers", "bench")
    transformers.logging.disable_progress_bar()
    group.internals.state["default group"] = contextlib.ExitStack()
    group.internals.state["default group"].enter_context(peers.process_group(group, backend))
    config = transformers.DistributedConfig(tp_size=group.size)
    group.internals.state["model"] = transformers.LlamaForCausalLM.from_pretrained(folder, distributed_config=config)


def _generate(group: Group) -> tuple[tuple[int, ...], float]:
    """The tokens, and the µs that each took."""
    start = time.perf_counter()
    tokens = group.internals.state["model"].generate(torch.tensor([[1]]), max_new_tokens=_NUM_TOKENS, do_sample=False)
    return tuple(tokens[0].tolist()), (time.perf_counter() - start) / _NUM_TOKENS * 1e6

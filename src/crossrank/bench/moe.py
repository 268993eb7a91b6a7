"""`ExpertParallel.run_experts` against dispatch, two grouped products and combine: the section `fused` of `ep`."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.bench import Options, timing
from crossrank.bench.report import Row, Table
from crossrank.ep import ExpertParallel
from crossrank.launch.pool import launch
from crossrank.runtime.group import Group

Inputs = tuple[Tensor, Tensor, Tensor]


class Model(NamedTuple):
    name: str
    num_experts: int
    hidden: int
    width: int
    top_k: int = 8


MODELS = Model("Qwen3-30B-A3B", 128, 2048, 768), Model("Qwen3.5-35B-A3B", 256, 2048, 512)
_QUICK_MODEL = Model("A small model", 8, 64, 32, 2)
_COUNTS = 1, 4, 16, 64, 128, 1024
_NUM_ROUTINGS = 8  # taken in turn, so that L2 can't hold a small batch's experts


class Layer:
    """Each batch size has buffers of just that size, from which the three steps choose their best tiles."""

    def __init__(self, group: Group, model: Model) -> None:
        self.group, self.model = group, model
        self._generator = torch.Generator(group.device).manual_seed(group.rank)
        count = len(range(group.rank, model.num_experts, group.size))
        self.w13 = self._normal(count, 2 * model.width, model.hidden).div_(model.hidden**0.5)
        self.w2 = self._normal(count, model.hidden, model.width).div_(model.width**0.5)

    def exchange(self, num_tokens: int) -> ExpertParallel:
        _, num_experts, hidden, _, top_k = self.model
        return ExpertParallel(
            self.group, num_experts=num_experts, hidden=hidden, top_k=top_k, max_tokens=num_tokens, layout="packed"
        )

    def inputs(self, num_tokens: int) -> Inputs:
        scores = torch.rand(num_tokens, self.model.num_experts, generator=self._generator, device=self.group.device)
        weights, ids = scores.topk(self.model.top_k)
        return self._normal(num_tokens, self.model.hidden), ids.int(), weights.softmax(1)

    def fused(self, ep: ExpertParallel, inputs: Inputs) -> Tensor:
        return ep.run_experts(*inputs, self.w13, self.w2)

    def three_steps(self, ep: ExpertParallel, inputs: Inputs) -> Tensor:
        batch = ep.dispatch(*inputs, zero_copy=True)
        multiply = functools.partial(kernels.grouped_matmul, sizes=batch.counts, offsets=batch.offsets)
        multiply(multiply(batch.tokens, self.w13, swiglu=True), self.w2, out=batch.tokens)
        return ep.combine(batch.tokens, batch)

    def check(self, ep: ExpertParallel, inputs: Inputs) -> int:
        """Returns the bytes of this rank's experts that were chosen."""
        ep.expert_load.zero_()
        actual, expected = self.fused(ep, inputs), self.three_steps(ep, inputs)
        self.group.synchronize()
        if not torch.equal(actual, expected):
            raise AssertionError(f"run_experts differs from the three steps at {len(actual)} tokens")
        return int(ep.expert_load.count_nonzero()) * (self.w13[:1].nbytes + self.w2[:1].nbytes)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self.group.device, dtype=torch.bfloat16)


def against_three_steps(options: Options) -> Iterator[Table]:
    for size in options.ranks or ((2, 4) if options.device.type == "cuda" else (2,)):
        yield from launch(_on_rank, size, options, device=options.device, mps=options.mps)[0]


def _on_rank(group: Group, options: Options) -> list[Table]:
    on_gpu, topology = group.device.type == "cuda", group.internals.topology
    rate = timing.gather(timing.read_rate(group.device) if group.rank == 0 else None, group)[0]
    rate *= topology.num_gpus() if on_gpu else group.size
    note = "Tokens are each rank's. The three steps are zero-copy, and the floor reads the chosen experts once."
    if on_gpu:
        note += " Replayed from a graph." + " Ranks share a GPU, and so its memory's rate." * topology.shares_a_gpu()
    tables = []
    for model in (_QUICK_MODEL,) if options.quick else MODELS if on_gpu else MODELS[:1]:
        layer = Layer(group, model)
        counts = _COUNTS[:2] if options.quick or not on_gpu else _COUNTS
        rows = [_row(layer, count, rate, options) for count in counts]
        tables.append(Table(f"Dispatch, experts and combine, {model.name}, {group.size} ranks, bfloat16", rows, note))
    return tables


def _row(layer: Layer, num_tokens: int, rate: float, options: Options) -> Row:
    ep, group = layer.exchange(num_tokens), layer.group
    batches = [layer.inputs(num_tokens) for _ in range(_NUM_ROUTINGS if num_tokens < 64 and not options.quick else 1)]
    num_bytes = sum(timing.gather(sum(layer.check(ep, inputs) for inputs in batches), group)) / len(batches)
    ways = {"ours": layer.fused, "three steps": layer.three_steps}
    calls = {name: [functools.partial(way, ep, inputs) for inputs in batches] for name, way in ways.items()}
    times = timing.compare(calls, group, seconds=options.seconds, samples=5)
    return Row.of(f"{num_tokens} token{'s' * (num_tokens > 1)}", times, num_bytes / rate)

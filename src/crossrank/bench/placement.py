"""How evenly placements spread a load: the rows that dispatch really brings to the busiest rank, over the mean."""

import statistics
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from crossrank.bench import Options
from crossrank.bench.report import Row, Table
from crossrank.collectives import all_gather
from crossrank.ep import ExpertParallel, Placement
from crossrank.launch.pool import launch
from crossrank.runtime.group import Group

UNIT = "busiest rank over the mean"
NUM_RANKS = 8
_NUM_EXPERTS, _HIDDEN = 64, 8


def under_zipf(options: Options) -> Iterator[Table]:
    num_tokens = 1024 if options.quick else 32768
    for size in options.ranks or (NUM_RANKS,):
        cases = [
            (_NUM_EXPERTS, zipf(num_tokens, top_k, 0), {f"top-{top_k}": zipf(num_tokens, top_k, 1)}) for top_k in (1, 8)
        ]
        rows = launch(_each, size, cases, device=options.device, mps=options.mps)[0]
        note = f"Placed by the load of {num_tokens:,} tokens, and measured on as many others."
        yield Table(f"A Zipf load over {_NUM_EXPERTS} experts, {size} ranks", rows, note, UNIT)


def zipf(num_tokens: int, top_k: int, seed: int) -> Tensor:
    """Ids [1, tokens, top_k]. Each token draws without replacement, the n-th most popular expert with weight 1 / n."""
    popularity = 1 + torch.randperm(_NUM_EXPERTS, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(1 + seed)
    return torch.multinomial((1 / popularity).expand(num_tokens, -1), top_k, generator=generator)[None]


def compare(group: Group, num_experts: int, fitted: Tensor, measured: Mapping[str, Tensor]) -> list[Row]:
    """Collective. Ids are [layers, tokens, top-k], and each layer is placed by its own load in `fitted`."""
    most_tokens = -(-max(ids.shape[1] for ids in (fitted, *measured.values())) // group.size)
    ratios: dict[tuple[str, str], list[float]] = {}
    for num_redundant in (0, group.size)[: group.size]:
        start = Placement.contiguous(num_experts, group.size, num_redundant)
        shared = ExpertParallel(
            group, num_experts=num_experts, hidden=_HIDDEN, top_k=fitted.shape[2], max_tokens=most_tokens,
            layout="packed", placement=start,
        )  # fmt: skip
        for layer, ids in enumerate(fitted):
            ep = shared.with_placement(start)
            _busiest(ep, ids)
            load = ep.gather_load()
            stages = {f"balanced, {num_redundant} redundant": Placement.balanced(load, group.size, num_redundant)}
            for stage, placement in (stages if num_redundant else {"contiguous": start, **stages}).items():
                ep.rebalance(placement, [])
                for name, others in measured.items():
                    ratios.setdefault((name, stage), []).append(_busiest(ep, others[layer]))
    return [
        Row(f"{name}, {stage}", statistics.mean(each), note=f"worst layer {max(each):.2f}" * (len(each) > 1))
        for name in measured
        for (other, stage), each in ratios.items()
        if other == name
    ]


def _each(group: Group, cases: list[tuple[int, Tensor, Mapping[str, Tensor]]]) -> list[Row]:
    return [row for case in cases for row in compare(group, *case)]


def _busiest(ep: ExpertParallel, ids: Tensor) -> float:
    group = ep.group
    own = ids.tensor_split(group.size)[group.rank].to(group.device)
    batch = ep.dispatch(torch.zeros(len(own), _HIDDEN, dtype=ep.dtype, device=group.device), own)
    received = all_gather(batch.num_tokens, group).tolist()
    if sum(received) != ids.numel():
        raise AssertionError(f"{ids.numel()} slots were sent, and the ranks received {received} rows")
    return max(received) / statistics.mean(received)

"""Seeded batches for every rank of a group, and checks of dispatch and combine against the reference."""

import torch

from crossrank.ep import ExpertParallel, reference
from crossrank.toolchain import target

LOW, HIGH = "low_latency", "high_throughput"
LAYOUTS = {
    "padded": {"mode": LOW},
    "ranked": {"mode": HIGH},
    "low-packed": {"mode": LOW, "layout": "packed", "alignment": 4},
    "high-packed": {"mode": HIGH, "layout": "packed"},
}


def build(group, layout, **settings):
    defaults = {"num_experts": 7, "hidden": 24, "top_k": 3, "max_tokens": 6}
    return ExpertParallel(group, **{**defaults, **LAYOUTS[layout], **settings})


def is_interpreted(group):
    return target.triton_on_cpu and group.device.type == "cpu"


def same_bits(actual, expected):
    actual = actual.detach().cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (actual.shape, expected.shape)
    as_bytes = [t.contiguous().view(-1).view(torch.uint8) for t in (actual, expected)]
    assert torch.equal(*as_bytes), f"{actual} differs from {expected}"


class Case:
    """Every rank makes every rank's inputs, so each can check its own results. `routing` is how ids are drawn."""

    def __init__(self, ep, seed=0, *, sizes=None, routing="random", num_slots=None):
        self.ep, self.rank, self.device = ep, ep.group.rank, ep.group.device
        generator = torch.Generator().manual_seed(seed)
        num_slots, most = num_slots or ep.top_k, ep.max_tokens or 20
        sizes = sizes or [(most - rank - seed) % (most + 1) for rank in range(ep.group.size)]
        self.xs = [torch.randn(size, ep.hidden, generator=generator).to(ep.dtype) for size in sizes]
        self.all_weights = [torch.rand(size, num_slots, generator=generator) for size in sizes]
        self.all_ids = [_draw(routing, size, num_slots, ep.num_experts, generator) for size in sizes]
        self.by_expert = ep.mode == LOW or ep.layout == "packed"
        self.x, self.ids, self.weights = (
            each[self.rank].to(self.device, copy=True) for each in (self.xs, self.all_ids, self.all_weights)
        )

    def expected(self, rank, xs=None):
        inputs = xs or self.xs, self.all_ids, self.all_weights
        return reference.dispatch(*inputs, self.ep.num_experts, rank, self.by_expert)

    def rows(self, batch):
        """An index of the rows that hold a token, in order."""
        counts = batch.counts.tolist()
        if not self.by_expert:
            return (torch.arange(int(batch.num_tokens)),)
        experts = torch.arange(len(counts)).repeat_interleave(batch.counts.cpu().long())
        within = torch.cat([torch.arange(count) for count in [0, *counts]])
        return (experts, within) if batch.offsets is None else (batch.offsets.cpu()[experts] + within,)

    def check_batch(self, batch, xs=None):
        expected = self.expected(self.rank, xs)
        same_bits(batch.counts, expected.counts)
        assert batch.num_tokens.shape == () and int(batch.num_tokens) == len(expected.tokens)
        rows, count = self.rows(batch), len(expected.tokens)
        same_bits(batch.tokens.contiguous().view(torch.uint8)[rows], expected.tokens.view(torch.uint8))
        if not self.by_expert:
            same_bits(batch.topk_ids[:count], expected.topk_ids)
            assert (batch.topk_ids[count:] == -1).all() and len(batch.topk_ids) == len(batch.tokens)
        if batch.topk_weights is not None:
            same_bits(batch.topk_weights[rows], expected.topk_weights)

    def expert_outputs(self, rank):
        """Different in every row, and on every rank."""
        rows = self.expected(rank).tokens
        return (rows.float() * (1 + rank) + torch.arange(len(rows))[:, None] / 8).to(rows.dtype)

    def run_experts(self, batch, in_place=False):
        """Rows that hold no token are NaN."""
        y = batch.tokens if in_place else torch.empty_like(batch.tokens, dtype=self.ep.dtype)
        y.fill_(torch.nan)[self.rows(batch)] = self.expert_outputs(self.rank).to(self.device)
        return y

    def check_result(self, result, hosts=None):
        ep, ys = self.ep, [self.expert_outputs(rank) for rank in range(len(self.xs))]
        results = reference.combine(ys, self.all_ids, self.all_weights, ep.num_experts, ep.mode, self.by_expert, hosts)
        same_bits(result, results[self.rank])

    def dispatch(self, **options):
        return self.ep.dispatch(self.x, self.ids, self.weights, **options)

    def round_trip(self, *, zero_copy=False, hosts=None):
        batch = self.dispatch(zero_copy=zero_copy)
        self.check_batch(batch)
        self.check_result(self.ep.combine(self.run_experts(batch, zero_copy), batch), hosts)


def _draw(routing, size, num_slots, num_experts, generator):
    if routing == "one expert":
        return torch.tensor([num_experts - 1] + [-1] * (num_slots - 1)).repeat(size, 1)
    if routing == "repeats":
        return torch.randint(-1, num_experts, (size, num_slots), generator=generator, dtype=torch.int32)
    scores = torch.rand(size, max(num_experts, num_slots), generator=generator)
    if routing == "skewed":
        scores *= 0.7 ** torch.arange(scores.shape[1])
    ids = scores.topk(num_slots).indices
    ids = ids.where((ids < num_experts) & (torch.rand(ids.shape, generator=generator) > 0.15), -1)
    ids[2:3] = -1
    return ids.int() if routing == "skewed" else ids

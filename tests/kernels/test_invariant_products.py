"""An invariant product's element has the same bits whatever else the call computes."""

import pytest
import torch
from support.tensors import Tensors, assert_rounded, each_dtype, padded

from crossrank import kernels
from crossrank.kernels import Activation, Weight


def counts(backend):
    return (1, 17, 70) if backend.interpreted else (1, 2, 3, 8, 9, 16, 17, 40, 64, 130, 600, 4100)


@each_dtype
@pytest.mark.parametrize("depth", [72, 2080])
def test_linear(backend, dtype, depth):
    make, depth = Tensors(backend, dtype), min(depth, 288) if backend.interpreted else depth
    width = 2200 if backend.device == "cuda" else 70
    x, weight, bias = (
        make.normal(counts(backend)[-1], depth),
        make.normal(width, depth, scale=depth**-0.5),
        make.normal(width),
    )

    def linear(x, weight, bias):
        return kernels.linear(x, weight, bias, out_dtype=torch.float32, invariant=True)

    whole = linear(x, weight, bias)
    assert_rounded(whole, x.float() @ weight.float().T + bias, 2e-5)
    for count in counts(backend):
        assert torch.equal(linear(x[-count:], weight, bias), whole[-count:]), count
    assert torch.equal(linear(padded(x[:5]), padded(weight[21:58]), bias[21:58]), whole[:5, 21:58])


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "int4"])
def test_linear_with_a_quantised_weight(backend, format):
    make = Tensors(backend)
    x, weight = make.normal(counts(backend)[-1], 288), Weight.quantize(make.normal(160, 288), format)
    whole = kernels.linear(x, weight, out_dtype=torch.float32, invariant=True)
    for count in counts(backend):
        part = kernels.linear(x[-count:], weight[100:150], out_dtype=torch.float32, invariant=True)
        assert torch.equal(part, whole[-count:, 100:150]), count


def test_a_few_tokens_experts_equal_a_batchs(backend):
    """Unused slots and other ranks' experts add nothing, whatever their weights."""
    make, (hidden, width) = Tensors(backend), (1000, 328) if backend.device == "cuda" else (24, 16)
    w13, w2 = make.normal(64, 2 * width, hidden, scale=hidden**-0.5), make.normal(64, hidden, width, scale=width**-0.5)
    options = {"first_expert": 8, "down_bias": make.normal(64, hidden), "invariant": True}
    for top_k, count in (1, 5), (6, 2), (8, 4), (16, 1):
        x, ids = make.normal(33, hidden), make.integers(4, 14, 33, top_k)
        shares = make.normal(33, top_k, dtype=torch.float32).masked_fill(ids < 8, torch.nan)
        whole = kernels.routed_experts(x, w13, w2, ids, shares, **options)
        few = kernels.routed_experts(x[:count], w13, w2, padded(ids[:count]), padded(shares[:count]), **options)
        assert torch.equal(few, whole[:count]), top_k


def test_routing_and_experts_equal_their_separate_steps(backend):
    make, (hidden, width) = Tensors(backend), (1024, 256) if backend.device == "cuda" else (96, 40)
    x, gate = make.normal(counts(backend)[-1], hidden), make.normal(5, hidden, scale=hidden**-0.5)
    w13, w2 = make.normal(5, 2 * width, hidden, scale=hidden**-0.5), make.normal(5, hidden, width, scale=width**-0.5)
    b13, b2, activation = (
        make.normal(5, 2 * width),
        make.normal(5, hidden),
        Activation(alpha=1.7, limit=2.0, up_offset=1.0),
    )
    scores, ids = kernels.route(x, gate, 3, invariant=True)
    slot_to_row, row_to_slot, sizes = kernels.expert_index(ids, 5)
    rows = kernels.grouped_matmul(
        kernels.expand_rows(x, row_to_slot, 3), w13, sizes, bias=b13, activation=activation, invariant=True
    )
    whole = kernels.combine_rows(kernels.grouped_matmul(rows, w2, sizes, bias=b2, invariant=True), slot_to_row, scores)
    for count in counts(backend):
        own_scores, own_ids = kernels.route(x[:count], gate, 3, invariant=True)
        options = {"up_bias": b13, "down_bias": b2, "activation": activation, "invariant": True}
        assert torch.equal(own_scores, scores[:count]), count
        assert torch.equal(kernels.routed_experts(x[:count], w13, w2, own_ids, own_scores, **options), whole[:count]), (
            count
        )

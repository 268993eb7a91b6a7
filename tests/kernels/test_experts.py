import pytest
import torch
from support.backends import TRITON
from support.tensors import Tensors, each_dtype, padded

from crossrank import kernels
from crossrank.kernels.experts import reference
from crossrank.kernels.gating import SWIGLU


def layer(make, num_tokens, top_k, num_experts, hidden, width):
    return (
        make.normal(num_tokens, hidden),
        make.normal(num_experts, 2 * width, hidden, scale=hidden**-0.5),
        make.normal(num_experts, hidden, width, scale=width**-0.5),
        make.integers(-1, num_experts, num_tokens, top_k),
        make.normal(num_tokens, top_k, dtype=torch.float32).softmax(1),
    )


def assert_as_reference(out, *args, first_expert=0):
    """Up to a rounding of the result and of each slot's row, whose elements stay below 4."""
    exact = torch.empty_like(out, dtype=torch.float32)
    reference.routed_experts(*args, first_expert, None, None, SWIGLU, False, exact)
    eps = torch.finfo(out.dtype).eps
    torch.testing.assert_close(out.float(), exact, rtol=eps / 2, atol=eps + 1e-5)


@each_dtype
@pytest.mark.parametrize(
    ("num_tokens", "top_k", "num_experts"), [(1, 9, 12), (2, 2, 16), (2, 3, 16), (3, 4, 9), (9, 3, 5), (150, 2, 3)]
)
def test_routed_experts_at_odd_sizes(backend, dtype, num_tokens, top_k, num_experts):
    make = Tensors(backend, dtype)
    args = layer(make, num_tokens, top_k, num_experts, 77, 46)
    args[4][args[3] < 0] = torch.nan
    with make.guarded(num_tokens, 77) as out:
        kernels.routed_experts(*map(padded, args), out=out)
    assert_as_reference(out, *args)


@pytest.mark.parametrize("num_tokens", [1, 9])
def test_a_share_of_the_experts_in_place(backend, num_tokens):
    x, w13, w2, ids, weights = layer(Tensors(backend), num_tokens, 9, 12, 64, 32)
    out = x.clone()
    kernels.routed_experts(out, w13[4:9], w2[4:9], ids.long(), weights, first_expert=4, out=out)
    assert_as_reference(out, x, w13, w2, ids.masked_fill((ids < 4) | (ids >= 9), -1), weights)


@pytest.mark.parametrize(("num_tokens", "num_experts"), [(0, 3), (1, 3), (9, 3), (9, 0)])
def test_tokens_without_experts_give_zeros(backend, num_tokens, num_experts):
    make = Tensors(backend)
    x, w13, w2, ids, weights = layer(make, num_tokens, 9, num_experts, 64, 32)
    with make.guarded(num_tokens, 64) as out:
        kernels.routed_experts(x.fill_(torch.nan), w13, w2, ids.fill_(-1), weights, out=out)
    assert torch.equal(out, torch.zeros_like(x))


def test_rows_longer_than_a_tile(backend):
    for hidden, width in (4200, 3), (3, 4200):
        args = layer(Tensors(backend), 1, 2, 2, hidden, width)
        args[3][0] = torch.tensor([1, 0])
        assert_as_reference(kernels.routed_experts(*args), *args)


@pytest.mark.gpu
def test_model_shapes_repeat_their_bits():
    x, w13, w2, ids, weights = layer(Tensors(TRITON), 2100, 9, 40, 2048, 512)
    for num_tokens in 1, 2, 30, 128, 2100:
        args = x[:num_tokens], w13, w2, ids[:num_tokens], weights[:num_tokens]
        out = kernels.routed_experts(*args)
        assert_as_reference(out, *args)
        assert all(torch.equal(kernels.routed_experts(*args), out) for _ in range(5))


@pytest.mark.gpu
def test_weights_that_the_kernel_ahead_is_still_writing_are_awaited():
    x, w13, w2, ids, weights = layer(Tensors(TRITON), 1, 9, 40, 2048, 512)
    late, everyone, graph = w2.clone(), torch.arange(40, dtype=torch.int32, device=x.device), torch.cuda.CUDAGraph()
    expected = kernels.routed_experts(x, w13, kernels.gather_weights(w2, everyone, out=late), ids, weights)
    with torch.cuda.graph(graph):
        out = kernels.routed_experts(x, w13, kernels.gather_weights(w2, everyone, out=late), ids, weights)
    for _ in range(20):
        late.fill_(torch.nan)
        graph.replay()
        assert torch.equal(out, expected)


@each_dtype
def test_gather_weights(backend, dtype):
    make = Tensors(backend, dtype)
    weight, ids = make.normal(5, 7, 46), torch.tensor([4, -1, 0, 4, 5], device=backend.device)
    wanted = make.normal(5, 7, 46)
    reference.gather_weights(weight, ids, wanted)
    with make.guarded(5, 7, 46) as out:
        kernels.gather_weights(padded(weight, 2), ids, out=out)
    assert torch.equal(out, wanted) and torch.equal(out[3], weight[4])

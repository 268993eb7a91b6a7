import functools

import pytest
import torch
from support.backends import only_numba, only_triton
from support.fused import BF16, F16, F32, assert_equal, check_gathering, check_reductions, draw, operands

from crossrank import fused, kernels
from crossrank.fused import reference

each_algorithm = pytest.mark.parametrize("algorithm", ["fused", "separate"])


@each_algorithm
@pytest.mark.parametrize(
    ("size", "dtype", "partials", "m", "k", "n"),
    [
        (1, F16, None, 3, 5, 7),
        (2, BF16, BF16, 1, 544, 160),
        (2, BF16, None, 200, 96, 136),
        (3, F16, F16, 67, 33, 70),
        (3, F32, None, 1, 1, 1),
        (4, BF16, None, 17, 64, 21),
    ],
    ids=str,
)
def test_reductions_equal_the_definition(ranks, size, dtype, partials, m, k, n, algorithm):
    ranks(size, check_reductions, dtype, m, k, n, partials, algorithm, 4)


@each_algorithm
@pytest.mark.parametrize(
    ("size", "dtype", "m", "k", "n"),
    [(1, F32, 2, 3, 5), (2, BF16, 70, 64, 24), (3, F16, 1, 1, 1), (4, BF16, 9, 37, 3)],
    ids=str,
)
def test_gathered_product_equals_the_definition(ranks, size, dtype, m, k, n, algorithm):
    ranks(size, check_gathering, dtype, m, k, n, algorithm, 4)


@only_numba
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_calls_longer_than_a_stage_go_in_chunks(ranks, dtype):
    ranks(2, check_reductions, dtype, 531, 600, 1001, None, "fused")
    ranks(3, check_gathering, dtype, 301, 2050, 19, "fused")


def with_two_threads(group):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for m in 2, 150:
            check_reductions(group, BF16, m, 130, 533)
    finally:
        torch.set_num_threads(before)


@only_numba
def test_threads_share_the_work(ranks):
    ranks(2, with_two_threads)


@only_triton
def test_a_ring_moves_more_rows_than_its_stages_hold(ranks, backend):
    ranks(2, check_gathering, F32, *((65, 2050, 3) if backend.interpreted else (2200, 2050, 3)), "fused")


@only_triton
def test_a_ring_cuts_the_rows_alike_where_alignment_differs(ranks):
    ranks(3, check_gathering, BF16, 48, 128, 8, "fused", 3)


@pytest.mark.gpu
@only_triton
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("m", [1, 16, 64, 8192])
def test_at_a_model_s_shapes(ranks, size, m):
    ranks(size, check_reductions, BF16, m, 2048, 2048, BF16, "fused")
    if m == 8192:
        ranks(size, check_gathering, BF16, m // size, 2048, 2048, "fused")


def gather_then_scatter(group, partials):
    """The scatter's waiting blocks must not keep a late rank's gathered product from starting."""
    a, eye = draw(group, BF16, [(1024, 2048)] * group.size), torch.eye(2048, dtype=BF16, device=group.device)
    for _ in range(20):
        joined = fused.all_gather_matmul(a[group.rank], eye, group)
        share = fused.matmul_reduce_scatter(joined, eye, group, partials=partials)
    assert_equal(share, a[group.rank] * group.size)


@pytest.mark.gpu
@only_triton
@pytest.mark.parametrize("size", [4, 8])
@pytest.mark.parametrize("partials", [F32, BF16], ids=str)
def test_the_defaults_of_a_large_layer(ranks, size, partials):
    ranks(size, gather_then_scatter, partials)


def write_into_outputs(group, m, n, algorithm):
    a, b = operands(group, BF16, m, 16, n, exact=True)
    mine, options = (a[group.rank], b[group.rank], group), {"partials": BF16, "algorithm": algorithm}
    total = reference.matmul_all_reduce(a, b, BF16)
    shared, ordinary = group.empty((m, n), BF16), total.new_empty(m * n + 1)[1:].view(m, n)
    for out in shared, (shared, ordinary)[group.rank]:
        assert fused.matmul_all_reduce(*mine, **options, out=out.fill_(torch.nan)) is out
        assert_equal(out, total)
    assert_equal(fused.matmul_reduce_scatter(*mine, **options, out=shared[: m // 2]), total.chunk(2)[group.rank])
    rows, right = a[0][: m // 2], b[0]
    fused.all_gather_matmul(rows, right, group, algorithm=algorithm, out=shared)
    assert_equal(shared, reference.all_gather_matmul([rows, rows], right))


@pytest.mark.parametrize("algorithm", ["fused", None])
def test_outputs_of_the_caller_s(ranks, backend, algorithm):
    ranks(2, write_into_outputs, *((8, 24) if backend.interpreted else (1024, 2048)), algorithm)


def against_float64(group, dtype, m):
    """Two ranks' products of about 1,000 cancel but for a part of about 1, which rounded partials would lose."""
    a, b = operands(group, dtype, m, 40, 24)
    if group.size > 1:
        a[0][:, 0], b[0][0], a[-1][:, 0], b[-1][0] = 31, 33, -31, 33
    exact = sum(left.double() @ right.double() for left, right in zip(a, b, strict=True))
    total = fused.matmul_all_reduce(a[group.rank], b[group.rank], group)
    share = fused.matmul_reduce_scatter(a[group.rank], b[group.rank], group)
    tolerance = {"rtol": torch.finfo(dtype).eps / 2, "atol": 2e-3}
    torch.testing.assert_close(total.double(), exact, **tolerance)
    torch.testing.assert_close(share.double(), exact.tensor_split(group.size)[group.rank], **tolerance)
    assert_equal(fused.matmul_all_reduce(a[group.rank], b[group.rank], group), total)
    rows = draw(group, dtype, [(m, 40)] * group.size)
    for algorithm in None, "fused":
        joined = fused.all_gather_matmul(rows[group.rank], b[0], group, algorithm=algorithm)
        torch.testing.assert_close(joined.double(), torch.cat(rows).double() @ b[0].double(), **tolerance)
    return total.cpu()


@pytest.mark.parametrize(
    ("size", "dtype", "m"), [(1, BF16, 5), (2, F32, 70), (3, BF16, 5), (4, F16, 70), (8, BF16, 5)], ids=str
)
def test_products_that_cancel_agree_with_float64_and_between_ranks(ranks, size, dtype, m):
    first, *others = ranks(size, against_float64, dtype, m)
    assert all(torch.equal(first, other) for other in others)


def fold_in_order(group, m, algorithm):
    """In float32, 2^24 + 1 - 2^24 is 0 from the left, and 1 in any other order."""
    a = torch.full((m, 1), [2.0**24, 1.0, -(2.0**24)][group.rank], dtype=F32, device=group.device)
    assert not fused.matmul_all_reduce(a, torch.ones_like(a[:1]), group, algorithm=algorithm).any()


@each_algorithm
@pytest.mark.parametrize("m", [1, 65])
def test_partials_are_folded_in_rank_order(ranks, m, algorithm):
    ranks(3, fold_in_order, m, algorithm)


def multiply_empty_matrices(group):
    for m, k, n in (0, 8, 8), (8, 8, 0), (8, 0, 8):
        check_reductions(group, BF16, m, k, n)  # k is 0 on rank 0 alone
        check_gathering(group, BF16, m, k, n, "fused")  # and so is n


def test_empty_matrices(ranks):
    ranks(2, multiply_empty_matrices)


def keep_non_finite_values_in_their_place(group, m):
    a, b = operands(group, BF16, m, 16, 24, exact=True)
    a[0][0, 3], b[1][2, 5] = torch.nan, torch.inf
    actual = fused.matmul_all_reduce(a[group.rank], b[group.rank], group)
    torch.testing.assert_close(actual, reference.matmul_all_reduce(a, b), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("m", [8, 70])
def test_nan_and_infinity_reach_only_their_row_or_column(ranks, m):
    ranks(2, keep_non_finite_values_in_their_place, m)


def multiply_with_shortcuts_allowed(group):
    from torch.backends.cuda import matmul

    a = torch.full((256, 64), 1 + 2.0**-15, device=group.device)
    torch.set_float32_matmul_precision("high")
    try:
        total = fused.matmul_all_reduce(a, torch.eye(64, device=group.device), group, algorithm="separate")
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_equal(total, a * group.size)
    a, b = a.new_full((256, 4096), 64, dtype=F16), a.new_ones(4096, 256, dtype=F16)
    b[2048:] = -1  # halfway, the sum is past float16's range
    matmul.allow_fp16_accumulation = True
    try:
        total = fused.matmul_all_reduce(a, b, group, partials=F16, algorithm="separate")
    finally:
        matmul.allow_fp16_accumulation = False
    assert not total.any()


@pytest.mark.gpu
@only_triton
def test_pytorch_s_precision_setting_neither_applies_nor_changes(ranks):
    ranks(2, multiply_with_shortcuts_allowed)


def with_a_quantised_weight(group):
    generator = torch.Generator().manual_seed(0)
    a, whole = (torch.randn(shape, generator=generator).to(group.device) for shape in [(5, 160), (40, 160)])
    weight, cuts = kernels.Weight.quantize(whole, "fp8"), [0, 96, 160]  # the cut goes through a block of scales
    own, exact = slice(*cuts[group.rank : group.rank + 2]), a @ weight.dequantize().T
    close = functools.partial(torch.testing.assert_close, rtol=1e-5, atol=1e-4)
    close(fused.matmul_all_reduce(a[:, own], weight[:, own].T, group), exact)
    close(fused.matmul_reduce_scatter(a[:, own], weight[:, own].T, group), exact.tensor_split(2)[group.rank])
    close(fused.all_gather_matmul(a[:4].chunk(2)[group.rank], weight.T, group), exact[:4])
    with pytest.raises(ValueError, match="no fused kernel takes a quantised b"):
        fused.matmul_all_reduce(a, weight.T, group, algorithm="fused")
    with pytest.raises(TypeError, match="pass its .T"):
        fused.matmul_all_reduce(a, weight, group)


def test_a_quantised_weight(ranks):
    ranks(2, with_a_quantised_weight)

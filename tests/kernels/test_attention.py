from functools import partial

import pytest
import torch
from support.backends import only_numba, only_triton
from support.sequences import Maker, assert_rounded, assert_same, spread

from crossrank import kernels
from crossrank.kernels.attention import reference

# Dtype, query heads, KV heads, head size, page size.
SHAPES = [
    (torch.bfloat16, 8, 1, 256, 64),
    (torch.bfloat16, 4, 2, 64, 16),
    (torch.float16, 3, 1, 46, 5),
    (torch.float32, 18, 1, 8, 1),
    (torch.float32, 2, 2, 200, 32),
]


def forget_before_the_window(k_cache, v_cache, table, lengths, counts, window):
    page_size = k_cache.shape[1]
    for row, length, count in zip(table, lengths.tolist(), counts, strict=True):
        places = torch.arange(max(length - count + 1 - window, 0), device=table.device)[:length]
        for cache in k_cache, v_cache:
            cache[row[places // page_size], places % page_size] = torch.nan
        row[: len(places) // page_size] = -(2**30)


def check_attention(make, shape, lengths, counts=None, gated=True, window=None, sinks=None):
    _, heads, kv_heads, size, page_size = shape
    paged = make.paged(lengths, page_size, kv_heads, size)
    if window:
        forget_before_the_window(*paged, counts or [1] * len(lengths), window)
    ragged = () if counts is None else (make.starts(counts),)
    num_tokens = len(lengths) if counts is None else sum(counts)
    q, gate = make.normal(num_tokens, heads, 2, size).unbind(2)
    gate = gate if gated else None
    name = "paged_decode" if counts is None else "paged_prefill"
    exact, exact_lse = make.nans(*q.shape, dtype=torch.float32), make.nans(num_tokens, heads, dtype=torch.float32)
    getattr(reference, name)(q, *paged, *ragged, size**-0.5, gate, exact, exact_lse, window or 0, sinks)

    guarded, lse = make.nans(num_tokens, heads + 1, size), make.nans(num_tokens, heads + 1, dtype=torch.float32)
    options = {"gate": gate, "window": window, "sinks": sinks}
    out = getattr(kernels, name)(q, *paged, *ragged, **options, out=guarded[:, :heads], lse=lse[:, :heads])
    assert exact.isfinite().all() and guarded[:, heads].isnan().all()
    assert_rounded(out, exact, roundings=2)
    assert_rounded(lse[:, :heads], exact_lse)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_decode(backend, shape):
    check_attention(Maker(backend.device, shape[0]), shape, [1, 0, 131, 64], gated=shape is not SHAPES[1])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_prefill(backend, shape):
    """A whole prompt, an idle sequence, a chunk after a context, and a single token."""
    make = Maker(backend.device, shape[0])
    check_attention(make, shape, [19, 7, 101, 64], [19, 0, 21, 1], gated=shape is not SHAPES[1])


@pytest.mark.parametrize(("shape", "window"), list(zip(SHAPES, [70, 16, 1, 9, 33], strict=True)), ids=str)
def test_a_window_and_sinks(backend, shape, window):
    make = Maker(backend.device, shape[0])
    options = {"window": window, "sinks": make.normal(shape[1]) * 3, "gated": shape is SHAPES[2]}
    check_attention(make, shape, [1, 0, 231, 64], **options)
    check_attention(make, shape, [19, 7, 201, 64], [19, 0, 21, 1], **options)


@pytest.mark.parametrize(("dtype", "window"), [(torch.bfloat16, 600), (torch.float32, 130), (torch.float32, 2**40)])
def test_a_window_of_many_tiles(backend, dtype, window):
    make, shape = Maker(backend.device, dtype), (None, 1, 1, 16, 16)
    check_attention(make, shape, [1000, 599, 601], window=window)
    check_attention(make, shape, [1000, 150], [300, 150], window=window)


def test_sinks_of_any_size(backend):
    make, shape = Maker(backend.device), (None, 4, 2, 16, 16)
    sinks = torch.tensor([-torch.inf, -1e4, 0.0, 1e3], device=backend.device)
    check_attention(make, shape, [0, 70], sinks=sinks)
    check_attention(make, shape, [3, 70], [3, 2], sinks=sinks)


@pytest.mark.gpu
@only_triton
@pytest.mark.parametrize("window", [128, 1000])
@pytest.mark.parametrize("shape", [(torch.bfloat16, 64, 8, 64, 64), *SHAPES[:3]], ids=str)
def test_large_batches_with_a_window(backend, shape, window):
    make = Maker(backend.device, shape[0])
    options = {"window": window, "sinks": make.normal(shape[1]), "gated": False}
    check_attention(make, shape, [30_000, *range(0, 1800, 13)], **options)
    check_attention(make, shape, [1500, 3001, 64, 640], [1500, 513, 0, 128], **options)


@pytest.mark.parametrize(
    "lengths", [[4300], pytest.param([3] * 66 + [200], marks=pytest.mark.slow)], ids=["long", "many"]
)
def test_decode_of_a_long_context_and_of_many_sequences(backend, lengths):
    check_attention(Maker(backend.device, torch.bfloat16), (None, 1, 1, 16, 16), lengths)


@pytest.mark.gpu
@only_triton
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_large_ragged_batches(backend, shape):
    make = Maker(backend.device, shape[0])
    check_attention(make, shape, [30_000, *range(0, 900, 3)], gated=shape is not SHAPES[1])
    check_attention(make, shape, [1500, 3001, 64, 640], [1500, 513, 0, 128], gated=shape is not SHAPES[1])


def test_the_reference_is_causal_attention():
    make = Maker("cpu")
    k_cache, v_cache, table, lengths = make.paged([9], 4, 2, 8)
    q, out = make.normal(9, 4, 8), make.nans(9, 4, 8)
    reference.paged_prefill(q, k_cache, v_cache, table, lengths, make.starts([9]), 8**-0.5, None, out, None, 0, None)
    dense = [q, *(cache[table[0, :3]].flatten(0, 1)[:9] for cache in (k_cache, v_cache))]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in dense), is_causal=True, enable_gqa=True
    )
    assert_rounded(out, expected.transpose(0, 1))


def test_the_reference_of_a_window_and_a_sink():
    """With equal scores, the result is the window's mean, shrunk by the sink's share."""
    make = Maker("cpu")
    k_cache, v_cache, table, lengths = make.paged([9], 4, 1, 8)
    q, out, sinks = torch.zeros(1, 1, 8), make.nans(1, 1, 8), torch.tensor([2.0]).log()
    reference.paged_decode(q, k_cache, v_cache, table, lengths, 1.0, None, out, None, 3, sinks)
    assert_rounded(out[0], v_cache[table[0, :3]].flatten(0, 1)[6:9].sum(0) / (3 + 2))


def test_a_split_prompt_equals_one_pass(backend):
    make = Maker(backend.device)
    k_cache, v_cache, table, lengths = make.paged([67], 16, 1, 16)
    q = make.normal(67, 1, 16)
    whole = kernels.paged_prefill(q, k_cache, v_cache, table, lengths, make.starts([67]))
    ends = make.ints([1, 2, 3, 63, 64, 65, 67])
    starts = torch.cat([ends[:1] * 0, ends])
    assert_rounded(kernels.paged_prefill(q, k_cache, v_cache, table.expand(7, -1), ends, starts), whole)
    assert_rounded(kernels.paged_decode(q[ends - 1], k_cache, v_cache, table.expand(7, -1), ends), whole[ends - 1])


@pytest.mark.parametrize("scale", [-0.5, 0.0, 30.0])
def test_any_scale_and_any_strides(backend, scale):
    make = Maker(backend.device)
    paged, q, starts = make.paged([40], 16, 1, 16), make.normal(2, 1, 16).round(), make.starts([2])
    paged[0].round_()
    exact = make.nans(2, 1, 16)
    reference.paged_prefill(q, *paged, starts, scale, None, exact, None, 0, None)
    strided = [spread(x) for x in (q, *paged[:2], paged[2].long(), paged[3].long())]
    assert_rounded(kernels.paged_prefill(*strided, spread(starts), scale=scale, out=spread(make.nans(2, 1, 16))), exact)
    assert_rounded(kernels.paged_decode(strided[0][1:], *strided[1:], scale=scale), exact[1:])


def test_no_tokens_and_tokens_that_see_nothing(backend):
    make = Maker(backend.device)
    k_cache, v_cache, table, lengths = make.paged([0], 16, 1, 16)
    q, out = make.normal(3, 1, 16), make.nans(3, 1, 16)
    assert kernels.paged_decode(q[:0], k_cache, v_cache, table[:0], lengths[:0]).shape == (0, 1, 16)
    assert kernels.paged_prefill(q[:0], k_cache, v_cache, table, lengths, make.starts([0])).shape == (0, 1, 16)
    kernels.paged_prefill(q, k_cache, v_cache, table, lengths, make.starts([2]), out=out)
    assert (out[:2] == 0).all() and out[2].isnan().all()


def damaged_calls(make):
    """The second of two sequences has a page that the cache lacks, or more tokens than its row of the table holds."""
    q = make.normal(2, 1, 16)
    for page, length in [(-1, 20), (6, 20), (0, 49)]:
        k_cache, v_cache, table, lengths = make.paged([20, 20], 16, 1, 16)
        table[1, 1:], lengths[1] = page, length
        for window in None, 8:
            arguments = q, k_cache, v_cache, table, lengths
            yield partial(kernels.paged_decode, window=window), arguments
            yield partial(kernels.paged_prefill, window=window), (*arguments, make.starts([1, 1]))


@only_numba
def test_a_bad_page_table_is_refused_on_the_cpu(backend):
    for function, arguments in damaged_calls(Maker(backend.device)):
        with pytest.raises(ValueError, match="page|length"):
            function(*arguments)


@only_triton
def test_a_bad_page_table_gives_nan_in_triton(backend):
    for function, arguments in damaged_calls(Maker(backend.device)):
        out = function(*arguments)
        assert out[0].isfinite().all() and out[1].isnan().all()


def test_every_run_gives_the_same_bits(backend):
    make = Maker(backend.device, torch.bfloat16)
    arguments = make.normal(2, 4, 64), *make.paged([200, 3], 16, 2, 64)
    assert_same(kernels.paged_decode(*arguments), kernels.paged_decode(*arguments))


def test_bad_arguments():
    make = Maker("cpu")
    q, (k_cache, v_cache, table, lengths) = make.normal(1, 4, 8), make.paged([3], 4, 2, 8)
    wide = make.normal(1, 1, 1, 257)
    for error, match, arguments in [
        (ValueError, "can't be shared out", (q[:, :3], k_cache, v_cache, table, lengths)),
        (ValueError, "one head size", (q[..., :4], k_cache, v_cache, table, lengths)),
        (ValueError, "at most 256", (wide[0], wide, wide, table, lengths)),
        (TypeError, "k_cache must be", (q.half(), k_cache, v_cache, table, lengths)),
        (ValueError, "page_table must have shape", (q, k_cache, v_cache, table[0], lengths)),
        (ValueError, "lengths must have shape", (q.expand(2, 4, 8), k_cache, v_cache, table, lengths)),
    ]:
        with pytest.raises(error, match=match):
            kernels.paged_decode(*arguments)
    with pytest.raises(ValueError, match="starts must have shape"):
        kernels.paged_prefill(q, k_cache, v_cache, table, lengths, lengths)
    with pytest.raises(ValueError, match="window must be at least 1"):
        kernels.paged_decode(q, k_cache, v_cache, table, lengths, window=0)
    with pytest.raises(ValueError, match="sinks must have shape"):
        kernels.paged_prefill(q, k_cache, v_cache, table, lengths, make.starts([1]), sinks=torch.zeros(2))

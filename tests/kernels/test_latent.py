import pytest
import torch
from support.backends import only_numba, only_triton
from support.compiler import H100, compile_for
from support.sequences import Maker, assert_rounded, assert_same, spread

from crossrank import kernels
from crossrank.kernels.latent import reference

# Dtype, heads, latent size, rotary size, page size.
SHAPES = [
    (torch.bfloat16, 16, 512, 64, 64),
    (torch.bfloat16, 70, 128, 32, 16),
    (torch.float16, 3, 46, 6, 5),
    (torch.float32, 18, 24, 8, 1),
]
LARGE = [*SHAPES, (torch.bfloat16, 128, 512, 64, 64), (torch.float16, 32, 512, 64, 16), (torch.float32, 4, 512, 64, 64)]


def paged(make, lengths, page_size, width):
    cache, _, table, lengths = make.paged(lengths, page_size, 1, width)
    return cache[:, :, 0], table, lengths


def check_attention(make, shape, lengths, counts=None):
    _, heads, latent_size, rotary_size, page_size = shape
    width, num_tokens = latent_size + rotary_size, len(lengths) if counts is None else sum(counts)
    q = make.normal(heads, num_tokens, width).transpose(0, 1)
    arguments = q, *paged(make, lengths, page_size, width), *(() if counts is None else (make.starts(counts),))
    name = "latent_decode" if counts is None else "latent_prefill"
    exact, exact_lse = (make.nans(num_tokens, heads, *rest, dtype=torch.float32) for rest in ([latent_size], []))
    getattr(reference, name)(*arguments, width**-0.5, exact, exact_lse)

    guarded, lse = make.nans(num_tokens, heads + 1, latent_size), make.nans(num_tokens, heads + 1, dtype=torch.float32)
    options = {"latent_size": latent_size, "scale": width**-0.5, "out": guarded[:, :heads], "lse": lse[:, :heads]}
    out = getattr(kernels, name)(*arguments, **options)
    assert exact.isfinite().all() and guarded[:, heads].isnan().all()
    assert_rounded(out, exact, roundings=2)
    assert_rounded(lse[:, :heads], exact_lse)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_decode(backend, shape):
    check_attention(Maker(backend.device, shape[0]), shape, [1, 0, 331, 64])


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_prefill(backend, shape):
    """A whole prompt, an idle sequence, a chunk after a context, and a single token."""
    check_attention(Maker(backend.device, shape[0]), shape, [9, 7, 70, 64], [9, 0, 11, 1])


@pytest.mark.gpu
@only_triton
@pytest.mark.parametrize("shape", LARGE, ids=str)
def test_large_ragged_batches(backend, shape):
    make = Maker(backend.device, shape[0])
    check_attention(make, shape, [9000, *range(0, 900, 3)])
    check_attention(make, shape, [5000])
    check_attention(make, shape, [700, 2001, 64, 640], [700, 213, 0, 128])


def test_the_reference_is_attention_over_expanded_keys_and_values():
    make = Maker("cpu")
    cache, table, lengths = paged(make, [9], 4, 12)
    q, to_key, to_value, out = make.normal(9, 3, 5 + 4), make.normal(3, 5, 8), make.normal(3, 6, 8), make.nans(9, 3, 8)
    absorbed = torch.cat([torch.einsum("thd,hdl->thl", q[..., :5], to_key), q[..., 5:]], -1)
    reference.latent_prefill(absorbed, cache, table, lengths, make.starts([9]), 9**-0.5, out, None)
    latent, key = cache[table[0, :3]].flatten(0, 1)[:9].split([8, 4], 1)
    keys = torch.cat([latent @ to_key.mT, key.expand(3, 9, 4)], -1)
    dense = torch.nn.functional.scaled_dot_product_attention(
        q.transpose(0, 1), keys, latent @ to_value.mT, is_causal=True
    )
    assert_rounded(out.transpose(0, 1) @ to_value.mT, dense)


@pytest.mark.parametrize("neox", [False, True])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rotary_and_cache(backend, shape, neox):
    dtype, heads, latent_size, rotary_size, page_size = shape
    make, width = Maker(backend.device, dtype), latent_size + rotary_size
    q, kv = make.normal(4, heads, rotary_size + 3)[..., 3:], make.normal(4, width + 1)[:, 1:]
    inputs = make.ints([6, 0, 2, 6]), q, kv, make.normal(7, rotary_size, dtype=torch.float32)
    slots, weight = make.ints([3 * page_size - 1, -1, 0, page_size]), make.normal(latent_size)
    cache, guarded = make.nans(3, page_size, width), make.nans(4, heads, width)
    exact_cache, exact = cache.float().clone(), make.nans(*q.shape, dtype=torch.float32)
    reference.latent_rotary_and_cache(*inputs, exact_cache, slots, weight, 0.1, neox, exact)
    out = guarded[..., latent_size:]
    kernels.latent_rotary_and_cache(*inputs, cache, slots, weight=weight, eps=0.1, neox=neox, out=out)
    assert exact_cache.isfinite().sum() == 3 * width and guarded[..., :latent_size].isnan().all()
    assert_rounded(out, exact)
    assert_rounded(cache, exact_cache)


def test_any_strides_and_no_tokens(backend):
    make, options = Maker(backend.device), {"latent_size": 16, "scale": 0.3}
    arguments = q, cache, table, lengths = make.normal(1, 2, 20), *paged(make, [40], 16, 20)
    expected = kernels.latent_decode(*arguments, **options)
    strided = [spread(x) for x in (q, cache, table.long(), lengths.long())]
    assert_same(kernels.latent_decode(*strided, **options), expected)
    assert_rounded(kernels.latent_prefill(*strided, spread(make.starts([1])), **options), expected)
    assert kernels.latent_decode(q[:0], cache, table[:0], lengths[:0], **options).shape == (0, 2, 16)
    assert kernels.latent_prefill(q[:0], cache, table, lengths, make.starts([0]), **options).shape == (0, 2, 16)


def damaged_calls(make):
    """The second of two sequences has a page that the cache lacks, or more tokens than its row of the table holds."""
    q = make.normal(2, 1, 20)
    for page, length in [(-1, 20), (6, 20), (0, 49)]:
        cache, table, lengths = paged(make, [20, 20], 16, 20)
        table[1, 1:], lengths[1] = page, length
        yield kernels.latent_decode, (q, cache, table, lengths)
        yield kernels.latent_prefill, (q, cache, table, lengths, make.starts([1, 1]))


@only_numba
def test_a_bad_page_table_is_refused_on_the_cpu(backend):
    for function, arguments in damaged_calls(Maker(backend.device)):
        with pytest.raises(ValueError, match="page|length"):
            function(*arguments, latent_size=16, scale=1.0)


@only_triton
def test_a_bad_page_table_gives_nan_in_triton(backend):
    for function, arguments in damaged_calls(Maker(backend.device)):
        out = function(*arguments, latent_size=16, scale=1.0)
        assert out[0].isfinite().all() and out[1].isnan().all()


def test_bad_arguments():
    make = Maker("cpu")
    q, (cache, table, lengths) = make.normal(1, 2, 600), paged(make, [3], 4, 600)
    for error, match, queries, latent_size in [
        (ValueError, "at most 512", q, 540),
        (ValueError, "not 512 and 88", q, 512),
        (ValueError, "latent_size must be at least 1", q, 0),
        (ValueError, "cache must have shape", q[..., :576], 512),
        (TypeError, "cache must be torch.float16", q.half(), 512),
    ]:
        with pytest.raises(error, match=match):
            kernels.latent_decode(queries, cache, table, lengths, latent_size=latent_size, scale=1.0)
    zero, q, cache = make.ints([0]), q[..., :4], cache[..., :12]
    for match, arguments in [
        ("must be even", (zero, q[..., :3], q[:, 0], q[0], cache, zero)),
        ("kv must have shape", (zero, q, q[:, 0], q[0], cache, zero)),
        ("cos_sin must have shape", (zero, q, cache[0, :1], q[0, :, :2], cache, zero)),
        (r"positions\[0\] is 2", (zero + 2, q, cache[0, :1], q[0], cache, zero)),
        (r"slots\[0\] is 99", (zero, q, cache[0, :1], q[0], cache, zero + 99)),
    ]:
        with pytest.raises(ValueError, match=match):
            kernels.latent_rotary_and_cache(*arguments, weight=torch.ones(8))


@pytest.mark.slow
def test_hopper_code_is_pipelined_and_serves_every_token_count():
    def launch():
        make, options = Maker("cpu", torch.bfloat16), {"latent_size": 512, "scale": 0.1}
        for count in 1, 16, 37:
            arguments = make.normal(count, 16, 576), *paged(make, [count] * count, 64, 576)
            kernels.latent_decode(*arguments, **options)
            kernels.latent_prefill(*arguments, make.starts([1] * count), **options)

    decode, merge, prefill = compile_for(H100, launch)
    assert (decode.name, merge.name, prefill.name) == ("_latent_parts", "_merge_parts", "_latent_prefill")
    assert "mma.sync" in decode.ptx and "wgmma" in prefill.ptx
    assert "cp.async" in decode.ptx and "cp.async" in prefill.ptx
    assert 2 * (decode.shared + 1024) <= H100.shared_memory  # two programs share a multiprocessor

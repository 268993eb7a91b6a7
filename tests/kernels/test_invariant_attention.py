"""With `invariant`, a head's bits are the same from decode and prefill, in any batch and beside any other heads."""

import itertools
from dataclasses import dataclass, replace

import pytest
import torch
from support.backends import only_numba, only_triton, slow_if_interpreted
from support.sequences import Maker, assert_rounded, every_dtype

from crossrank import kernels
from crossrank.kernels.attention import reference

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@dataclass(frozen=True)
class Sequence:
    """A query for each token of one cached sequence. With a `latent_size`, the keys serve as the latent cache."""

    make: Maker
    q: torch.Tensor
    k_cache: torch.Tensor
    v_cache: torch.Tensor
    pages: torch.Tensor
    gate: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    window: int | None = None
    latent_size: int | None = None

    @staticmethod
    def of(backend, shape, length, *, extras=False, **options):
        dtype, heads, kv_heads, size, page_size = shape
        make = Maker(backend.device, dtype)
        k_cache, v_cache, table, _ = make.paged([length], page_size, kv_heads, size)
        if extras:
            options |= {"gate": make.normal(length, heads, size), "sinks": make.normal(heads)}
        if "latent_size" in options:
            v_cache = k_cache[..., : options["latent_size"]]
        return Sequence(make, make.normal(length, heads, size) * 2, k_cache, v_cache, table[0], **options)

    def only(self, heads, kv_heads):
        gate, sinks = (None, None) if self.gate is None else (self.gate[:, heads], self.sinks[heads])
        k_cache, v_cache = (cache[:, :, kv_heads].contiguous() for cache in (self.k_cache, self.v_cache))
        return replace(self, q=self.q[:, heads], k_cache=k_cache, v_cache=v_cache, gate=gate, sinks=sinks)

    def prefill(self, chunks, **options):
        """Each chunk, a range of tokens, is a sequence of the batch."""
        starts = self.make.starts([len(chunk) for chunk in chunks])
        return self._attend("prefill", [*itertools.chain(*chunks)], [c.stop for c in chunks], starts, **options)

    def decode(self, tokens, **options):
        """Token -1 is a padding sequence."""
        return self._attend("decode", tokens, [token + 1 for token in tokens], **options)

    def exact(self, chunk):
        out, lse = self._outputs(len(chunk), F32)
        context = self.k_cache, self.v_cache, self.pages[None], self.make.ints([chunk.stop])
        gate, starts = None if self.gate is None else self.gate[list(chunk)], self.make.starts([len(chunk)])
        q, scale = self.q[list(chunk)], self.q.shape[2] ** -0.5
        reference.paged_prefill(q, *context, starts, scale, gate, out, lse, self.window or 0, self.sinks)
        return out, lse

    def _outputs(self, count, dtype):
        heads, size = self.q.shape[1], self.v_cache.shape[3]
        return self.make.nans(count, heads, size, dtype=dtype), self.make.nans(count, heads, dtype=F32)

    def _attend(self, phase, tokens, lengths, *starts, invariant=True, spare_pages=0):
        out, lse = self._outputs(len(tokens), self.q.dtype)
        table = torch.nn.functional.pad(self.pages, (0, spare_pages), value=-1).expand(len(lengths), -1)
        context = table, self.make.ints(lengths), *starts
        options = {"scale": self.q.shape[2] ** -0.5, "invariant": invariant, "out": out, "lse": lse}
        if self.latent_size:
            function, caches = getattr(kernels, f"latent_{phase}"), [self.k_cache[:, :, 0]]
            options |= {"latent_size": self.latent_size}
        else:
            function, caches = getattr(kernels, f"paged_{phase}"), [self.k_cache, self.v_cache]
            gate = None if self.gate is None else self.gate[tokens]
            options |= {"gate": gate, "sinks": self.sinks, "window": self.window}
        function(self.q[tokens], *caches, *context, **options)
        return out, lse


def assert_same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        bits = torch.int32 if ours.dtype == F32 else torch.int16
        torch.testing.assert_close(ours.view(bits), theirs.view(bits), rtol=0, atol=0)


def check_invariance(sequence, count, num_decoded):
    """Of the last `count` tokens."""
    length, num_heads, _ = sequence.q.shape
    group, first = num_heads // sequence.k_cache.shape[2], length - count
    whole = sequence.prefill([range(first, length)])
    exact, exact_lse = sequence.exact(range(first, length))
    assert_rounded(whole[0], exact, roundings=2)
    assert_rounded(whole[1], exact_lse)

    def expected(tokens, heads=slice(None)):
        return [result[[token - first for token in tokens], heads] for result in whole]

    cuts = [first, first + 1, first + count // 3, first + count // 3, length - 3, length]
    chunks = [range(*ends) for ends in itertools.pairwise(cuts)][::-1]
    assert_same_bits(sequence.prefill(chunks, spare_pages=3), expected([*itertools.chain(*chunks)]))

    tokens = [first, length - 1, *(first + sequence.make.permutation(count)[:num_decoded]).tolist()]
    assert_same_bits([result[1:] for result in sequence.decode([-1, *tokens])], expected(tokens))
    assert_same_bits(sequence.decode([length - 1], spare_pages=500), expected([length - 1]))

    # What a rank holds when the ranks outnumber the KV heads.
    heads = slice(num_heads - max(group // 2, 1), num_heads)
    shard, last = sequence.only(heads, slice(-1, None)), range(length - count // 2, length)
    assert_same_bits(shard.decode(tokens[:2]), expected(tokens[:2], heads))
    assert_same_bits(shard.prefill([last]), expected(last, heads))


# Dtype, query heads, KV heads, head size and page size; then the options.
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((BF16, 4, 2, 64, 16), {}),
        ((BF16, 3, 1, 46, 5), {"window": 70, "extras": True}),
        ((F16, 2, 1, 136, 64), {"extras": True}),
        ((F32, 3, 1, 24, 7), {"window": 270}),
    ],
    ids=str,
)
@slow_if_interpreted
def test_invariant_attention(backend, shape, options):
    sizes = (520, 12, 2) if backend.interpreted else (1100, 1100, 100)
    check_invariance(Sequence.of(backend, shape, sizes[0], **options), *sizes[1:])


@pytest.mark.parametrize(("shape", "latent_size"), [((BF16, 16, 1, 576, 64), 512), ((F32, 3, 1, 30, 5), 24)], ids=str)
def test_invariant_latent_attention(backend, shape, latent_size):
    sizes = (70, 9, 2) if backend.interpreted else (700, 300, 70)
    check_invariance(Sequence.of(backend, shape, sizes[0], latent_size=latent_size), *sizes[1:])


@slow_if_interpreted
def test_invariant_attention_where_the_splits_grow(backend):
    """The split that begins at 4096 is the first of 512 places. The window only saves time."""
    sequence = Sequence.of(backend, (BF16, 1, 1, 16, 16), 4612, window=800 if backend.interpreted else None)
    check_invariance(sequence, 9, 1)


@pytest.mark.gpu
@only_triton
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((BF16, 32, 4, 128, 64), {}),
        ((F16, 6, 2, 128, 5), {"extras": True}),
        ((BF16, 16, 2, 256, 16), {"extras": True}),
        ((F16, 16, 2, 64, 16), {"window": 1000, "extras": True}),
    ],
    ids=str,
)
def test_invariant_attention_of_long_contexts(backend, shape, options):
    check_invariance(Sequence.of(backend, shape, 9000, **options), 1000, 300)


@only_numba
def test_invariant_attention_on_any_number_of_threads(backend):
    sequence, results, before = Sequence.of(backend, (F32, 4, 2, 64, 16), 900), [], torch.get_num_threads()
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append([*sequence.prefill([range(900)]), *sequence.decode([899, 300])])
    finally:
        torch.set_num_threads(before)
    assert_same_bits(*results)


@every_dtype
@slow_if_interpreted
def test_invariant_attention_is_as_accurate_as_the_default(backend, dtype):
    """The two errors are different draws of the same noise, so their sizes may differ by a few percent."""
    sequence, tokens = Sequence.of(backend, (dtype, 16, 1, 64, 16), 600), range(598, 600)
    exact = sequence.exact(tokens)[0]
    default, invariant = (
        (sequence.prefill([tokens], invariant=invariant)[0] - exact).norm() for invariant in (False, True)
    )
    assert invariant <= 1.1 * default


def test_invariant_attention_reads_nothing_before_the_window(backend):
    sequence = Sequence.of(backend, (BF16, 2, 1, 32, 4), 300, window=50)
    expected = sequence.decode([299])
    for cache in sequence.k_cache, sequence.v_cache:
        cache[sequence.pages[62], :2] = torch.nan
    sequence.pages[:62] = -(2**30)
    assert expected[0].isfinite().all()
    assert_same_bits(sequence.decode([299]), expected)
    assert_same_bits(sequence.prefill([range(299, 300)]), expected)


@only_triton
def test_invariant_attention_gives_nan_for_a_bad_page_table(backend):
    sequence = Sequence.of(backend, (BF16, 2, 1, 32, 16), 300)
    short = replace(sequence, pages=sequence.pages[:16].clone())
    sequence.pages[17] = -1
    for damaged in sequence, short:
        for out, _ in damaged.decode([200, 299]), damaged.prefill([range(200, 201), range(299, 300)]):
            assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_the_latent_write_is_invariant(backend, dtype):
    """A row of kv is part of a projection's, so its stride and alignment follow the number of heads."""
    make, count = Maker(backend.device, dtype), 3 if backend.interpreted else 200
    q, kv, weight = make.normal(count, 17, 64), make.normal(count, 576), make.normal(512)
    cos_sin, tokens = make.normal(count, 64, dtype=F32), make.ints(range(count))

    def write(rows, heads, shift):
        cache, shifted = make.nans(count, 1, 576), torch.nn.functional.pad(kv, (shift, 0))[rows, shift:]
        arguments = tokens[rows], q[rows, heads], shifted, cos_sin, cache, tokens[rows]
        return kernels.latent_rotary_and_cache(*arguments, weight=weight), cache[rows]

    out, cache = write(slice(None), slice(None), 0)
    assert cache.isfinite().all()
    assert_same_bits(write(slice(1, None), slice(16, None), 3), (out[1:, 16:], cache[1:]))

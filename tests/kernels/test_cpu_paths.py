"""What only the Numba kernels have: threads, tapes, and a path for processors without AVX-512."""

import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.sequences import Maker
from support.tensors import assert_rounded

from crossrank import kernels
from crossrank.kernels.attention import reference as attention
from crossrank.kernels.cpu import depthwise, products, tokenwise
from crossrank.kernels.gating import SWIGLU
from crossrank.kernels.grouped.reference import grouped_matmul
from crossrank.toolchain.cpu import tape, threads


@pytest.fixture
def set_threads(monkeypatch):
    monkeypatch.setattr(threads, "_WORK_FOR_A_PART", 1)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


class Layer:
    """Every kernel that a decoder layer launches, on inputs that can be overwritten in place."""

    def __init__(self, num_tokens, dtype):
        torch.manual_seed(0)

        def normal(*shape):
            return (torch.randn(shape) * 0.2).to(dtype)

        self.x, self.norm, self.qkv, self.gate = normal(num_tokens, 192), normal(192), normal(320, 192), normal(5, 192)
        self.w13, self.w2 = normal(5, 128, 192), normal(5, 192, 64)
        self.caches, self.cos_sin = normal(2, 40, 16, 2, 32), torch.randn(640, 32)
        self.places, self.table = torch.arange(640 - num_tokens, 640), torch.arange(40, dtype=torch.int32)[None]
        self.lengths, self.starts = torch.tensor([640]).int(), torch.tensor([0, num_tokens]).int()

    def __call__(self):
        normed = kernels.rms_norm(self.x, self.norm, 1e-6)
        q, k, v = kernels.linear(normed, self.qkv).view(-1, 10, 32).split([6, 2, 2], 1)
        kernels.rotary_and_cache(self.places, q, k, v, self.cos_sin, *self.caches, self.places)
        last = kernels.paged_decode(q[-1:], *self.caches, self.table, self.lengths)
        mixed = kernels.paged_prefill(q, *self.caches, self.table, self.lengths, self.starts).flatten(1)
        weights, ids = kernels.route(mixed, self.gate, 2)
        return last, kernels.act_and_mul(kernels.routed_experts(mixed, self.w13, self.w2, ids, weights))


def assert_same(results, expected):
    for result, other in zip(results, expected, strict=True):
        assert torch.equal(result, other) and result.any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("num_tokens", [1, 3, 150])
def test_threads_change_no_bit(set_threads, num_tokens, dtype):
    set_threads(1)
    expected = Layer(num_tokens, dtype)()
    for num_threads in 2, 5:
        set_threads(num_threads)
        assert_same(Layer(num_tokens, dtype)(), expected)


@pytest.mark.parametrize("num_threads", [1, 2])
def test_a_replay_follows_its_inputs_and_still_checks_them(set_threads, num_threads):
    set_threads(num_threads)
    layer, recorded = Layer(2, torch.bfloat16), tape.Tape()
    with recorded.record():
        results = layer()
    layer.x.normal_()
    layer.places -= 300
    layer.lengths -= 300
    recorded.replay()
    assert_same(results, layer())
    layer.table[0, 3] = 40
    with pytest.raises(ValueError, match=r"page_table\[0, 3\] is 40"):
        recorded.replay()


@pytest.mark.parametrize("swiglu", [False, True])
@pytest.mark.parametrize(("dtype", "depth"), [(torch.bfloat16, 32), (torch.float32, 19)])
def test_products_at_every_edge_of_a_tile(set_threads, dtype, depth, swiglu):
    set_threads(1)
    torch.manual_seed(0)
    sizes = torch.tensor([*range(14), 16, 17, 33, 49])
    x = torch.randn(int(sizes.sum()), depth).to(dtype)
    for width in range(1, 36):
        weight = (torch.randn(len(sizes), width * (1 + swiglu), depth) * 0.2).to(dtype)
        exact = torch.empty(len(x), width)
        grouped_matmul(x, weight, sizes, None, None, None, SWIGLU * swiglu, False, exact)
        out = kernels.grouped_matmul(
            x, weight, sizes, swiglu=swiglu, out=torch.full_like(exact, torch.nan, dtype=dtype)
        )
        assert_rounded(out, exact, 2e-5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_tokens_place_in_a_product_changes_no_bit(dtype):
    torch.manual_seed(0)
    token, weight = torch.randn(1, 224).to(dtype), torch.randn(37, 224).to(dtype)
    for count in range(2, 20):
        out = kernels.linear(token.repeat(count, 1), weight, out_dtype=torch.float32)
        assert (out == out[0]).all() and out.all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("group_size", [1, 2, 3])
def test_decode_at_every_edge_of_a_step(dtype, group_size):
    """The scores rise along the context, so that the peak moves in every block."""
    make = Maker("cpu", dtype)
    for size, page_size in (1, 16), (15, 7), (17, 24), (31, 16), (32, 32), (33, 16), (48, 16), (65, 40):
        k_cache, v_cache, table, lengths = make.paged([15, 33, 290], page_size, 3, size)
        places = torch.arange(290)
        k_cache[table[2, places // page_size], places % page_size, :, 0] = (places[:, None] / 16).to(dtype)
        q, exact = make.normal(3, 3 * group_size, size).abs(), torch.empty(3, 3 * group_size, size)
        attention.paged_decode(q, k_cache, v_cache, table, lengths, size**-0.5, None, exact, None, 0, None)
        assert_rounded(kernels.paged_decode(q, k_cache, v_cache, table, lengths), exact, 2e-5)


@pytest.mark.parametrize("size", [64, 80])
def test_prefill_across_the_edges_of_tasks(size):
    make = Maker("cpu", torch.bfloat16)
    context, starts, q = make.paged([420, 171], 16, 2, size), make.starts([350, 171]), make.normal(521, 6, size)
    attention.paged_prefill(q, *context, starts, size**-0.5, None, exact := torch.empty(q.shape), None, 0, None)
    assert_rounded(kernels.paged_prefill(q, *context, starts), exact)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_query_that_is_not_finite_spoils_no_other(bad):
    make = Maker("cpu")
    context, q = make.paged([200], 16, 1, 16), make.normal(8, 2, 16)
    for attend in (
        lambda q: kernels.paged_prefill(q, *context, make.starts([8])),
        lambda q: kernels.paged_decode(q[:1], *context),
    ):
        spoiled = q.clone()
        spoiled[0, 0, 0] = bad
        expected, out = attend(q).flatten(0, 1), attend(spoiled).flatten(0, 1)
        assert out[0].isnan().all() and torch.equal(out[1:], expected[1:])


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_use_threads(set_threads):
    set_threads(2)
    layer = Layer(3, torch.bfloat16)
    expected = layer()
    if (child := os.fork()) == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            assert_same(layer(), expected)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_same(layer(), expected)


@pytest.mark.parametrize("form", [depthwise, tokenwise])
@pytest.mark.parametrize(("num_tokens", "depth"), [(13, 0), (50, 301), (400, 2080)])
def test_each_processors_form_of_the_product_works_on_all(monkeypatch, set_threads, form, num_tokens, depth):
    monkeypatch.setattr(products, "_FASTEST_FORM", form)
    set_threads(3)
    torch.manual_seed(0)
    x, weight = torch.randn(num_tokens, depth).bfloat16(), (torch.randn(67, depth) / 64).bfloat16()
    assert_rounded(kernels.linear(x, weight, out_dtype=torch.float32), x.float() @ weight.float().T)


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors take the portable path anyway")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2,+fma,+f16c"), ("x86-64", "")])
def test_the_kernels_pass_on_older_processors(name, features):
    here = Path(__file__)
    files = [here.parents[1] / "toolchain/test_simd.py", here]
    files += [here.with_name(f"test_{each}.py") for each in ("attention", "dense", "experts", "grouped", "norm")]
    files += [here.with_name(f"test_{each}.py") for each in ("weight", "invariant_products", "invariant_attention")]
    environment = {**os.environ, "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-k", "numba or simd or every_edge", *files],
        env=environment,
        check=True,
    )

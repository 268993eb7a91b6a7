"""What every kernel gets from the shared plumbing: argument checks, `torch.compile` and CUDA graphs."""

import subprocess
import sys

import pytest
import torch
from support.backends import CPU, TRITON, slow_if_interpreted
from support.compiler import H100, compile_for
from support.tensors import Tensors

from crossrank import kernels


def inputs(make, num_tokens):
    shapes = [(num_tokens, 64), (num_tokens, 64), (64,), (8, 64), (8, 64, 64), (8, 64, 32)]
    return [make.normal(*shape, scale=0.3) for shape in shapes]


def block(x, residual, norm, gate, w13, w2):
    """The expert layer twice: whole, and from its parts."""
    x = kernels.add_rms_norm(x, residual, norm, 1e-6)
    weights, ids = kernels.route(x, gate, 2)
    whole = kernels.routed_experts(x, w13, w2, ids, weights)
    weights, ids = kernels.router_topk(kernels.linear(x, gate, out_dtype=torch.float32), 2)
    slot_to_row, row_to_slot, sizes = kernels.expert_index(ids, 8)
    rows = kernels.act_and_mul(kernels.grouped_matmul(kernels.expand_rows(x, row_to_slot, 2), w13, sizes))
    parts = kernels.combine_rows(kernels.grouped_matmul(rows, w2, sizes), slot_to_row, weights)
    kernels.rms_norm(x[:, :32], norm[:32], 1e-6, out=x[:, :32])
    return whole, parts, kernels.gated_rms_norm(x, whole, norm, 1e-6), kernels.gather_weights(w2, ids[0]), residual


def assert_equal(actual, wanted):
    assert all(torch.equal(a, b) for a, b in zip(actual, wanted, strict=True))


def test_the_parts_make_the_whole(backend):
    whole, parts, *_ = block(*inputs(Tensors(backend, torch.float32), 5))
    torch.testing.assert_close(parts, whole)


@slow_if_interpreted
def test_one_compiled_graph_serves_every_token_count(backend):
    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for num_tokens in 5, 9:
            assert_equal(*(run(*inputs(Tensors(backend), num_tokens)) for run in (compiled, block)))


@pytest.mark.gpu
def test_inductor():
    torch.compiler.reset()
    assert_equal(*(run(*inputs(Tensors(TRITON), 5)) for run in (torch.compile(block, fullgraph=True), block)))


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 5, 3000])
def test_a_graph_replays_with_new_inputs(num_tokens):
    held = inputs(Tensors(TRITON), num_tokens)
    block(*held)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs = block(*held)
    for seed in range(1, 20):
        fresh = inputs(Tensors(TRITON, seed=seed), num_tokens)
        torch._foreach_copy_(held, fresh)
        graph.replay()
        assert_equal(outputs, block(*fresh))


@pytest.mark.slow
def test_hopper_code_and_no_compilation_for_a_new_token_count():
    def launch():
        import triton

        def layer(num_tokens):
            x, residual, norm, gate, w13, w2 = (
                torch.empty(shape, dtype=torch.bfloat16)
                for shape in [(num_tokens, 2048)] * 2 + [(2048,), (64, 2048), (64, 1024, 2048), (64, 2048, 512)]
            )
            weights, ids = kernels.route(kernels.add_rms_norm(x, residual, norm, 1e-6), gate, 8)
            kernels.routed_experts(x, w13, w2, ids, weights)

        for num_tokens in 1, 5, 1000:
            layer(num_tokens)
        triton.knobs.runtime.jit_cache_hook = lambda **call: sys.exit(f"compiled again: {call['repr']}")
        for num_tokens in 7, 16, 1024, 4099:
            layer(num_tokens)

    compiled = compile_for(H100, launch)
    assert any("wgmma" in kernel.ptx for kernel in compiled if kernel.name == "_multiply")
    for kernel in compiled:
        assert "griddepcontrol.wait" in kernel.ptx, kernel.name
        if kernel.name in ("_norm", "_linear", "_gate_and_up", "_down_and_sum", "_combine"):
            assert "v4.b32" in kernel.ptx, kernel.name


def test_importing_loads_no_compiler():
    code = "import sys, crossrank.kernels; print(sorted({'numba', 'triton', 'torch._dynamo'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


x, _, norm, gate, w13, w2 = inputs(Tensors(CPU), 3)
ids, weights, sizes = torch.zeros(3, 2, dtype=torch.int32), torch.ones(3, 2), torch.zeros(8, dtype=torch.int32)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "x must be a tensor, not list", lambda: kernels.rms_norm([1.0], norm, 1e-6)),
        (TypeError, "not torch.float64", lambda: kernels.rms_norm(x.double(), norm, 1e-6)),
        (ValueError, r"weight must have shape \[64\], not \[63\]", lambda: kernels.rms_norm(x, norm[1:], 1e-6)),
        (ValueError, "weight is on meta", lambda: kernels.rms_norm(x, norm.to("meta"), 1e-6)),
        (ValueError, "x is on meta", lambda: kernels.act_and_mul(x.to("meta"))),
        (ValueError, "expanded view", lambda: kernels.add_rms_norm(x, norm.expand(3, 64), norm, 1e-6)),
        (ValueError, "out must have shape", lambda: kernels.act_and_mul(x, out=x)),
        (ValueError, "must be even, not 63", lambda: kernels.act_and_mul(x[:, 1:])),
        (ValueError, "not 'relu'", lambda: kernels.act_and_mul(x, "relu")),
        (TypeError, "weight must be torch.bfloat16", lambda: kernels.linear(x, gate.float())),
        (ValueError, "out can't be x", lambda: kernels.linear(x, w13[0], out=x)),
        (TypeError, "out_dtype", lambda: kernels.linear(x, gate, out_dtype=torch.float16)),
        (ValueError, "only 7 experts", lambda: kernels.route(x, gate, 8, num_shared=1)),
        (ValueError, "top_k must be at least 1", lambda: kernels.router_topk(x, 0)),
        (TypeError, "top_k must be an integer", lambda: kernels.router_topk(x, 2.0)),
        (ValueError, "w13 must have shape", lambda: kernels.routed_experts(x, w2, w2, ids, weights)),
        (TypeError, "weights must be torch.float32", lambda: kernels.routed_experts(x, w13, w2, ids, weights.half())),
        (ValueError, "scales go with", lambda: kernels.grouped_matmul(x.to(torch.float8_e4m3fn), w13, sizes)),
        (ValueError, "8 or 9 entries", lambda: kernels.grouped_matmul(x, w13, sizes, offsets=sizes[1:])),
        (ValueError, "rows must have shape", lambda: kernels.combine_rows(x, None, weights)),
    ],
)
def test_bad_arguments_are_named(error, message, call):
    with pytest.raises(error, match=message):
        call()

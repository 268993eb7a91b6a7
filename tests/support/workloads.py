"""Programs for `compile_for`, which between them launch every kernel. Nothing runs, so no tensor's values matter."""

import itertools
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

import crossrank as cr
from crossrank import fused, kernels
from crossrank.bench.generate import shapes
from crossrank.engine import setup
from crossrank.engine.params import SamplingParams
from crossrank.engine.request import Job, Request
from crossrank.engine.runner import Runner
from crossrank.engine.scheduler import Scheduler
from crossrank.ep import ExpertParallel, Placement
from crossrank.kernels import routes
from crossrank.kernels.dense.cuda import library
from crossrank.kernels.lookup import look_up
from crossrank.kernels.projection import AddedNorm, can_project, project
from crossrank.models.batch import Capacity
from crossrank.models.loading.tensors import RandomTensors
from crossrank.models.loading.weights import Weights
from crossrank.runtime.connect.interconnect import Interconnect
from crossrank.runtime.cuda import probe
from crossrank.runtime.group import form
from crossrank.runtime.network.cuda import NcclCarrier
from crossrank.toolchain.cuda import cards

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn


def on_ranks(size, function):
    """`function(group)` in a thread for each rank, with grids as for a card each."""
    values, barrier = [None] * size, threading.Barrier(size, timeout=60)

    def join(rank):
        def rendezvous(value):
            barrier.wait()
            values[rank] = value
            barrier.wait()
            return list(values)

        group = form(rank, size, torch.device("cpu"), 600, rendezvous)
        link = group.internals.island.link
        link.multiprocessors, link.num_blocks = cards.pretended.multiprocessors, 64
        return group

    def run(group):
        with group, torch.no_grad():
            function(group)

    with ThreadPoolExecutor(size) as threads:
        runs = [threads.submit(run, group) for group in list(threads.map(join, range(size)))]
    if errors := [run.exception() for run in runs if run.exception()]:
        raise ExceptionGroup("ranks failed", errors)


def qwen(size=1, parallel="tensor", batches=((1, 16), (2, 16), (8, 100), (64, 128))):
    """A layer of each kind at Qwen3.5-35B-A3B's shapes: prefill and decode, for each (sequences, tokens in each)."""
    # The weights' pages are never touched, and cuBLAS isn't ours to compile.
    setup.RandomTensors = lambda device: RandomTensors(torch.device("meta"))
    Weights.fill = library.multiply = lambda *arguments: None
    capacity = Capacity(num_seats=64, num_pages=256, page_size=64, prefill_chunk=8192, context=16384)

    def generate(group):
        runner = Runner(model.load(group)[0], group, capacity, model.lexicon)
        for (count, length), temperature in zip(batches, itertools.cycle([0, 1])):
            scheduler = Scheduler(capacity, runner.num_servers)
            job = Job([0] * length, SamplingParams(temperature=temperature), 2)
            scheduler.waiting.extend(Request(n, job) for n in range(count * runner.num_servers))
            while step := scheduler.plan():
                runner.sample(step, runner.forward(step))

    with tempfile.TemporaryDirectory() as folder:
        config = shapes.QWEN3_5 | {"num_hidden_layers": 2, "full_attention_interval": 2}
        model = setup.Setup(shapes.write_config(Path(folder), config), size, parallel, random_weights=True)
        on_ranks(size, generate)


def qwen_in_tensor_mode():
    qwen(2, "tensor")


def qwen_in_data_mode():
    qwen(2, "data")


def attention():
    """Each size of tile, for which the largest head needs the most memory."""
    table, lengths, starts = (torch.zeros(shape, dtype=torch.int32) for shape in [(1, 4), 1, 2])
    for dtype, size in [(BF16, 64), (BF16, 128), (BF16, 256), (torch.float16, 200), (torch.float32, 256)]:
        q, cache = torch.empty(1, 8, size, dtype=dtype), torch.empty(4, 16, 2, size, dtype=dtype)
        kernels.paged_decode(q, cache, cache, table, lengths, gate=q)
        kernels.paged_prefill(q, cache, cache, table, lengths, starts, gate=q)


def windowed_attention():
    """A short window is one loop, and a long one three."""
    table, lengths, starts = (torch.zeros(shape, dtype=torch.int32) for shape in [(1, 4), 1, 2])
    for dtype, size, window in (BF16, 64, 128), (BF16, 128, 4096), (BF16, 256, 4096), (torch.float32, 256, 4096):
        q, cache = torch.empty(1, 8, size, dtype=dtype), torch.empty(4, 64, 2, size, dtype=dtype)
        kernels.paged_decode(q, cache, cache, table, lengths, window=window, sinks=q[0, 0, :8])
        kernels.paged_prefill(q, cache, cache, table, lengths, starts, window=window, sinks=q[0, 0, :8])


def invariant_attention():
    table, lengths, starts = (torch.zeros(shape, dtype=torch.int32) for shape in [(1, 4), 1, 2])
    for dtype, size, window in (BF16, 128, None), (BF16, 256, None), (torch.float16, 64, 4096), (torch.float32, 256, 9):
        q, cache = torch.empty(1, 8, size, dtype=dtype), torch.empty(4, 64, 2, size, dtype=dtype)
        options = {"window": window, "sinks": q[0, 0, :8], "gate": q, "invariant": True}
        kernels.paged_decode(q, cache, cache, table, lengths, **options)
        kernels.paged_prefill(q, cache, cache, table, lengths, starts, **options)
    q, cache = torch.empty(1, 16, 576, dtype=BF16), torch.empty(4, 64, 576, dtype=BF16)
    kernels.latent_decode(q, cache, table, lengths, latent_size=512, scale=0.1, invariant=True)


def latent_attention():
    table, lengths, starts = (torch.zeros(shape, dtype=torch.int32) for shape in [(1, 4), 1, 2])
    for dtype, num_heads, page_size in (BF16, 16, 64), (BF16, 128, 64), (torch.float16, 40, 5), (torch.float32, 16, 64):
        q, cache = torch.empty(1, num_heads, 576, dtype=dtype), torch.empty(4, page_size, 576, dtype=dtype)
        kernels.latent_rotary_and_cache(
            lengths, q[..., 512:], q[:, 0], torch.empty(4, 64), cache, lengths, weight=q[0, 0, :512], neox=False
        )
        kernels.latent_decode(q, cache, table, lengths, latent_size=512, scale=0.1)
        kernels.latent_prefill(q, cache, table, lengths, starts, latent_size=512, scale=0.1)


def delta_rule():
    starts, gates = torch.zeros(2, dtype=torch.int32), torch.empty(16, 2)
    for dtype, size in (BF16, 64), (torch.float16, 128), (BF16, 256), (BF16, 512), (torch.float32, 512):
        k, v = torch.empty(16, 2, size, dtype=dtype), torch.empty(16, 2, 128, dtype=dtype)
        kernels.delta_rule(k, k, v, gates, gates, torch.empty(1, 2, size, 128), starts, out=v.float())
        inputs = torch.empty(16, 4 * size + 256, dtype=dtype), gates, gates, gates[0], gates[0]
        kernels.delta_rule_step(*inputs, torch.empty(1, 2, size, 128), starts=starts)
        kernels.delta_rule_step(*inputs, torch.empty(16, 2, size, 128), invariant=True)


def products():
    library.can_reach = lambda *matrices: False
    sizes = torch.zeros(4, dtype=torch.int32)
    for dtype, depth in (BF16, 2048), (BF16, 2040), (torch.float32, 2048):
        weight = torch.empty(4, 1024, depth, dtype=dtype)
        for num_rows in 16, 128, 1024:
            x = torch.empty(num_rows, depth, dtype=dtype)
            kernels.linear(x, weight[0], out_dtype=torch.float32)
            kernels.grouped_matmul(x, weight, sizes)
            kernels.grouped_matmul(x.to(FP8), weight, sizes, scales=torch.empty(num_rows, 16), swiglu=True)
    for num_rows, width in (1, 128), (1, 4096), (64, 128), (64, 2048), (64, 4096), (512, 4096), (8192, 4096):
        kernels.linear(torch.empty(num_rows, 2048, dtype=BF16), torch.empty(width, 2048, dtype=BF16), invariant=True)


def specialised():
    """Each size of head that Hopper runs on a warp-specialised kernel."""
    table, lengths, starts = (torch.zeros(shape, dtype=torch.int32) for shape in [(1, 4), 1, 2])
    for size, invariant in (128, False), (256, False), (128, True):
        q, cache = torch.empty(1, 8, size, dtype=BF16), torch.empty(4, 16, 2, size, dtype=BF16)
        extras = {"gate": q, "sinks": q[0, 0, :8], "lse": torch.empty(1, 8)}
        kernels.paged_prefill(q, cache, cache, table, lengths, starts, invariant=invariant, **extras)


def one_token():
    """The invariant forms, which Qwen doesn't launch, and the longest rows."""
    for dtype, depth, invariant in (BF16, 2048, True), (BF16, 4096, True), (torch.float32, 8192, False):
        x, weight = torch.empty(1, depth, dtype=dtype), torch.empty(2048, depth, dtype=dtype)
        options = {"norm": AddedNorm(x, x[0], 1e-6, 1.0, x, x), "upcoming": weight, "invariant": invariant}
        if can_project(x, weight[:128], invariant):
            project(x, weight[:128], out_dtype=torch.float32, **options)
        if not invariant:
            project(x, weight, **options)
    for dtype, top_k in (BF16, 8), (torch.float32, 16):
        x, w13, w2 = (torch.empty(shape, dtype=dtype) for shape in ((1, 2048), (2, 1536, 2048), (2, 2048, 768)))
        kernels.routed_experts(x, w13, w2, torch.zeros(1, top_k).int(), torch.zeros(1, top_k), invariant=True)


def quantized_products():
    """Each decoder and each size of tile, with the scales that need the most memory."""
    clamped = kernels.Activation(alpha=1.702, limit=7.0, up_offset=1.0)
    for format, dtype, counts in [
        ("fp8", BF16, (1, 16, 64, 1024)),
        ("mxfp4", BF16, (1, 16, 1024)),
        ("int4", torch.float16, (64,)),
        ("int8", torch.float32, (1, 1024)),
    ]:
        w13, w2 = (kernels.Weight.quantize(torch.zeros(4, rows, 512), format) for rows in (1024, 512))
        options = {"up_bias": torch.empty(4, 1024, dtype=dtype), "down_bias": torch.empty(4, 512, dtype=dtype)}
        look_up(torch.zeros(1, dtype=torch.int32), w2[0], 1.0, dtype)
        for count in counts:
            x, shares = torch.empty(count, 512, dtype=dtype), torch.zeros(count, 2)
            kernels.linear(x, w2[0])
            kernels.routed_experts(x, w13, w2, shares.int(), shares, activation=clamped, **options)


def expert_gradients():
    """Both passes, with weights either way round, for each size of tile."""
    clamped = kernels.Activation(gate="interleaved", alpha=1.702, limit=7.0, up_offset=1.0)
    forms = [(BF16, 512, count, kernels.Activation()) for count in (4, 64, 512)]
    forms += [(BF16, 512, 512, clamped), (BF16, 520, 512, kernels.Activation("gelu", limit=1.0, clamp_after=True))]
    for dtype, hidden, count, activation in [*forms, (torch.float32, 512, 512, kernels.Activation("relu2", "none"))]:
        height, weights = 256 if activation.gate == "none" else 512, torch.zeros(count, 2, requires_grad=True)
        shapes = (count, hidden), (4, height, hidden), (4, 256, hidden), (4, hidden)
        x, up, down, bias = (torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes)
        y = kernels.expert_mlp(x, up, down.mT, weights.long(), weights, down_bias=bias, activation=activation)
        y.backward(torch.empty_like(y))


def rows_and_pages():
    """The kernels without a matrix product that Qwen doesn't launch, and the widest tiles of those that it does."""
    x, ids = torch.empty(2, 40000), torch.zeros(2, dtype=torch.int32)
    kernels.add_rms_norm(x, x.clone(), x[0], 1e-6)
    kernels.gated_rms_norm(x[:, :16384], x[:, :16384], x[0, :16384], 1e-6)
    kernels.act_and_mul(x, "gelu")
    kernels.router_topk(x[:, :4096], 8)
    kernels.router_topk(x[:, :160], 6, scoring="sigmoid", bias=x[0, :160], groups=(8, 3), scale=2.5)
    kernels.expand_rows(x, ids, 1)
    kernels.gather_weights(x[None], ids)
    q, cache = torch.empty(2, 8, 256), torch.empty(4, 16, 8, 256)
    kernels.rotary_embedding(ids.long(), q, q.clone(), torch.empty(4, 256), neox=False)
    kernels.cache_write(q, q, cache, cache.clone(), ids.long())
    kernels.block_copy([cache], ids[:1], ids[:1] + 1)
    kernels.unpack_pages(kernels.pack_pages([cache], ids[:1]), [cache], ids[:1])
    kernels.paged_gather(cache, cache, ids, 20)
    kernels.qk_map(q, q, 8)


def collectives():
    def call_each(group):
        link = group.internals.island.link
        link.multicast_address, link.interconnect = lambda signature: 0, Interconnect.NVLINK
        probe.find_faults(link, list(range(group.size)))
        x, shared = torch.empty(1 << 20, dtype=BF16), group.empty(1 << 20, BF16)
        multicast = ["nvls_packet"] * (cards.pretended.capability >= 90)  # earlier cards have none, and refuse it
        for algorithm in "allpair_packet", *multicast, "packet", "fullmesh", "rsag_zero_copy":
            cr.all_reduce(shared, group, algorithm=algorithm)
        cr.all_gather(x, group)
        cr.reduce_scatter(x, group)
        cr.send(x, group, (group.rank + 1) % group.size)
        cr.barrier(group)

    on_ranks(4, call_each)


def slot_order():
    keys = routes.count_routes(torch.zeros(16, 6, dtype=torch.int64), 256, 4).keys
    routes.restore_slots(keys, keys.float(), keys[0, 0])


def dispatch_and_combine():
    def exchange(group):
        for mode, count in ("low_latency", 1), ("low_latency", 128), ("high_throughput", 4096):
            ep = ExpertParallel(group, num_experts=16, hidden=2048, top_k=8, max_tokens=count, mode=mode)
            x, weights = torch.empty(count, 2048, dtype=BF16), torch.zeros(count, 8)
            batch = ep.dispatch(x, weights.long(), weights, fp8=count > 1, zero_copy=True)
            ep.combine(torch.empty_like(batch.tokens, dtype=BF16), batch)
            ep.dispatch(x, like=batch, wait=False).wait()

    on_ranks(2, exchange)


def fused_experts():
    def exchange(group):
        ep = ExpertParallel(group, num_experts=16, hidden=2048, top_k=8, max_tokens=48, layout="packed")
        w13, w2 = torch.empty(8, 1536, 2048, dtype=BF16), torch.empty(8, 2048, 768, dtype=BF16)
        for count in 1, 16, 48:
            x, weights = torch.empty(count, 2048, dtype=BF16), torch.zeros(count, 8)
            biases = {"up_bias": w13[..., 0].clone(), "down_bias": w2[..., 0].clone()} if count == 16 else {}
            ep.run_experts(x, weights.int(), weights, w13, w2, **biases)

    on_ranks(2, exchange)


def replicas():
    def exchange(group):
        placement = Placement.contiguous(16, 2, 2)
        ep = ExpertParallel(group, num_experts=16, hidden=2048, top_k=8, max_tokens=16, placement=placement)
        for dtype in torch.int32, torch.int64:
            ep.dispatch(torch.empty(16, 2048, dtype=BF16), torch.zeros(16, 8, dtype=dtype))

    on_ranks(2, exchange)


def between_hosts():
    """A host of two ranks and a host of one, with NCCL's headers around steps that move nothing."""
    engine = mock.Mock()

    def call_each(group):
        network = group.internals.network
        network._carrier = NcclCarrier(engine, group.internals.island.link, group.size, None)
        network.no_pieces = network.prepare([], [])
        cr.all_reduce(torch.empty(4096, dtype=BF16), group)
        for mode, fp8 in ("low_latency", False), ("high_throughput", True):
            ep = ExpertParallel(group, num_experts=16, hidden=2048, top_k=8, max_tokens=16, mode=mode)
            x, weights = torch.empty(16, 2048, dtype=BF16), torch.zeros(16, 8)
            batch = ep.dispatch(x, weights.long(), weights, fp8=fp8)
            ep.combine(torch.empty_like(batch.tokens, dtype=BF16), batch)

    hosts = itertools.cycle("aab")
    with mock.patch("crossrank.runtime.internals.host_identity", lambda: next(hosts)):
        on_ranks(3, call_each)


def fused_products():
    def multiply(group):
        sizes = [(16, 256), (16, 4096), (64, 1024), (64, 4096), (256, 1024), (512, 2048), (1024, 2048), (4096, 2048)]
        for dtype, (m, n) in [*itertools.product([BF16], sizes), *itertools.product([torch.float32], sizes[3::4])]:
            a, b = torch.empty(m, 512, dtype=dtype), torch.empty(n, 512, dtype=dtype).T
            fused.matmul_all_reduce(a, b, group, algorithm="fused")
            if m >= 1024:
                fused.matmul_reduce_scatter(a, b.contiguous(), group, algorithm="fused", partials=dtype)
                fused.all_gather_matmul(a, b, group, algorithm="fused")
        for dtype, m, width in (BF16, 16, 16384), (BF16, 4096, 2048), (BF16, 512, 16384), (torch.float32, 512, 8192):
            x = torch.empty(m, width, dtype=dtype)
            fused.all_reduce_rms_norm(x, x, x[0], 1e-6, group, algorithm="fused")

    on_ranks(2, multiply)


def fp8():
    x, sizes = torch.empty(16, 256, dtype=BF16), torch.zeros(2, dtype=torch.int32)
    for format in "e4m3fn", "e4m3fnuz", "e5m2", "e4m3b15":
        cr.decode_fp8(cr.encode_fp8(x, format), format)
    kernels.grouped_matmul(x.to(FP8), torch.empty(2, 64, 256, dtype=BF16), sizes, scales=torch.empty(16, 2))

    def exchange(group):
        cr.all_reduce(x.to(FP8), group)
        ep = ExpertParallel(group, num_experts=2, hidden=256, top_k=1, max_tokens=16)
        ep.dispatch(x, torch.zeros(16, 1).long(), torch.zeros(16, 1), fp8=True)

    on_ranks(2, exchange)


ALL = [
    *(qwen, qwen_in_tensor_mode, qwen_in_data_mode, fused_products, collectives, slot_order, dispatch_and_combine),
    *(windowed_attention, invariant_attention, latent_attention, replicas, fused_experts, specialised, one_token),
    *(attention, delta_rule, products, quantized_products, expert_gradients, rows_and_pages, fp8, between_hosts),
]

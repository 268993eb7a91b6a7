"""The private interfaces that the adapters use. A failure here means that a dependency has changed one of them."""

import ctypes
import datetime
import os
import subprocess
import sys

import numba
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint
import triton
import triton.language as tl
from support.backends import only_triton
from support.compiler import H100, compile_for

from crossrank.toolchain import numba_private, torch_private, triton_private
from crossrank.toolchain.cuda import jit  # noqa: F401  (it mends the interpreter)


def test_torch_guards_tell_tensors_apart():
    x = torch.ones(2, 3)
    alike = torch_private.guard_like(x)
    assert alike(x.clone())
    assert not any(map(alike, [x.double(), x[:1], x.T.contiguous().T, x.clone().requires_grad_(), None]))


def test_torch_dispatch_modes_see_operations_and_are_counted():
    seen = []

    class Mode(torch_private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((torch_private.writes_an_argument(func), len(torch_private.tree_leaves(args))))
            return func(*args, **kwargs or {})

    x = torch.ones(1)
    with Mode():
        assert torch_private.num_dispatch_modes() == 1
        torch.cat([x, x]).neg_()
    assert seen == [(False, 2), (True, 1)] and torch_private.num_dispatch_modes() == 0


def test_torch_dynamo_is_imported_only_when_needed():
    code = """
import sys, torch
from crossrank.toolchain.cpu.tape import Tape
from crossrank.toolchain.torch_private import outside_dynamo
one = outside_dynamo(lambda: 1)
with Tape().record():
    torch.ones(1)
assert "torch._dynamo" not in sys.modules and one() == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_torch_links_its_threads_and_takes_options_for_its_backends():
    assert ctypes.CDLL(torch_private.native_library()).GOMP_parallel
    device, timeout = dist.ProcessGroupGloo.create_device(hostname="127.0.0.1"), datetime.timedelta(seconds=7)
    options = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, torch_private.gloo_options(device, timeout)).options
    assert (options._threads, options._timeout) == (1, timeout)
    assert hasattr(dist.ProcessGroupGloo, "_start_coalescing") and hasattr(dist.ProcessGroupGloo, "_end_coalescing")
    if dist.is_nccl_available():
        assert torch_private.nccl_options(timeout)._timeout == timeout and hasattr(dist.ProcessGroupNCCL, "_comm_ptr")


def test_torch_says_when_it_profiles():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
        assert torch_private.is_profiling()
    assert not torch_private.is_profiling()


def test_torch_dynamo_calls_a_marked_function_instead_of_tracing_it():
    untraceable = torch_private.called_while_tracing(lambda: len(os.getcwd()))
    assert torch.compile(lambda x: x + untraceable(), backend="eager", fullgraph=True)(torch.zeros(())) == untraceable()


def test_torch_shows_which_of_its_functions_is_calling():
    seen = {}

    def create(store, rank, size, timeout):
        seen["backends"] = torch_private.backends_being_created()
        return dist.ProcessGroupGloo(store, rank, size)

    class Model(torch.nn.Linear):
        def named_parameters(self, *args, **kwargs):
            seen["ddp"] = seen.get("ddp") or torch_private.ddp_being_built()
            return super().named_parameters(*args, **kwargs)

    dist.Backend.register_backend("probe", create, devices=["cpu"])
    dist.init_process_group("cpu:probe", store=dist.HashStore(), rank=0, world_size=1)
    try:
        torch_private.hide_from_ddp(model := Model(1, 1), ["bias"])
        ddp = torch.nn.parallel.DistributedDataParallel(model)
    finally:
        dist.destroy_process_group()
    assert seen == {"backends": {"cpu": "probe"}, "ddp": ddp} and "bias" in ddp.parameters_to_ignore
    assert torch_private.backends_being_created() == {} and torch_private.ddp_being_built() is None
    assert dist.checkpoint.default_planner.create_default_local_load_plan


def test_torch_has_the_peers_that_the_benchmarks_use():
    assert torch_private.symmetric_memory().rendezvous and torch._grouped_mm


@pytest.mark.gpu
def test_torch_gives_the_current_device_and_stream():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_private.current_raw_stream(torch_private.current_device()) == stream.cuda_stream
    assert torch_private.has_context(torch.cuda.current_device())


def add(a, b):
    return a + b


def test_numba_takes_machine_code_from_a_store():
    store, signature = {}, (numba.int64, numba.int64)

    def read(key):
        return store.get(key, b"")

    for hits in 0, 1:
        dispatcher = numba.njit(add)
        numba_private.StoredCode("add", read, store.__setitem__).serve(dispatcher)
        assert numba_private.return_type(dispatcher, signature) is None
        assert dispatcher(1, 2) == 3 and numba_private.return_type(dispatcher, signature) == numba.int64
        assert isinstance(dispatcher, numba_private.Dispatcher) and sum(dispatcher.stats.cache_hits.values()) == hits


def test_numba_gives_a_functions_address_and_the_processors_features():
    dispatcher = numba.njit(add, **numba_private.C_CALLABLE)
    address = numba_private.address_of(dispatcher, (numba.int64, numba.int64), as_c_function=True)
    assert ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(address)(1, 2) == 3
    assert numba_private.cpu_features() & {"+sse2", "+neon"}


def test_triton_takes_a_cache_manager():
    triton_private.set_default_cache_manager(triton_private.FileCacheManager)
    assert type(triton.runtime.cache.get_cache_manager("00")) is triton.knobs.cache.manager_class


def test_tritons_interpreter_takes_scalars_of_a_given_type():
    assert [triton_private.interpreted_scalar(value).dtype for value in (1, 1.0)] == [tl.int64, tl.float32]


@only_triton
def test_a_mask_may_hold_a_comparison_of_scalars(backend):
    @triton.jit
    def fill(x_ptr, flag):
        tl.store(x_ptr + tl.arange(0, 4), 1.0, (tl.arange(0, 4) < 2) & (flag > 0))

    fill[(1,)](x := torch.zeros(4, device=backend.device), 5, enable_fp_fusion=False)
    assert x.tolist() == [1, 1, 0, 0]


def compile_the_barrier():
    from crossrank.runtime.cuda.link import barrier_kernel
    from crossrank.toolchain.cuda.launch import Launch

    binary = Launch(barrier_kernel, 1, 2, launch_pdl=True).compile((0,) * 5, 0)
    assert binary.cubin.startswith(b"\x7fELF") and binary.shared_bytes >= 0
    assert (binary.name, binary.num_warps, binary.starts_early, binary.needs_scratch) == (
        "barrier_kernel",
        2,
        True,
        False,
    )


def test_triton_describes_a_binary_and_adds_few_arguments():
    (kernel,) = compile_for(H100, compile_the_barrier)
    parameters = kernel.ptx.split(".entry")[1].split(")")[0].count(".param")
    assert 6 <= parameters <= 6 + triton_private.NUM_HIDDEN_ARGUMENTS

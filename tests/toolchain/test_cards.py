"""Every kernel compiles for every supported card, and fits its shared memory."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from support import shared_memory, workloads
from support.compiler import A10, A100, B200, H100, L40S, LOWERED_H100, RTX_5090, card_name, compile_for, launched_by
from support.ranks import environment

import crossrank
from crossrank import kernels


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("card", [A100, A10, L40S, H100, LOWERED_H100, B200, RTX_5090], ids=card_name)
@pytest.mark.parametrize("workload", workloads.ALL, ids=lambda workload: workload.__name__)
def test_every_kernel_compiles_and_fits(workload, card):
    compiled = compile_for(card, workload)
    assert {re.search(r"\.target sm_(\d+)", kernel.ptx)[1] for kernel in compiled} == {str(card.capability)}


@pytest.fixture(scope="module")
def launches():
    return launched_by(lambda: [workload() for workload in workloads.ALL])


def test_no_launch_leaves_fused_multiply_adds_to_tritons_default(launches):
    assert {name for name, fuses in launches if fuses is None} == set()
    # Of those that communicate, only the experts' product fuses: it must have the grouped product's bits.
    assert {name for name, fuses in launches if fuses and not name.startswith("_")} == {"product_kernel"}


def test_the_workloads_launch_every_kernel(launches):
    source = "".join(file.read_text() for file in Path(crossrank.__file__).parent.rglob("*.py") if "cuda" in str(file))
    jitted = re.findall(r"^@(?:triton\.|gluon\.|bounded_)jit.*\n(?: .*\n|\)\n)*def (\w+)", source, re.MULTILINE)
    called = re.findall(r"(?<!def )(?<![.\w])(\w+)\(", source)
    called += re.findall(r"^ +\((_\w+), \(", source, re.MULTILINE)  # the roles of a warp-specialised kernel
    launched = {name for name, _ in launches}
    assert launched <= set(jitted) and set(jitted) - set(called) <= launched


def test_qwen_fits_the_smallest_card():
    compiled = compile_for(L40S, lambda: workloads.qwen(batches=[(1, 2048)]))
    assert {"_prefill", "_decode_parts", "_scan", "_multiply"} <= {kernel.name for kernel in compiled}


def test_fp8_compiles_without_its_instructions():
    compiled = compile_for(A100, workloads.fp8)
    assert {"_fold", "_multiply", "announce_kernel"} <= {kernel.name for kernel in compiled}
    assert not any(re.search(r"cvt\S*(e4m3|e5m2)", kernel.ptx) for kernel in compiled)


@pytest.mark.slow
def test_a_kernel_over_the_limit_fails_its_test(tmp_path):
    def product(num_stages):
        os.environ["CROSSRANK_MAX_SHARED_MEMORY"] = "101376"
        from crossrank.kernels.dense.cuda import tiles

        tiles.in_order = lambda *_: tiles.Tile(64, 64, 128, 4, num_stages)
        x = torch.empty(64, 1024, dtype=torch.bfloat16)
        kernels.linear(x, x, out_dtype=torch.float32)

    log = tmp_path / "log"
    with environment(shared_memory.checking_environment(log) | {"TRITON_CACHE_DIR": str(tmp_path / "cache")}):
        compile_for(H100, lambda: product(3))
        for _ in "compiled", "cached":
            with pytest.raises(subprocess.CalledProcessError):
                compile_for(H100, lambda: product(4))
    assert shared_memory.read_log(log) == [(131072, 101376, "_linear"), (98304, 101376, "_linear")]
    assert len(log.read_text().splitlines()) == 3

"""Damaged files in the caches of compiled kernels."""

import os
import subprocess
import sys

import torch
from support.compiler import H100, compile_for

from crossrank import kernels

PROGRAM = "import torch, crossrank as cr; print(cr.decode_fp8(cr.encode_fp8(torch.tensor([1.5]), 'e5m2')).item())"


def zero_some_bytes(file):
    data = bytearray(whole := file.read_bytes())
    middle = len(data) // 2
    data[middle : middle + 256] = bytes(256)
    assert data != whole
    file.write_bytes(data)
    return data


def test_a_damaged_cpu_kernel_is_compiled_again(tmp_path):
    def run():
        environment = {**os.environ, "CROSSRANK_CACHE_DIR": str(tmp_path)}
        return subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment, text=True)

    assert run() == "1.5\n"
    damaged = {file: zero_some_bytes(file) for file in tmp_path.glob("numba-*/*")}
    assert run() == "1.5\n"
    assert damaged and all(file.read_bytes() != data for file, data in damaged.items())


def test_a_damaged_cuda_kernel_is_compiled_again(tmp_path, monkeypatch):
    def launch():
        kernels.act_and_mul(torch.empty(2, 32))

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    (first,) = compile_for(H100, launch)
    (file,) = tmp_path.glob("*/*.cubin")
    zero_some_bytes(file)
    assert compile_for(H100, launch)[0].cubin == first.cubin

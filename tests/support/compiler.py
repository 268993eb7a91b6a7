"""Compiles Triton kernels for a card that isn't there.

`compile_for(card, function)` calls `function()` in a fresh process where every launch, on CPU tensors, compiles instead
of running. It checks that each kernel fits the card, and returns its name, PTX, binary and shared memory.
`launched_by(function)` compiles nothing, and returns each kernel's name with its `enable_fp_fusion`.

`run_as(card, function)` needs a GPU, and runs on it the tiles and the PTX that an older card would get.
"""

import ast
import os
import re
import subprocess
import sys
import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import cloudpickle

from crossrank.toolchain import target
from crossrank.toolchain.cuda import cards
from crossrank.toolchain.cuda.cards import Limits
from support.ranks import send_by_value

A100, A10, L40S = Limits(108, 80, 163 << 10), Limits(72, 86, 99 << 10), Limits(142, 89, 99 << 10)
H100, B200, RTX_5090 = Limits(132, 90, 227 << 10), Limits(148, 100, 227 << 10), Limits(170, 120, 99 << 10)
LOWERED_H100 = replace(H100, shared_memory=99 << 10)
_TENSOR_MEMORY_COLUMNS = 512


def card_name(card):
    return f"sm_{card.capability}-{card.shared_memory >> 10}KiB"


def compile_for(card, function):
    kernels = _in_a_new_process(_compile, card, function)
    assert kernels, "nothing was launched"
    too_large = [
        f"{k.name}({k.constants}) needs {k.shared} bytes of shared memory and {k.columns} columns of tensor memory"
        for k in kernels
        if k.shared > card.shared_memory or k.columns > _TENSOR_MEMORY_COLUMNS
    ]
    assert not too_large, "\n".join([card_name(card), *too_large])
    return kernels


def launched_by(function):
    return _in_a_new_process(_list, H100, function)


def run_as(card, function):
    with tempfile.TemporaryDirectory() as folder:  # the binaries are no use to the real card
        limit = str(card.shared_memory)
        result = _in_a_new_process(_run, card, function, TRITON_CACHE_DIR=folder, CROSSRANK_MAX_SHARED_MEMORY=limit)
        targets = {re.search(r"\.target sm_(\d+)", file.read_text())[1] for file in Path(folder).glob("*/*.ptx")}
    assert targets == {str(card.capability)}
    return result


def polls(kernel):
    """For each wait in the machine code for packets to be loaded, how many loads it waits for."""
    from triton.tools.disasm import get_sass

    counts, loading = [], set()
    for instruction in get_sass(kernel.cubin).splitlines():
        registers = [int(number) for number in re.findall(r"\bR(\d+)", instruction)]
        if loading.intersection(registers):
            counts.append(len(loading) // 4)
            loading.clear()
        if "LDG.E.128.STRONG.SYS" in instruction:
            loading.update(range(registers[0], registers[0] + 4))
    return counts


def _in_a_new_process(action, card, function, **variables):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    environment |= {"CROSSRANK_MAX_SHARED_MEMORY": "", **variables}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "call")
        file.write_bytes(cloudpickle.dumps((action, card, send_by_value(function))))
        subprocess.run([sys.executable, "-m", __name__, file], env=environment, check=True)
        return cloudpickle.loads(file.read_bytes())


def _pretend(card, launch):
    """Sends every launch to `launch`, which takes `JITFunction.run`'s place."""
    import triton
    from triton.backends.compiler import GPUTarget

    from crossrank.toolchain.cuda.launch import Launch

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", card.capability, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    parse, parsing = ast.parse, threading.RLock()

    def parse_in_turn(*args, **options):  # ranks are threads here, and some Python 3.11s fail if two parse at once
        with parsing:
            return parse(*args, **options)

    ast.parse, triton.JITFunction.run = parse_in_turn, launch
    Launch.load = Launch.compile
    Launch._load_and_start = lambda self, stream, *arguments: self.compile(*arguments)
    cards.pretended, target.triton_on_cpu = card, True


def _list(card, function):
    launches = []

    def note(self, *args, **options):
        launches.append((self.__name__, options.get("enable_fp_fusion")))
        return mock.Mock()

    _pretend(card, note)
    function()
    return set(launches)


def _compile(card, function):
    import triton

    compiled, run, lock = {}, triton.JITFunction.run, threading.Lock()

    def compile_only(self, *args, grid, warmup, **options):
        with lock:
            kernel = run(self, *args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = SimpleNamespace(
            name=kernel.name,
            constants=", ".join(str(value) for value in kernel.src.constants.values()),
            ptx=kernel.asm.get("ptx"),
            cubin=kernel.kernel,
            shared=kernel.metadata.shared,
            columns=kernel.metadata.tmem_size or 0,
        )
        return kernel

    _pretend(card, compile_only)
    function()
    return list(compiled.values())


def _run(card, function):
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import CUDABackend

    real, ask, assemble = triton.runtime.driver.active.get_current_target(), cards._ask_driver, CUDABackend.make_cubin
    assert card.capability <= real.arch, "PTX runs only on cards of its own generation and later ones"
    triton.runtime.driver.active.get_current_target = lambda: GPUTarget("cuda", card.capability, 32)
    CUDABackend.make_cubin = lambda _, *arguments: assemble(CUDABackend(real), *arguments[:-1], real.arch)
    cards._ask_driver = lambda index: replace(ask(index), capability=card.capability)
    return function()


if __name__ == "__main__":
    action, *arguments = cloudpickle.loads(Path(sys.argv[1]).read_bytes())
    Path(sys.argv[1]).write_bytes(cloudpickle.dumps(action(*arguments)))

"""Compiles Triton kernels for sm_90 without a GPU.

`compile_for_sm90(function)` calls `function()` in a fresh process where every launch, on CPU tensors, compiles instead
of running. It returns each compiled kernel's name, PTX, binary and shared memory.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import cloudpickle

SHARED_MEMORY = 227 * 1024


def compile_for_sm90(function):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "call")
        file.write_bytes(dumps_by_value(function))
        subprocess.run([sys.executable, "-m", __name__, file], env=environment, check=True)
        kernels = cloudpickle.loads(file.read_bytes())
    assert kernels, "nothing was launched"
    for kernel in kernels:
        assert kernel.shared <= SHARED_MEMORY, f"{kernel.name} needs {kernel.shared} bytes of shared memory"
    return kernels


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


def dumps_by_value(function):
    """Test modules can't be imported by name, so their functions travel as code."""
    cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
    return cloudpickle.dumps(function)


def compile_instead_of_running():
    """Returns the dictionary that the compiled kernels will be added to."""
    import triton
    from triton.backends.compiler import GPUTarget

    from crossrank.numerics import target

    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        compiled[kernel.hash] = SimpleNamespace(
            name=kernel.name, ptx=kernel.asm.get("ptx"), cubin=kernel.kernel, shared=kernel.metadata.shared
        )
        return kernel

    triton.JITFunction.run = compile_only
    target.triton_on_cpu = True
    return compiled


if __name__ == "__main__":
    kernels = compile_instead_of_running()
    cloudpickle.loads(Path(sys.argv[1]).read_bytes())()
    Path(sys.argv[1]).write_bytes(cloudpickle.dumps(list(kernels.values())))

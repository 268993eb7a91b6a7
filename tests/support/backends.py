from dataclasses import dataclass

import pytest
import torch


@dataclass(frozen=True)
class Backend:
    name: str
    device: str
    interpreted: bool = False


CPU = Backend("numba", "cpu")
TRITON = Backend("triton", "cuda") if torch.cuda.is_available() else Backend("triton", "cpu", interpreted=True)

only_numba = pytest.mark.parametrize("backend", [CPU], ids=[CPU.name], indirect=True)
only_triton = pytest.mark.parametrize("backend", [TRITON], ids=[TRITON.name], indirect=True)
# For tests of which the interpreter, at a second for three exchanges, would add little to the others.
slow_if_interpreted = pytest.mark.parametrize(
    "backend",
    [CPU, pytest.param(TRITON, marks=[pytest.mark.slow] * TRITON.interpreted)],
    ids=lambda backend: backend.name,
    indirect=True,
)
# For tests of the host's code, to which the interpreter would add nothing.
on_real_devices = pytest.mark.parametrize(
    "backend", [CPU, pytest.param(TRITON, marks=pytest.mark.gpu)], ids=["numba", "triton"], indirect=True
)

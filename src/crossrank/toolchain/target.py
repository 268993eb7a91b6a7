"""Which of an operation's two implementations serves a tensor."""

import os

import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# Tests set this, under TRITON_INTERPRET=1, to run the Triton kernels on CPU tensors.
triton_on_cpu = False


def uses_triton(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda or triton_on_cpu

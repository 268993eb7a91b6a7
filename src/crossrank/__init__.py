"""Collectives, expert dispatch and inference kernels for mixture-of-experts models, on CPU and CUDA."""

import _crossrank_backend
from crossrank import ep, kernels
from crossrank.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    barrier,
    broadcast,
    gather,
    recv,
    reduce,
    reduce_scatter,
    scatter,
    send,
    sendrecv,
)
from crossrank.engine import LLM, SamplingParams
from crossrank.ep import ExpertParallel, ExpertParallelMoE
from crossrank.errors import (
    Error,
    MismatchError,
    NoTransportError,
    PeerLostError,
    RegroupError,
    RoutingError,
    StallError,
)
from crossrank.fused import all_gather_matmul, all_reduce_rms_norm, matmul_all_reduce, matmul_reduce_scatter
from crossrank.launch.pool import launch
from crossrank.numerics.fp8 import decode_fp8, encode_fp8
from crossrank.runtime.connect.join import init
from crossrank.runtime.group import Group

_crossrank_backend.register()  # where crossrank is on the path but not installed

__version__ = "0.1.0"

__all__ = [
    "Error",
    "ExpertParallel",
    "ExpertParallelMoE",
    "Group",
    "LLM",
    "MismatchError",
    "NoTransportError",
    "PeerLostError",
    "RegroupError",
    "RoutingError",
    "SamplingParams",
    "StallError",
    "all_gather",
    "all_gather_matmul",
    "all_reduce",
    "all_reduce_rms_norm",
    "all_to_all",
    "barrier",
    "broadcast",
    "decode_fp8",
    "encode_fp8",
    "ep",
    "gather",
    "init",
    "kernels",
    "launch",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "recv",
    "reduce",
    "reduce_scatter",
    "scatter",
    "send",
    "sendrecv",
]

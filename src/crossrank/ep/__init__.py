"""Expert parallelism: tokens go to the ranks that hold their experts, and the results come back summed."""

from crossrank.ep.batch import Batch, PendingCombine
from crossrank.ep.buffers import buffer_bytes
from crossrank.ep.data_parallel import clip_grad_norm_, prepare_data_parallel
from crossrank.ep.layer import ExpertParallelMoE
from crossrank.ep.parallel import ExpertParallel
from crossrank.ep.placement import Placement

__all__ = [
    "Batch",
    "ExpertParallel",
    "ExpertParallelMoE",
    "PendingCombine",
    "Placement",
    "buffer_bytes",
    "clip_grad_norm_",
    "prepare_data_parallel",
]

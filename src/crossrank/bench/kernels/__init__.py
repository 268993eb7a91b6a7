"""The kernels beside their peers, at Qwen3.5-35B-A3B's shapes in bfloat16.

The peers are FlashInfer, flash-linear-attention, Liger, vLLM, cuDNN and PyTorch.
Windowed attention has gpt-oss's shapes, and latent attention DeepSeek-V3's.
"""

from collections.abc import Iterator

from crossrank.bench import Options
from crossrank.bench.kernels import attention, delta, dense, experts, latent, windowed
from crossrank.bench.report import Table

SECTIONS = {
    "norm": dense.norm,
    "activation": dense.activation,
    "linear": dense.linear,
    "routed experts": experts.routed,
    "routed experts of Qwen3-30B-A3B": experts.beside_vllm,
    "rotary": attention.rotary,
    "cache write": attention.cache_write,
    "paged decode": attention.decode,
    "paged prefill": attention.prefill,
    "windowed decode": windowed.decode,
    "windowed prefill": windowed.prefill,
    "latent decode": latent.decode,
    "latent prefill": latent.prefill,
    "causal conv": delta.conv,
    "delta step": delta.step,
    "delta prefill": delta.prefill,
    "invariant delta prefill": delta.in_order,
}


def run(options: Options) -> Iterator[Table]:
    for title, cases in SECTIONS.items():
        if options.wants(title):
            yield Table(title, [case.measure(options) for case in cases(options)])

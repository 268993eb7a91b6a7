"""A delta-rule layer's kernels: 16 key and 32 value heads of 128."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.bench import Options
from crossrank.bench.kernels.case import Case, normal, rotation, sizes
from crossrank.kernels.conv import reference as conv_reference
from crossrank.kernels.delta import reference as delta_reference

KEY_HEADS, HEADS, SIZE = 16, 32, 128
CHANNELS = (2 * KEY_HEADS + HEADS) * SIZE
STATE_BYTES = HEADS * SIZE * SIZE * 4


def conv(options: Options) -> Iterator[Case]:
    return (_conv(options, count) for count in sizes(options, (8192,), (512,), (5,)))


def step(options: Options) -> Iterator[Case]:
    return (_step(options, batch) for batch in sizes(options, (1, 16, 128), (1, 8), (1,)))


def prefill(options: Options) -> Iterator[Case]:
    return (_prefill(options, count) for count in sizes(options, (8192, 1024), (512,), (5,)))


def in_order(options: Options) -> Iterator[Case]:
    return (_in_order(options, count) for count in sizes(options, (8192, 1024), (512,), (5,)))


def _conv(options: Options, num_tokens: int) -> Case:
    x, weight = normal(options, num_tokens, CHANNELS), normal(options, CHANNELS, 4)
    starts = torch.tensor([0, num_tokens], dtype=torch.int32, device=options.device)

    def reference(x: Tensor, state: Tensor) -> Tensor:
        out = torch.empty_like(x)
        conv_reference.causal_conv(x, weight, state, starts[:1], starts, None, out)
        return out

    def ours(x: Tensor, state: Tensor) -> Tensor:
        return kernels.causal_conv(x, weight, state, starts, slots=starts[:1])

    inputs = [x, normal(options, 1, 3, CHANNELS).transpose(1, 2)]
    return Case(f"{num_tokens} tokens", [inputs], ours, reference, 2 * x.nbytes)


def _step(options: Options, batch: int) -> Case:
    """fla gets q, k and v already split and dense, and like ours makes the gates and updates the state in place."""
    qkv, (b, a), (a_log, dt_bias) = normal(options, batch, CHANNELS), normal(options, 2, batch, HEADS), _decay(options)
    seats = torch.arange(batch, dtype=torch.int32, device=options.device)

    def reference(state: Tensor) -> Tensor:
        out = qkv.new_empty(1, HEADS, SIZE)
        delta_reference.delta_rule_step(qkv[:1], b[:1], a[:1], a_log, dt_bias, state, seats[:1], None, out)
        return out

    states = rotation(options, lambda: [_state(options, batch)], batch * STATE_BYTES)
    ours = partial(kernels.delta_rule_step, qkv, b, a, a_log, dt_bias, slots=seats)
    case = Case(f"batch {batch}", states, ours, reference, 2 * batch * STATE_BYTES)
    if fla := case.library("fla"):
        q, k, v = (x[:, None] for x in _split(qkv))
        peer = partial(
            fla.fused_recurrent.fused_recurrent_gated_delta_rule_fwd, q, k, v, a[:, None], beta=b[:, None],
            A_log=a_log, dt_bias=dt_bias, scale=SIZE**-0.5,
            inplace_final_state=True, use_qk_l2norm_in_kernel=True, use_beta_sigmoid_in_kernel=True,
        )  # fmt: skip
        case.peers["fla"] = lambda state: peer(initial_state=state)[0]
    return case


def _prefill(options: Options, num_tokens: int) -> Case:
    starts = torch.tensor([0, num_tokens], dtype=torch.int32, device=options.device)
    b, a = normal(options, 2, num_tokens, HEADS)
    beta, log_alpha = kernels.delta_gates(b, a, *_decay(options), log=True)

    def reference(q: Tensor, k: Tensor, v: Tensor, state: Tensor) -> Tensor:
        out, first = torch.empty_like(v[:200]), starts.clamp(max=200)
        delta_reference.delta_rule(q[:200], k[:200], v, beta, log_alpha, state, starts[:1], first, None, True, out)
        return out

    def ours(q: Tensor, k: Tensor, v: Tensor, state: Tensor) -> Tensor:
        return kernels.delta_rule(q, k, v, beta, log_alpha, state, starts, slots=starts[:1])

    def make() -> list[Tensor]:
        # Unit rows: fla rounds others after normalising, which moves a nearly cancelled result by several per cent.
        q, k, v = _split(normal(options, num_tokens, CHANNELS))
        return [*(torch.nn.functional.normalize(x.float(), dim=-1).to(x.dtype) for x in (q, k)), v, _state(options, 1)]

    num_bytes, flops = num_tokens * (CHANNELS + HEADS * SIZE) * 2, 6 * num_tokens * HEADS * SIZE * SIZE
    case = Case(f"{num_tokens} tokens", rotation(options, make, num_bytes), ours, reference, num_bytes, flops)
    if fla := case.library("fla"):
        peer = partial(fla.chunk_gated_delta_rule, output_final_state=True, use_qk_l2norm_in_kernel=True)

        def chunked(q: Tensor, k: Tensor, v: Tensor, state: Tensor) -> Tensor:
            return peer(q[None], k[None], v[None], log_alpha[None], beta[None], initial_state=state)[0]

        case.peers["fla"] = chunked
    return case


def _in_order(options: Options, num_tokens: int) -> Case:
    """Invariant mode's prefill, a token at a time, beside the default's. Both include the gates."""
    starts = torch.tensor([0, num_tokens], dtype=torch.int32, device=options.device)
    b, a = normal(options, 2, num_tokens, HEADS)
    gates = b, a, *_decay(options)

    def ours(qkv: Tensor, state: Tensor) -> Tensor:
        return kernels.delta_rule_step(qkv, *gates, state, slots=starts[:1], starts=starts, invariant=True)

    def default(qkv: Tensor, state: Tensor) -> Tensor:
        q, k, v = qkv.unflatten(1, (-1, SIZE)).split([KEY_HEADS, KEY_HEADS, HEADS], 1)
        beta, log_alpha = kernels.delta_gates(*gates, log=True)
        return kernels.delta_rule(q, k, v, beta, log_alpha, state, starts, slots=starts[:1])

    inputs = [normal(options, num_tokens, CHANNELS), _state(options, 1)]
    num_bytes = num_tokens * (CHANNELS + HEADS * SIZE) * 2
    return Case(f"{num_tokens} tokens", [inputs], ours, default, num_bytes, peers={"default": default})


def _split(qkv: Tensor) -> list[Tensor]:
    return [x.contiguous() for x in qkv.unflatten(1, (-1, SIZE)).split([KEY_HEADS, KEY_HEADS, HEADS], 1)]


def _decay(options: Options) -> tuple[Tensor, Tensor]:
    """a_log and dt_bias."""
    return normal(options, HEADS, dtype=torch.float32) - 3, normal(options, HEADS, dtype=torch.float32)


def _state(options: Options, num_seats: int) -> Tensor:
    return normal(options, num_seats, HEADS, SIZE, SIZE, dtype=torch.float32)

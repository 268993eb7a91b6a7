"""The definitions. The state is float32 [seats, value heads, K, V]."""

import torch
from torch import Tensor


def delta_gates(b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, log: bool, out: Tensor) -> None:
    log_alpha = -a_log.float().exp() * torch.nn.functional.softplus(a.float() + dt_bias.float())
    out[0] = b.float().sigmoid()
    out[1] = log_alpha if log else log_alpha.exp()


def qk_map(q: Tensor, k: Tensor, out: Tensor) -> None:
    repeats = out.shape[2] // q.shape[1]
    out[0] = q.float().repeat_interleave(repeats, 1) * q.shape[2] ** -0.5
    out[1] = k.float().repeat_interleave(repeats, 1)


def split_packed(qkv: Tensor, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views of q, k and v, by head."""
    _, num_heads, key_size, value_size = state.shape
    keys = qkv.shape[1] - num_heads * value_size
    q, k = qkv[:, :keys].unflatten(1, (-1, key_size)).chunk(2, 1)
    return q, k, qkv[:, keys:].unflatten(1, (num_heads, value_size))


def delta_rule_step(
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    slots: Tensor,
    fresh: Tensor | None,
    out: Tensor,
) -> None:
    delta_rule_walk(qkv, b, a, a_log, dt_bias, state, slots, None, fresh, out)


def delta_rule_walk(
    qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, state: Tensor,
    slots: Tensor, starts: Tensor | None, fresh: Tensor | None, out: Tensor,
) -> None:  # fmt: skip
    q, k, v = split_packed(qkv, state)
    gates = state.new_empty(2, *b.shape)
    delta_gates(b, a, a_log, dt_bias, True, gates)
    starts = torch.arange(len(qkv) + 1) if starts is None else starts
    delta_rule(q, k, v, gates[0], gates[1], state, slots, starts, fresh, True, out)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_alpha: Tensor,
    state: Tensor,
    slots: Tensor,
    starts: Tensor,
    fresh: Tensor | None,
    normalize: bool,
    out: Tensor,
) -> None:
    if normalize:
        q, k = (x.float() * torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6) for x in (q, k))
    mapped = state.new_empty(2, len(q), v.shape[1], q.shape[2])
    qk_map(q, k, mapped)
    for sequence, seat in enumerate(slots.tolist()):
        start, end = starts[sequence : sequence + 2].tolist()
        if seat < 0 or start == end:
            out[start:end] = 0
            continue
        s = torch.zeros_like(state[seat]) if fresh is not None and fresh[sequence] else state[seat]
        for t in range(start, end):
            query, key = mapped[:, t, :, :, None]
            s = s * log_alpha[t, :, None, None].float().exp()
            u = beta[t, :, None].float() * (v[t].float() - (s * key).sum(1))
            s = s + key * u[:, None]
            out[t] = (s * query).sum(1)
        state[seat] = s

"""The gated delta rule. For each value head and token, with a state S [K, V]:

    S ← αS;  u = β(v - Sᵀk);  S ← S + kuᵀ;  o = Sᵀq / √K

Value head h uses key head h // (value heads / key heads). state is float32 [seats, value heads, K, V] and is updated
in place. `slots` and `fresh` are as in `causal_conv`.
"""

import torch
from torch import Tensor

from crossrank.checks import FLOATS, as_int32, check, check_count, check_writable, output
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.delta import reference
from crossrank.kernels.sequences import checked_seats, count_sequences

_delta_gates = kernel(reference.delta_gates, "out")
_qk_map = kernel(reference.qk_map, "out")
_delta_rule_step = kernel(reference.delta_rule_step, "state", "out")
_delta_rule_walk = kernel(reference.delta_rule_walk, "state", "out")
_delta_rule = kernel(reference.delta_rule, "state", "out")


def delta_gates(b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, *, log: bool = False) -> Tensor:
    """float32 [2, T, heads]: β = sigmoid(b), then α = exp(-exp(a_log) · softplus(a + dt_bias)), or log α if `log`."""
    shape = check("b", b, (None, None))
    _check_gates(b, a, a_log, dt_bias, *shape)
    out = output(None, b, (2, *shape), torch.float32)
    if out.numel():
        _delta_gates(b, a, a_log, dt_bias, bool(log), out)
    return out


def qk_map(q: Tensor, k: Tensor, num_value_heads: int) -> Tensor:
    """float32 [2, T, value heads, K]: each value head's q / √K, then its k, from q and k [T, key heads, K]."""
    check_count("num_value_heads", num_value_heads, 1)
    num_tokens, _, key_size = _check_keys(q, k, num_value_heads)
    out = output(None, q, (2, num_tokens, num_value_heads, key_size), torch.float32)
    if out.numel():
        _qk_map(q, k, out)
    return out


def delta_rule_step(
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    *,
    slots: Tensor | None = None,
    fresh: Tensor | None = None,
    out: Tensor | None = None,
    starts: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """The gates, the q/k map and the rule for one token of each sequence. Returns [B, value heads, V].

    A row of qkv is all q heads, all k heads, then all v heads. q and k are divided by sqrt(Σ² + 1e-6). The result has
    qkv's dtype, unless `out` is float32.

    With `starts`, rows `starts[b]` up to `starts[b + 1]` are sequence b's next tokens, and are taken one by one. With
    `starts` or `invariant`, the bits of a head's results and state depend only on its own sequence's inputs, however
    those are divided among such calls.
    """
    num_tokens, width = check("qkv", qkv, (None, None))
    _, num_heads, key_size, value_size = _check_state(state)
    num_key_heads, rest = divmod(width - num_heads * value_size, 2 * key_size)
    if rest or num_key_heads < 1 or num_heads % num_key_heads:
        raise ValueError(
            f"a row of qkv must be 2 · key heads · {key_size} + {num_heads} · {value_size} wide, "
            f"with key heads that divide {num_heads}, not {width}"
        )
    _check_gates(b, a, a_log, dt_bias, num_tokens, num_heads)
    slots = checked_seats(slots, state, num_tokens if starts is None else count_sequences(starts), fresh)
    out = _output(out, qkv, (num_tokens, num_heads, value_size))
    if not (num_tokens and len(slots)):
        return out
    if starts is None and not invariant:
        _delta_rule_step(qkv, b, a, a_log, dt_bias, state, slots, fresh, out)
    else:
        starts = None if starts is None else as_int32(starts)
        _delta_rule_walk(qkv, b, a, a_log, dt_bias, state, slots, starts, fresh, out)
    return out


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_alpha: Tensor,
    state: Tensor,
    starts: Tensor,
    *,
    slots: Tensor | None = None,
    fresh: Tensor | None = None,
    normalize: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """The rule over ragged sequences: rows `starts[b]` up to `starts[b + 1]` are sequence b's next tokens.

    q and k are [T, key heads, K], v and the result [T, value heads, V], beta and log_alpha [T, value heads]. With
    `normalize`, q and k are divided by sqrt(Σ² + 1e-6). The result has v's dtype, unless `out` is float32.
    """
    _, num_heads, key_size, value_size = _check_state(state)
    num_tokens = check("q", q, (None, None, key_size))[0]
    _check_keys(q, k, num_heads)
    shape = check("v", v, (num_tokens, num_heads, value_size), (q.dtype,))
    check("beta", beta, (num_tokens, num_heads))
    check("log_alpha", log_alpha, (num_tokens, num_heads))
    slots = checked_seats(slots, state, count_sequences(starts), fresh)
    out = _output(out, v, shape)
    if num_tokens and len(slots):
        _delta_rule(q, k, v, beta, log_alpha, state, slots, as_int32(starts), fresh, bool(normalize), out)
    return out


def _check_gates(b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, num_tokens: int, num_heads: int) -> None:
    check("b", b, (num_tokens, num_heads))
    check("a", a, (num_tokens, num_heads), (b.dtype,))
    check("a_log", a_log, (num_heads,))
    check("dt_bias", dt_bias, (num_heads,))


def _check_keys(q: Tensor, k: Tensor, num_value_heads: int) -> torch.Size:
    shape = check("q", q, (None, None, None), FLOATS)
    check("k", k, shape, (q.dtype,))
    if not shape[1] or num_value_heads % shape[1]:
        raise ValueError(f"{num_value_heads} value heads can't be shared out among {shape[1]} key heads")
    return shape


def _check_state(state: Tensor) -> torch.Size:
    shape = check_writable("state", state, (None, None, None, None), (torch.float32,)).shape
    if not (shape[1] and shape[2] and shape[3]):
        raise ValueError(f"a seat of the state can't be empty, but state has shape {list(shape)}")
    return shape


def _output(out: Tensor | None, like: Tensor, shape: tuple[int, ...]) -> Tensor:
    if out is None:
        return output(None, like, shape, like.dtype)
    return check_writable("out", out, shape, (like.dtype, torch.float32))

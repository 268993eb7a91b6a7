"""The gated delta rule's layer, with the heads split across ranks. Each running sequence has one seat of its states."""

from typing import Any

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.models.batch import Batch, CacheSpec, Form
from crossrank.models.layers.output import Output
from crossrank.models.layers.plain import Linear, Norm
from crossrank.models.layers.residual import Residual
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard

_CONV_WIDTH = 4


class GatedDelta:
    def __init__(self, config: Config, weights: Weights, shard: Shard, name: str) -> None:
        config.require("linear_conv_kernel_dim", _CONV_WIDTH)
        hidden = config.count("hidden_size")
        num_key_heads, key_size = config.count("linear_num_key_heads"), config.count("linear_key_head_dim")
        num_heads, size = config.count("linear_num_value_heads"), config.count("linear_value_head_dim")
        if num_heads % num_key_heads:
            raise ValueError(f"config.json has {num_heads} value heads, not a multiple of {num_key_heads} key heads")
        heads, key_heads = shard.heads(num_heads, "value"), shard.heads(num_key_heads, "key", shared=True)
        keys = slice(key_heads.start * key_size, key_heads.stop * key_size)
        values = slice(heads.start * size, heads.stop * size)
        widths = [num_key_heads * key_size, num_key_heads * key_size, num_heads * size]

        owns = zip((0, widths[0], 2 * widths[0]), (keys, keys, values), strict=True)
        spans = [slice(first + own.start, first + own.stop) for first, own in owns]

        whole = weights.matrix(f"{name}.in_proj_qkv.weight", sum(widths), hidden)
        qkv, z = [whole[span] for span in spans], weights.matrix(f"{name}.in_proj_z.weight", widths[2], hidden)[values]
        b, a = (weights.matrix(f"{name}.in_proj_{gate}.weight", num_heads, hidden, role="gate")[heads] for gate in "ba")
        self._widths = [sum(map(len, qkv)), len(z), len(b), len(a)]
        self.input = Linear.load(weights, *qkv, z, b, a, multiple=16)  # else Triton's loads of the result are scalar
        conv = weights.stored(f"{name}.conv1d.weight", sum(widths), 1, _CONV_WIDTH)
        self._conv = weights.keep(*(conv[span] for span in spans))
        self._a_log, self._dt_bias = (
            weights.keep(weights.stored(f"{name}.{part}", num_heads, typical=-1)[heads], dtype=torch.float32)
            for part in ("A_log", "dt_bias")
        )
        self._norm = Norm.load(weights, f"{name}.norm", size, config.number("rms_norm_eps", 1e-6))
        self.output = Output(weights, shard, weights.matrix(f"{name}.out_proj.weight", hidden, widths[2]), values)
        self._qkv_widths = [len(part) for part in qkv]
        self._state_shape, self._invariant = (len(b), key_size, size), shard.invariant
        conv_state = Form((_CONV_WIDTH - 1, len(self._conv)), weights.dtype)
        self.cache_spec = CacheSpec(sequence=(conv_state, Form(self._state_shape, torch.float32)))

    def __call__(self, x: Residual, batch: Batch, cache: tuple[Tensor, ...]) -> Tensor:
        num_heads, _, size = self._state_shape
        qkv, z, b, a = self._convolved_inputs(x, batch, cache[0].transpose(1, 2))
        y = qkv.new_empty(len(qkv), num_heads, size)
        for part in batch.parts:
            own = slice(len(part.lengths) if part.starts is None else None)
            self._apply_rule(qkv[own], b[own], a[own], part, cache[1], y[own])
        return kernels.gated_rms_norm(y, z.unflatten(1, (-1, size)), self._norm.weight, self._norm.eps).flatten(1)

    def _apply_rule(self, qkv: Tensor, b: Tensor, a: Tensor, batch: Batch, state: Tensor, out: Tensor) -> None:
        (_, key_size, size), gates = self._state_shape, (b, a, self._a_log, self._dt_bias)
        options: dict[str, Any] = {"slots": batch.state_seats, "fresh": batch.fresh, "out": out}
        if batch.starts is None or self._invariant:
            kernels.delta_rule_step(qkv, *gates, state, starts=batch.starts, invariant=self._invariant, **options)
            return
        q, k, v = qkv.split(self._qkv_widths, dim=1)
        q, k, v = q.unflatten(1, (-1, key_size)), k.unflatten(1, (-1, key_size)), v.unflatten(1, (-1, size))
        beta, log_alpha = kernels.delta_gates(*gates, log=True)
        kernels.delta_rule(q, k, v, beta, log_alpha, state, batch.starts, **options)

    def _convolved_inputs(self, x: Residual, batch: Batch, state: Tensor) -> tuple[Tensor, ...]:
        """qkv after its convolution, then z, b and a."""
        seats, width = batch.state_seats, sum(self._widths)
        qkv, *others = x.through(self.input)[:, :width].split(self._widths, dim=1)
        if batch.starts is None:
            return kernels.causal_conv_step(qkv, self._conv, state, slots=seats), *others
        return kernels.causal_conv(qkv, self._conv, state, batch.starts, slots=seats, fresh=batch.fresh), *others

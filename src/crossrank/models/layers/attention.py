"""Grouped-query attention over a paged cache, with the heads split across ranks."""

from typing import Any

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.models.batch import Batch, CacheSpec, Form
from crossrank.models.layers.output import Output
from crossrank.models.layers.plain import Linear, Norm
from crossrank.models.layers.residual import Residual
from crossrank.models.layers.rotary import Rotary
from crossrank.models.loading.config import Config
from crossrank.models.loading.policy import Role
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


class Attention:
    def __init__(
        self,
        config: Config,
        weights: Weights,
        shard: Shard,
        name: str,
        rotary: Rotary,
        *,
        scale: float | None = None,
        norm_offset: float | None = None,
        gated: bool = False,
        window: int | None = None,
        has_sinks: bool = False,
    ) -> None:
        """With a `norm_offset`, q and k are normed head by head. If `gated`, each query head has its gate after it."""
        hidden, num_heads, size = config.count("hidden_size"), config.count("num_attention_heads"), head_size(config)
        num_kv_heads = config.count("num_key_value_heads", num_heads)
        if num_heads % num_kv_heads:
            raise ValueError(f"config.json has {num_heads} attention heads, not a multiple of {num_kv_heads} KV heads")
        heads, kv_heads = shard.heads(num_heads, "attention"), shard.heads(num_kv_heads, "KV", shared=True)
        parts = {
            "q_proj": (num_heads, 2 * size if gated else size, heads),
            "k_proj": (num_kv_heads, size, kv_heads),
            "v_proj": (num_kv_heads, size, kv_heads),
        }

        rows = {
            f"{name}.{p}": (n * each, slice(own.start * each, own.stop * each)) for p, (n, each, own) in parts.items()
        }
        roles: list[Role] = ["layer", "layer", "sensitive"]
        qkv = [
            weights.matrix(f"{part}.weight", height, hidden, role=role)[own]
            for (part, (height, own)), role in zip(rows.items(), roles, strict=True)
        ]
        qkv_bias = output_bias = None
        if config.flag("attention_bias"):
            qkv_bias = weights.keep(
                *(weights.stored(f"{part}.bias", height)[own] for part, (height, own) in rows.items())
            )
            output_bias = weights.stored(f"{name}.o_proj.bias", hidden)
        self.input = Linear.load(weights, *qkv, bias=qkv_bias)
        output = weights.matrix(f"{name}.o_proj.weight", hidden, num_heads * size)
        self.output = Output(weights, shard, output, slice(heads.start * size, heads.stop * size), output_bias)
        self._norms: dict[str, Any] = {}
        if norm_offset is not None:
            eps = config.number("rms_norm_eps", 1e-6)
            q, k = (Norm.load(weights, f"{name}.{part}", size, eps, norm_offset) for part in ("q_norm", "k_norm"))
            self._norms = {"q_weight": q.weight, "k_weight": k.weight, "eps": eps, "offset": norm_offset}
        if window and window >= config.count("max_position_embeddings"):
            window = None
        self._options: dict[str, Any] = {"scale": scale or size**-0.5, "window": window, "invariant": shard.invariant}
        if has_sinks:
            self._options["sinks"] = weights.keep(
                weights.stored(f"{name}.sinks", num_heads)[heads], dtype=torch.float32
            )
        self.rotary, self._gated = rotary, gated
        self._size, self._num_kv_heads = size, kv_heads.stop - kv_heads.start
        keys = values = Form((self._num_kv_heads, size), weights.dtype)
        self.cache_spec = CacheSpec(token=(keys, values), window=window)

    def __call__(self, x: Residual, batch: Batch, cache: tuple[Tensor, ...]) -> Tensor:
        (keys, values), (locations, _) = cache, batch.paging(self.cache_spec)
        heads, n = x.through(self.input).unflatten(1, (-1, self._size)), self._num_kv_heads
        q, k, v, gate = heads[:, : -2 * n], heads[:, -2 * n : -n], heads[:, -n:], None
        if self._gated:
            q, gate = q[:, 0::2], q[:, 1::2]
        kernels.rotary_and_cache(batch.positions, q, k, v, self.rotary.table, keys, values, locations, **self._norms)
        out = q.new_empty(q.shape)
        for part in batch.parts:
            context = keys, values, part.paging(self.cache_spec)[1], part.lengths
            if part.starts is None:
                own = slice(len(part.lengths))
                own_gate = None if gate is None else gate[own]
                kernels.paged_decode(q[own], *context, gate=own_gate, out=out[own], **self._options)
            else:
                kernels.paged_prefill(q, *context, part.starts, gate=gate, out=out, **self._options)
        return out.flatten(1)


def head_size(config: Config) -> int:
    return config.count("head_dim", config.count("hidden_size") // config.count("num_attention_heads"))


def stated_window(config: Config) -> int | None:
    return config.count("sliding_window", 1) if "sliding_window" in config else None


def window_by_type(config: Config, index: int) -> int | None:
    """For the families whose `layer_types` say which layers have the window."""
    kinds, count = config.items("layer_types", str), config.count("num_hidden_layers")
    if len(kinds) < count or not set(kinds) <= {"sliding_attention", "full_attention"}:
        raise ValueError(f"layer_types in config.json should name {count} sliding_attention or full_attention layers")
    if kinds[index] == "sliding_attention" and "sliding_window" not in config:
        raise ValueError("config.json has sliding_attention layers, but no sliding_window is in use")
    return stated_window(config) if kinds[index] == "sliding_attention" else None

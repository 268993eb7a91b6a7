"""DeepSeek's latent attention, with the heads split across ranks. Every rank caches the whole latent.

A head's key and value are projections of the latent. They are never computed: the key's projection is applied to the
query instead, and the value's to the head's weighted sum of latents.
"""

import math

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.kernels.latent import check_sizes
from crossrank.models.batch import Batch, CacheSpec, Form
from crossrank.models.layers.output import Output
from crossrank.models.layers.plain import Linear, Norm
from crossrank.models.layers.residual import Residual
from crossrank.models.layers.rotary import Rotary
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard

_EPS = 1e-6  # of the two inner norms, whatever the config's own is
_ALL_ROWS = 2**30  # as a group's size, which is cut to the rows that there are


class LatentAttention:
    def __init__(self, config: Config, weights: Weights, shard: Shard, name: str, rotary: Rotary) -> None:
        hidden, num_heads = config.count("hidden_size"), config.count("num_attention_heads")
        latent, rotated = config.count("kv_lora_rank"), config.count("qk_rope_head_dim")
        unrotated, value = config.count("qk_nope_head_dim"), config.count("v_head_dim")
        check_sizes(latent, rotated)
        config.require("num_key_value_heads", num_heads)
        heads, size = shard.heads(num_heads, "attention"), unrotated + rotated
        own_rows, num_own = slice(heads.start * size, heads.stop * size), heads.stop - heads.start

        def bias(part: str, height: int) -> Tensor:
            return weights.stored(f"{name}.{part}.bias", height)

        # One product gives the latent and its rotary key, and then the queries or their own latent.
        rank = config.count("q_lora_rank") if "q_lora_rank" in config else 0
        kv = weights.matrix(f"{name}.kv_a_proj_with_mqa.weight", latent + rotated, hidden, role="sensitive")
        self._expansion: tuple[Norm, Linear] | None = None
        if rank:
            q = weights.matrix(f"{name}.q_a_proj.weight", rank, hidden)
            expand = Linear.load(weights, weights.matrix(f"{name}.q_b_proj.weight", num_heads * size, rank)[own_rows])
            self._expansion = Norm.load(weights, f"{name}.q_a_layernorm", rank, _EPS), expand
        else:
            q = weights.matrix(f"{name}.q_proj.weight", num_heads * size, hidden)[own_rows]
        input_bias = output_bias = None
        if config.flag("attention_bias"):
            q_bias = bias("q_a_proj", rank) if rank else torch.zeros(len(q))
            input_bias = weights.keep(bias("kv_a_proj_with_mqa", len(kv)), q_bias)
            output_bias = bias("o_proj", hidden)
        self.input = Linear.load(weights, kv, q, bias=input_bias)
        self._latent_norm = Norm.load(weights, f"{name}.kv_a_layernorm", latent, _EPS)

        each = unrotated + value
        both = weights.matrix(f"{name}.kv_b_proj.weight", num_heads * each, latent)[
            heads.start * each : heads.stop * each
        ]
        # A model that is only checked reads nothing, and a quantised matrix's values would have to be computed.
        values = torch.empty(both.shape, device="meta") if weights.device.type == "meta" else both.plain()
        to_key, to_value = values.unflatten(0, (num_own, each)).split([unrotated, value], 1)
        self._absorb = weights.keep(to_key.mT).view(num_own, latent, unrotated)
        self._to_value = weights.keep(to_value).view(num_own, value, latent)
        self._sizes = torch.full((num_own,), _ALL_ROWS, dtype=torch.int32, device=weights.device)
        output = weights.matrix(f"{name}.o_proj.weight", hidden, num_heads * value)
        self.output = Output(weights, shard, output, slice(heads.start * value, heads.stop * value), output_bias)

        self.rotary, self._neox = rotary, not config.flag("rope_interleave")
        self._scale, self._width = size**-0.5 * _yarn_factor(config.section("rope_parameters")), latent + rotated
        self._invariant = shard.invariant
        self.cache_spec = CacheSpec(token=(Form((self._width,), weights.dtype),))

    def __call__(self, x: Residual, batch: Batch, cache: tuple[Tensor, ...]) -> Tensor:
        (rows,), (num_heads, latent, unrotated) = cache, self._absorb.shape
        kv, q = x.through(self.input).tensor_split([self._width], 1)
        if self._expansion:
            norm, expand = self._expansion
            q = expand(norm(q))
        q, queries = q.unflatten(1, (num_heads, -1)), kv.new_empty(len(kv), num_heads, self._width)
        kernels.latent_rotary_and_cache(
            batch.positions, q[..., unrotated:], kv, self.rotary.table, rows, batch.cache_locations,
            weight=self._latent_norm.weight, eps=_EPS, neox=self._neox, out=queries[..., latent:],
        )  # fmt: skip
        self._multiply_heads(q[..., :unrotated], self._absorb, queries[..., :latent])
        context = queries, rows, batch.page_table, batch.lengths
        if batch.starts is None:
            sums = kernels.latent_decode(*context, latent_size=latent, scale=self._scale, invariant=self._invariant)
        else:
            sums = kernels.latent_prefill(
                *context, batch.starts, latent_size=latent, scale=self._scale, invariant=self._invariant
            )
        values = kv.new_empty(len(kv), num_heads, self._to_value.shape[1])
        self._multiply_heads(sums, self._to_value, values)
        return values.flatten(1)

    def _multiply_heads(self, x: Tensor, weight: Tensor, out: Tensor) -> None:
        """x [T, heads, K] by weight [heads, N, K], with each head in an expert's place."""
        kernels.grouped_matmul(
            x.transpose(0, 1), weight, self._sizes, out=out.transpose(0, 1), invariant=self._invariant
        )


def _yarn_factor(rotary: Config) -> float:
    """Beside the amplitude of the rotary dimensions, `mscale_all_dim` scales whole queries and whole keys."""
    if rotary.text("rope_type", "default") == "default" or not rotary.fields.get("mscale_all_dim"):
        return 1.0
    return (1 + 0.1 * rotary.number("mscale_all_dim") * math.log(max(rotary.number("factor"), 1.0))) ** 2

"""What to load and how, checked in the calling process before any rank starts."""

import copy
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from crossrank.engine.exchange import gather
from crossrank.engine.grammar import Lexicon
from crossrank.engine.text import Codec
from crossrank.models.families import build_model
from crossrank.models.layers.decoder import Decoder
from crossrank.models.loading.checkpoint import DTYPES, Checkpoint
from crossrank.models.loading.formats import reader_for
from crossrank.models.loading.policy import POLICIES, as_published
from crossrank.models.loading.tensors import RandomTensors, StoredTensors
from crossrank.models.loading.weights import Quantization, Weights
from crossrank.models.shard import Shard
from crossrank.runtime.group import Group

_META = torch.device("meta")


@dataclass(frozen=True)
class Limits:
    """Each is for one server, and None leaves the choice to the engine."""

    max_batch: int | None = None
    prefill_chunk: int | None = None
    cache_tokens: int | None = None
    prefix_cache: bool = False

    def __post_init__(self) -> None:
        for name in "max_batch", "prefill_chunk", "cache_tokens":
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        check_flag("prefix_cache", self.prefix_cache)


class Setup:
    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        num_ranks: int,
        parallel: str = "tensor",
        dtype: torch.dtype | str | None = None,
        random_weights: bool = False,
        quantize: str | None = None,
        quantize_activations: bool = True,
        invariant: bool = False,
        *,
        rebalance_every: int | None = None,
        redundant_experts: int = 0,
    ) -> None:
        """Reads no weight file, so it is quick even for a model that is still to be downloaded."""
        check_positive("ranks", num_ranks)
        if dtype is not None and dtype not in (*DTYPES, *DTYPES.values()):
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
        if quantize not in (None, *POLICIES):
            raise ValueError(f"quantize must be one of {', '.join(POLICIES)}, not {quantize!r}")
        check_flag("quantize_activations", quantize_activations)
        check_flag("invariant", invariant)
        _check_rebalancing(parallel, rebalance_every, redundant_experts)
        self.rebalance_every, self.redundant_experts = rebalance_every, redundant_experts
        self.quantize, self.quantize_activations, self.invariant = quantize, quantize_activations, invariant
        self.num_ranks, self.parallel, self.random_weights = num_ranks, parallel, random_weights
        self.checkpoint = Checkpoint.open(name_or_folder)
        self.dtype = DTYPES[dtype] if isinstance(dtype, str) else dtype or self.checkpoint.dtype
        self._reader = reader_for(self.checkpoint.config)
        if self._reader and quantize:
            raise ValueError(
                f"the checkpoint is quantised already, as {self._reader.format}; quantize is for plain ones"
            )
        model, weights = self._build(Shard(parallel, 0, num_ranks), _META, random_weights=True)
        if rebalance_every and not model.dispatched_experts:
            raise ValueError("rebalance_every moves experts, but this model has none")
        self.weight_bytes = weights.num_bytes
        self.context = self.checkpoint.config.count("max_position_embeddings")
        self.codec = Codec(self.checkpoint.folder, model.vocabulary.size, self.context)

    @functools.cached_property  # so that it travels to the ranks, which load no tokenizer
    def eos_ids(self) -> frozenset[int]:
        """Those of generation_config.json. If it has none, the config and the tokenizer may each know only one."""
        stated = self.checkpoint.generation_config.items("eos_token_id", int)
        return frozenset(stated or [*self.checkpoint.config.items("eos_token_id", int), *self.codec.eos_ids])

    @property
    def lexicon(self) -> Lexicon:
        return Lexicon(self.checkpoint.folder / "tokenizer.json", self.codec.vocab_size, tuple(sorted(self.eos_ids)))

    def __repr__(self) -> str:
        """Without the folder, which may differ between hosts."""
        options = f"{self.random_weights=}, {self.quantize=}, {self.quantize_activations=}, {self.invariant=}".replace(
            "self.", ""
        )
        moving = f"rebalance_every={self.rebalance_every}, redundant_experts={self.redundant_experts}"
        return f"Setup({self.checkpoint.config}, {self.parallel}, {self.dtype}, {options}, {moving})"

    def check_weights(self) -> None:
        """Download any that are missing, then check each file's length and each tensor's name and shape."""
        if not self.random_weights:
            self.checkpoint.download_weights()
            ranks = range(self.num_ranks if self.parallel == "data" else 1)
            sizes = [
                self._build(Shard(self.parallel, rank, self.num_ranks), _META, False)[1].num_bytes for rank in ranks
            ]
            if self._reader:  # only the tensors tell which layers are quantised
                self.weight_bytes = sizes[0]

    def on_ranks(self, num_ranks: int) -> "Setup":
        """The same model for another number of ranks, if that divides it."""
        other = copy.copy(self)
        other.num_ranks, shard = num_ranks, Shard(self.parallel, 0, num_ranks)
        other.weight_bytes = self._build(shard, _META, self.random_weights or not self._reader)[1].num_bytes
        return other

    def outline(self) -> tuple[Decoder, Weights]:
        """The whole model without data, and what counted its size."""
        return self._build(Shard("tensor", 0, 1), _META, self.random_weights or not self._reader)

    def load(self, group: Group, on_bytes: Callable[[int], None] | None = None) -> tuple[Decoder, int]:
        """This rank's shard, and its size in bytes."""
        shard = Shard(self.parallel, group.rank, group.size, group)
        model, weights = self._build(shard, group.device, self.random_weights, on_bytes)
        return model, weights.num_bytes

    def _build(
        self, shard: Shard, device: torch.device, random_weights: bool, on_bytes: Callable[[int], None] | None = None
    ) -> tuple[Decoder, Weights]:
        tensors = RandomTensors(device) if random_weights else StoredTensors(self.checkpoint.weight_files())
        policy = POLICIES[self.quantize] if self.quantize else {}
        if self._reader and random_weights:
            policy = as_published(self._reader.format)
        quantization = Quantization(self._reader, policy, self.quantize_activations)
        weights = Weights(tensors, device, self.dtype, quantization, self.invariant, on_bytes)
        redundant_experts = self.redundant_experts if self.rebalance_every else None
        shard = replace(shard, invariant=self.invariant, redundant_experts=redundant_experts)
        return build_model(self.checkpoint.config, weights, shard), weights


def open_checkpoint(name_or_folder: str | os.PathLike[str], revision: str | None, group: Group | None) -> Checkpoint:
    """Collective: rank 0's snapshot on every rank, though hosts may have cached different commits of one branch."""
    checkpoint, call = Checkpoint.open(name_or_folder, revision), "choosing the model's snapshot"
    if group is None or group.size == 1:
        return checkpoint
    choices = gather(group, [checkpoint.hub_name, revision or "main", checkpoint.commit], call)
    if not (from_hub := {rank: choice for rank, choice in enumerate(choices) if choice[0]}):
        return checkpoint
    name, asked, commit = from_hub[first := min(from_hub)]
    for rank, (other_name, other_asked, other_commit) in from_hub.items():
        if other_commit != commit and (other_name, other_asked) != (name, asked):
            raise ValueError(f"rank {rank} and rank {first} were given different models or revisions")
    return checkpoint if checkpoint.commit in (None, commit) else Checkpoint.open(name, commit)


def _check_rebalancing(parallel: str, every: int | None, redundant_experts: int) -> None:
    _check_integer("redundant_experts", redundant_experts, 0)
    if every is not None:
        check_positive("rebalance_every", every)
    if (every or redundant_experts) and parallel == "tensor":
        raise ValueError(
            "rebalance_every and redundant_experts are for parallel='data'. In tensor mode every rank holds a part of "
            "every expert, so the load is even already"
        )
    if redundant_experts and not every:
        raise ValueError("redundant_experts needs rebalance_every, which finds out which experts to replicate")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")


def check_positive(name: str, value: object) -> None:
    _check_integer(name, value, 1)


def _check_integer(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")

"""The interface for generation."""

import contextlib
import dataclasses
import itertools
import os
import secrets
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any

import torch

from crossrank.checks import check_memory
from crossrank.engine.chat import ChatOptions
from crossrank.engine.client import Client
from crossrank.engine.handle import Handle
from crossrank.engine.ordered import in_order
from crossrank.engine.outputs import Output
from crossrank.engine.params import SamplingParams
from crossrank.engine.progress import show_progress
from crossrank.engine.ranks import GroupRanks, OwnRanks
from crossrank.engine.request import Job
from crossrank.engine.setup import Limits, Setup, check_flag, check_positive, open_checkpoint
from crossrank.engine.stats import Usage
from crossrank.engine.text import Prompt
from crossrank.runtime.group import Group

Params = SamplingParams | Iterable[SamplingParams] | None


@dataclasses.dataclass
class Internals:
    """What the commands, the server and the benchmarks may use of an LLM, as `llm.internals`. It isn't public."""

    client: Client
    usage_before: Usage = Usage()

    @property
    def usage(self) -> Usage:
        """Since the latest `generate` or `stream` began."""
        return self.client.stats.usage.since(self.usage_before)

    def run(self, jobs: Iterator[Job], on_text: Callable[[int, str], object] | None) -> Iterator[Output]:
        self.usage_before = self.client.stats.usage
        return in_order(self.client, jobs, on_text)


class LLM:
    """A model from a folder or the Hugging Face hub, loaded in `ranks` new processes.

    `parallel="tensor"` splits every layer; with `"data"` each rank serves its own sequences and holds whole experts.
    Given a `group`, its processes and device are used instead, and each of them must make the same calls.
    `max_batch` sequences run at once, in a cache of `cache_tokens`, and a step takes `prefill_chunk` prompt tokens; in
    data mode those count for each rank. With `prefix_cache`, a prompt that begins like an earlier sequence reuses its
    cache. `revision` is a branch, a tag or a commit of a model on the hub.

    A quantised checkpoint stays packed, and `quantize="int8"`, "int4" or "fp8" converts a plain one while loading.
    Products with such weights may round 16-bit activations to 8 bits, unless `quantize_activations` is false.

    If `invariant`, a request's logits have the same bits in any batch, and on any number of ranks in either mode.
    With `survive`, the loss of a rank only pauses the requests, while the others share out the model again.

    In data mode experts move to where the load is after every `rebalance_every` steps, and each layer has up to
    `redundant_experts` further replicas of its busiest ones.

    Any thread may call `generate`, `stream` or `submit` at any time, and all their requests share the steps.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        ranks: int = 2,
        device: str | torch.device | None = None,
        dtype: torch.dtype | str | None = None,
        parallel: str = "tensor",
        *,
        group: Group | None = None,
        random_weights: bool = False,
        max_batch: int | None = None,
        prefill_chunk: int | None = None,
        cache_tokens: int | None = None,
        mps: bool = False,
        timeout: float = 600.0,
        progress: bool = False,
        revision: str | None = None,
        prefix_cache: bool = False,
        quantize: str | None = None,
        quantize_activations: bool = True,
        invariant: bool = False,
        survive: bool = False,
        rebalance_every: int | None = None,
        redundant_experts: int = 0,
    ) -> None:
        check_flag("survive", survive)
        if survive and group is not None:
            raise ValueError("survive is for ranks that the LLM starts; after an error of your own group, regroup it")
        size = ranks if group is None else group.size
        limits = Limits(max_batch, prefill_chunk, cache_tokens, prefix_cache)
        checkpoint = open_checkpoint(name_or_folder, revision, group)
        setup = Setup(
            checkpoint, size, parallel, dtype, random_weights, quantize, quantize_activations, invariant,
            rebalance_every=rebalance_every, redundant_experts=redundant_experts,
        )  # fmt: skip
        setup.check_weights()
        _ = setup.eos_ids  # a damaged tokenizer shows before any rank starts
        with show_progress("loading the weights", setup.weight_bytes, "B", progress) as on_bytes:
            ranks_ = OwnRanks(size, device, mps, timeout, survive) if group is None else GroupRanks(group)
            with contextlib.ExitStack() as undo:
                undo.callback(ranks_.close)
                self.internals = Internals(Client(ranks_, setup, limits, on_bytes))
                undo.pop_all()
        self._close = weakref.finalize(self, self.internals.client.close)

    def generate(
        self,
        prompts: str | Iterable[Prompt],
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        top_p: float = 1.0,
        seed: int | None = None,
        raw: bool = False,
        on_text: Callable[[int, str], object] | None = None,
        params: Params = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[Output]:
        """An output for each prompt: a text, a list of token ids, or a list of chat messages.

        A text goes through the model's chat template unless `raw`, and so do `tools` and `chat_template_kwargs`.
        Temperature 0 is greedy, and a `seed` repeats a sampled result. `params` replaces those settings, with one
        `SamplingParams` for all prompts or one for each. `on_text(index, piece)` gets each prompt's text as it grows.
        All prompts are checked first.
        """
        settings = self._settings(params, max_new_tokens, temperature, ignore_eos, top_p, seed)
        jobs = list(self._jobs(prompts, settings, raw, ChatOptions(tools, chat_template_kwargs)))
        return list(self._outputs(iter(jobs), on_text))

    def stream(
        self,
        prompts: str | Iterable[Prompt],
        *,
        max_new_tokens: int = 64,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        top_p: float = 1.0,
        seed: int | None = None,
        raw: bool = False,
        on_text: Callable[[int, str], object] | None = None,
        params: Params = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Iterator[Output]:
        """`generate` in fixed memory: prompts are read as places fall free, and outputs come in the same order.

        A bad prompt raises its error after the outputs of all those before it.
        """
        settings = self._settings(params, max_new_tokens, temperature, ignore_eos, top_p, seed)
        return self._outputs(self._jobs(prompts, settings, raw, ChatOptions(tools, chat_template_kwargs)), on_text)

    def submit(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        raw: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> Handle:
        """Start one request beside whatever is running, and return at once. A bad one raises here."""
        client = self.internals.client
        ids = self._encode(prompt, raw, ChatOptions(tools, chat_template_kwargs))
        job = client.make_job(ids, SamplingParams() if params is None else _checked(params))
        return client.submit([job], live=True, owner=self)[0]

    def close(self) -> None:
        """End the ranks that this LLM started, and free its memory. Unfinished requests raise a ValueError."""
        self._close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _outputs(self, jobs: Iterator[Job], on_text: Callable[[int, str], object] | None) -> Iterator[Output]:
        """A generator, so that an unfinished stream keeps its LLM, and with it the ranks."""
        yield from self.internals.run(jobs, on_text)

    def _encode(self, prompt: Prompt, raw: bool, chat: ChatOptions) -> list[int]:
        ids = self.internals.client.codec.encode(prompt, raw=raw, chat=chat)
        for name in self.internals.client.codec.unused_variables(chat):
            warnings.warn(f"the model's chat template doesn't use {name!r}, so it has no effect", stacklevel=3)
        return ids

    def _settings(
        self, params: Params, max_new_tokens: int, temperature: float, ignore_eos: bool, top_p: float, seed: int | None
    ) -> "_Settings":
        """Under the keywords' one seed, each prompt is a sample of its own."""
        if isinstance(max_new_tokens, SamplingParams):
            raise TypeError("pass the SamplingParams by keyword, as params=")
        check_positive("max_new_tokens", max_new_tokens)
        shared = SamplingParams(max_new_tokens, temperature, top_p=top_p, seed=seed, ignore_eos=bool(ignore_eos))
        self.internals.client.check_open()
        if params is None:
            if seed is None and temperature:
                shared = dataclasses.replace(shared, seed=self.internals.client.ranks.agree_on(secrets.randbits(62)))
            return _Settings(zip(itertools.repeat(shared), itertools.count()), one_each=False)
        if shared != SamplingParams():
            raise ValueError("with params, max_new_tokens, temperature, ignore_eos, top_p and seed belong inside it")
        if isinstance(params, Iterable) and not isinstance(params, str | Mapping):
            return _Settings(((_checked(each), 0) for each in params), one_each=True)
        return _Settings(itertools.repeat((_checked(params), 0)), one_each=False)

    def _jobs(
        self, prompts: str | Iterable[Prompt], settings: "_Settings", raw: bool, chat: ChatOptions
    ) -> Iterator[Job]:
        client = self.internals.client
        if isinstance(prompts, Mapping):
            raise TypeError("prompts is a list of prompts, and a chat is a list of messages: pass [[message]]")
        if isinstance(prompts, torch.Tensor):
            check_memory("prompts", prompts)
        for index, prompt in enumerate([prompts] if isinstance(prompts, str) else prompts):
            if isinstance(prompt, int | Mapping):
                raise TypeError("prompts is a list of prompts, so put one list of ids or messages inside another list")
            try:
                if (setting := next(settings.each, None)) is None:
                    raise ValueError("params has no entry for it")
                job = client.make_job(self._encode(prompt, raw, chat), *setting)
            except (TypeError, ValueError) as error:
                raise (TypeError if isinstance(error, TypeError) else ValueError)(f"prompt {index}: {error}") from None
            yield job
        if settings.one_each and next(settings.each, None):
            raise ValueError("params has more entries than there are prompts")


@dataclasses.dataclass(frozen=True)
class _Settings:
    each: Iterator[tuple[SamplingParams, int]]  # with the number of the sample
    one_each: bool


def _checked(params: object) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise TypeError(f"params must be a SamplingParams, not {type(params).__name__}")
    return params

"""The interface for generation."""

import contextlib
import itertools
import os
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import TracebackType
from typing import Any

import torch

from crossrank.checks import check_memory
from crossrank.engine import ranks as calls
from crossrank.engine.progress import show_progress
from crossrank.engine.ranks import GroupRanks, OwnRanks
from crossrank.engine.sampling import Sampling
from crossrank.engine.scheduler import Request
from crossrank.engine.setup import Limits, Setup, check_positive, open_checkpoint
from crossrank.engine.text import Codec, Prompt, TextStreams
from crossrank.engine.worker import Usage
from crossrank.runtime.group import Group


@dataclass(frozen=True)
class Output:
    """The new tokens only. `finish_reason` is "stop" after an end token, which `text` leaves out, or else "length"."""

    text: str
    token_ids: list[int]
    finish_reason: str
    num_prompt_tokens: int


@dataclass
class Internals:
    """What the commands and the benchmarks may use of an LLM, as `llm.internals`. It isn't public."""

    codec: Codec
    usage: Usage  # of the latest call
    ranks: OwnRanks | GroupRanks | None  # None once closed


class LLM:
    """A model from a folder or the Hugging Face hub, loaded in `ranks` new processes.

    `parallel="tensor"` splits every layer; with `"data"` each rank serves its own sequences and holds whole experts.
    Given a `group`, its processes and device are used instead, and each of them must make the same calls.
    `max_batch` sequences run at once, in a cache of `cache_tokens`, and a prefill step takes `prefill_chunk` tokens; in
    data mode those count for each rank. `revision` is a branch, a tag or a commit of a model on the hub.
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
    ) -> None:
        size = ranks if group is None else group.size
        limits = Limits(max_batch, prefill_chunk, cache_tokens)
        setup = Setup(open_checkpoint(name_or_folder, revision, group), size, parallel, dtype, random_weights)
        setup.check_weights()
        self._eos_ids, self._current_run = setup.eos_ids, object()
        self._lock, self._in_call = threading.RLock(), False
        with show_progress("loading the weights", setup.weight_bytes, "B", progress) as on_bytes:
            ranks_ = OwnRanks(size, device, mps, timeout) if group is None else GroupRanks(group)
            with contextlib.ExitStack() as undo:
                undo.callback(ranks_.close)
                setup.codec.context, self._max_running = ranks_.call(calls.load, setup, limits, report=on_bytes)
                undo.pop_all()
        self.internals = Internals(setup.codec, Usage(), ranks_)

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
    ) -> list[Output]:
        """An output for each prompt: a text, a list of token ids, or a list of chat messages.

        A text goes through the model's chat template unless `raw`. Temperature 0 is greedy, and a `seed` repeats a
        sampled result. `on_text(index, piece)` gets each prompt's text as it grows. All prompts are checked first.
        """
        options = _Options(max_new_tokens, temperature, ignore_eos, top_p, seed, on_text)
        with self._lock:
            return list(self._outputs(iter(list(self._requests(prompts, max_new_tokens, raw))), options))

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
    ) -> Iterator[Output]:
        """`generate` in fixed memory: prompts are read as places fall free, and outputs come in the same order.

        A bad prompt raises its error after the outputs of all those before it.
        """
        options = _Options(max_new_tokens, temperature, ignore_eos, top_p, seed, on_text)
        return self._outputs(self._requests(prompts, max_new_tokens, raw), options)

    def close(self) -> None:
        """End the ranks that this LLM started, and free its memory."""
        ranks, self.internals.ranks = self.internals.ranks, None
        if ranks is not None:
            with self._lock:  # another thread's call raises once one of its requests has finished
                ranks.close()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _requests(self, prompts: str | Iterable[Prompt], max_new_tokens: int, raw: bool) -> Iterator[Request]:
        if isinstance(prompts, Mapping):
            raise TypeError("prompts is a list of prompts, and a chat is a list of messages: pass [[message]]")
        if isinstance(prompts, torch.Tensor):
            check_memory("prompts", prompts)
        for index, prompt in enumerate([prompts] if isinstance(prompts, str) else prompts):
            if isinstance(prompt, int | Mapping):
                raise TypeError("prompts is a list of prompts, so put one list of ids or messages inside another list")
            try:
                ids = self.internals.codec.encode(prompt, raw=raw)
            except (TypeError, ValueError) as error:
                raise type(error)(f"prompt {index}: {error}") from None
            yield Request(index, ids, min(max_new_tokens, self.internals.codec.context + 1 - len(ids)))

    def _outputs(self, requests: Iterator[Request], options: "_Options") -> Iterator[Output]:
        with self._lock:
            if self._in_call:
                raise ValueError("this thread is already in a call on the LLM, so a callback can't make another")
            run = self._current_run = object()
            seed = self._ranks_for(run).agree_on(secrets.randbits(62)) if options.seed is None else options.seed
            stop_ids = frozenset() if options.ignore_eos else self._eos_ids
            self._call(run, calls.begin, Sampling(options.temperature, options.top_p, seed), sorted(stop_ids))
        text = TextStreams(self.internals.codec, stop_ids, options.on_text) if options.on_text else None
        num_running, next_index, early = 0, 0, dict[int, Output]()
        refusals: list[Exception] = []
        requests = _until_refused(requests, refusals)
        while (new := list(itertools.islice(requests, 2 * self._max_running - num_running))) or num_running:
            finished, self.internals.usage = self._call(run, calls.advance, new, report=text.push if text else None)
            num_running += len(new) - len(finished)
            for request in finished:
                if text:
                    text.finish(request.index)
                early[request.index] = self._output(request)
            while next_index in early:
                yield early.pop(next_index)
                next_index += 1
        if refusals:
            raise refusals[0]

    def _output(self, request: Request) -> Output:
        assert request.finish_reason
        text = self.internals.codec.decode(request.tokens[:-1] if request.finish_reason == "stop" else request.tokens)
        return Output(text, request.tokens, request.finish_reason, len(request.prompt))

    def _call(self, run: object, function: Callable[..., Any], *args: Any, report: calls.Report = None) -> Any:
        with self._lock:
            try:
                self._in_call = True
                return self._ranks_for(run).call(function, *args, report=report)
            finally:
                self._in_call = False

    def _ranks_for(self, run: object) -> OwnRanks | GroupRanks:
        if self.internals.ranks is None:
            raise ValueError("this LLM has been closed")
        if run is not self._current_run:
            raise ValueError("this stream was ended by a later call; an LLM serves one call at a time")
        return self.internals.ranks


def _until_refused(requests: Iterator[Request], refusals: list[Exception]) -> Iterator[Request]:
    try:
        yield from requests
    except (TypeError, ValueError) as error:
        refusals.append(error)


@dataclass(frozen=True)
class _Options:
    max_new_tokens: int
    temperature: float
    ignore_eos: bool
    top_p: float
    seed: int | None
    on_text: Callable[[int, str], object] | None

    def __post_init__(self) -> None:
        check_positive("max_new_tokens", self.max_new_tokens)
        Sampling(self.temperature, self.top_p, 0 if self.seed is None else self.seed)

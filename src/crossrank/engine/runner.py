"""Carries out the scheduler's steps on one rank. Sampled tokens stay on the device as the next step's inputs."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from crossrank.collectives import all_gather, broadcast
from crossrank.engine import mixed, scoring
from crossrank.engine.cache.storage import Storage
from crossrank.engine.grammar import Lexicon
from crossrank.engine.inputs import Inputs, StepInputs
from crossrank.engine.replay import Replayer
from crossrank.engine.request import Chunk, Score, Step
from crossrank.engine.sampler import Sampler
from crossrank.engine.transfers import download
from crossrank.models.batch import Capacity
from crossrank.models.layers.decoder import Decoder
from crossrank.runtime.group import Group
from crossrank.toolchain import target


class Forward(NamedTuple):
    logits: Tensor  # a row for each of this server's chunks that samples
    inputs: StepInputs
    prompt_scores: Sequence[Tensor] = ()


Result = tuple[int | None, Score | None, Sequence[Score]]  # of a chunk: its token, that one's score, and its prompt's


class Runner:
    def __init__(self, model: Decoder, group: Group, capacity: Capacity, lexicon: Lexicon) -> None:
        exchanges = model.prepare(capacity, group.device)
        # Between hosts GPUs pad their batches to one size, which every rank can read from the step.
        self._padding = exchanges if group.internals.network and group.device.type == "cuda" else []
        max_tokens = exchanges[-1].max_tokens if exchanges else None
        self._copies = max_tokens // capacity.step_tokens if max_tokens else 1  # that a token travels as
        self.model, self.replayer = model, Replayer(group, capacity)
        self.sampler = Sampler(model.vocabulary.logit_scale, lexicon)
        self.num_servers = group.size // model.shard.num_parts
        self._group, self._server = group, group.rank // model.shard.num_parts
        self._storage = Storage(model.cache_specs, capacity, group.device)
        self._inputs = Inputs(capacity, group.device)
        self._last_tokens = torch.zeros(capacity.num_seats, dtype=torch.int32, device=group.device)
        self._own_row = self._last_tokens[None]

    def forward(self, step: Step) -> Forward:
        """Queue the model's part of a step. An idle server takes part with no tokens."""
        if not self._padding:
            return self._forward(step, None)
        limit = max(self._most_tokens(share.chunks, step.prefill) for share in step.shares)
        with contextlib.ExitStack() as stack:
            for exchange in self._padding:
                stack.enter_context(exchange.batches_up_to(limit * self._copies))
            return self._forward(step, limit)

    def _most_tokens(self, chunks: Sequence[Chunk], prefill: bool) -> int:
        if not prefill:
            return self.replayer.decode_size(len(chunks))
        num_tokens = sum(chunk.stop - chunk.start for chunk in chunks)
        padded = self.replayer.prefill_size(num_tokens, len(chunks))
        return padded[0] if padded else num_tokens

    def _forward(self, step: Step, limit: int | None) -> Forward:
        chunks, restores, saves = step.shares[self._server]
        self._storage.copy_states(restores)
        if step.prefill and any(chunk.scored for chunk in chunks):
            inputs = self._inputs.for_prefill(chunks, None)
            hidden, count = self._hidden(inputs), len(inputs.sample_seats)
            prompt_scores = scoring.score_prompts(self.model.vocabulary, hidden[count:], chunks, scoring.width(step))
            forward = Forward(self.model.vocabulary.logits(hidden[:count]), inputs, prompt_scores)
        else:
            size: tuple[int, int] | int | None
            if step.prefill:
                size = self.replayer.prefill_size(sum(chunk.stop - chunk.start for chunk in chunks), len(chunks))
                inputs = self._inputs.for_prefill(chunks, size)
            else:
                size = self.replayer.decode_size(len(chunks))
                inputs = self._inputs.for_decode(chunks, size)
            splits = step.prefill and target.uses_triton(self._group.device) and mixed.suits_split(chunks)
            run = functools.partial(self._logits, inputs, splits)
            logits = run() if size is None else self.replayer.run((size, limit, splits), run)
            forward = Forward(logits[: len(inputs.sample_seats)], inputs)
        self._storage.copy_states(saves)
        return forward

    def sample(self, step: Step, forward: Forward) -> Callable[[], list[list[Result]]]:
        """Queue the rest. The function returned waits for it, and must be called before the next `sample`."""
        (logits, inputs, prompt_scores), width = forward, scoring.width(step)
        requests = [chunk.request for chunk in step.shares[self._server].chunks if chunk.samples]
        scores = [*prompt_scores]
        if requests:
            logprobs = scoring.of_rows(logits, requests, self.model.vocabulary.logit_scale) if width >= 0 else None
            is_exact = self.sampler.choose(logits, requests, inputs.sample_seats, self._last_tokens)
            if not is_exact and self.model.shard.num_parts > 1:
                broadcast(self._last_tokens, self._group, 0)  # two kinds of processor may round exp differently
            if logprobs is not None:
                rows, values = logprobs
                scores.append(scoring.table(values, self._last_tokens[inputs.sample_seats[rows]], width))
        tensors = [self._own_row]
        if width >= 0:
            tensors.append(scoring.joined(scores, step, logits.device)[None])
        if self.num_servers > 1:
            tensors = [all_gather(tensor, self._group) for tensor in tensors]
        return functools.partial(self._results, step, download(tensors))

    def _results(self, step: Step, wait: Callable[[], list[Tensor]]) -> list[list[Result]]:
        tokens, *tables = wait()
        self._group.check()
        results: list[list[Result]] = []
        for server, (share, by_seat) in enumerate(zip(step.shares, tokens.tolist(), strict=True)):
            chosen = [by_seat[chunk.seat] if chunk.samples else None for chunk in share.chunks]
            if tables:
                results.append(list(zip(chosen, *scoring.read(tables[0][server], share.chunks, chosen), strict=True)))
            else:
                results.append([(token, None, ()) for token in chosen])
        return results

    def _logits(self, inputs: StepInputs, splits: bool) -> Tensor:
        if splits:
            inputs = inputs._replace(batch=mixed.split(inputs.batch, inputs.tokens))
        return self.model.vocabulary.logits(self._hidden(inputs))

    def _hidden(self, inputs: StepInputs) -> Tensor:
        if inputs.batch.starts is None:
            tokens = self._last_tokens[inputs.batch.state_seats]
        else:
            tokens = torch.where(inputs.tokens < 0, self._last_tokens[inputs.token_seats], inputs.tokens)
        return self.model(tokens, inputs.batch, self._storage.layers)

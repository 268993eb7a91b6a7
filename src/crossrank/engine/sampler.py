"""Applies each request's settings to its row of logits, on the device, and has the next tokens chosen."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from crossrank.engine import sampling
from crossrank.engine.grammar import Lexicon, Matcher
from crossrank.engine.request import Request
from crossrank.engine.transfers import upload


class Sampler:
    """The logits that it gets are still to be multiplied by `logit_scale`, so what it adds is divided by that."""

    def __init__(self, logit_scale: float, lexicon: Lexicon) -> None:
        self._logit_scale, self._lexicon = logit_scale, lexicon
        self._matchers: dict[Request, Matcher] = {}
        self._penalties: dict[Request, _Penalties] = {}

    def choose(self, logits: Tensor, requests: Sequence[Request], seats: Tensor, tokens: Tensor) -> bool:
        """Sets `tokens` by seat, and overwrites `logits`. Returns whether any processor would have chosen the same."""
        penalised, constrained, narrowed, is_greedy = {}, {}, {}, True
        for row, request in enumerate(requests):
            params = request.job.params
            is_greedy &= params.temperature == 0
            if request.finish_reason:  # since the step was planned
                continue
            penalises = params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1
            if penalises or params.logit_bias:
                penalised[row] = request
            if request.job.grammar:
                constrained[row] = request
            if params.temperature and (params.min_p or 0 < params.top_k < logits.shape[1]):
                narrowed[row] = request
        for adjust, chosen in (self._penalise, penalised), (self._constrain, constrained), (self._narrow, narrowed):
            if chosen:
                adjust(logits, chosen)
        if is_greedy:
            sampling.choose_best(logits, seats, tokens)
        else:
            settings = [sampling.settings(request.job.params, self._logit_scale) for request in requests]
            draws = [sampling.draw(*request.job.seed, len(request.tokens)) for request in requests]
            device = logits.device
            sampling.sample(
                logits, upload(settings, np.float32, device), upload(draws, np.int32, device), seats, tokens
            )
        return is_greedy and not constrained

    def forget(self, request: Request) -> None:
        self._matchers.pop(request, None)
        self._penalties.pop(request, None)

    def _penalise(self, logits: Tensor, requests: dict[int, Request]) -> None:
        places, numbers = [], []
        for row, request in requests.items():
            if request not in self._penalties:
                self._penalties[request] = _Penalties(request)
            tokens, factors, terms = self._penalties[request].current()
            places.append(np.stack([np.full_like(tokens, row), tokens]))
            numbers.append(np.stack([factors, terms / self._logit_scale]))
        index = tuple(upload(np.concatenate(places, axis=1), np.int64, logits.device))
        factor, term = upload(np.concatenate(numbers, axis=1), np.float32, logits.device)
        values = logits[index]
        logits[index] = torch.where(values > 0, values / factor, values * factor) + term

    def _constrain(self, logits: Tensor, requests: dict[int, Request]) -> None:
        for request in requests.values():
            if request not in self._matchers and request.job.grammar:
                self._matchers[request] = Matcher(self._lexicon, request.job.grammar, len(request.job.prompt))
        masks = np.stack([self._matchers[request].allowed(request.tokens) for request in requests.values()])
        rows, packed = upload(list(requests), np.int64, logits.device), upload(masks, np.uint8, logits.device)
        bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
        logits[rows] = logits[rows].masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)

    def _narrow(self, logits: Tensor, requests: dict[int, Request]) -> None:
        """min_p and top_k each set a floor, and tokens that tie with it stay."""
        params = [request.job.params for request in requests.values()]
        counts = [each.top_k if each.top_k < logits.shape[1] else 0 for each in params]
        gaps = [math.log(p.min_p) * p.temperature / self._logit_scale if p.min_p else -math.inf for p in params]
        rows, last = upload([list(requests), [count - 1 for count in counts]], np.int64, logits.device)
        values, last = logits[rows], last[:, None]
        best = values.topk(max(1, *counts)).values
        floors = best[:, :1] + upload(np.maximum(gaps, -1e38), np.float32, logits.device)[:, None]
        floors = torch.where(last < 0, floors, floors.maximum(best.gather(1, last.clamp(min=0))))
        logits[rows] = values.masked_fill_(values < floors, -math.inf)


class _Penalties:
    """The tokens whose logits one request changes. Only the repetition penalty counts those of the prompt."""

    def __init__(self, request: Request) -> None:
        self._request, self._params = request, request.job.params
        self._num_counted, self._counts = len(request.job.prompt), Counter[int]()
        self._columns: dict[int, int] = {}
        self._table = np.empty((3, 64))  # tokens, factors, terms
        for token in set(request.job.prompt) if self._params.repetition_penalty != 1 else ():
            self._set(token, self._params.repetition_penalty, 0)
        for token in (self._params.logit_bias or {}).keys() - self._columns.keys():
            self._set(token, 1, 0)

    def current(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Tokens, what divides each one's logit (or multiplies a negative one), and what is then added."""
        params = self._params
        for token in self._request.tokens[self._num_counted :]:
            self._counts[token] += 1
            penalty = params.presence_penalty + params.frequency_penalty * self._counts[token]
            self._set(token, params.repetition_penalty, penalty)
        self._num_counted = len(self._request.tokens)
        tokens, factors, terms = self._table[:, : len(self._columns)]
        return tokens, factors, terms

    def _set(self, token: int, factor: float, penalty: float) -> None:
        if (column := self._columns.setdefault(token, len(self._columns))) == self._table.shape[1]:
            self._table = np.concatenate([self._table, self._table], axis=1)
        self._table[:, column] = token, factor, (self._params.logit_bias or {}).get(token, 0) - penalty

"""Log-probabilities, computed on the device.

A server's step gives one float32 table. It has a row for each scored prompt token, then one for each new token that
wants it, in the chunks' order: the token's own value, the `width` best values, and the tokens of those.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from crossrank.engine.request import Chunk, Request, Score, Step
from crossrank.engine.transfers import upload
from crossrank.models.layers.vocabulary import Vocabulary

MOST_LOGITS = 1 << 24  # of a prompt at one time
_BLOCK = 64  # tokens


def width(step: Step) -> int:
    """The most alternatives that any row of any server has, or -1 if there is no row."""
    return max((count for share in step.shares for _, count in _blocks(share.chunks)), default=-1)


def score_prompts(vocabulary: Vocabulary, hidden: Tensor, chunks: Sequence[Chunk], width: int) -> list[Tensor]:
    """From the hidden states of the chunks' scored positions, a few rows of logits at a time."""
    following = [chunk.request.job.prompt[position + 1] for chunk in chunks for position in chunk.scored]
    tokens, count = upload(following, np.int64, hidden.device), max(1, MOST_LOGITS // vocabulary.size)
    return [
        table(_log_softmax(vocabulary.logits(rows), vocabulary.logit_scale), targets, width)
        for rows, targets in zip(hidden.split(count), tokens.split(count), strict=True)
    ]


def of_rows(logits: Tensor, requests: Sequence[Request], logit_scale: float) -> tuple[Tensor, Tensor] | None:
    """The rows whose requests want log-probabilities, and all of theirs."""
    if not (wanted := [row for row, request in enumerate(requests) if request.job.params.logprobs is not None]):
        return None
    rows = upload(wanted, np.int64, logits.device)
    return rows, _log_softmax(logits[rows], logit_scale)


def table(logprobs: Tensor, tokens: Tensor, width: int) -> Tensor:
    own = logprobs.gather(1, tokens.long().clamp(min=0)[:, None])
    if not width:
        return own
    best = _best_tokens(logprobs, width)
    return torch.cat([own, logprobs.gather(1, best), best.float()], dim=1)


def joined(tables: list[Tensor], step: Step, device: torch.device) -> Tensor:
    """Padded to the size of the longest server's, for an all-gather."""
    num_rows = max(sum(rows for rows, _ in _blocks(share.chunks)) for share in step.shares)
    padding = torch.zeros(num_rows - sum(map(len, tables)), 1 + 2 * width(step), dtype=torch.float32, device=device)
    return torch.cat([*tables, padding])


def read(
    table: Tensor, chunks: Sequence[Chunk], chosen: Sequence[int | None]
) -> tuple[list[Score | None], list[list[Score]]]:
    """For each chunk, the score of its chosen token, and those of its prompt tokens."""
    rows, width = iter(table.tolist()), table.shape[1] // 2

    def take(token: int, count: int) -> Score:
        row = next(rows)
        return token, row[0], {int(row[1 + width + n]): row[1 + n] for n in range(count)}

    jobs = [chunk.request.job for chunk in chunks]
    prompt_scores = [
        [take(job.prompt[position + 1], job.params.prompt_logprobs or 0) for position in chunk.scored]
        for chunk, job in zip(chunks, jobs, strict=True)
    ]
    scores = [
        None if token is None or job.params.logprobs is None else take(token, job.params.logprobs)
        for token, job in zip(chosen, jobs, strict=True)
    ]
    return scores, prompt_scores


def _blocks(chunks: Sequence[Chunk]) -> Iterator[tuple[int, int]]:
    """Numbers of rows, each with its number of alternatives."""
    for chunk in chunks:
        params = chunk.request.job.params
        if chunk.scored:
            yield len(chunk.scored), params.prompt_logprobs or 0
        if chunk.samples and params.logprobs is not None:
            yield 1, params.logprobs


def _log_softmax(logits: Tensor, logit_scale: float) -> Tensor:
    """Padded with -inf to whole blocks: on CUDA, PyTorch orders a row's sum by that row's alignment."""
    num_rows, size = logits.shape
    if size % _BLOCK or logit_scale != 1 or logits.storage_offset():
        padded = logits.new_empty(num_rows, size + -size % _BLOCK)
        torch.mul(logits, logit_scale, out=padded[:, :size])
        padded[:, size:] = -math.inf
        logits = padded
    return logits.log_softmax(1)


def _best_tokens(logprobs: Tensor, count: int) -> Tensor:
    """Best first, and the lower of two that tie. They lie in the `count` blocks with the best maxima."""
    maxima = logprobs.unflatten(1, (-1, _BLOCK)).amax(2)
    blocks = _best_ids(maxima, torch.arange(maxima.shape[1], device=maxima.device), min(count, maxima.shape[1]))
    tokens = torch.arange(_BLOCK, device=maxima.device).add(blocks[:, :, None], alpha=_BLOCK).flatten(1)
    return _best_ids(logprobs.gather(1, tokens), tokens, count)


def _best_ids(logprobs: Tensor, ids: Tensor, count: int) -> Tensor:
    """`topk` settles ties by its count and its number of rows, so it gets keys that all differ: magnitude, then id."""
    keys = ids.add(logprobs.abs().view(torch.int32), alpha=1 << 32)
    return keys.topk(count, largest=False).values & 0xFFFFFFFF

"""Log-probabilities, computed on the device.

A server's step gives one float32 table. It has a row for each scored prompt token, then one for each new token that
wants it, in the chunks' order: the token's own value, the `width` best values, and the tokens of those.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from crossrank.engine.request import Chunk, Request, Score, Step
from crossrank.engine.transfers import upload
from crossrank.models.layers.vocabulary import Vocabulary

MOST_LOGITS = 1 << 24  # of a prompt at one time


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
    best, best_tokens = logprobs.topk(width)
    return torch.cat([logprobs.gather(1, tokens.long().clamp(min=0)[:, None]), best, best_tokens.float()], dim=1)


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
    return (logits if logit_scale == 1 else logits * logit_scale).log_softmax(1)

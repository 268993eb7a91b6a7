"""A step that is split into its decoding sequences and its prompts computes the same."""

from unittest import mock

import pytest
import torch
from support import generation
from support.backends import only_triton
from support.checkpoints import tiny_model

from crossrank.engine import mixed
from crossrank.models.batch import Batch


def test_a_sequence_belongs_to_one_part():
    """Two that decode, a prompt, one that decodes after it, and padding."""
    tokens, starts = torch.tensor([-1, -1, 5, 6, 7, -1, 0, 0]), torch.tensor([0, 1, 2, 5, 6, 6])
    lengths, seats, table = torch.tensor([9, 8, 3, 7, 0]), torch.tensor([3, 1, 0, 2, -1]), torch.arange(5)[:, None]
    decodes, prompts = mixed.split(Batch(tokens, tokens, lengths, seats, table, starts, lengths == 3), tokens).parts
    assert (decodes.lengths.tolist(), decodes.state_seats.tolist()) == ([9, 8, 0, 0, 0], [3, 1, -1, -1, -1])
    assert prompts.starts.tolist() == [2, 5] + [6] * 7
    assert (prompts.lengths.tolist(), prompts.state_seats.tolist()) == ([3, 7] + [0] * 6, [0, 2] + [-1] * 6)
    assert (prompts.page_table[:2, 0].tolist(), prompts.fresh[:2].tolist()) == ([2, 3], [True, False])


def logits_and_splits(group, folder, least_decodes):
    settings = {"dtype": "float32", "max_batch": 2, "prefill_chunk": 4}
    with (
        mock.patch.object(mixed, "_LEAST_DECODES", least_decodes),
        mock.patch.object(mixed, "split", wraps=mixed.split) as split,
    ):
        prompts = [[1, 2], [3, 4, 5, 6, 7, 8]]
        return generation.generate_with_logits(group, folder, settings, prompts, 2)[1], split.call_count


@pytest.mark.slow
@only_triton
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_the_logits_stay(backend, ranks, family):
    (whole, never), (parts, count) = (ranks(1, logits_and_splits, tiny_model(family).folder, n)[0] for n in (9, 1))
    assert count and not never
    torch.testing.assert_close(parts, whole, rtol=1e-4, atol=1e-4)

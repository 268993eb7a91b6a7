"""One token's joined launches give the logits of the separate ones."""

from unittest import mock

import pytest
import torch
from support import generation
from support.backends import only_triton
from support.checkpoints import tiny_model

from crossrank.models.layers.residual import Residual


def logits(group, folder, joined):
    with mock.patch.object(Residual, "can_project", Residual.can_project if joined else lambda *arguments: False):
        return generation.generate_with_logits(group, folder, {"dtype": "float32"}, [[1]], 2)[1]


@pytest.mark.slow
@only_triton
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", "deepseek_v3"])
def test_the_logits_stay(backend, ranks, family):
    joined, apart = (ranks(1, logits, tiny_model(family).folder, each)[0] for each in (True, False))
    torch.testing.assert_close(joined, apart, rtol=1e-4, atol=1e-4)

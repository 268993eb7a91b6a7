import pytest
import torch
from support.backends import TRITON

from crossrank.bench import Options, ep


def test_the_suite_checks_and_times_each_case():
    tables = list(ep.run(Options(torch.device(TRITON.device), ranks=(2,), quick=True)))
    assert [row.case for row in tables[0].rows] == ["1 token, low latency", "8 tokens, high throughput"]
    for row in tables[0].rows:
        assert row.ours > 0 and row.peers and row.floor > 0
        assert all(words in row.note for words in ("cross ranks", "buffers", "slots by rank"))


@pytest.mark.slow
def test_the_fused_section_checks_and_times_each_size():
    (table,) = ep.run(Options(torch.device(TRITON.device), ranks=(2,), only=("fused",), quick=True))
    assert [row.case for row in table.rows] == ["1 token", "4 tokens"]
    assert all(row.ours > 0 and row.peers["three steps"] > 0 and row.floor > 0 for row in table.rows)

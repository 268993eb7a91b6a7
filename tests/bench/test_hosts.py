import torch
from support.backends import TRITON

from crossrank.bench import Options, hosts


def test_the_suite_checks_and_times_each_case():
    sums, trips = hosts.run(Options(torch.device(TRITON.device), quick=True))
    assert [row.case for row in sums.rows] == ["4 KiB of float32", "1 MiB of bfloat16"]
    assert {"1 token, low latency", "8 tokens, high throughput"} <= {row.case for row in trips.rows}
    assert all(row.ours > 0 and len(row.peers) == 1 for row in (*sums.rows, *trips.rows))

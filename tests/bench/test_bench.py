import json
import os

import pytest
import torch
import torch.distributed as dist
from support.backends import only_numba

from crossrank.bench import Options, peers, timing
from crossrank.bench.report import Row, Table, byte_size
from crossrank.cli import main


def test_samples_are_interleaved_and_buffers_rotated():
    log = []
    candidates = {"a": [lambda: log.append("a0"), lambda: log.append("a1")], "b": lambda: log.append("b")}
    times = timing.compare(candidates, torch.device("cpu"), seconds=1e-9, samples=3)
    assert log[-9:] == ["a0", "a1", "b"] * 3
    assert list(times) == ["a", "b"] and min(times.values()) > 0


def test_a_speedup_is_over_the_best_peer():
    row = Row("case", 2.0, {"slow": 8.0, "fast": 3.0})
    assert Table("times", [row]).speedup(row) == 1.5
    assert Table("rates", [row], unit="tokens/s").speedup(row) == 0.25
    assert Table("alone", []).speedup(Row("case", 2.0)) is None


def test_a_table_is_markdown():
    rows = [Row.of(byte_size(4096), {"ours": 2, "peer": 8}), Row(byte_size(1000), 1200, {"peer": 1200}, floor=10)]
    assert str(Table("Title", rows)).splitlines() == [
        "### Title",
        "",
        "| µs     | crossrank |  peer | speedup | floor |",
        "| ------ | --------: | ----: | ------: | ----: |",
        "| 4 KiB  |      2.00 |  8.00 |   4.00× |       |",
        "| 1000 B |     1,200 | 1,200 |   1.00× |  10.0 |",
        "",
        "Geometric mean of the speedups: 2.00×.",
    ]


def test_sections_are_chosen_by_part_of_their_name():
    everything, some = Options(torch.device("cpu")), Options(torch.device("cpu"), only=("algo",))
    assert everything.wants("types") and not everything.wants("algorithms", by_default=False)
    assert some.wants("algorithms", by_default=False) and not some.wants("types")


def enter_and_leave(group):
    """Returns the stores' files that are left. Ranks leave at different moments, which is what the rounds are for."""
    paths = []
    for _ in range(100):
        with peers.process_group(group, "crossrank"):
            paths.append(dist.distributed_c10d._get_default_store().underlying_store.path)
    timing.gather(None, group)
    return list(filter(os.path.exists, paths))


@only_numba
def test_a_default_group_ends_on_every_rank_and_leaves_no_file(ranks):
    assert ranks(3, enter_and_leave) == [[]] * 3


@pytest.mark.slow
def test_the_collectives_suite_writes_a_report(tmp_path, capfd):
    pytest.importorskip("mpi4py")
    assert main(f"bench collectives --quick --device cpu --report {tmp_path}".split()) == 0
    tables = json.loads((tmp_path / "collectives.json").read_text())["tables"]
    names = {peer for table in tables for row in table["rows"] for peer in row["peers"]}
    assert names == {"Open MPI", "Gloo", "float32"}
    out, page = capfd.readouterr().out, (tmp_path / "collectives.md").read_text()
    assert all(table["title"] in out and table["title"] in page for table in tables)
    assert (tmp_path / "collectives.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"), [("--only nothing", "no section"), ("--ranks 0", "from 1 to 64"), ("--mps", "is for CUDA")]
)
def test_bad_flags(capsys, flags, message):
    assert main(f"bench collectives --device cpu {flags}".split()) == 1
    assert message in capsys.readouterr().err

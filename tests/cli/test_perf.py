"""`crossrank perf`. Most sweeps run on the shared ranks, with settings parsed as the command parses them."""

import argparse
import contextlib
import io
import json
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from support import disposable
from support.backends import only_numba, only_triton

from crossrank import collectives
from crossrank.bench.perf import variables
from crossrank.bench.perf.cases import COLLECTIVES
from crossrank.bench.perf.patterns import Pattern
from crossrank.bench.perf.settings import TYPES, spare_bits
from crossrank.bench.perf.sweep import sweep
from crossrank.cli import main, perf
from crossrank.numerics.formats import OPS, rule_for


def parsed(line):
    parser = argparse.ArgumentParser()
    perf.add_arguments(parser)
    return parser.parse_args(line.split())


def settings(line):
    return perf._settings(parsed(line), variables.read(perf._warn))


def printed(group, settings):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        sweep(group, settings)
    return text.getvalue()


def rows(text):
    return [line.split() for line in text.splitlines() if not line.startswith("#")]


@pytest.fixture
def table(ranks):
    def run(line, size=3, function=printed):
        first, *others = ranks(size, function, settings(line))
        assert not any(others)
        return first

    return run


@only_numba
@pytest.mark.parametrize(
    ("name", "count", "redop", "root", "factor"),
    [
        ("all_reduce", 76800, "sum", "-1", 4 / 3),
        ("all_gather", 25600, "none", "-1", 2 / 3),
        ("reduce_scatter", 25600, "sum", "-1", 2 / 3),
        ("alltoall", 25600, "none", "-1", 2 / 3),
        ("broadcast", 76800, "none", "2", 1),
        ("reduce", 76800, "sum", "2", 1),
        ("gather", 25600, "none", "2", 2 / 3),
        ("scatter", 25600, "none", "2", 2 / 3),
        ("sendrecv", 76800, "none", "-1", 1),
    ],
)
def test_every_collective(table, name, count, redop, root, factor):
    text = table(f"{name} -b 0 -e 300k -i 150K -r 2 -n 2 -u 1")
    *_, row = found = rows(text)
    assert [row[0] for row in found] == ["0", "153600", "307200"]
    assert len(row) == 13 and row[:5] == ["307200", str(count), "float", redop, root]
    assert (row[8], row[12]) == ("0", "N/A" if name == "sendrecv" else "0")
    for time, algbw, busbw in map(float, row[5:8]), map(float, row[9:12]):
        assert algbw == pytest.approx(307.2 / time, abs=0.02)
        assert busbw == pytest.approx(algbw * factor, abs=0.02)
    assert text.splitlines()[-2] == "# Out of bounds values : 0 OK"
    assert text.splitlines()[-1].startswith("# Avg bus bandwidth    : ")


@only_numba
@pytest.mark.parametrize(("flags", "num_kinds", "cycles"), [("-d all -o all", 12 * 5, 1), ("-r all -N 2", 2, 2)])
def test_all_types_operations_roots_and_cycles(table, flags, num_kinds, cycles):
    found = rows(table(f"reduce -b 1K -e 1K -n 1 -w 0 {flags}", size=2))
    assert len(found) == cycles * len({tuple(row[2:5]) for row in found}) == cycles * num_kinds
    assert {(row[8], row[12]) for row in found} == {("0", "0")}


@only_numba
def test_timing_options(table):
    (row,) = rows(
        table("all_reduce -b 1K -e 1K -I 1 -z 1 -C 1 -m 2 -a 0 -c 0 --shared --algorithm packet --accum half")
    )
    assert len(row) == 21 and row[8] == row[16] == "N/A"
    least, most, p99, _ = map(float, row[9:13])
    assert 0 < least <= p99 <= most


@pytest.mark.gpu
@only_triton
@pytest.mark.parametrize("name", COLLECTIVES)
def test_graph_replays(table, name):
    text = table(f"{name} -b 4K -e 2M -f 512 -G 2 -n 3 -I 1", size=2)
    assert len(rows(text)) == 2 and "# Out of bounds values : 0 OK" in text


def printed_with_a_fault(group, settings):
    """Rank 1 ends with its first two elements swapped."""
    real = collectives.all_reduce

    def faulty(*args, **options):
        result = real(*args, **options)
        if group.rank == 1:
            result[:2] = result[:2].flip(0)

    collectives.all_reduce = faulty
    try:
        return printed(group, settings)
    finally:
        collectives.all_reduce = real


@only_numba
def test_misplaced_elements_are_counted(table):
    text = table("all_reduce -b 1K -e 1K -c 3 -n 1", function=printed_with_a_fault)
    assert [(row[8], row[12]) for row in rows(text)] == [("6", "6")]
    assert "# Out of bounds values : 12 FAILED" in text


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("", [32 << 20]),
        ("-b 1.5k -e 1M -f 16", [1536, 24576, 393216]),
        ("--minbytes .5G --maxbytes 514m", [512 << 20, 513 << 20, 514 << 20]),
        ("-b 0 -e 4 -f 2", [0, 1, 2, 4]),
        ("-b 1KB -e 1MiB -f 0x20", [1024, 32768, 1 << 20]),
        ("--min 1e3 --max=0x400 -i 24B", [1000, 1024]),
        ("-b1gb -e8Gbytes -f 010", [1 << 30, 8 << 30]),
    ],
)
def test_sizes(flags, sizes):
    assert list(settings(f"all_reduce {flags}").sizes) == sizes


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("all_reduce -D 1 -R 2", "-D isn't supported"),
        ("all_reduce -o mulsum", "mulsum isn't supported"),
        ("all_reduce -d int16", "'int16'"),
        ("all_reduce -d uint8 --accum uint32", "'uint32'"),
        ("hypercube", "'hypercube'"),
        ("all_reduce -N 0 -J out.json", "-N 0 never ends"),
        ("all_reduce -I 1 -K 20", "-K must leave some"),
        ("all_reduce -T nan", "isn't a number of seconds"),
        ("all_reduce -e 1e99G", "more than any memory"),
        ("all_reduce -b 4X", "'4X' isn't a size"),
        ("all_reduce -n 0", "at least 1"),
        ("all_reduce -b 2M -e 1M", "more than the last"),
        ("all_reduce -b 1M -i 0", "-i must be"),
        ("all_reduce -g 65", "1 to 64 ranks"),
        ("all_reduce -G 1 --device cpu", "CUDA graphs"),
        ("all_reduce -d int8 --accum float", "int8 accumulates in"),
        ("all_reduce -J /no/such/folder/out.json", "can't be written"),
        ("all_reduce --plot plot.doc", ".png"),
        ("broadcast -g 2 -r 2", "-r must be a rank from 0 to 1"),
        ("broadcast --algorithm packet", "is for all_reduce"),
    ],
)
def test_bad_flags_are_refused_before_any_rank_starts(capsys, line, message):
    with pytest.raises(SystemExit) as exit:
        sys.exit(main(["perf", *line.split()]))
    out, err = capsys.readouterr()
    assert exit.value.code and not out and message in err


def test_the_command_writes_json_and_a_plot(tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "not-for-the-file")
    flags = f"-b 1K -e 4K -f 4 -g 2 -n 2 --device cpu -J {tmp_path}/out.json --plot {tmp_path}/out.png"
    table = subprocess.check_output(
        [sys.executable, "-m", "crossrank", "perf", "all_reduce", *flags.split()], text=True
    )
    text = (tmp_path / "out.json").read_text()
    times = [f"{result['in_place']['time']:.2f}" for result in json.loads(text)["results"]]
    assert times == [row[9] for row in rows(table)] and len(times) == 2
    assert "not-for-the-file" not in text
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_command_line_of_nccl_tests():
    status, text = disposable.command(*"perf all_reduce -b 1KB -e 1KB -T 0 -d uint32 -g 2 --device cpu".split())
    assert status == 0 and [row[:4] for row in rows(text)] == [["1024", "256", "uint32", "sum"]], text


def test_every_flag_of_nccl_tests_is_read_under_both_names(capsys):
    names = "t nthreads g ngpus b minbytes e maxbytes i stepbytes f stepfactor n iters m agg_iters w warmup_iters"
    names += " N run_cycles p parallel_init c check o op d datatype r root z blocking y stream_null T timeout"
    names += " G cudagraph C report_cputime S report_timestamps J output_file a average R local_register x cta_policy"
    names += " D device_implementation V device_cta_count M memory u unalign I per_iter_timing K per_iter_skip"
    for short, long in zip(names.split()[::2], names.split()[1::2], strict=True):
        value = {"o": "max", "d": "uint64", "I": "1"}.get(short, "2")
        assert parsed(f"reduce -{short} {value}") == parsed(f"reduce --{long}={value}") != parsed("reduce")
    assert settings("reduce -R 2 -p 1 -y 1 -x 0 -M 0 -D 0").shared and not capsys.readouterr().err
    settings("reduce -x 1 -V 16 -M 1 -K 1")
    assert sorted(re.findall(r"warning: (-\w) .*is ignored", capsys.readouterr().err)) == ["-K", "-M", "-V", "-x"]
    assert [parsed(f"reduce -T {seconds}").timeout for seconds in ("0", "1.5", "9999999")] == [1e6, 1.5, 1e6]


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("type", ["uint32", "uint64"])
def test_the_expected_bits_of_unsigned_types_are_unsigned_arithmetics(type, op):
    rule = rule_for(TYPES[type], op)
    inputs = [Pattern.of_rank(rule.src, rank, 0, spare_bits(type, op)) for rank in range(64)]
    x = np.stack([pattern.bits.numpy().view(type) for pattern in inputs])
    total = x.sum(0, dtype=type)
    right = {"sum": total, "prod": x.prod(0, dtype=type), "min": x.min(0), "max": x.max(0), "avg": total // 64}[op]
    assert np.array_equal(Pattern.folded(inputs, rule, [range(64)]).bits.numpy().view(type), right)


def count_barriers(group, settings):
    real, calls = collectives.barrier, []
    collectives.barrier = lambda group: calls.append(real(group))
    try:
        return printed(group, settings), len(calls)
    finally:
        collectives.barrier = real


@pytest.mark.parametrize(("mode", "barriers"), [(0, 0), (1, 6), (2, 0), (3, 3)])
def test_blocking_modes_skipped_samples_and_timestamps(ranks, mode, barriers):
    line = f"all_reduce -b 1K -e 1K -n 3 -m 2 -w 0 -z {mode} -I 1 -K 2 -S 1"
    text, count = ranks(2, count_barriers, settings(line))[0]
    (row,) = rows(text)
    assert count == 2 * (1 + barriers) and row[8] == row[16] == "0"
    assert row[9] == row[10] and row[12] == "0.00"  # of one sample
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", " ".join(row[21:]))


def test_no_cycles_means_no_end():
    command = [sys.executable, "-m", "crossrank", *"perf all_reduce -b 4 -e 4 -N 0 --device cpu".split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = [process.stdout.readline() for _ in range(40)]
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert len(rows("".join(lines))) > 30 and process.returncode == 130


@pytest.mark.parametrize(
    ("name", "value", "colors"),
    [
        ("SPLIT_MASK", "a", [0, 0, 2, 2]),
        ("SPLIT", "and 0b1", [0, 1, 0, 1]),
        ("SPLIT", "|0x1", [1, 1, 3, 3]),
        ("SPLIT", "MOD2", [0, 1, 0, 1]),
        ("SPLIT", "/ 2", [0, 0, 1, 1]),
    ],
)
def test_split_colors(monkeypatch, name, value, colors):
    monkeypatch.setenv(f"NCCL_TESTS_{name}", value)
    assert list(map(settings("reduce").split.color, range(4))) == colors


@only_numba
def test_split_groups_run_side_by_side(table, monkeypatch):
    monkeypatch.setenv("NCCL_TESTS_SPLIT", "MOD 2")
    found = rows(table("gather -b 1K -e 1K -n 1 -r all", size=4))
    assert [(row[1], row[4], row[8]) for row in found] == [("128", "0", "0"), ("128", "1", "0")]
    assert "groups of 1 and 2 ranks" in disposable.command("perf", "gather", "-g", 3, env={"NCCL_TESTS_SPLIT": "%2"})[1]


@pytest.mark.parametrize(("least", "status", "verdict"), [("0", 0, "OK"), ("1e9", 1, "FAILED")])
def test_the_least_bandwidth_decides_the_status(least, status, verdict):
    words = "perf all_reduce -b 1K -e 1K -g 2 --device cpu".split()
    got, text = disposable.command(*words, env={"NCCL_TESTS_MIN_BW": least})
    assert got == status and re.search(rf"bandwidth +: \S+ {verdict}$", text)


def test_variables_that_cannot_be_honoured_are_named(monkeypatch, capsys):
    given = {"SPLIT": "MOD 0", "MIN_BW": "fast", "DEVICE": "first", "ALLTOALLV_SPREAD": "1"}
    for name, value in given.items():
        monkeypatch.setenv(f"NCCL_TESTS_{name}", value)
    assert variables.read(perf._warn) == variables.Variables(None, None, None)
    assert re.findall(r"NCCL_TESTS_(\w+).* ignored", capsys.readouterr().err) == list(given)


@pytest.mark.parametrize(
    ("name", "gpu", "size", "device", "warns"),
    [
        ("cuda", 1, 1, "cuda:1", False),
        ("cuda", 0, 2, "cuda", False),
        ("cuda", 1, 2, "cuda", True),
        ("cuda", 4, 1, "cuda", True),
        ("cpu", 0, 1, "cpu", True),
    ],
)
def test_the_variable_for_the_gpu(monkeypatch, capsys, name, gpu, size, device, warns):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert str(perf._device(name, gpu, size)) == device
    assert ("NCCL_TESTS_DEVICE" in capsys.readouterr().err) == warns


@pytest.mark.slow
def test_under_torchrun():
    command = "-m torch.distributed.run --standalone --nproc-per-node 2 -m crossrank -- perf alltoall -b 1K -e 1K"
    text = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True, check=True).stdout
    assert "nRanks 2" in text and [row[:2] for row in rows(text)] == [["1024", "128"]]

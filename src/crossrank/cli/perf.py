"""`crossrank perf`: time a collective over a range of sizes, with nccl-tests' flags and table."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from crossrank.bench import report
from crossrank.bench.perf import output, sweep, variables
from crossrank.bench.perf.cases import COLLECTIVES
from crossrank.bench.perf.settings import ON_SIGNED_KERNELS, TYPES, Settings
from crossrank.cli import perf_values as values
from crossrank.cli.perf_values import at_least
from crossrank.collectives.choice import ALGORITHMS
from crossrank.launch import pool
from crossrank.numerics.formats import OPS
from crossrank.runtime import devices
from crossrank.runtime.connect import join, launchers

_IGNORED = {
    "-x --cta_policy": "crossrank has no policies for blocks; CROSSRANK_MAX_BLOCKS caps their number",
    "-V --device_cta_count": "it is for -D; CROSSRANK_MAX_BLOCKS caps the number of blocks",
    "-M --memory --memory_report": "there is no report of memory",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flags: str, default: Any, text: str, **options: Any) -> None:
        shown = "" if default is None else " (%(default)s)"
        metavar = {} if "choices" in options else {"metavar": options.pop("metavar", "N")}
        parser.add_argument(*flags.split(), default=default, help=text + shown, **metavar, **options)

    number = at_least(0)
    parser.add_argument("name", choices=COLLECTIVES)
    add("-b --minbytes", "32M", "the first size; K, M and G are powers of 1024", type=values.size, metavar="SIZE")
    add("-e --maxbytes", "32M", "the last size", type=values.size, metavar="SIZE")
    add("-i --stepbytes", "1M", "bytes to add each step", type=values.size, metavar="SIZE")
    add("-f --stepfactor", 1, "if more than 1, multiply the size by this instead", type=number)
    add("-g --ngpus", 1, "local ranks to start", type=at_least(1))
    add("-t --nthreads", 1, "multiplies -g", type=at_least(1))
    add("-w --warmup_iters", 1, "warm-up iterations", type=number)
    add("-n --iters", 20, "timed iterations", type=at_least(1))
    add("-m --agg_iters", 1, "operations in an iteration", type=at_least(1))
    add("-N --run_cycles", 1, "times to run and print the whole sweep; 0 is until Ctrl-C", type=number)
    add("-c --check", 1, "checked runs after timing", type=number)
    add("-d --datatype", "float", "the type", choices=[*TYPES, "all"])
    add("-o --op", "sum", "the reduction", type=values.op, choices=[*OPS, "all"])
    add("-r --root", "0", "the root's rank, or all", type=values.root)
    add("-a --average", 1, "of the ranks' times: 0 rank 0's, 1 the mean, 2 min, 3 max", type=number, choices=range(4))
    text = "1 waits for all ranks after each operation, 2 for the device only, 3 for all ranks, untimed, per iteration"
    add("-z --blocking", 0, text, type=number, choices=range(4))
    add("-I --per_iter_timing", 0, "1 adds the iterations' min, max, p99 and CV", type=number, choices=range(2))
    add("-K --per_iter_skip", 0, "leave this many first iterations out of -I", type=number)
    add("-C --report_cputime", 0, "1 shows the host's time", type=number)
    add("-S --report_timestamps", 0, "1 ends each row with the time of day", type=number)
    add("-R --local_register", 0, "1 and 2 mean --shared", type=number, choices=range(3))
    add("-u --unalign", 0, "shift the buffers by this many elements", type=number)
    add("-G --cudagraph", 0, "capture the iterations as a CUDA graph and replay it this often", type=number)
    add("-T --timeout", 600, "seconds to wait for a peer; 0 is 11 days", type=values.timeout, metavar="SECONDS")
    add("-J --output_file", None, "also write the results as JSON", type=Path, metavar="FILE")
    add("--plot", None, "also plot them, as PNG, SVG or PDF", type=Path, metavar="FILE")
    add("--device", None, "cpu or cuda (cuda where there is a GPU)", metavar="DEVICE")
    add("--algorithm", None, "for all_reduce (chosen by size)", choices=ALGORITHMS)
    accumulators = [name for name in TYPES if name not in ON_SIGNED_KERNELS]
    add("--accum", None, "the accumulator (float for floats of up to 32 bits)", choices=accumulators)
    parser.add_argument("--shared", action="store_true", help="take the buffers from group.empty")
    parser.add_argument("--mps", action="store_true", help="let ranks that share a GPU run at once")
    # Ranks always start in parallel and use the null stream, so -p and -y have nothing to change.
    for flags in *_IGNORED, "-p --parallel_init", "-y --stream_null", "-D --device_implementation":
        parser.add_argument(*flags.split(), type=at_least(-1), default=0, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    environment, size = variables.read(_warn), args.ngpus * args.nthreads
    settings, device = _settings(args, environment), _device(args.device, environment.gpu, size)
    if args.cudagraph and device.type != "cuda":
        raise ValueError("-G replays CUDA graphs, but the device is the CPU")
    _check_files(args.output_file, args.plot)
    if join.under_launcher():
        if size > 1 or args.mps:
            raise ValueError("a launcher has started the ranks, so -g, -t and --mps can't be used")
        with join.init(device, args.timeout) as group:
            results, rank, size = sweep.sweep(group, settings), group.rank, group.size
    else:
        sweep.check_ranks(settings, size)
        with pool.RankPool(size, device, args.mps, args.timeout, fork=True) as ranks:
            results, rank = ranks.run(sweep.sweep, settings)[0], 0
    for path, write in (args.output_file, output.write_json), (args.plot, output.write_plot):
        if path and rank == 0:
            write(path, settings, results, size, report.machine(device))
    return 1 if output.count_wrong(results) or output.too_slow(results, settings) else 0


def _settings(args: argparse.Namespace, environment: variables.Variables) -> Settings:
    _check_flags(args)
    settings = Settings(
        name=args.name,
        sizes=_sizes(args.minbytes, args.maxbytes, args.stepbytes, args.stepfactor),
        types=list(TYPES) if args.datatype == "all" else [args.datatype],
        ops=OPS if args.op == "all" else [args.op],
        root=args.root,
        warmup_iterations=args.warmup_iters,
        iterations=args.iters,
        operations=args.agg_iters,
        cycles=args.run_cycles,
        checks=args.check,
        average=args.average,
        blocking=args.blocking,
        per_iteration=bool(args.per_iter_timing),
        host_time=bool(args.report_cputime),
        shift=args.unalign,
        graph_replays=args.cudagraph,
        algorithm=args.algorithm,
        accum=args.accum,
        shared=args.shared or bool(args.local_register),
        skipped=args.per_iter_skip if args.per_iter_timing else 0,
        timestamps=bool(args.report_timestamps),
        split=environment.split,
        least_bandwidth=environment.least_bandwidth,
    )
    sweep.rules(settings)  # refuses an accumulator that doesn't suit the type
    return settings


def _check_flags(args: argparse.Namespace) -> None:
    if args.algorithm and args.name != "all_reduce":
        raise ValueError(f"--algorithm is for all_reduce, not {args.name}")
    if args.accum and not COLLECTIVES[args.name].reduces:
        raise ValueError(f"--accum is for reductions, not {args.name}")
    if args.cudagraph and args.blocking:
        raise ValueError(f"-z {args.blocking} waits for the host, which a graph (-G) can't do")
    if args.device_implementation > 0:
        raise ValueError("nccl-tests' -D isn't supported, since it runs that program's own kernels; see --algorithm")
    if not args.run_cycles and (args.output_file or args.plot):
        raise ValueError("-N 0 never ends, so -J and --plot would write nothing")
    if args.per_iter_skip and not args.per_iter_timing:
        _warn("-K is ignored without -I 1")
    elif args.per_iter_skip >= (num_samples := args.cudagraph or args.iters):
        raise ValueError(f"-K must leave some of the {num_samples} samples, not skip {args.per_iter_skip}")
    for flags, reason in _IGNORED.items():
        short, long, *_ = flags.split()
        if getattr(args, long.removeprefix("--")) > 0:
            _warn(f"{short} ({long}) is ignored: {reason}")


def _sizes(first: int, last: int, step: int, factor: int) -> Sequence[int]:
    if first > last:
        raise ValueError(f"the first size (-b, {first} bytes) is more than the last (-e, {last} bytes)")
    if factor <= 1:
        if not step and first < last:
            raise ValueError("-i must be at least 1 byte")
        return range(first, last + 1, step or 1)
    sizes = [first]
    while (size := sizes[-1] * factor or 1) <= last:
        sizes.append(size)
    return sizes


def _check_files(json_file: Path | None, plot_file: Path | None) -> None:
    """Before the sweep, whose results would otherwise be lost."""
    for path in filter(None, (json_file, plot_file)):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ValueError(f"{path} can't be written")
    if plot_file and plot_file.suffix[1:].lower() not in report.new_figure(1, 1).canvas.get_supported_filetypes():
        raise ValueError(f"--plot takes a name that ends in .png, .svg or .pdf, not {plot_file}")


def _device(name: str | None, gpu: int | None, size: int) -> torch.device:
    """NCCL_TESTS_DEVICE is the GPU of a process's first rank, and its other ranks take the next ones."""
    device = devices.resolve(name, fork=True)
    if gpu is None or (gpu == 0 and size > 1 and device == torch.device("cuda")):
        return device
    if device != torch.device("cuda"):
        _warn(f"NCCL_TESTS_DEVICE is ignored: the device is {device}")
    elif size > 1 or not 0 <= gpu < torch.cuda.device_count():
        _warn(f"NCCL_TESTS_DEVICE={gpu} is ignored: choose the GPUs with CUDA_VISIBLE_DEVICES")
    else:
        return torch.device("cuda", gpu)
    return device


def _warn(text: str) -> None:
    if not (place := launchers.find_several()) or place.rank == 0:
        print(f"crossrank: warning: {text}", file=sys.stderr, flush=True)

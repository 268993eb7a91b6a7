"""`crossrank bench`: time crossrank beside its peers."""

import argparse
import importlib
import os
from pathlib import Path

from crossrank.bench import SUITES, Options, report
from crossrank.runtime import devices
from crossrank.runtime.connect import launchers
from crossrank.runtime.health.status import MAX_RANKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", choices=[*SUITES, "all"], help="or serve, which has options of its own")
    parser.add_argument("--device", help="cpu or cuda (default: cuda where there is a GPU)")
    parser.add_argument("--ranks", type=int, nargs="+", default=[], metavar="N", help="instead of the suite's own")
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="the sections with one in their name")
    parser.add_argument("--quick", action="store_true", help="small cases and few samples, to see that it runs")
    parser.add_argument("--mps", action="store_true", help="let ranks that share a GPU run at once")
    parser.add_argument("--model", help="the checkpoint for the generate suite")
    parser.add_argument("--revision", help="of --model on Hugging Face: a branch, a tag or a commit")
    parser.add_argument("--report", type=Path, metavar="DIR", help="also write Markdown, JSON and a plot here")


def run(args: argparse.Namespace) -> int:
    if not all(1 <= size <= MAX_RANKS for size in args.ranks):
        raise ValueError(f"--ranks takes numbers from 1 to {MAX_RANKS}")
    if args.revision is not None and not args.model:
        raise ValueError("--revision needs --model")
    device = devices.resolve(args.device, fork=True)
    if args.mps and device.type != "cuda":
        raise ValueError("--mps is for CUDA devices, but the device is the CPU")
    if args.report:
        report.new_figure(1, 1)  # so that a missing matplotlib shows before the long part
        args.report.mkdir(parents=True, exist_ok=True)
    _leave_the_launcher()
    options = Options(device, tuple(args.ranks), tuple(args.only), args.quick, args.mps, args.model, args.revision)
    num_tables = 0
    for suite in SUITES if args.suite == "all" else [args.suite]:
        tables = []
        for table in importlib.import_module(f"crossrank.bench.{suite}").run(options):
            print(f"{table}\n", flush=True)
            tables.append(table)
            if args.report:
                report.write_report(args.report, suite, tables, report.machine(device))
        num_tables += len(tables)
    if not num_tables:
        raise ValueError(f"no section on this device matches --only {' '.join(args.only)}")
    # Last, because naming a GPU starts the driver, after which ranks can't be forked.
    print(report.machine(device))
    return 0


def _leave_the_launcher() -> None:
    """The suites start local ranks, some with Open MPI, which would spread them over a Slurm job's nodes."""
    launchers.warn_if_several("crossrank bench", "those that share a machine spoil each other's times")
    launchers.forget()
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        del os.environ[name]

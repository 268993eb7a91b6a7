"""`crossrank run`: start a Python program on several local ranks."""

import argparse
import os
import sys

from crossrank.launch import programs, supervisor
from crossrank.runtime.connect import launchers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--ranks", type=int, required=True, metavar="N", help="how many ranks to start")
    parser.add_argument("--mps", action="store_true", help="let ranks that share a GPU run at once")
    parser.add_argument("--survive", action="store_true", help="a rank's failure ends no other, so they may regroup")
    parser.add_argument("-m", "--module", action="store_true", help="PROGRAM is a module, as with python -m")
    parser.add_argument("program", metavar="PROGRAM", help="a script that calls crossrank.init()")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="the program's own arguments")


def run(args: argparse.Namespace) -> int:
    if not args.module and not os.path.exists(args.program):
        raise ValueError(f"there is no program {args.program}")
    launchers.warn_if_several("crossrank run", "for one group, let the launcher start the program itself")
    command = [sys.executable, *(["-m"] if args.module else []), args.program, *args.arguments]
    codes = programs.run(command, args.ranks, args.mps, args.survive)
    # A signal is a cause, while an exit status may be a peer's answer to it.
    for rank, code in sorted(codes.items(), key=lambda item: item[1] >= 0):
        if code:
            print(f"crossrank: {supervisor.describe_end(rank, code)}", file=sys.stderr)
            if not (args.survive and 0 in codes.values()):
                return code if code > 0 else 128 - code
    if len(codes) < args.ranks:
        raise OSError("the process that supervises the ranks has ended before them")
    return 0

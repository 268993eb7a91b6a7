"""The `crossrank` command.

Each command is a module here with `add_arguments(parser)` and `run(args) -> int`, imported only when it is chosen.
"""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from crossrank.errors import Error

_COMMANDS = {
    "generate": "generate text from a checkpoint",
    "serve": "serve a checkpoint over HTTP, with OpenAI's interface",
    "run": "run a Python program on several ranks",
    "perf": "time a collective over a range of sizes",
    "bench": "time crossrank beside its peers",
    "doctor": "check this machine and show the transports in use",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="crossrank", description="Mixture-of-experts inference across ranks.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command_name", metavar="COMMAND")
    parsers = {name: commands.add_parser(name, help=text, description=text) for name, text in _COMMANDS.items()}
    try:
        if not words or words[0] not in _COMMANDS:
            if not parser.parse_args(words).version:
                parser.error("choose a command: " + ", ".join(_COMMANDS))
            print("crossrank", importlib.import_module("importlib.metadata").version("crossrank"))
            return 0
        if words[:2] == ["bench", "serve"]:  # it shares no option with the other suites
            words[:2], text = ["bench_serve"], "time any server that has OpenAI's interface"
            parsers["bench_serve"] = argparse.ArgumentParser(prog="crossrank bench serve", description=text)
        command = importlib.import_module(f"crossrank.cli.{words[0]}")
        command.add_arguments(parsers[words[0]])
        status: int = command.run(parsers[words[0]].parse_args(words[1:]))
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (ValueError, OSError, ModuleNotFoundError, Error) as error:
        if isinstance(error, BrokenPipeError) and _stdout_is_closed():
            return 128 + signal.SIGPIPE
        # An exception raised in a rank carries that rank's traceback as a note, which a lack of memory doesn't need.
        notes = () if isinstance(error, MemoryError) else getattr(error, "__notes__", ())
        print(*notes, f"crossrank: {error}", sep="\n", file=sys.stderr)
        return 1


def _stdout_is_closed() -> bool:
    """Whether a reader such as `head` has left. If so, Python's flush at exit is sent nowhere."""
    try:
        print(flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return True
    return False

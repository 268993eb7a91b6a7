"""Log lines in the shape that NCCL's users search for, chosen by DEBUG, DEBUG_SUBSYS and DEBUG_FILE."""

import functools
import logging
import os
import re
import socket
import sys
from typing import Any

import torch

from crossrank.runtime import settings

TRACE = 5
_LEVELS = {"VERSION": logging.WARNING, "WARN": logging.WARNING, "INFO": logging.INFO, "TRACE": TRACE}
_NAMES = {logging.WARNING: "WARN", TRACE: "TRACE"}
_OURS = ("ENV", "INIT", "COLL", "P2P", "SHM", "NET")
# Names that mean nothing here, but that a list written for NCCL may hold.
_ONLY_NCCL = "GRAPH TUNING ALLOC ALLOC_HOST CALL PROXY NVLS BOOTSTRAP REG PROFILE RAS DESTROY".split()

_log = logging.getLogger("crossrank")


class _Handler(logging.Handler):
    """Writes each line at once, so that the lines of ranks which share a terminal or a file stay whole."""

    def __init__(self, path: str, subsystems: set[str], inverted: bool) -> None:
        super().__init__()
        self._path, self._subsystems, self._inverted = path, subsystems, inverted

    def emit(self, record: logging.LogRecord) -> None:
        own, *also = getattr(record, "subsystems", ["INIT"])
        wanted = own not in self._subsystems if self._inverted else self._subsystems & {own, *also}
        if wanted or record.levelno >= logging.WARNING:
            try:
                self.write(_NAMES.get(record.levelno, record.levelname), record.getMessage())
            except (OSError, ValueError):
                self.handleError(record)

    def write(self, level: str, message: str) -> None:
        line = f"{socket.gethostname()}:{os.getpid()} crossrank {level} {message}\n"
        if self._path:
            with open(self._path, "a") as file:
                file.write(line)
        else:
            sys.stdout.write(line)
            sys.stdout.flush()


def configure(rank: int) -> None:
    """Apply the settings to this process. Without DEBUG, the program's own `logging` set-up decides."""
    level, subsystems = _level(), _subsystems()
    for old in [handler for handler in _log.handlers if isinstance(handler, _Handler)]:
        _log.removeHandler(old)
        _log.setLevel(logging.NOTSET)
        _log.propagate = True
    if level:
        handler = _Handler(_file(), *subsystems)
        _log.addHandler(handler)
        _log.setLevel(level)
        _log.propagate = False
        if rank == 0:
            handler.write("VERSION", _versions())
    for variable, value in settings.in_force():
        info("ENV", "%s set by environment to %s", variable, value)


def warning(message: str, *arguments: Any) -> None:
    _log.warning(message, *arguments)


def info(subsystem: str, message: str, *arguments: Any) -> None:
    _log.info(message, *arguments, extra={"subsystems": [subsystem]})


def trace(subsystem: str, message: str, *arguments: Any) -> None:
    _log.log(TRACE, message, *arguments, extra={"subsystems": [subsystem]})


def connection(channel: int, src: str, dst: str, route: str, direction: str = "") -> None:
    """`route` is a transport and its variant, such as NET/Gloo. As in NCCL, the line belongs to INIT too."""
    transport = route.partition("/")[0]
    number = "00" if transport == "SHM" else f"00/{channel}"
    way = f" [{direction}]" if direction else ""
    _log.info("Channel %s : %s -> %s%s via %s", number, src, dst, way, route, extra={"subsystems": [transport, "INIT"]})


def _level() -> int | None:
    """NCCL takes a level that it doesn't know for none, and its ABORT lies between INFO and TRACE."""
    variable, value = settings.lookup("DEBUG")
    if settings.is_ours(variable) and value.upper() not in ("", "NONE", *_LEVELS):
        raise ValueError(f"{variable} must be one of {', '.join(_LEVELS)}, not {value!r}")
    return logging.INFO if value.upper() == "ABORT" else _LEVELS.get(value.upper())


def _subsystems() -> tuple[set[str], bool]:
    variable, value = settings.lookup("DEBUG_SUBSYS")
    names = {name.strip() for name in (value or "ALL").upper().removeprefix("^").split(",")} - {""}
    if settings.is_ours(variable) and (unknown := names - {"ALL", *_OURS, *_ONLY_NCCL}):
        raise ValueError(f"{variable} must list some of {', '.join(_OURS)} or ALL, not {min(unknown)!r}")
    return set(_OURS) if "ALL" in names else names, value.startswith("^")


def _file() -> str:
    variable, value = settings.lookup("DEBUG_FILE")
    fields = {"%h": socket.gethostname(), "%p": str(os.getpid()), "%%": "%"}
    if not (path := re.sub("%[hp%]", lambda field: fields[field[0]], value)):
        return ""
    try:
        open(path, "a").close()
    except OSError as error:
        problem = f"{variable} must name a file that can be written: {error}"
        settings.reject(variable, problem, "the log goes to standard output, as in NCCL")
        return ""
    return os.path.abspath(path)


@functools.cache
def _versions() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        ours = version("crossrank")
    except PackageNotFoundError:
        ours = "unknown"
    return f"crossrank version {ours}, torch {torch.__version__}"
